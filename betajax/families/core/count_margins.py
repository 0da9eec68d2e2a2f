"""Tails and quantiles of a mixture of beta-binomial distributions on one column.

`weights` is (K,) and sums to 1, `shapes` is (K, 2), points are (N,), and the numbers of trials are
(N,) or (1,). The probabilities are summed, so the time grows with the number of trials.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.special.elementwise import forward_differentiated
from betajax.special.kernel import log_kernel
from betajax.special.precision import Place, Precise

_CHUNK, _SHARED_CHUNK = 32, 512


def _log_pmf(a: Array, b: Array, k: Array, n: Array) -> Array:
    """Return likelihood × prior / posterior at the posterior mean, where no large terms cancel."""
    a, b, k, rest = jnp.broadcast_arrays(a, b, k, n - k)
    x, y = (a + k) / (a + b + n), (b + rest) / (a + b + n)
    firsts, seconds = jnp.stack([k + 1, a, a + k]), jnp.stack([rest + 1, b, b + rest])
    likelihood, prior, posterior = log_kernel(*jnp.broadcast_arrays(firsts, seconds, x, y))
    return likelihood + prior - posterior - jnp.log(x * y * (n + 1))


@forward_differentiated
def _masses(a: Array, b: Array, k: Array, n: Array, depth: Array | None) -> Array:
    """Return the mass up to k and the mass above it, (2, K, N), for shapes (K, 1).

    With `depth`, (N,), the terms are in units of exp(depth), and count for at most one unit.
    """
    # If they can, the rows share their terms, and look up running sums of them.
    shared = len(n) == 1 and depth is None
    size = _SHARED_CHUNK if shared else _CHUNK
    trials = n[None, None]

    def add_chunk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, masses = state
        counts = (first + jnp.arange(size)).astype(a.dtype)[:, None, None]
        logs = _log_pmf(a, b, jnp.minimum(counts, trials), trials)
        if depth is not None:
            logs = jnp.minimum(logs - depth[None, None], 0)
        terms = jnp.where(counts <= trials, jnp.exp(logs), 0)
        if shared:
            padded = jnp.pad(terms[..., 0].T, ((0, 0), (1, 1)))
            below, above = (jax.lax.cumsum(padded, 1, reverse) for reverse in (False, True))
            taken = jnp.clip(jnp.floor(k) - first + 1, 0, size).astype(jnp.int32)
            sides = [below[:, taken], above[:, taken + 1]]
        else:
            reached = counts <= k[None, None]
            sides = [jnp.where(side, terms, 0).sum(axis=0) for side in (reached, ~reached)]
        return first + size, masses + jnp.stack(sides)

    last, start = n.max(initial=0), (jnp.array(0), jnp.zeros((2, len(a), len(k)), a.dtype))
    return jax.lax.while_loop(lambda state: state[0] <= last, add_chunk, start)[1]


def _tails(weights: Array, shapes: Array, k: Array, n: Array, depth: Array | None = None) -> Array:
    """Return P(X ≤ k) and P(X > k), (2, N). Only the first means anything where `depth` < 0."""
    masses = _masses(shapes[:, :1], shapes[:, 1:], *jax.lax.stop_gradient((k, n)), depth)
    masses = (weights[None, :, None] * masses).sum(axis=1)
    total = masses.sum(axis=0)
    return masses / (total if depth is None else jnp.where(depth < 0, 1, total))[None]


def count_tail(weights: Array, shapes: Array, point: Precise, n: Array, upper: bool) -> Array:
    """Return P(X ≤ k), or P(X > k) if `upper`, at any real point k."""
    k = point.head
    if point.rest is not None:
        k = jnp.where((k == jnp.floor(k)) & (point.rest < 0), k - 1, k)
    return jnp.where(jnp.isnan(k), jnp.nan, _tails(weights, shapes, k, n)[int(upper)])


def count_quantile(weights: Array, shapes: Array, probability: Place, n: Array) -> Array:
    """Return the least count k with P(X ≤ k) ≥ p, by bisection on the smaller tail."""
    weights, shapes, (p, q, depth), n = jax.lax.stop_gradient((weights, shapes, probability, n))
    # The slack keeps rounding error from moving the quantile of P(X ≤ k) up to k + 1. A
    # complement that p does not give shows that p was rounded in float64 only.
    eps = float(jnp.finfo(p.dtype).eps)
    rounding = jnp.where(q == 1 - p, eps, float(np.finfo(np.float64).eps))
    slack = 2 * rounding * p + 64 * eps * jnp.minimum(p, q)

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stride, least = state
        below, above = _tails(weights, shapes, least + stride - 1, n, depth)
        short = jnp.where(p <= 0.5, below < p - slack, above > q + slack)
        return jnp.floor(stride / 2), jnp.where(short, least + stride, least)

    stride = jnp.ldexp(jnp.ones((), p.dtype), jnp.frexp(n.max(initial=1))[1] - 1)
    least = jax.lax.while_loop(lambda state: state[0] >= 1, halve, (stride, jnp.zeros_like(p)))[1]
    valid = (p >= 0) & (q >= 0) & jnp.isfinite(weights.sum() + shapes.sum())
    return jnp.where(valid, jnp.where(q == 0, n, least), jnp.nan)
