import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from betajax.special import betaln, multibetaln
from betajax.special.gamma import (
    log_normaliser,
    log_rising,
    mean_logs,
    small_log_factorial,
    stirling_remainder,
)

both_dtypes = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def log_uniform(low, high, size, dtype=np.float64):
    return np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), size)).astype(dtype)


def exactly(function, *columns):
    with mp.workdps(100):
        rows = np.column_stack(columns).tolist()
        return np.array([float(function(*map(mp.mpf, row))) for row in rows])


def exact_betaln(*shapes):
    return sum(map(mp.loggamma, shapes)) - mp.loggamma(sum(shapes))


def scaled_error(value, truth):
    return np.max(np.abs(np.asarray(value) - truth) / np.maximum(1, np.abs(truth)))


def test_known_values():
    assert_allclose(betaln(3, 2e6), -42.832827535012088, rtol=1e-15)
    assert_allclose(jax.hessian(betaln)(2.0, 2.0), 13 / 36, rtol=1e-14)
    assert_allclose(betaln(1e-200, 1e200), 200 * np.log(10), rtol=1e-14)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-5)])
@pytest.mark.parametrize("parts", [2, 5])
def test_log_beta_matches_mpmath(parts, dtype, tolerance):
    alpha = log_uniform(1e-8, 1e10, (200, parts), dtype)
    value = betaln(*alpha.T) if parts == 2 else multibetaln(alpha)
    assert value.dtype == dtype
    assert scaled_error(value, exactly(exact_betaln, alpha)) < tolerance


def test_betaln_matches_boost(data_dir):
    paths = sorted((data_dir / "special_functions").glob("beta_*_data.csv"))
    rows = np.vstack([np.loadtxt(path, str, delimiter=",", skiprows=1) for path in paths])
    truth = np.array([float(mp.log(mp.mpf(str(cell)))) for cell in rows[:, 2]])
    assert scaled_error(betaln(*rows[:, :2].astype(float).T), truth) < 1e-13


@both_dtypes
def test_gradient_keeps_relative_accuracy_for_unequal_shapes(dtype):
    alpha = np.vstack([log_uniform(1e-8, 1e12, (60, 2)), [0.5, 1e12], [2, 2]]).astype(dtype)
    gradient = jax.grad(lambda alpha: multibetaln(alpha).sum())(alpha)
    for part, ordered in enumerate([alpha, alpha[:, ::-1]]):
        truth = exactly(lambda a, b: mp.digamma(a) - mp.digamma(a + b), ordered)
        assert_allclose(gradient[:, part], truth, rtol=10 * np.finfo(dtype).eps)


def test_hessian_matches_mpmath():
    alpha = log_uniform(1e-3, 1e6, (10, 2))
    hessian = jax.jit(jax.vmap(jax.hessian(multibetaln)))(alpha)
    diagonal = exactly(lambda a, b: mp.psi(1, a) - mp.psi(1, a + b), alpha)
    assert_allclose(hessian[:, 0, 0], diagonal, rtol=1e-11)
    assert_allclose(hessian[:, 1, 0], exactly(lambda a, b: -mp.psi(1, a + b), alpha), rtol=1e-11)


def test_absent_parts_drop_out():
    alpha = jnp.array([[2.0, 0, 3], [0, 4, 0], [0, 0, 0]])
    value, gradient = jax.jit(jax.vmap(jax.value_and_grad(log_normaliser)))(alpha)
    assert_allclose(value, [np.log(1 / 12), 0, 0], atol=1e-14)
    assert_allclose(gradient, [[-13 / 12, 0, -7 / 12], [0, 0, 0], [0, 0, 0]], rtol=1e-14)
    hessian = jax.jit(jax.vmap(jax.jacrev(mean_logs)))(alpha)
    assert np.isfinite(hessian).all()
    assert not hessian[0, 1].any()
    assert not hessian[0, :, 1].any()


def test_log_beta_outside_its_domain():
    value = betaln(np.array([0, -1, -0.5, np.nan, np.inf]), 2)
    assert_array_equal(value, [np.inf, np.nan, np.nan, np.nan, np.nan])
    with pytest.raises(ValueError, match="last axis"):
        multibetaln(2.0)
    with pytest.raises(TypeError, match="real"):
        betaln(1j, 2)


@both_dtypes
def test_log_rising_matches_mpmath(dtype):
    a, n = log_uniform(1e-12, 1e15, (2, 100), dtype)
    evaluate = jax.jit(jax.vmap(jax.value_and_grad(log_rising, (0, 1))))
    value, (by_a, by_n) = evaluate(a, n)
    eps = np.finfo(dtype).eps
    truth = exactly(lambda a, n: mp.loggamma(a + n) - mp.loggamma(a), a, n)
    assert_allclose(value, truth, rtol=50 * eps)
    assert_allclose(by_a, exactly(lambda a, n: mp.psi(0, a + n) - mp.psi(0, a), a, n), 10 * eps)
    assert scaled_error(by_n, exactly(lambda a, n: mp.psi(0, a + n), a, n)) < 20 * eps
    value, (by_a, _) = evaluate(a, 0 * n)
    assert not value.any()
    assert not by_a.any()


@both_dtypes
def test_stirling_remainder_matches_mpmath(dtype):
    a = np.concatenate([np.logspace(-30, 30, 31), np.linspace(0.5, 12, 24)]).astype(dtype)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(stirling_remainder)))(a)
    truth = exactly(lambda a: mp.log(mp.gamma(a) / mp.sqrt(2 * mp.pi / a) * (mp.e / a) ** a), a)
    true_slope = exactly(lambda a: mp.digamma(a) - mp.log(a) + 0.5 / a, a)
    assert scaled_error(value, truth) < 20 * np.finfo(dtype).eps
    assert scaled_error(slope, true_slope) < 20 * np.finfo(dtype).eps


def test_small_log_factorial_matches_mpmath():
    a = np.geomspace(1e-20, 0.25, 30)
    truth = exactly(lambda a: mp.loggamma(1 + a), a)
    assert_allclose(jax.jit(small_log_factorial)(a), truth, rtol=1e-15)


@given(st.floats(1e-6, 1e3), st.floats(1e-6, 1e3))
def test_betaln_splits_into_its_two_neighbours(a, b):
    assert scaled_error(np.logaddexp(betaln(a + 1, b), betaln(a, b + 1)), betaln(a, b)) < 1e-13
