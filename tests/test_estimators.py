import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import betajax as bj
from betajax.mixture import prediction
from tests.helpers import THREE, assert_recovers, beta_log_prob, draw

X = draw(THREE, 1000)


@pytest.fixture(scope="module")
def model():
    return bj.BetaMixture(3, random_state=0).fit(X)


def test_attributes_and_methods(model):
    assert_recovers(model.mixture_, THREE, shapes=0.25, weights=0.04)
    assert model.converged_
    assert model.log_likelihood_history_.shape == (model.n_iter_,)
    np.testing.assert_allclose(model.means_, model.shapes_[..., 0] / model.shapes_.sum(axis=-1))
    scores = beta_log_prob(model.mixture_, X)
    np.testing.assert_allclose(model.score_samples(X), scores, atol=1e-12)
    assert model.score(X) == pytest.approx(model.lower_bound_)
    assert model.bic(X) == pytest.approx(14 * np.log(1000) - 2 * scores.sum())
    np.testing.assert_array_equal(model.predict(X), model.predict_proba(X).argmax(axis=1))
    np.testing.assert_allclose(model.cdf(model.ppf([[0.2, 0.7]])), [[0.2, 0.7]])
    assert model.sample(4)[0].shape == (4, 2)


def test_float64_survives_the_global_setting_and_pickle(model):
    with jax.enable_x64(False):
        again = pickle.loads(pickle.dumps(clone(model).fit(X.tolist())))
        assert not jax.config.jax_enable_x64
        assert again.score_samples(X).dtype == np.float64
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(again.mixture_))
    np.testing.assert_array_equal(again.shapes_, model.shapes_)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_keep_their_column_names(frame, model):
    named = clone(model).fit(frame({"a": X[:, 0], "b": X[:, 1]}))
    np.testing.assert_array_equal(named.shapes_, model.shapes_)
    with pytest.raises(ValueError, match="same order"):
        named.predict(frame({"b": X[:, 1], "a": X[:, 0]}))
    with pytest.raises(ValueError, match="Row 1, column 'b' holds 7,"):
        named.predict(frame({"a": [0.1, 0.2], "b": [0.1, 7.0]}))


def test_a_refused_fit_changes_nothing(model):
    before = dict(model.__dict__)
    with pytest.raises(ValueError, match="'z'"):
        model.fit(pd.DataFrame({"z": [0.5, 3]}))
    assert model.__dict__.keys() == before.keys()
    assert all(value is before[name] for name, value in model.__dict__.items())
    with pytest.raises(NotFittedError):
        clone(model).predict(X)


def test_one_warning_when_it_is_due():
    with pytest.warns(ConvergenceWarning, match="2 iterations") as caught:
        model = bj.BetaMixture(3, n_init=10, max_iter=2, random_state=0).fit(X)
    assert (len(caught), model.converged_) == (1, False)
    with pytest.warns(ConvergenceWarning, match="Component 0, 1.*fewer components"):
        bj.BetaMixture(2).fit([[0.2], [0.2]])


@pytest.mark.slow
def test_fractions_of_few_trials_are_pointed_to_the_count_model():
    rng = np.random.default_rng(0)
    trials = rng.integers(2, 15, 1000)
    with pytest.warns(UserWarning, match="BetaBinomialMixture"):
        bj.BetaMixture(2, random_state=0).fit(
            (rng.binomial(trials, rng.beta(2, 2, 1000)) / trials)[:, None]
        )


@pytest.mark.slow
def test_auto_warm_start_and_progress(model, capsys):
    auto = bj.BetaMixture("auto", random_state=0, verbose=1).fit(X)
    assert (auto.n_components_, auto.selection_.candidates) == (3, (1, 2, 3, 4, 5, 6))
    assert "passes" in capsys.readouterr().err
    warm = clone(model).set_params(warm_start=True).fit(X).fit(X)
    assert warm.n_iter_ < model.n_iter_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_warm_starts_of_one_iteration_converge(model):
    stepwise = bj.BetaMixture(3, warm_start=True, max_iter=1, random_state=0)
    converged = [stepwise.fit(X).converged_ for _ in range(100)]
    assert (converged[0], converged[-1]) == (False, True)
    assert stepwise.log_likelihood_ == pytest.approx(model.log_likelihood_, abs=0.01)


def test_partial_fit_keeps_improving():
    # The first batch is from a mixture with other weights and half the shapes.
    first = draw(THREE.replace(weights=[0.4, 0.3, 0.3], params=THREE.params / 2), 1000)
    model = bj.BetaMixture(3, random_state=0).partial_fit(first)
    for batch in np.split(draw(THREE, 100_000), 100):
        model.partial_fit(batch)
    assert_recovers(model.mixture_, THREE, shapes=0.06, weights=0.01)


def test_partial_fit_goes_on_from_a_whole_fit(model):
    updated = clone(model).fit(X).partial_fit(X[:1])
    assert updated.score(X[:1]) > model.score(X[:1]) + 0.01
    assert_recovers(updated.mixture_, model.mixture_, shapes=0.3, weights=0.02)
    flat = bj.Mixture(bj.Beta(), [1], np.ones((1, 2, 2)), bj.find_cells(X * [1, 0]))
    with pytest.raises(ValueError, match="Column 1 was constant"):
        bj.online_step(flat, None, X)


def test_chunked_prediction_equals_whole(model, monkeypatch):
    whole = model.predict_proba(X)
    monkeypatch.setattr(prediction, "_VALUES_PER_CHUNK", 1000)
    np.testing.assert_allclose(model.predict_proba(X), whole, atol=1e-14)
    with pytest.raises(ValueError, match="Row 1000,"):
        model.predict(np.r_[X, [[2, 2]]])


@pytest.mark.slow
def test_a_scaled_table_with_binary_integer_and_constant_columns(data_dir):
    table = np.loadtxt(data_dir / "medical/heart.dat")
    table[:, -1] = 7
    pipeline = make_pipeline(MinMaxScaler(clip=True), bj.BetaMixture(3, random_state=0)).fit(
        table[:200]
    )
    assert pipeline[-1].converged_
    assert np.isfinite(pipeline.score_samples(table[200:] * 1.1)).all()


def test_summary_names_the_columns_and_the_status(model):
    frame = pd.DataFrame(X, columns=["left", "right"])
    text = str(clone(model).fit(frame).summary(frame))
    assert all(word in text for word in ["left", "right", "CONVERGED", "MML", "±"])


def test_importing_loads_no_heavy_library_and_changes_no_setting():
    code = (
        "import sys, jax; before = dict(jax.config.values); import betajax\n"
        "assert not {'sklearn', 'matplotlib'} & set(sys.modules)\n"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_thresholds_by_column_name():
    model = bj.BetaMixture(3, random_state=0).fit(pd.DataFrame(X, columns=["a", "b"]))
    np.testing.assert_array_equal(model.thresholds(column="b"), model.thresholds(column=1))


@pytest.mark.parametrize("name", [name for name in bj.__all__ if name[1:].endswith("Mixture")])
def test_each_docstring_lists_the_parameters_and_attributes(name):
    estimator = getattr(bj, name)
    for word in [*estimator().get_params(), "weights_", f"{estimator._params_name}_"]:
        assert f"\n{word} : " in estimator.__doc__


def test_text_columns_get_a_pointer_to_the_estimator_for_tables():
    with pytest.raises(ValueError, match="use TableMixture"):
        bj.BetaMixture().fit([[0.2, "rent"], [0.4, "own"]])
