"""Standard errors from the observed information."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.precision import keeps_precision
from betajax.em.expectation import expect_rows
from betajax.em.information import fitted_coordinates, information_product
from betajax.em.inputs import ModelInputs, ModelOptions, validate_model
from betajax.mixture import Mixture
from betajax.mixture.coordinates import constrain, flat_coordinates
from betajax.mixture.slots import first_components
from betajax.runtime.arrays import where_leading
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree

MAX_PARAMETERS = 2_000
"""The information matrix costs one pass over the data for each parameter."""
_FLAT = 0.01
"""A direction with less information, or an error above 10 on the log scale, is not identified."""
_SADDLE = 1.0
"""More negative information than this shows that the mixture is not at a maximum."""


class StandardErrors(NamedTuple):
    """Standard errors, shaped like the `weights` and the `params` of the mixture."""

    weights: Array
    params: PyTree


def count_coordinates(mixture: Mixture) -> int:
    """Return the size of the mixture's information matrix."""
    parts = mixture.weights, mixture.params, mixture.masses
    return sum(leaf.size for leaf in jax.tree.leaves(parts))


@keeps_precision
def standard_errors(
    mixture: Mixture,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    fixed: Any = None,
    labels: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
) -> StandardErrors:
    """Return the standard errors of a fitted mixture's weights and parameters.

    They come from the inverse of the observed information, so they allow for the overlap between
    components. Parameters that are fixed, at a limit or of a constant column get 0. Those that the
    data cannot determine get NaN, and the others are not affected. If the mixture is not at a
    maximum, all are NaN. Under ``jax_debug_nans``, infinity stands in for NaN.

    Parameters
    ----------
    mixture : Mixture
        With at most 2,000 weights and parameters in all.
    x : array_like, shape (N, d) or (N,)
        The data that it was fitted to.
    sample_weight, weight_kind, fixed, labels, row_prior : optional
        As they were given to `fit`.
    weight_concentration_prior, shape_prior, clean : optional
        As they were given to `fit`.

    Returns
    -------
    StandardErrors
    """
    inputs = validate_model(mixture, x, ModelOptions.among(locals()), pad=True, spare_slots=True)
    if count_coordinates(mixture) > MAX_PARAMETERS:
        raise ValueError(
            f"The mixture has {count_coordinates(mixture):,} parameters, and standard errors are "
            f"limited to {MAX_PARAMETERS:,}. Use fewer columns, or a bootstrap with vmap(fit)."
        )
    # A check for NaN would take an undetermined error for a fault.
    unknown = np.array(np.inf if jax.config.jax_debug_nans else np.nan, inputs.unit.dtype)
    k, constraints = mixture.n_components, inputs.constraints
    if inputs.mixture.n_components == k:
        return _standard_errors(inputs, unknown)
    spare = np.arange(inputs.mixture.n_components) >= k
    errors = _standard_errors(
        inputs._replace(constraints=constraints._replace(fixed=spare)), unknown
    )
    return first_components(errors, k)


@program
def _standard_errors(inputs: ModelInputs, unknown: Array) -> StandardErrors:
    return errors_of(lambda moved: StandardErrors(moved.weights, moved.params), inputs, unknown)


def errors_of[T](function: Callable[[Mixture], T], inputs: ModelInputs, unknown: AnyArray) -> T:
    """Return the standard errors of a `function` of the mixture, or `unknown` where it has none."""
    mixture, batch, flags, constraints, _ = inputs
    point, unravel = flat_coordinates(mixture)
    # Only missing values leave parameters unfitted, so other data is spared this pass.
    sums = expect_rows(mixture, batch, flags).sums if flags.missing else None
    mask = fitted_coordinates(mixture, constraints, sums)
    identity = jnp.eye(len(point), dtype=point.dtype)
    product = information_product(inputs, mask)

    def information_row(unit: Array) -> Array:
        return jax.lax.cond((mask & (unit > 0)).any(), product, lambda held: held, unit)

    moves, flat, at_maximum = _one_sigma_moves(jax.lax.map(information_row, identity))
    if flags.missing:
        unfitted = fitted_coordinates(mixture, constraints) & ~mask
        moves = jnp.vstack([jnp.where(mask[None], moves, 0), unfitted.astype(point.dtype)])
        flat, mask = jnp.append(flat, True), mask | unfitted

    def parameters(point: Array) -> T:
        return function(constrain(mixture, unravel(point)))

    def error(effects: Array) -> Array:
        loose, firm = (where_leading(part, effects**2, 0).sum(axis=0) for part in (flat, ~flat))
        return jnp.where(at_maximum & (loose <= firm), jnp.sqrt(firm), unknown)

    moves = jnp.where(mask[None], moves, 0)
    return jax.tree.map(error, jax.vmap(lambda m: jax.jvp(parameters, (point,), (m,))[1])(moves))


def _one_sigma_moves(information: Array) -> tuple[Array, Array, Array]:
    """Return independent moves of one standard error as rows, and which lie in flat directions.

    Also tell whether the information is that of a maximum.
    """
    # With a unit diagonal, rounding error is the same in all directions, however well determined.
    scales = jax.lax.rsqrt(jnp.maximum(jnp.abs(jnp.diag(information)), _FLAT))
    curvatures, axes = jnp.linalg.eigh(scales[:, None] * information * scales[None])
    moves = axes.T * scales[None]
    lengths = (moves**2).sum(axis=1)
    noise = 100 * float(np.finfo(information.dtype).eps)
    least = jnp.maximum(_FLAT * lengths, noise)
    at_maximum = (curvatures > -jnp.maximum(_SADDLE * lengths, 10 * noise)).all()
    return (
        moves * jax.lax.rsqrt(jnp.maximum(curvatures, least))[:, None],
        curvatures < least,
        at_maximum,
    )
