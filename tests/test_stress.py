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
from betajax.families.counts import CountFamily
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
    chosen = weights[rng.integers(3)] * (np.arange(ROWS) < n)
    return x.astype(dtype), chosen.astype(dtype).astype(float)


def weight_of_one_row(weights):
    return 1 if (weights == weights.round()).all() else (weights**2).sum() / weights.sum()


def assert_degenerate_only_if_it_shows(result, x, weights):
    """Judge the status from the parameters alone. Between the two thresholds either will do."""
    mixture = jax.tree.map(lambda leaf: np.asarray(leaf, float), result.mixture)
    family, k, varies = mixture.family, mixture.n_components, mixture.cells.varies
    fewest_rows = mixture.weights.min() * weights.sum() / weight_of_one_row(weights)
    margins = np.asarray(family.marginal_shapes(mixture.params))[:, varies]
    means = np.log(margins[..., 0] / margins[..., 1])
    pairs = np.tril_indices(k, -1)
    nearest_means, nearest_shapes = (
        abs(v[:, None] - v).reshape(k, k, -1).max(axis=-1, initial=0)[pairs].min()
        for v in (means, np.log(margins))
    )
    # Counts without overdispersion are no collapse.
    narrowest = 0 if isinstance(family, CountFamily) else margins.min(axis=-1).max(initial=0)
    limit = 5e5 if x.dtype == np.float32 else 2.5e10
    if result.status != bj.Status.DEGENERATE:
        assert fewest_rows > 0.02
        assert nearest_shapes > 1e-6 or family == bj.CopulaBeta()
        assert narrowest < 10 * limit
        return
    flat = family == bj.CopulaBeta() and np.linalg.eigvalsh(mixture.params[1]).min() < 1e-3
    # Any mixture on one column of zeros and ones is a single Bernoulli distribution.
    bernoulli = varies.sum() == 1 and not (x[weights > 0][:, varies] % 1 > 0).any()
    # A component of a row or two is degenerate if it gains no more than noise would.
    assert fewest_rows < 2.5 or nearest_means < 1 or narrowest > limit / 10 or flat or bernoulli


@pytest.mark.parametrize(("family", "dtype", "k", "d"), SHAPES)
@settings(max_examples=CASES)
@given(seed=st.integers(0, 2**31))
def test_every_outcome_is_finite_and_true(family, dtype, k, d, seed):
    x, weights = hard_data(family, dtype, d, seed)
    # Tracing the data gives all the cases one program, whatever kinds of value they hold.
    result, again = fit_and_score(x, weights.astype(dtype), family, k)
    if result.status == bj.Status.INVALID_INPUT:
        with pytest.raises(ValueError, match=r"^Row \d+|Every sample_weight is zero"):
            bj.fit(jax.random.key(0), x, k, family=family, sample_weight=weights)
        return
    assert is_finite(result)
    assert result.mixture.weights.sum() == pytest.approx(1, abs=1e-5)
    assert_degenerate_only_if_it_shows(result, x, weights)
    if result.status == bj.Status.CONVERGED:
        # One more EM step gains next to nothing, beyond rounding error.
        size = weights.sum() * (1 + np.nansum(x[weights > 0]) / (weights > 0).sum())
        largest = np.sort(result.mixture.params, axis=-1)[..., -2].max().clip(10)
        rounding = 100 * np.finfo(dtype).eps * size * largest
        assert float(again[1] - again[0]) < 0.05 * weight_of_one_row(weights) + rounding


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=CASES)
@given(seed=st.integers(0, 2**31))
@example(seed=130)  # It holds 1e-37.
def test_every_copula_outcome_is_finite(dtype, seed):
    x, weights = hard_data(bj.Beta(), dtype, 3, seed)
    assume(weights.any())
    result = fit_copula(x, weights.astype(dtype))
    finished = (result.mixture, result.log_likelihood, result.statistics)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(finished))
    assert_degenerate_only_if_it_shows(result, np.nan_to_num(x), weights)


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
