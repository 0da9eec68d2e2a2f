"""Standard errors from the observed information."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from betajax.cells import Traits
from betajax.coordinates import constrain, unconstrain
from betajax.families.base import Prior
from betajax.information import information_product, movable
from betajax.mixture import Mixture, take_in
from betajax.options import as_prior
from betajax.tracing import PyTree
from betajax.validation import Checked

MAX_PARAMETERS = 2_000
"""The information matrix costs one pass over the data for each parameter."""


class StandardErrors(NamedTuple):
    """Standard errors, shaped like the `weights` and the `params` of the mixture."""

    weights: Array
    params: PyTree


def count_coordinates(mixture: Mixture) -> int:
    """Return the size of the mixture's information matrix."""
    return sum(leaf.size for leaf in jax.tree.leaves((mixture.weights, mixture.params)))


def standard_errors(
    mixture: Mixture,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
) -> StandardErrors:
    """Return the standard errors of a fitted mixture's weights and parameters.

    They come from the inverse of the observed information, so they allow for the overlap between
    components. Parameters at a limit, and those of constant columns, get 0. If the mixture is not
    at a strict maximum, all are NaN.

    Parameters
    ----------
    mixture : Mixture
        With at most 2,000 weights and parameters in all.
    x : array_like, shape (N, d) or (N,)
        The data that it was fitted to.
    sample_weight, weight_concentration_prior, shape_prior, clean : optional
        As they were given to `fit`.

    Returns
    -------
    StandardErrors
    """
    mixture, data, traits = take_in(mixture, x, sample_weight, clean=clean, ties=True)
    if count_coordinates(mixture) > MAX_PARAMETERS:
        raise ValueError(
            f"The mixture has {count_coordinates(mixture):,} parameters, and standard errors are "
            f"limited to {MAX_PARAMETERS:,}. Use fewer columns, or a bootstrap with vmap(fit)."
        )
    prior = as_prior(weight_concentration_prior, shape_prior, data.x.dtype)
    return _standard_errors(mixture, data, traits, prior)


@jax.jit
def _standard_errors(
    mixture: Mixture, data: Checked, traits: Traits, prior: Prior
) -> StandardErrors:
    point, unravel = ravel_pytree(unconstrain(mixture))
    mask, identity = movable(mixture), jnp.eye(len(point), dtype=point.dtype)
    information = jax.lax.map(information_product(mixture, data, traits, prior, mask), identity)
    # With information L·Lᵀ, the rows of L⁻¹ are independent one-sigma moves.
    moves = jax.scipy.linalg.solve_triangular(
        jnp.linalg.cholesky(information), identity, lower=True
    )

    def parameters(point: Array) -> StandardErrors:
        moved = constrain(mixture, unravel(point))
        return StandardErrors(moved.weights, moved.params)

    effects = jax.vmap(lambda move: jax.jvp(parameters, (point,), (move * mask,))[1])(moves)
    return jax.tree.map(lambda effect: jnp.sqrt((effect**2).sum(axis=0)), effects)
