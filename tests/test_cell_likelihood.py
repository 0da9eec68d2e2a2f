"""A rounded `Beta` value counts with the probability of its cell, against SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import betajax as bj
from betajax.cells.levels import MAX_LEVELS, NO_LEVEL, find_levels, level_codes
from betajax.cells.repeats import merge_repeats
from betajax.data.batch import Batch
from betajax.families.core.cell_integral import log_mean_ratio
from tests.helpers import KEY, assert_recovers, draw

NARROW = bj.Mixture(bj.Beta(), [0.4, 0.6], [[[300, 500], [2, 5]], [[3, 2], [30, 12]]])


def to_grid(x, n_steps):
    return (x * n_steps).round() / n_steps


def masses(low, high, a, b):
    """Each interval's probability, from the tail that keeps its digits."""
    lower = stats.beta.cdf(high, a, b) - stats.beta.cdf(low, a, b)
    upper = stats.beta.sf(low, a, b) - stats.beta.sf(high, a, b)
    return np.where(high < a / (a + b), lower, upper)


def joint(mixture, x, step):
    """The weights times the mean densities over the rows' cells, (N, K)."""
    low, high = ((x[:, None] + side * step / 2).clip(0, 1) for side in (-1, 1))
    a, b = np.moveaxis(np.asarray(mixture.params), -1, 0)
    return np.asarray(mixture.weights) * np.nanprod(masses(low, high, a, b) / (high - low), axis=2)


def interval_fit(low, high, counts):
    def loss(logs):
        return -counts @ np.log(masses(low, high, *np.exp(logs)))

    options = {"xatol": 1e-8, "fatol": 1e-9}
    return np.exp(optimize.minimize(loss, [1, 1], method="Nelder-Mead", options=options).x)


def test_the_integral_holds_for_components_of_any_width():
    rng, n = np.random.default_rng(0), 20_000
    n_steps = rng.choice([4, 6, 10, 100, 255, 1000], n)
    x, half = rng.integers(1, n_steps) / n_steps, 0.5 / n_steps
    means = np.where(rng.random(n) < 0.7, x + 1.5 * half * rng.normal(size=n), rng.random(n))
    a, b = np.array([means, 1 - means]).clip(1e-4) * 10 ** rng.uniform(-2, 8, n)
    expected = masses(x - half, x + half, a, b) / (2 * half)
    known = expected > 1e-200
    found = jax.jit(log_mean_ratio)(a, b, x, half) + stats.beta.logpdf(x, a, b)
    assert_allclose(found[known], np.log(expected[known]), atol=2e-6)
    for dtype, scale in (np.float64, 1e7), (np.float32, 1e-2):
        arguments = (v.astype(dtype) for v in (scale * a, scale * b, x, half))
        assert np.isfinite(jax.jit(log_mean_ratio)(*arguments)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "n_steps"), [((8, 8), 4), ((20, 10), 4), ((0.6, 2), 6), ((900, 300), 100)]
)
def test_one_component_is_the_maximum_of_the_interval_likelihood(shapes, n_steps):
    x = to_grid(np.random.default_rng(0).beta(*shapes, 2000), n_steps)
    values, counts = np.unique(x, return_counts=True)
    low, high = ((values + side / 2 / n_steps).clip(0, 1) for side in (-1, 1))
    model = bj.BetaMixture("auto", random_state=0).fit(x[:, None])
    assert model.n_components_ == 1
    assert_allclose(model.shapes_[0, 0], interval_fit(low, high, counts), rtol=2e-3)
    assert model.score(x[:, None]) == pytest.approx(model.lower_bound_)
    assert model.log_likelihood_ == pytest.approx(model.log_likelihood_history_[-1])
    assert model.aic(x[:, None]) == pytest.approx(4 - 2 * model.log_likelihood_history_[-1])


@pytest.mark.slow
@pytest.mark.parametrize(("shapes", "n_bins"), [((5, 3), 10), ((5, 3), 5), ((0.2, 0.7), 8)])
def test_a_histogram_is_given_by_its_midpoints(shapes, n_bins):
    ends = np.linspace(0, 1, n_bins + 1)
    counts = (5000 * np.diff(stats.beta.cdf(ends, *shapes))).round()
    found = bj.fit(KEY, (ends[1:] + ends[:-1]) / 2, 1, sample_weight=counts).mixture.params[0, 0]
    assert_allclose(found, interval_fit(ends[:-1], ends[1:], counts), rtol=1e-3)
    assert_allclose(found, shapes, rtol=0.01)


