"""Sums, products and proportions."""

import math

import jax.numpy as jnp
from jax import Array

from betajax.tracing import AnyArray, namespace


def is_count(values: AnyArray) -> AnyArray:
    """Tell which values are finite whole numbers ≥ 0."""
    return (values == abs(values.round())) & (values < math.inf)


def totals(values: AnyArray) -> AnyArray:
    """Sum over the last axis. NumPy's `sum` is slow along a short one."""
    return namespace(values).einsum("...i->...", values)


def dot(left: AnyArray, right: AnyArray) -> Array:
    """Return the matrix product in full precision, where a GPU would keep ten bits of float32."""
    return jnp.matmul(left, right, precision="highest")


def normalise(counts: Array) -> Array:
    """Return the p that maximises Σ nᵢ·log pᵢ under Σ pᵢ = 1, over the last axis.

    With a Lagrange multiplier λ the optimum has nᵢ/pᵢ = λ for every i, so pᵢ = nᵢ/n.
    """
    return counts / jnp.sum(counts, axis=-1, keepdims=True)
