"""Counts to proportions."""

import jax.numpy as jnp
from jax import Array

from betajax.tracing import AnyArray, namespace


def totals(values: AnyArray) -> AnyArray:
    """Sum over the last axis. NumPy's `sum` is slow along a short one."""
    return namespace(values).einsum("...i->...", values)


def normalise(counts: Array) -> Array:
    """Return the p that maximises Σ nᵢ·log pᵢ under Σ pᵢ = 1, over the last axis.

    With a Lagrange multiplier λ the optimum has nᵢ/pᵢ = λ for every i, so pᵢ = nᵢ/n.
    """
    return counts / jnp.sum(counts, axis=-1, keepdims=True)
