"""Whatever comes in, the outcome is finite parameters with a true status, or the clear error.

Set BETAJAX_STRESS_CASES for a longer run.
"""

import functools
import os

import jax
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import betajax as bj
from tests.helpers import is_finite

FAMILIES = [
    bj.Beta(),
    bj.MultivariateBeta(),
    bj.Dirichlet(),
    bj.DirichletMultinomial(),
    bj.BetaBinomial(),
]
# Each family, dtype, K and width is a compilation; the rows in use vary through their weights.
SHAPES = [
    pytest.param(family, dtype, k, d, id=f"{family}-{dtype.__name__}-{k}-{d}")
    for family in FAMILIES
    for dtype, k, d in [(np.float32, 3, 2), (np.float64, 4, 3)]
]
CASES = int(os.environ.get("BETAJAX_STRESS_CASES", 400)) // len(SHAPES)
ROWS = 256

pytestmark = pytest.mark.slow


def hard_data(family, dtype, d, seed):
    rng = np.random.default_rng(seed)
    n, k = int(rng.choice([1, 2, 5, 12, 40, 256, 256])), rng.integers(1, 5)
    paired = family in (bj.Beta(), bj.BetaBinomial())
    layout = (d, 2) if paired else (d + (family == bj.MultivariateBeta()),)
    low = rng.uniform(-1.7, 4)
    shapes = 10 ** rng.uniform(low, min(low + rng.uniform(0, 4), 5), (k, *layout))
    parts = rng.gamma(shapes[rng.choice(k, ROWS, p=rng.dirichlet(np.ones(k)))]) + 1e-300
    x = parts / parts.sum(axis=-1, keepdims=True)
    if family in (bj.DirichletMultinomial(), bj.BetaBinomial()):
        x = rng.multinomial(rng.integers(0, 10 ** rng.integers(1, 6), x.shape[:-1]), x).astype(
            float
        )
    elif family == bj.MultivariateBeta():
        x = parts[:, :-1] / (parts[:, :-1] + parts[:, -1:])
    elif paired:
        x = x[..., 0]
    if rng.random() < 0.5:
        x = x.round(rng.integers(0, 4))
    if family in (bj.Beta(), bj.MultivariateBeta()):
        x[rng.random(x.shape) < rng.choice([0, 0, 0.05, 0.5])] = rng.integers(2)
        if rng.random() < 0.15:
            x[:, 0] = rng.choice([0, 0.3, 1])
    if rng.random() < (0.5 if family == bj.Beta() else 0.03):
        x[rng.random(x.shape) < rng.choice([0.05, 0.6])] = np.nan
    weights = [np.ones(ROWS), rng.integers(0, 50, ROWS), rng.lognormal(rng.uniform(-9, 9), 2, ROWS)]
    return x.astype(dtype), weights[rng.integers(3)] * (np.arange(ROWS) < n)


@pytest.mark.parametrize(("family", "dtype", "k", "d"), SHAPES)
@settings(max_examples=CASES)
@given(seed=st.integers(0, 2**31))
def test_every_outcome_is_finite_and_true(family, dtype, k, d, seed):
    x, weights = hard_data(family, dtype, d, seed)
    # Tracing the data gives all the cases one program, whatever edges, ties and gaps they hold.
    result, again = fit_and_score(x, weights.astype(dtype), family, k)
    if result.status == bj.Status.INVALID_INPUT:
        with pytest.raises(ValueError, match=r"^Row \d+|Every sample_weight is zero"):
            bj.fit(jax.random.key(0), x, k, family=family, sample_weight=weights)
        return
    assert is_finite(result)
    assert result.mixture.weights.sum() == pytest.approx(1, abs=1e-5)
    assert (result.status == bj.Status.DEGENERATE) == result.unsound.any()
    if result.status == bj.Status.CONVERGED:
        # One more EM step gains next to nothing, beyond rounding error.
        size = weights.sum() * (1 + np.nansum(x[weights > 0]) / (weights > 0).sum())
        rounding = (
            100
            * np.finfo(dtype).eps
            * size
            * np.sort(result.mixture.params, axis=-1)[..., -2].max().clip(10)
        )
        assert again[1] - again[0] < 0.05 * min(1, weights[weights > 0].mean()) + rounding


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=CASES)
@given(seed=st.integers(0, 2**31))
@example(seed=130)  # It holds 1e-37.
def test_every_copula_outcome_is_finite(dtype, seed):
    x, weights = hard_data(bj.Beta(), dtype, 3, seed)
    assume(weights.any())
    result = fit_copula(np.nan_to_num(x), weights.astype(dtype))
    finished = (result.mixture, result.log_likelihood, result.statistics)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(finished))
    assert (result.status == bj.Status.DEGENERATE) == result.unsound.any()


@jax.jit
def fit_copula(x, weights):
    return bj.fit(jax.random.key(0), x, 2, family=bj.CopulaBeta(), sample_weight=weights)


@functools.partial(jax.jit, static_argnames="k")
def fit_and_score(x, weights, family, k):
    def step(mixture, _):
        mixture, info = bj.em_step(mixture, x, sample_weight=weights)
        return mixture, info.log_likelihood

    result = bj.fit(jax.random.key(0), x, k, family=family, sample_weight=weights)
    return result, jax.lax.scan(step, result.mixture, length=2)[1]
