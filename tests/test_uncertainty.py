"""Intervals, the bootstrap and the likelihood-ratio test."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import betajax as bj
from betajax.families.core.draws import share_out
from betajax.fitting.options import FitOptions
from betajax.inference import intervals
from betajax.inference.resampling.replicates import draw_like, inputs_for_draws
from experiments.benchmarks.uncertainty import covered
from tests.helpers import KEY, ROUNDED, SIMPLEX, THREE, draw

X = draw(THREE, 1000)
Z = stats.norm.ppf(0.975)


@pytest.fixture(scope="module")
def fitted():
    return bj.fit(KEY, X, 3, tol=1e-8).mixture


def test_one_beta_has_the_intervals_of_its_fisher_information():
    x = np.random.default_rng(0).beta(2, 30, 200)
    shapes = np.array(stats.beta.fit(x, floc=0, fscale=1)[:2])
    fisher = np.diag(special.polygamma(1, shapes)) - special.polygamma(1, shapes.sum())
    covariance = np.linalg.inv(200 * fisher)
    mixture = bj.Mixture(bj.Beta(), [1], [[shapes]], bounds=(0, 100))
    found, sides = bj.confidence_intervals(mixture, 100 * x), np.array([-Z, Z])

    assert_allclose(found.covariance[1:, 1:], covariance, 1e-4)
    slope = np.array([1, -1]) / shapes
    logits = np.log(shapes[0] / shapes[1]) + sides * np.sqrt(slope @ covariance @ slope)
    assert_allclose(np.ravel(found.means), 100 * special.expit(logits), 1e-5)
    sizes = shapes.sum() * np.exp(sides * np.sqrt(covariance.sum()) / shapes.sum())
    assert_allclose(np.ravel(found.concentrations), sizes, 1e-5)
    assert_array_equal(found.weights, [[1], [1]])
    assert found.masses is None
    assert found.thresholds[0].shape == (0,)
    with pytest.raises(ValueError, match="level"):
        bj.confidence_intervals(mixture, x, 95)


@pytest.mark.slow
def test_intervals_agree_with_the_bootstrap_and_under_jit(fitted):
    found = bj.confidence_intervals(fitted, X, columns=[0])
    refits = bj.bootstrap(KEY, fitted, X, 400)
    assert (refits.status == bj.Status.CONVERGED).all()
    assert (refits.stability > 0.9).all()
    for name, values in {
        "weights": refits.mixtures.weights,
        "params": refits.mixtures.params,
        "thresholds": jax.vmap(lambda each: bj.thresholds(each, column=0))(refits.mixtures),
    }.items():
        low, high = getattr(found, name)
        spread = np.quantile(values, [0.025, 0.975], axis=0)
        assert (abs(spread - np.array([low, high])) < 0.2 * np.array(high - low)).all(), name
    traced = jax.jit(lambda m: bj.confidence_intervals(m, X, columns=[0], clean=True))(fitted)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-6, 1e-12), traced, found)


@pytest.mark.slow
def test_means_beyond_the_limit_agree_with_the_whole_matrix(monkeypatch):
    rng = np.random.default_rng(0)
    means = np.tile(rng.uniform(0.02, 0.9, 90), (2, 1))
    means[:, :4] = [[0.4], [0.58]]
    shapes = np.array([means, 1 - means]) * np.exp(rng.uniform(2, 5, 90)).clip(
        max=[12] * 4 + [99] * 86
    )
    x = rng.beta(*shapes[:, rng.integers(2, size=1000)]).clip(1e-12)
    start = bj.Mixture(bj.Beta(), [0.5, 0.5], shapes.transpose(1, 2, 0))
    mixture = bj.fit(KEY, x, 2, init=start).mixture
    exact = bj.confidence_intervals(mixture, x)
    monkeypatch.setattr(intervals, "MAX_PARAMETERS", 100)
    found = bj.confidence_intervals(mixture, x)
    assert found.params is None
    assert_allclose(np.subtract(*found.weights), np.subtract(*exact.weights), 0.03)
    assert_allclose(np.subtract(*found.means), np.subtract(*exact.means), 0.06)

    # Two copies of the best single component are a saddle, where no interval means anything.
    single = np.array([stats.beta.fit(column, floc=0, fscale=1)[:2] for column in x.T])
    saddle = mixture.replace(params=np.stack([single, single]))
    assert np.isnan(bj.confidence_intervals(saddle, x).means).all()


@pytest.mark.slow
def test_the_parametric_bootstrap_has_the_spread_of_the_standard_errors(fitted):
    refits = bj.bootstrap(KEY, fitted, X, 200, parametric=True).mixtures
    errors = bj.standard_errors(fitted, X)
    assert_allclose(refits.params.std(axis=0), errors.params, 0.25)
    assert_allclose(refits.weights.mean(axis=0), fitted.weights, atol=0.005)


@pytest.mark.slow
def test_frequencies_are_resampled_as_rows_and_keep_their_cells():
    values, counts = np.unique(draw(ROUNDED, 3000).round(1), return_counts=True)
    model = bj.BetaMixture(1, point_masses=False, random_state=0)
    model.fit(values[:, None], sample_weight=counts)
    refits = model.bootstrap(values[:, None], 300).mixtures
    assert_allclose(refits.cells.step, 0.1)
    assert_allclose(refits.params.std(axis=0), model.standard_errors(values[:, None]).params, 0.25)
    assert "95% interval" in model.summary(values[:, None])


@pytest.mark.slow
def test_a_point_mass_has_the_interval_of_a_proportion():
    x = np.r_[np.zeros(200), np.random.default_rng(0).beta(9, 5, 800)]
    mixture = bj.fit(KEY, x, 1).mixture
    found = bj.confidence_intervals(mixture, x)
    wilson = stats.binomtest(200, 1000).proportion_ci(method="wilson")
    assert_allclose(np.max(found.masses, axis=-1).ravel(), wilson, atol=0.001)
    assert_allclose(np.ravel(found.means), stats.norm.interval(0.95, x.mean(), stats.sem(x)), 0.005)


@pytest.mark.slow
def test_equal_relative_weights_are_resampled_as_no_weights():
    x = np.random.default_rng(0).beta(5, 8, 3000).round(1)
    mixture = bj.fit(KEY, x, 1).mixture
    plain, weighted = (
        bj.bootstrap(KEY, mixture, x, 20, sample_weight=weights).mixtures.params
        for weights in (None, np.full(3000, 1 / 3000))
    )
    assert_allclose(weighted, plain)


@pytest.mark.slow
def test_a_mean_without_values_has_no_interval():
    rng = np.random.default_rng(0)
    x = np.r_[rng.beta(5, 60, (500, 2)), rng.beta(60, 5, (500, 2))]
    x[:500, 1] = np.nan
    low, _ = bj.confidence_intervals(bj.fit(KEY, x, 2).mixture, x).means
    assert_array_equal(np.isnan(low), [[False, True], [False, False]])


@pytest.mark.slow
def test_intervals_cover_the_truth():
    shares = np.mean([covered(seed, "exact") for seed in range(300)], axis=0)[:4]
    assert_allclose(shares, 0.95, atol=0.03)


@pytest.mark.slow
def test_counts_get_the_states_of_their_shares():
    rng = np.random.default_rng(0)
    trials = rng.integers(20, 40, 200)
    successes = rng.binomial(trials, np.repeat([0.1, 0.8], 100))
    model = bj.BinomialMixture(2).fit(successes, trials=trials)
    assert_array_equal(model.states([3, 25, 0], trials=[29, 30, 0]), [[0], [1], [-1]])


def test_sharing_out_is_multinomial():
    weights = np.array([3, 0, 1, 40, 0.5, 7, 0])
    counts = jax.vmap(lambda key: share_out(key, 90.0, weights))(jax.random.split(KEY, 4000))
    truth = stats.multinomial(90, weights / weights.sum())
    assert (counts.sum(axis=1) == 90).all()
    assert not counts[:, weights == 0].any()
    assert_allclose(counts.mean(axis=0), truth.mean(), atol=0.15)
    assert_allclose(np.cov(counts.T), truth.cov(), 0.1, 0.15)


def drawn_like(mixture, x):
    mixture = mixture.replace(cells=bj.find_cells(x, family=mixture.family)._replace(piles=None))
    inputs = inputs_for_draws(KEY, mixture, x, 2, FitOptions())
    return np.asarray(jax.jit(draw_like)(KEY, mixture, inputs.batch.x, inputs.encoding.flags))[
        : len(x)
    ]


@pytest.mark.slow
def test_draws_are_recorded_as_the_data_was():
    x = np.c_[X[:, 0].round(1), (np.floor(20 * X[:, 1]) + 0.5) / 20]
    x[::7, 0] = np.nan
    drawn = drawn_like(THREE, x)
    assert_array_equal(np.isnan(drawn), np.isnan(x))
    for steps in 10 * drawn[1::7, 0], 20 * drawn[:, 1] - 0.5:
        assert_allclose(steps, steps.round(), atol=1e-9)
    assert_allclose(np.nanmean(drawn, axis=0), np.nanmean(x, axis=0), atol=0.04)

    rng = np.random.default_rng(0)
    drawn = drawn_like(SIMPLEX, rng.multinomial(10, draw(SIMPLEX, 1000)) / 10)
    assert_allclose(drawn.sum(axis=1), 1)
    assert_allclose(drawn, drawn.round(1))

    family = bj.Product(kind=(bj.Categorical(), [0]), reads=(bj.BetaBinomial(), [1, 2]))
    both = bj.Mixture(family, [1], {"kind": [[[0.2, 0.8]]], "reads": [[[2, 6]]]})
    x = rng.integers([2, 9, 30], size=(1000, 3)).astype(float)
    drawn = drawn_like(both, x)
    assert_array_equal(drawn[:, 1:].sum(axis=1), x[:, 1:].sum(axis=1))
    assert_allclose(drawn.mean(axis=0) / [1, *[x[:, 1:].sum() / 1000] * 2], [0.8, 0.25, 0.75], 0.1)


def test_what_cannot_be_drawn_is_refused():
    for options, message in [
        ({"labels": np.zeros(1000, int)}, "labels"),
        ({"sample_weight": np.full(1000, 0.5)}, "whole rows"),
        ({"sample_weight": np.full(1000, 1e9)}, "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            bj.bootstrap(KEY, THREE, X, 10, parametric=True, **options)


@pytest.mark.slow
def test_p_values_are_uniform_under_the_null_and_small_otherwise():
    rng = np.random.default_rng(0)
    tests = [
        bj.likelihood_ratio_test(jax.random.key(i), rng.beta(3, 7, 200), 1, n=9) for i in range(60)
    ]
    counts = np.histogram([test.p_value - 0.05 for test in tests], np.linspace(0, 1, 6))[0]
    assert stats.chisquare(counts).pvalue > 0.01

    x = np.r_[rng.beta(3, 12, 100), rng.beta(12, 5, 100)]
    test = bj.likelihood_ratio_test(KEY, x, 1, n=39)
    gain = bj.fit(KEY, x, 2).log_likelihood - bj.fit(KEY, x, 1).log_likelihood
    assert_allclose([test.statistic, test.p_value], [2 * gain, 1 / 40], 1e-3)
    method = bj.BetaMixture(1).fit(x[:, None]).likelihood_ratio_test(x[:, None], 39)
    assert_allclose(method.statistic, test.statistic, 1e-3)


@pytest.mark.slow
def test_a_table_gets_intervals_by_name():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.gamma(9, 10, 300), "kind": rng.choice(list("abc"), 300)})
    model = bj.TableMixture(1, "none").fit(frame)
    found = model.confidence_intervals(frame, columns=["kind", "size"])
    assert np.isnan(found.means[0][0, 0])
    assert_allclose(
        np.ravel(found.means)[1::2],
        stats.norm.interval(0.95, frame["size"].mean(), stats.sem(frame["size"])),
        0.005,
    )
    count = (frame.kind == "a").sum()
    ends = [end["categorical"][0, 0, 0] for end in found.params]
    assert_allclose(ends, stats.binomtest(count, 300).proportion_ci(method="wilson"), atol=0.003)
    assert "95% interval" in model.summary(frame)
    assert_array_equal(model.states(frame), np.tile([0, -1], (300, 1)))
