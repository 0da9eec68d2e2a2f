"""Fits that choose their columns. Most tables share one shape, and so one compilation."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import optimize, special, stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import betajax as bj
from betajax.fitting.columns.charges import naming_cost
from betajax.fitting.columns.partitions import Partitions
from experiments.applications.wide import Design, simulate
from tests.helpers import KEY

D = 300
slow = pytest.mark.slow


def table(sizes, n_informative=0, gap=0, seed=0, d=D):
    return simulate(np.random.default_rng(seed), Design(sizes, n_informative, gap), d)


X, GROUPS = table((6, 6), 60, 6)


@pytest.fixture(scope="module")
def model():
    return bj.BetaMixture("auto").fit(pd.DataFrame(X).add_prefix("probe "))


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_the_first_proposal_finds_groups_in_few_columns(seed, k):
    x, groups = table((10,) * k, 15 * k, 6, seed, d=1000)
    points = np.sqrt(x) - np.sqrt(1 - x)
    assert adjusted_rand_score(groups, Partitions(points, np.ones(len(x))).propose(k)[0]) == 1


def test_naming_is_a_code_whose_probabilities_add_up():
    choices = np.array([*np.ndindex(3, 3, 3, 3)], float)[1:]
    # One of the five numbers of informative columns is none, which is not named.
    assert np.exp(-jax.vmap(naming_cost)(choices)).sum() == pytest.approx(4 / 5)


def test_defaults_and_refusals():
    assert clone(bj.BetaMixture()).select_columns == bj.TableMixture().select_columns == "auto"
    assert bj.DirichletMultinomialMixture().select_columns is False
    assert repr(bj.BetaMixture(2)) == "BetaMixture(n_components=2)"
    with pytest.raises(ValueError, match="CopulaBeta"):
        bj.fit(KEY, X, 2, family=bj.CopulaBeta(), select_columns=True)
    with pytest.raises(ValueError, match="select_columns must be"):
        bj.fit(KEY, X, 2, select_columns="yes")
    with pytest.raises(ValueError, match="in memory"):
        bj.fit(KEY, bj.Chunks([X]), 2, select_columns=True)
    with pytest.raises(ValueError, match="look at the data"):
        jax.jit(lambda x: bj.fit(KEY, x, 2, select_columns="auto"))(X)


@slow
def test_two_groups_of_six_and_their_columns(model):
    assert model.n_components_ == 2
    assert adjusted_rand_score(GROUPS, np.argmax(bj.responsibilities(model.mixture_, X), 1)) == 1
    assert model.informative_[:60].sum() >= 58
    assert model.informative_[60:].sum() <= 4


@slow
def test_each_column_is_at_the_maximum_that_its_freedom_allows(model):
    freedom, labels = model.mixture_.cells.freedom, bj.responsibilities(model.mixture_, X).argmax(1)
    j = np.flatnonzero(freedom == 0)[0]
    shapes = stats.beta.fit(X[:, j], floc=0, fscale=1)[:2]
    np.testing.assert_allclose(model.shapes_[:, j], [shapes, shapes], 1e-4)

    def with_one_concentration(free):
        means = special.expit(free[:2])
        return np.exp(free[2]) * np.c_[means, 1 - means]

    j = np.flatnonzero(freedom == 1)[0]
    best = optimize.minimize(
        lambda free: -stats.beta.logpdf(X[:, j], *with_one_concentration(free)[labels].T).sum(),
        [0, 0, 3],
    )
    np.testing.assert_allclose(model.shapes_[:, j], with_one_concentration(best.x), 1e-3)


@slow
def test_the_criteria_count_shared_parameters_once_and_name_the_columns(model):
    n0, n1, n2 = np.bincount(model.mixture_.cells.freedom.astype(int), minlength=3)
    ways = (D + 1) * special.comb(D, n0) * (n1 + n2 + 1) * special.comb(n1 + n2, n2)
    penalty = (1 + 2 * n0 + 3 * n1 + 4 * n2) * np.log(12) + 2 * np.log(ways)
    assert model.selection_.criteria.bic[1] == pytest.approx(penalty - 2 * model.log_likelihood_)


@slow
def test_reports_and_files_keep_the_choice(model, tmp_path):
    strengths = np.array([model.separation()[name] for name in model.feature_names_in_])
    np.testing.assert_array_equal(strengths > 0, model.informative_)
    ax = bj.plot.heatmap(model, n_columns=D, ax=Figure().subplots())
    assert len(ax.get_yticklabels()) == model.informative_.sum()
    assert f"{model.informative_.sum()} of {D} columns are informative" in model.summary()
    bj.save(tmp_path / "model.json", model)
    np.testing.assert_array_equal(bj.load(tmp_path / "model.json").informative_, model.informative_)


@slow
@pytest.mark.parametrize("n_rows", [6, 12, 40])
def test_noise_has_one_component(n_rows):
    fits = [bj.BetaMixture("auto").fit(table((n_rows,), seed=seed)[0]) for seed in range(5)]
    assert [fit.n_components_ for fit in fits] == [1] * 5


@slow
def test_noise_with_a_given_number_of_components_has_no_certainty():
    x = table((12,))[0]
    with pytest.warns(ConvergenceWarning, match="No column tells"):
        fitted = bj.BetaMixture(2).fit(x)
    assert not fitted.informative_.any()
    np.testing.assert_allclose(fitted.predict_proba(x), 0.5)


@slow
def test_keys_and_weights():
    x = table((9, 5), 40, 3, seed=1)[0]
    fits = [bj.fit(jax.random.key(seed), x, 2, select_columns=True) for seed in range(3)]
    assert len({float(fit.log_likelihood) for fit in fits}) == 1
    spoilt = bj.fit(
        KEY, np.r_[x, 1 - x[:3]], 2, select_columns=True, sample_weight=np.arange(17) < 14
    )
    np.testing.assert_allclose(spoilt.mixture.params, fits[0].mixture.params, 1e-6)


@slow
def test_standard_errors_and_steps_keep_the_ties():
    rng = np.random.default_rng(0)
    groups = np.arange(60) % 2
    x = np.c_[rng.beta(10 + 20 * groups, 30 - 20 * groups), rng.beta(3, 5, 60)]
    mixture = bj.fit(KEY, x, 2, select_columns=True).mixture
    assert mixture.cells.freedom.tolist() == [1, 0]
    a, b = np.asarray(mixture.params[0, 1])
    information = 60 * (np.diag(special.polygamma(1, [a, b])) - special.polygamma(1, a + b))
    expected = np.diag(np.linalg.inv(information)) ** 0.5
    np.testing.assert_allclose(bj.standard_errors(mixture, x).params[:, 1], [expected] * 2, 1e-4)
    np.testing.assert_allclose(bj.em_step(mixture, x)[0].params, mixture.params, 1e-2)


@slow
def test_a_wide_frame_with_text_zeros_and_missing_values():
    rng = np.random.default_rng(0)
    x, groups = table((20, 20), 20, 5, d=60)
    x[:, 50:] *= rng.random((40, 10)) < 0.6
    frame = pd.DataFrame(100 * x).add_prefix("probe ").mask(rng.random(x.shape) < 0.03)
    frame["kind"], frame["coin"] = np.where(groups, "a", "b"), rng.random(40) < 0.5
    fitted = bj.TableMixture(2).fit(frame)
    assert (fitted.dependence_, fitted.converged_) == ("none", True)
    assert adjusted_rand_score(groups, fitted.predict(frame)) == 1
    assert fitted.informative_[[*range(20), 60]].all()
    assert fitted.informative_.sum() <= 23
    np.testing.assert_array_equal(*fitted.probabilities_["coin"])


@slow
def test_labels_and_a_warm_start_keep_the_order_of_the_components():
    labels = np.where(np.arange(12) < 4, 1 - GROUPS, -1)
    fitted = bj.BetaMixture(2, warm_start=True).fit(X, labels=labels)
    np.testing.assert_array_equal(fitted.predict(X), 1 - GROUPS)
    chosen = fitted.informative_
    np.testing.assert_array_equal(fitted.fit(X).predict(X), 1 - GROUPS)
    np.testing.assert_array_equal(fitted.informative_, chosen)


@slow
def test_a_sweep_on_rounded_float32_values():
    x, groups = table((30, 30), 20, 4, d=80)
    fitted = bj.BetaMixture("auto", max_components=3).fit(x := x.round(2).astype(np.float32))
    assert (fitted.n_components_, fitted.converged_) == (2, True)
    assert adjusted_rand_score(groups, fitted.predict(x)) == 1
    np.testing.assert_array_equal(np.flatnonzero(fitted.informative_), range(20))


@pytest.mark.extended
@slow
def test_many_rows_of_counts():
    rng = np.random.default_rng(0)
    means = np.where(np.arange(6) < 2, rng.choice([0.3, 0.6], (6000, 1)), 0.2)
    fitted = bj.BinomialMixture(2, select_columns=True).fit(rng.binomial(20, means), trials=20)
    assert fitted.informative_.tolist() == [True] * 2 + [False] * 4
    np.testing.assert_allclose(fitted.probabilities_[:, 1:3], [[0.3, 0.2], [0.6, 0.2]], atol=0.01)