@pytest.mark.slow
def test_every_way_to_fit_reaches_the_same_maximum():
    x = to_grid(draw(NARROW, 5000), np.array([10, 50]))
    x[::9, 1] = np.nan
    result = bj.fit(KEY, x, 2, tol=1e-8)
    step = np.array([0.1, 0.02])
    assert_allclose(result.mixture.cells.step, step)
    cells = result.mixture.cells._replace(width=step[:, None] / np.full(2, 2.0))
    cells = cells._replace(reach=cells.width)
    options = {"n_components": 2, "tol": 1e-8, "cells": cells}
    fits = [
        bj.fit(KEY, x, **options),
        jax.jit(lambda x: bj.fit(KEY, x, **options))(x),
        bj.fit(KEY, bj.Chunks(np.split(x, 2)), **options),
    ]
    for fit in fits:
        reached = np.log(joint(fit.mixture, x, step).sum(axis=1)).sum()
        assert float(fit.history[fit.n_iter - 1]) == pytest.approx(reached, abs=1e-3)
        assert_recovers(fit.mixture, fits[0].mixture, shapes=1e-2, weights=1e-4)
    assert reached > np.log(joint(NARROW, x, step).sum(axis=1)).sum()


@pytest.mark.slow
def test_a_component_inside_one_cell_stays_finite_and_gains_nothing_more():
    x = np.r_[np.full(600, 0.3), to_grid(np.random.default_rng(0).beta(9, 3, 400), 10)]
    result = bj.fit(KEY, x, 2)
    assert result.status == bj.Status.CONVERGED
    narrower = result.mixture.replace(params=result.mixture.params * np.c_[[1e4, 1]][..., None])
    gain = bj.e_step(narrower, x).log_likelihood - bj.e_step(result.mixture, x).log_likelihood
    assert 0 <= gain < 0.05


@pytest.mark.slow
def test_predictions_use_the_cells_of_narrow_components():
    x = to_grid(draw(NARROW, 2000), 8)
    mixture = NARROW.replace(cells=bj.find_cells(x))
    # The first component lies between two levels, where the densities at both are far too low.
    mixture = mixture.replace(params=np.array([[[700, 900], [2, 5]], [[3, 2], [30, 12]]], float))
    off_grid = np.random.default_rng(0).uniform(0.13, 0.87, x.shape)
    for rows in x, off_grid:
        expected = joint(mixture, rows, 1 / 8)
        expected /= expected.sum(axis=1, keepdims=True)
        for ask in bj.responsibilities, jax.jit(bj.responsibilities):
            assert_allclose(ask(mixture, rows), expected, atol=1e-6)
    counts = bj.responsibilities(mixture, x).sum(axis=0)
    assert_allclose(bj.e_step(mixture, x).counts, counts)


@pytest.mark.slow
def test_a_classifier_compares_the_probabilities_of_cells():
    rng = np.random.default_rng(0)
    x = to_grid(np.r_[rng.beta(700, 900, 500), rng.beta(2, 2, 500)], 8)[:, None]
    model = bj.MixtureClassifier(bj.BetaMixture(random_state=0)).fit(x, np.arange(1000) >= 500)
    expected = np.hstack([joint(each.mixture_, x, 1 / 8) for each in model.estimators_])
    assert_allclose(model.predict_proba(x), expected / expected.sum(axis=1)[:, None], atol=1e-6)


@pytest.mark.slow
def test_standard_errors_allow_for_what_rounding_hides():
    x = to_grid(np.random.default_rng(0).beta(8, 8, 2000), 4)[:, None]
    mixture = bj.fit(KEY, x, 1, tol=1e-9).mixture

    def at(shift):
        return np.log(
            joint(mixture.replace(params=np.asarray(mixture.params) + shift), x, 0.25)
        ).sum()

    moves = 1e-3 * np.eye(2)
    hessian = [[at(u + v) - at(u - v) - at(v - u) + at(-u - v) for u in moves] for v in moves]
    expected = np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / 4e-6)))
    assert_allclose(bj.standard_errors(mixture, x).params[0, 0], expected, rtol=1e-3)


