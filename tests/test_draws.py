import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import betajax as bj
from betajax.families.core.draws import log_gamma, multinomial
from tests.helpers import KEY, THREE

N = 100_003
DTYPES = [np.float64, pytest.param(np.float32, marks=pytest.mark.slow)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_gamma_draws_follow_scipy(dtype):
    shapes = np.array([1e-4, 0.05, 0.7, 1, 1.5, 30, 1e5], dtype)
    logs = jax.jit(log_gamma)(KEY, np.tile(shapes, (N, 1)))
    assert logs.dtype == dtype
    for shape, column in zip(shapes.tolist(), np.asarray(logs, float).T, strict=True):
        assert stats.kstest(column, stats.loggamma(shape).cdf).pvalue > 1e-3
    ranks = stats.spearmanr(np.hstack([logs[1:], logs[:-1]])).statistic
    assert np.abs(np.tril(ranks, -1)).max() < 4 / N**0.5


@pytest.mark.slow
def test_gamma_draws_have_unbiased_derivatives():
    shapes = np.array([1e-3, 0.4, 1, 20])
    slopes = jax.jit(jax.grad(lambda a: log_gamma(KEY, jnp.tile(a, (N, 1))).sum() / N))(shapes)
    np.testing.assert_allclose(slopes, special.polygamma(1, shapes), rtol=0.015)


@pytest.mark.parametrize("dtype", DTYPES)
def test_binomial_draws_follow_scipy(dtype):
    cases = [(1, 0.3), (19, 0.5), (20, 0.5), (50, 0.97), (300, 0.8), (10**6, 2e-6), (10**6, 0.4)]
    n, p = np.array(cases, dtype).T
    chances = np.tile(np.c_[p, 1 - p], (N, 1, 1))
    counts = np.asarray(jax.jit(multinomial)(KEY, np.tile(n, (N, 1)), chances), float)
    assert (counts >= 0).all()
    assert (counts.sum(axis=-1) == n).all()
    jitter = np.random.default_rng(0).random(N)
    for case, k in zip(cases, counts[..., 0].T, strict=True):
        ranks = stats.binom.cdf(k - 1, *case) + jitter * stats.binom.pmf(k, *case)
        assert stats.kstest(ranks, "uniform").pvalue > 1e-3


@pytest.mark.slow
def test_impossible_classes_and_empty_totals_get_nothing():
    chances = np.array([[0, 1, 0, 0], [0, 0, 0, 1], [0.25] * 4])
    counts = jax.jit(multinomial)(KEY, np.array([500.0, 3, 0]), chances)
    assert counts.tolist() == [[0, 500, 0, 0], [0, 0, 0, 3], [0] * 4]


def test_blocks_of_a_sample_differ():
    x, _ = bj.sample(KEY, THREE, 20_000)
    assert len(np.unique(x)) == x.size


@pytest.mark.slow
def test_no_rows_can_be_drawn():
    x, labels = bj.sample(KEY, THREE, 0)
    assert (x.shape, labels.shape) == ((0, 2), (0,))


@pytest.mark.parametrize("total_count", [[1, 2], np.ones((3, 2))])
def test_misshapen_totals_are_refused(total_count):
    mixture = bj.Mixture(bj.DirichletMultinomial(), [1], [[1, 2]])
    with pytest.raises(ValueError, match=r"one for each of the 3 rows|or one per row"):
        bj.sample(KEY, mixture, 3, total_count=total_count)


@pytest.mark.slow
def test_invalid_traced_arguments_give_nan():
    mixture = bj.Mixture(bj.DirichletMultinomial(), [1], [[1, 2]])
    draw = jax.jit(lambda mixture, totals: bj.sample(KEY, mixture, 3, total_count=totals)[0])
    np.testing.assert_array_equal(draw(mixture, np.array([-5, 2.5, 4])).sum(1), [np.nan] * 2 + [4])
    assert np.isnan(draw(mixture.replace(weights=[np.nan]), np.ones(3))).all()
