"""The Gaussian copula: its density, with censored scores too, and its correlation matrices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.copula.normal_scores import normal_tail
from betajax.families.core.marked_rows import on_marked_rows

ABSENT = 2
"""Marks a missing value among the sides of a row."""

_FEW_ROWS = 1152
_FEW_COLUMNS = 4


class Dependence(NamedTuple):
    """The inverse of each correlation matrix less the identity, (K, d, d), and log |R|, (K,)."""

    coupling: Array
    log_determinant: Array
    correlation: Array  # The matrices themselves, for rows that are integrated over their cells.

    @property
    def excess(self) -> Array:
        """How much the other columns add to each score's precision, (K, d)."""
        return jnp.diagonal(self.coupling, axis1=1, axis2=2)


def invert(correlation: Array) -> Dependence:
    """Invert correlation matrices, (K, d, d)."""
    root = jnp.linalg.cholesky(correlation)
    identity = jnp.broadcast_to(jnp.eye(root.shape[-1], dtype=root.dtype), root.shape)
    whitening = jax.scipy.linalg.solve_triangular(root, identity, lower=True)
    return Dependence(
        jnp.matmul(whitening.mT, whitening, precision="highest") - identity,
        2 * jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(axis=1),
        correlation,
    )


def couple(coupling: Array, scores: Array) -> Array:
    """Return minus the slope of the log copula in each score, (K, d, B)."""
    return jnp.matmul(coupling, scores, precision="highest")


@jax.custom_jvp
def _quadratic(coupling: Array, scores: Array) -> Array:
    return (scores * couple(coupling, scores)).sum(axis=1)


@_quadratic.defjvp
def _quadratic_jvp(primals: tuple[Array, Array], dots: tuple[Array, Array]) -> tuple[Array, Array]:
    """Use the symmetry, and spare few columns a thin product, which XLA computes slowly."""
    scores, coupled = primals[1], couple(*primals)
    if scores.shape[1] <= _FEW_COLUMNS:
        change = (dots[0][..., None] * scores[:, :, None] * scores[:, None]).sum(axis=(1, 2))
    else:
        change = (scores * couple(dots[0], scores)).sum(axis=1)
    return (scores * coupled).sum(axis=1), change + 2 * (coupled * dots[1]).sum(axis=1)


def log_copula(dependence: Dependence, scores: Array) -> Array:
    """Return the log-density of the copula, (K, B), at normal `scores`, (K, d, B)."""
    return -(_quadratic(dependence.coupling, scores) + dependence.log_determinant[:, None]) / 2


class Edges(NamedTuple):
    """The lower and the upper edge cell of each component and column, all (K, d, 2)."""

    depths: Array  # The score at the cell's end, with the sign that makes its probability Φ(depth).
    offsets: Array  # What a row in the cell adds to the log-density, besides log Φ.
    absence: Array  # (K, d): what a missing value adds instead.


def censored_log_copula(dependence: Dependence, edges: Edges, scores: Array, sides: Array) -> Array:
    """Return `log_copula`, (K, B), with the censored scores integrated over their edge cells.

    `sides`, (d, B), is −1 in the lower cell, 1 in the upper one, `ABSENT` for a missing value and 0
    elsewhere.
    """
    if sides.shape[1] <= _FEW_ROWS:
        return _integrate(dependence, edges, scores, sides)
    # Censored rows cost several times more, so a block without any must not pay for them.
    censored, plain = sides.any(axis=0), log_copula(dependence, scores)
    rows = scores, sides
    bound = on_marked_rows(lambda r: _integrate(dependence, edges, *r), censored, rows, plain)
    return jnp.where(censored[None], bound, plain)


def _integrate(dependence: Dependence, edges: Edges, scores: Array, sides: Array) -> Array:
    """Return a lower bound that is exact if a row's censored scores are one, or are independent.

    It is Jensen's, with each censored score following its normal distribution given the others,
    cut at its cell's end. There, the other censored scores stand at their means.
    """

    def by_side(pairs: Array) -> Array:
        return jnp.where(sides < 0, pairs[..., :1], pairs[..., 1:])

    censored, absent = sides[None] != 0, sides[None] == ABSENT
    sides = jnp.where(absent, 0, sides[None])
    scores = jnp.where(censored, sides * by_side(normal_tail(edges.depths)[1]), scores)
    precisions = 1 + dependence.excess[..., None]
    spreads = jax.lax.rsqrt(precisions)
    centres = scores - (scores + couple(dependence.coupling, scores)) / precisions
    log_masses, shifts = normal_tail((by_side(edges.depths) + sides * centres) / spreads)
    scores = jnp.where(censored, centres + sides * spreads * shifts, scores)
    in_cell = by_side(edges.offsets) + log_masses + shifts**2 / 2
    terms = jnp.where(absent, edges.absence[..., None], in_cell) + jnp.log(spreads) - scores**2 / 2
    return log_copula(dependence, scores) + jnp.where(censored, terms, 0).sum(axis=1)


def as_correlation(covariance: Array) -> Array:
    """Scale matrices, (..., d, d), to be exactly symmetric with ones on the diagonal."""
    scales = jax.lax.rsqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))[..., None]
    scaled = (covariance + covariance.mT) / 2 * (scales * scales.mT)
    return jnp.where(np.eye(covariance.shape[-1], dtype=bool), 1, scaled)


def unconstrain_correlation(correlation: Array) -> Array:
    """Return the Cholesky factor's entries below the diagonal, each over its row's diagonal."""
    root = jnp.linalg.cholesky(correlation)
    return (root / jnp.diag(root)[:, None])[np.tril_indices(len(root), -1)]


def constrain_correlation(free: Array, n_columns: int) -> Array:
    """Invert `unconstrain_correlation`."""
    root = jnp.eye(n_columns, dtype=free.dtype).at[np.tril_indices(n_columns, -1)].set(free)
    return as_correlation(jnp.matmul(root, root.T, precision="highest"))


def check_correlation(correlation: np.ndarray) -> None:
    """Raise `ValueError` unless the finite matrices are correlation matrices of full rank."""
    matrices = correlation[np.isfinite(correlation).all(axis=(-2, -1))].astype(float)
    diagonals = np.diagonal(matrices, axis1=1, axis2=2)
    if not (np.allclose(matrices, matrices.mT, atol=1e-5) and np.allclose(diagonals, 1)):
        raise ValueError("Each correlation matrix must be symmetric, with ones on its diagonal.")
    if (least := np.linalg.eigvalsh(matrices).min(initial=1)) <= 0:
        raise ValueError(
            f"Each correlation matrix must be positive definite; one has the eigenvalue {least:g}."
        )
