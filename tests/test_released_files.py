"""Mixtures that version 0.2.0 saved and pickled, with the log-densities that it gave them."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import betajax as bj

FOLDER = Path(__file__).parent / "fixtures" / "release_0_2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


def unpickle(family):
    return pickle.loads((FOLDER / f"{family}.pickle").read_bytes())


@pytest.mark.parametrize("family", EXPECTED)
def test_a_pickled_mixture_scores_as_it_did(family):
    mixture, expected = unpickle(family), EXPECTED[family]
    assert type(mixture.family).__name__ == family
    np.testing.assert_allclose(bj.log_prob(mixture, expected["rows"]), expected["log_prob"], 1e-9)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("[A-Z]*.json")), ids=lambda path: path.stem)
def test_a_saved_mixture_equals_the_pickled_one(path):
    loaded, pickled = bj.load(path), unpickle(path.stem)
    assert jax.tree.structure(loaded) == jax.tree.structure(pickled)
    jax.tree.map(np.testing.assert_array_equal, loaded, pickled)


@pytest.mark.parametrize("family", EXPECTED)
def test_new_pickles_name_the_same_modules(family):
    mixture = unpickle(family)
    released = (FOLDER / f"{family}.pickle").read_bytes()
    for part in mixture, mixture.cells, mixture.family:
        assert type(part).__module__.encode() in released