@pytest.mark.slow
def test_derivatives_in_rounded_values_match_finite_differences():
    x = to_grid(np.random.default_rng(0).beta(8, 8, (200, 1)), 4).clip(0.25, 0.75)
    cells = bj.find_cells(x)

    def summaries(stretch):
        fit = bj.fit(KEY, x * stretch, 1, cells=cells, tol=1e-12)
        return fit.mixture.params[0, 0, 0], fit.log_likelihood

    with_slopes = jax.jit(lambda stretch: jax.jvp(summaries, (stretch,), (1.0,)))
    above, below = (np.array(with_slopes(1 + move)[0]) for move in (1e-4, -1e-4))
    assert_allclose(with_slopes(1.0)[1], (above - below) / 2e-4, rtol=1e-4)


def test_values_a_rounding_error_apart_share_a_level():
    x = (np.random.default_rng(0).binomial(10, 0.6, (5000, 10)) / 10).mean(axis=1, keepdims=True)
    levels = find_levels(x, None, bj.find_cells(x))
    assert (levels < NO_LEVEL).sum() == len(np.unique(x.round(9))) < len(np.unique(x))
    assert_allclose(levels.take(jax.jit(level_codes)(x.T, levels)), x.T)


def test_only_the_commonest_of_many_levels_are_kept():
    common = np.arange(1, 11) / 20
    x = np.r_[np.random.default_rng(0).random(2 * MAX_LEVELS), common, common, 0, 1, np.nan][
        :, None
    ]
    cells = bj.find_cells(x, resolution=1e-3)
    for find in find_levels, jax.jit(find_levels):
        levels = np.asarray(find(x, None, cells))
        assert_array_equal(levels[levels < NO_LEVEL], common)


@given(st.integers(0, 2**16), st.integers(1, 3), st.integers(2, 6), st.booleans())
def test_merging_keeps_the_weight_of_every_distinct_row(seed, d, n_steps, weighted):
    rng = np.random.default_rng(seed)
    x = to_grid(rng.random((3000, d)), n_steps)
    x[rng.random(x.shape) < 0.1], x[rng.integers(3000, size=2), 0] = np.nan, rng.random(2)
    weights = rng.integers(4, size=3000).astype(float) if weighted else None
    merged = merge_repeats(Batch(x, weights), bj.find_cells(x, resolution=1 / n_steps))
    assert len(merged.x) <= 1500

    def totals(x, weights):
        frame = pd.DataFrame(np.nan_to_num(x, nan=-1)).assign(weight=weights)
        return frame[frame.weight > 0].groupby(list(range(d))).weight.sum().to_dict()

    assert totals(merged.x, merged.weights) == totals(x, 1.0 if weights is None else weights)


@pytest.mark.slow
def test_the_summary_says_how_each_column_was_recorded():
    rng = np.random.default_rng(0)
    score = np.r_[[1] * 3, [5] * 7, [np.nan] * 2, rng.integers(2, 5, 48)]
    frame = pd.DataFrame({"score": score, "share": rng.beta(3, 3, 60), "flag": 0.5})
    model = bj.BetaMixture(bounds=[(1, 5), (0, 1), (0, 1)]).fit(frame)
    assert model.summary(frame).splitlines()[-3:] == [
        "Recorded values",
        "  score: step 1, 3 at lower bound, 7 at upper bound, 2 missing",
        "  flag: left out as constant or nearly empty",
    ]
    assert "  score: step 1\n" in model.summary()


@pytest.mark.slow
def test_a_missing_pair_of_counts_is_left_out():
    rng = np.random.default_rng(0)
    successes = rng.binomial(20, rng.beta(3, 5, (60, 2))).astype(float)
    trials = np.full((60, 2), 20.0)
    successes[:5, 0], trials[5:9, 1] = np.nan, np.nan
    model = bj.BetaBinomialMixture().fit(successes, trials=trials)
    expected = np.nansum(stats.betabinom.logpmf(successes, trials, *model.shapes_[0].T), axis=1)
    assert_allclose(model.score_samples(successes, trials=trials), expected)
    assert model.log_likelihood_ == pytest.approx(expected.sum())
    assert "x1: 4 missing" in model.summary(successes, trials=trials)
