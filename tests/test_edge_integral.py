import jax
import mpmath
import numpy as np
import pytest
from scipy import special

from betajax.families.core.edge_integral import log_edge_integral


def random_cells(n, largest):
    """Shapes of all sizes, with half of the cells ending near the mean."""
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(np.log(1e-6), np.log(largest), (2, n)))
    near_mean = (a + 1) / (a + b + 2) * np.exp(2 * rng.normal(size=n) / np.sqrt(a + 1))
    widths = np.where(np.arange(n) % 2, near_mean, 10 ** -rng.exponential(4, n))
    return a, b, widths.clip(max=0.5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-5)])
def test_values_match_scipy(dtype, tolerance):
    a, b, widths = (v.astype(dtype).astype(float) for v in random_cells(20_000, 1e5))
    shares = special.betainc(a, b, widths)
    known = (shares > 1e-290) & (widths > 1e-37)
    a, b, widths = a[known], b[known], widths[known]
    expected = np.log(shares[known]) + special.betaln(a, b)
    found = jax.jit(log_edge_integral)(*(v.astype(dtype) for v in (a, b, widths)))
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_extreme_shapes_give_finite_values_and_mean_logarithms_in_the_cell(dtype):
    a, b, widths = (v.astype(dtype) for v in random_cells(20_000, 1e15))
    widths = np.where(np.arange(len(a)) % 7, widths, 0).clip(2 * np.finfo(dtype).tiny)
    value, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_edge_integral, (0, 1))))(a, b, widths)
    assert np.isfinite([value, *slopes]).all()
    assert (np.asarray(slopes[0]) <= np.log(widths) * (1 - 1e-5)).all()
    assert (np.asarray(slopes[1]) <= 0).all()


def test_two_derivatives_match_mpmath():
    cells = random_cells(16, 300)
    first = jax.jit(jax.vmap(jax.grad(log_edge_integral, (0, 1))))(*cells)
    second = jax.jit(jax.vmap(jax.hessian(log_edge_integral, (0, 1))))(*cells)
    found = {(1, 0): first[0], (0, 1): first[1], (2, 0): second[0][0], (1, 1): second[0][1]}
    with mpmath.workdps(30):
        for i, (a, b, width) in enumerate(zip(*cells, strict=True)):

            def exact(a, b, width=width):
                return mpmath.log(mpmath.betainc(a, b, 0, width))

            for orders, values in found.items():
                expected = float(mpmath.diff(exact, (a, b), orders))
                assert float(values[i]) == pytest.approx(expected, rel=1e-6, abs=1e-8)
