"""Rough Dirichlet shapes for a start, from the means and variances of the parts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.core.layouts import fitted_groups
from betajax.families.core.shapes import MAX_SHAPE
from betajax.runtime.arrays import where_leading
from betajax.runtime.tracing import PyTree


def borrow_moments(counts: Array, *sums: Array) -> PyTree:
    """Give the groups that are not fitted the `match_moments` arguments of all the rows."""
    own = fitted_groups(counts)
    return jax.tree.map(lambda part: where_leading(own, part, part[-1:]), (counts, *sums))


def match_moments(counts: Array, first: Array, second: Array) -> Array:
    """Return shapes, (K, G, P), from the weighted sums of the parts and of their squares.

    `counts` is (K + 1, G or 1), and the sums are (K + 1, G, P). The last entry covers all the
    rows; it steadies the sets that have only a few.
    """
    info = np.finfo(first.dtype)
    n = jnp.maximum(counts, info.eps)[..., None]
    mean = first / n
    variance = jnp.maximum(second / n - mean**2, 16 * info.eps * mean**2)
    shrinkage = 1 / (1 + n[:-1])
    variance = variance[:-1] + shrinkage**3 * variance[-1:]
    mean = mean[:-1] + shrinkage**2 * (mean[-1:] - mean[:-1])
    # A part near 1 has lost its variance to rounding; the other parts hold it.
    minor = mean < 0.75
    spread = jnp.where(minor, variance, 0).sum(axis=-1, keepdims=True)
    bernoulli = jnp.where(minor, mean * (1 - mean), 0).sum(axis=-1, keepdims=True)
    concentration = jnp.maximum(bernoulli / jnp.maximum(spread, info.tiny) - 1, 0.1)
    return jnp.clip(mean * concentration, 1e-3, MAX_SHAPE)
