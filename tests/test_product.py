"""Products of families, and the copula with a shared correlation, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp

import betajax as bj
from tests.helpers import KEY

FAMILY = bj.Product(
    shares=(bj.Dirichlet(), [5, 1]),
    score=(bj.Beta(), [0]),
    kind=(bj.Categorical(), [4]),
    reads=(bj.BetaBinomial(), [2, 3]),
)
PARAMS = {
    "shares": np.array([[2.0, 6], [7, 2]]),
    "score": np.array([[[2.0, 9]], [[8, 3]]]),
    "kind": np.array([[[0.7, 0.2, 0.1]], [[0.1, 0.3, 0.6]]]),
    "reads": np.array([[[2.0, 5]], [[6, 2]]]),
}
BOUNDS = [(10, 30), *[(0, 1)] * 5]
TRUTH = bj.Mixture(FAMILY, [0.4, 0.6], PARAMS, bounds=BOUNDS)


def scipy_log_prob(weights, params, x):
    by_component = [
        stats.beta.logpdf(x[:, 5], *params["shares"][k])
        + stats.beta.logpdf(x[:, 0], *params["score"][k, 0], 10, 20)
        + np.log(params["kind"][k, 0, x[:, 4].astype(int)])
        + stats.betabinom.logpmf(x[:, 2], x[:, 2] + x[:, 3], *params["reads"][k, 0])
        for k in range(2)
    ]
    return logsumexp(by_component, axis=0, b=np.asarray(weights)[:, None])


@pytest.fixture(scope="module")
def table():
    return np.array(bj.sample(KEY, TRUTH, 1000, total_count=12)[0])


@pytest.mark.slow
def test_the_density_is_the_product_of_the_parts(table):
    expected = scipy_log_prob(TRUTH.weights, PARAMS, table)
    np.testing.assert_allclose(bj.log_prob(TRUTH, table), expected, atol=1e-9)
    np.testing.assert_allclose(jax.jit(bj.log_prob)(TRUTH, table), expected, atol=1e-9)


@pytest.mark.slow
def test_moments_and_tails_are_those_of_the_draws(table):
    values = [0, 1, 4, 5]
    np.testing.assert_allclose(np.array(bj.mean(TRUTH))[values], table.mean(0)[values], rtol=0.06)
    covariance = np.array(bj.covariance(TRUTH))[np.ix_(values, values)]
    np.testing.assert_allclose(covariance, np.cov(table[:, values].T), rtol=0.15)
    medians = bj.ppf(TRUTH, 0.5)
    assert (table[:, 0] < medians[0]).mean() == pytest.approx(0.5, abs=0.05)
    assert np.isnan(medians[4])


@pytest.mark.slow
def test_a_fit_is_a_maximum_with_true_errors(table):
    result = bj.fit(KEY, table, 2, family=FAMILY, bounds=BOUNDS)
    mixture = jax.tree.map(np.asarray, result.mixture)
    reached = scipy_log_prob(mixture.weights, mixture.params, table).sum()
    assert result.status == bj.Status.CONVERGED
    assert result.log_likelihood == pytest.approx(reached)
    assert 0 < reached - scipy_log_prob(TRUTH.weights, PARAMS, table).sum() < 25
    assert bj.criteria(mixture, table).aic == pytest.approx(2 * 17 - 2 * reached)
    errors = bj.standard_errors(mixture, table).params
    misses = jax.tree.map(lambda p, q, e: np.ravel(abs(p - q) / e), mixture.params, PARAMS, errors)
    assert 0.4 < np.concatenate([*misses.values()]).mean() < 1.5


def test_an_error_names_the_column_of_the_table():
    with pytest.raises(ValueError, match=r"Row 0, column 4 holds 0\.5, but a category"):
        bj.log_prob(TRUTH, [[15, 0.5, 3, 4, 0.5, 0.5]])
    with pytest.raises(ValueError, match=r"Row 0 sums to 1\.4,"):
        bj.log_prob(TRUTH, [[15, 0.9, 3, 4, 1, 0.5]])
    with pytest.raises(ValueError, match="describes 6"):
        bj.fit(KEY, np.zeros((5, 3)), 1, family=FAMILY)


@pytest.mark.parametrize(
    ("groups", "complaint"),
    [
        ({}, "exactly once"),
        ({"a": (bj.Beta(), [0, 1]), "b": (bj.Beta(), [1])}, "exactly once"),
        ({"a": (bj.Beta(), ["age"])}, "positions"),
        ({"a": (bj.Binomial(), [0])}, "successes and failures"),
        ({"a": bj.Beta()}, "a family and its columns"),
    ],
)
def test_bad_groups_are_refused(groups, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        bj.Product(**groups)


@pytest.mark.slow
def test_a_shared_correlation_is_the_maximum_that_scipy_finds():
    family = bj.CopulaBeta(0, correlation="shared")
    shapes = np.array([[[2.0, 9], [3, 3]], [[9, 3], [8, 2]]])
    params = bj.CopulaBeta.Params(shapes, [[[1, 0.9], [0.9, 1]]] * 2)
    x = np.array(bj.sample(KEY, bj.Mixture(family, [0.4, 0.6], params), 250)[0])

    def loss(free):
        (a, b), rho = np.exp(free[:8]).reshape(2, 2, 1, 2), np.tanh(free[8])
        z = stats.norm.ppf(stats.beta.cdf(x, a, b).clip(1e-300, 1 - 1e-16))
        copula = stats.multivariate_normal([0, 0], [[1, rho], [rho, 1]]).logpdf(z)
        each = copula + (stats.beta.logpdf(x, a, b) - stats.norm.logpdf(z)).sum(axis=2)
        return -logsumexp(each, axis=0, b=np.array([[free[9]], [1 - free[9]]])).sum()

    start = np.r_[np.log(np.moveaxis(shapes, 2, 0)).ravel(), 1.5, 0.4]
    best = optimize.minimize(loss, start, bounds=[(-3, 4)] * 9 + [(0.1, 0.9)])
    result = bj.fit(KEY, x, 2, family=family)
    assert result.status == bj.Status.CONVERGED
    assert result.log_likelihood == pytest.approx(-best.fun, abs=0.01)
    np.testing.assert_allclose(result.mixture.params.correlation[:, 0, 1], np.tanh(best.x[8]), 1e-3)
    assert bj.criteria(result.mixture, x).aic == pytest.approx(2 * 10 + 2 * best.fun, abs=0.03)


def test_a_shared_correlation_must_be_one_matrix():
    params = bj.CopulaBeta.Params(np.ones((2, 2, 2)), [np.eye(2), [[1, 0.5], [0.5, 1]]])
    with pytest.raises(ValueError, match="same matrix"):
        bj.Mixture(bj.CopulaBeta(correlation="shared"), [1, 1], params)
    with pytest.raises(ValueError, match='"full" or "shared"'):
        bj.CopulaBeta(correlation="tied")


@pytest.mark.slow
@pytest.mark.extended
def test_a_product_is_fitted_under_vmap_and_grad(table):
    family = bj.Product(score=(bj.Beta(), [0]), kind=(bj.Categorical(), [1]))
    x = table[:100, [5, 4]]
    cells = bj.find_cells(x, family=family)

    def share(weights):
        options = {"family": family, "cells": cells, "clean": True, "tol": 1e-10}
        mixture = bj.fit(
            KEY, x, 1, sample_weight=weights, weight_kind="frequency", **options
        ).mixture
        return mixture.params["kind"][0, 0, 0]

    weights, first = np.random.default_rng(0).uniform(0.5, 2, (2, 100)), x[:, 1] == 0
    shares, slopes = jax.jit(jax.vmap(jax.value_and_grad(share)))(weights)
    expected = weights @ first / weights.sum(axis=1)
    np.testing.assert_allclose(shares, expected, rtol=1e-6)
    expected = (first - expected[:, None]) / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(slopes, expected, rtol=1e-4)


@pytest.mark.slow
def test_a_point_mass_is_drawn_independently_of_the_other_groups():
    family = bj.Product(a=(bj.Beta(), [0]), b=(bj.Categorical(), [1]))
    plain = bj.Mixture(family, [1.0], {"a": [[[2, 3]]], "b": [[[0.5, 0.5]]]})
    cells = plain.cells._replace(piles=np.array([[[0, 0.01]], [[0, 0]]]))
    mixture = bj.Mixture(family, [1.0], plain.params, cells, masses=[[[0.5], [0]]])
    x = jax.vmap(lambda key: bj.sample(key, mixture, 1)[0][0])(jax.random.split(KEY, 2000))
    assert abs(np.corrcoef(x[:, 0] == 0, x[:, 1])[0, 1]) < 0.08


def test_a_column_of_categories_has_no_states_and_no_differences():
    mixture = bj.Mixture(bj.Product(a=(bj.Categorical(), [0])), [1.0], {"a": [[[0.3, 0.7]]]})
    assert bj.states(mixture, [0, 1]).tolist() == [-1, -1]
    with pytest.raises(ValueError, match="not of categories"):
        bj.difference_cdf(mixture, mixture, 0)


@pytest.mark.slow
@pytest.mark.parametrize("n_others", [0, 3000])
def test_a_rounded_row_is_scored_by_its_cell_whatever_rows_are_beside_it(n_others):
    step, rng = 1e-4, np.random.default_rng(0)
    shapes = np.array([[2.0, 2], [2e7, 3e7]])  # The second is 0.7 steps wide.
    kinds = np.array([[0.7, 0.3], [0.2, 0.8]])
    family = bj.Product(score=(bj.Beta(), [0]), kind=(bj.Categorical(), [1]))
    values = np.r_[0.4001, 0.4003, rng.uniform(0.5, 0.9, n_others).repeat(2)].round(4)
    x = np.c_[values, np.arange(len(values)) % 2]
    params = {"score": shapes[:, None], "kind": kinds[:, None]}
    mixture = bj.Mixture(family, [0.5, 0.5], params)
    mixture = mixture.replace(cells=mixture.cells._replace(step=np.array([step, 0])))
    upper, lower = (stats.beta.cdf(values[:2, None] + s, *shapes.T) for s in (step / 2, -step / 2))
    joint = (upper - lower) * kinds.T
    found = bj.responsibilities(mixture, x)[:2]
    np.testing.assert_allclose(found, joint / joint.sum(axis=1, keepdims=True), atol=1e-4)
