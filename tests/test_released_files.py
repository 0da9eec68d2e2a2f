"""Mixtures that releases saved and pickled, with the log-densities that they gave them."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import betajax as bj

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = {
    f"{path.parent.name}/{family}": expected
    for path in sorted(FIXTURES.glob("release_*/expected.json"))
    for family, expected in json.loads(path.read_text("utf-8")).items()
}
SAVED = [
    f"{path.parent.name}/{path.stem}" for path in sorted(FIXTURES.glob("release_*/[A-Z]*.json"))
]


def unpickle(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("family", EXPECTED)
def test_a_pickled_mixture_scores_as_it_did(family):
    mixture, expected = unpickle(family), EXPECTED[family]
    assert type(mixture.family).__name__ == Path(family).name
    np.testing.assert_allclose(bj.log_prob(mixture, expected["rows"]), expected["log_prob"], 1e-9)


@pytest.mark.parametrize("family", SAVED)
def test_a_saved_mixture_equals_the_pickled_one(family):
    loaded, pickled = bj.load(FIXTURES / f"{family}.json"), unpickle(family)
    assert jax.tree.structure(loaded) == jax.tree.structure(pickled)
    jax.tree.map(np.testing.assert_array_equal, loaded, pickled)


@pytest.mark.parametrize("family", EXPECTED)
def test_new_pickles_name_the_same_modules(family):
    mixture = unpickle(family)
    released = (FIXTURES / f"{family}.pickle").read_bytes()
    for part in mixture, mixture.cells, mixture.family:
        assert type(part).__module__.encode() in released


@pytest.mark.slow
def test_a_saved_classifier_scores_as_it_did():
    classifier = bj.load(FIXTURES / "release_0_7" / "classifier.json")
    rows = {"noise": [np.nan, -535], "income": [9698, 28312], "home": [None, "owner"]}
    scores = classifier.predict_joint_log_proba(pd.DataFrame(rows | {"married": False}))
    np.testing.assert_allclose(scores, [[-11.221118, -23.554104], [-35.575204, -16.970775]], 1e-7)
    assert classifier.classes_.tolist() == ["poor", "rich"]
    assert classifier.estimators_[0].selection_.candidates == (1,)


@pytest.mark.slow
def test_a_saved_regression_predicts_as_it_did():
    model = bj.load(FIXTURES / "release_0_8" / "regression.json")
    rows = pd.DataFrame({"dose": [0.1257302210933933, -0.1321048632913019], "group": ["a", "b"]})
    np.testing.assert_allclose(model.predict(rows), [0.3544505316963039, 0.4544562285188223])
    np.testing.assert_allclose(model.standard_errors_.precision, [[0.08919591]], 1e-6)
