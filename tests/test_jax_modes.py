"""JAX's 32-bit mode, its check for NaN, and the precision of its matrix products."""

import re

import jax
import numpy as np
import pytest
from scipy import stats

import betajax as bj
from experiments.benchmarks.problems import Design, random_problem
from tests.helpers import KEY, THREE, beta_log_prob, draw

X = draw(THREE, 1000)
FAMILIES = [
    bj.Beta(),
    bj.MultivariateBeta(),
    bj.CopulaBeta(),
    bj.Dirichlet(),
    bj.BetaBinomial(),
    bj.DirichletMultinomial(),
]


@pytest.mark.parametrize("shapes", [(0.03, 4), (4, 0.2)])
def test_float64_data_keeps_its_distance_to_the_bounds_in_32_bit_mode(shapes):
    x = np.random.default_rng(0).beta(*shapes, 300)
    x = x[(x > 0) & (x < 1 - 1e-15)]
    assert not ((np.float32(x) > 0) & (np.float32(x) < 1)).all()
    with jax.enable_x64(False):
        mixture = bj.fit(KEY, x, 1).mixture
        scores = np.asarray(bj.log_prob(mixture, x))
    found = np.asarray(mixture.params, float)[0, 0]
    assert scores.dtype == np.float32
    np.testing.assert_allclose(found, stats.beta.fit(x, floc=0, fscale=1)[:2], rtol=1e-4)
    np.testing.assert_allclose(scores, stats.beta.logpdf(x, *found), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_eager_calls_pass_the_check_for_nan():
    with jax.debug_nans(True):
        result = bj.fit(KEY, X, 3)
        scores, tails = bj.log_prob(result.mixture, X), bj.cdf(result.mixture, X)
        draws = bj.sample(KEY, result.mixture, 1000)[0]
    assert result.status == bj.Status.CONVERGED
    np.testing.assert_allclose(scores, beta_log_prob(result.mixture, X), atol=1e-10)
    assert stats.kstest(tails[:, 0], "uniform").pvalue > 0.01
    assert stats.ks_2samp(draws[:, 0], X[:, 0]).pvalue > 0.01


@pytest.mark.slow
def test_undetermined_errors_pass_the_check_for_nan():
    mixture = bj.Mixture(bj.BetaBinomial(), [1], [[[3, 1]]])
    with jax.debug_nans(True):
        errors = bj.standard_errors(mixture, [[1, 0]] * 30 + [[0, 1]] * 10)
        ends = jax.jit(bj.confidence_intervals)(mixture, np.array([[1.0, 0]] * 30 + [[0, 1]] * 10))
    assert np.isinf(errors.params).all()
    assert np.ravel(ends.concentrations).tolist() == [0, np.inf]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_sweeps_of_every_family_pass_the_check_for_nan(family):
    x = random_problem(0, Design(family, "overlapping", 300, 3, 2))[1]
    with jax.debug_nans(True):
        best = bj.select(KEY, x, [1, 2], family=family).best
    assert best.status == bj.Status.CONVERGED


@pytest.mark.slow
def test_a_gradient_through_a_fit_passes_the_check_for_nan():
    def likelihood(x):
        return bj.fit(KEY, x, 3, tol=1e-10).log_likelihood

    with jax.debug_nans(True):
        slopes = jax.grad(likelihood)(X)
    # At the optimum the parameters' own change has no effect.
    mixture = bj.fit(KEY, X, 3, tol=1e-10).mixture
    np.testing.assert_allclose(slopes, jax.grad(bj.log_likelihood, 1)(mixture, X), atol=1e-3)


def test_tails_of_many_float32_values_under_vmap():
    mixture = bj.Mixture(bj.Beta(), [0.3, 0.2, 0.5], THREE.params[:, :1])
    x = np.random.default_rng(0).random(6000, np.float32)
    with jax.enable_x64(False):
        found = jax.vmap(lambda x: bj.cdf(mixture, x))(x[None])
    expected = stats.beta.cdf(x[:, None], *mixture.params[:, 0].T) @ mixture.weights
    np.testing.assert_allclose(np.ravel(found), expected, atol=1e-5)


@pytest.mark.parametrize(
    "family",
    [FAMILIES[0], *(pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES[1:])],
    ids=str,
)
def test_matrix_products_ask_for_full_precision(family):
    """A GPU would otherwise round float32 factors to ten bits."""
    x = random_problem(0, Design(family, "overlapping", 300, 3, 2))[1]

    def work(x):
        mixture = bj.fit(KEY, x, 2, family=family).mixture
        return bj.criteria(mixture, x), bj.log_prob(mixture, x)

    products = re.findall(r".*dot_general.*", jax.jit(work).lower(np.float32(x)).as_text())
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []
