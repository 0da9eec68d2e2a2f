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
from betajax.runtime.tracing import AnyArray, PyTree, namespace

MAX_PARAMETERS = 2_000
"""The information matrix costs one pass over the data for each parameter."""
FLAT = 0.01
"""A direction with less information, or an error above 10 on the log scale, is not identified."""
SADDLE = 1.0
"""More negative information than this shows that the mixture is not at a maximum."""


class StandardErrors(NamedTuple):
    """Standard errors, shaped like the `weights` and the `params` of the mixture."""

    weights: Array
    params: PyTree


class Effects(NamedTuple):
    """What independent moves of the parameters, of one standard error each, do to some values."""

    changes: PyTree  # The values' changes, with the moves on the first axis.
    flat: AnyArray  # The moves along which the data says next to nothing.
    at_maximum: AnyArray

    def errors(self, unknown: AnyArray) -> PyTree:
        """Return the values' standard errors, or `unknown` where there is none."""
        xp = namespace(self)

        def error(changes: AnyArray) -> AnyArray:
            loose, firm = (
                where_leading(part, changes**2, 0).sum(axis=0) for part in (self.flat, ~self.flat)
            )
            return xp.where(self.at_maximum & (loose <= firm), xp.sqrt(firm), unknown)

        return jax.tree.map(error, self.changes)

    def covariance(self, unknown: AnyArray) -> AnyArray:
        """Return the flattened values' covariance matrix, `unknown` where one has no error."""
        xp, leaves = namespace(self), jax.tree.leaves(self.changes)
        changes = xp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])
        known = xp.isfinite(self._replace(changes=changes).errors(unknown))
        firm = where_leading(self.flat, 0, changes)
        with jax.default_matmul_precision("highest"):
            return xp.where(known[:, None] & known[None], firm.T @ firm, unknown)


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
    inputs = read_model(mixture, x, ModelOptions.among(locals()))
    if count_coordinates(mixture) > MAX_PARAMETERS:
        raise ValueError(
            f"The mixture has {count_coordinates(mixture):,} parameters, and standard errors are "
            f"limited to {MAX_PARAMETERS:,}. confidence_intervals still covers its weights and "
            "means, and bootstrap covers the rest."
        )
    errors, k = _standard_errors(inputs, no_error(inputs.unit.dtype)), mixture.n_components
    return errors if inputs.mixture.n_components == k else first_components(errors, k)


def no_error(dtype: np.dtype) -> np.ndarray:
    """Return what marks an undetermined error. A check for NaN would take NaN for a fault."""
    return np.array(np.inf if jax.config.jax_debug_nans else np.nan, dtype)


def read_model(mixture: Mixture, x: Any, options: ModelOptions) -> ModelInputs:
    """Check the arguments. Any spare components that share a program are held fixed."""
    inputs = validate_model(mixture, x, options, pad=True, spare_slots=True)
    spare = np.arange(inputs.mixture.n_components) >= mixture.n_components
    if not spare.any():
        return inputs
    return inputs._replace(constraints=inputs.constraints._replace(fixed=spare))


@program
def _standard_errors(inputs: ModelInputs, unknown: Array) -> StandardErrors:
    effects = effects_on(lambda moved: StandardErrors(moved.weights, moved.params), inputs)
    return effects.errors(unknown)


def effects_on(function: Callable[[Mixture], PyTree], inputs: ModelInputs) -> Effects:
    """Return how sampling error moves a `function` of the mixture, to first order."""
    mixture = inputs.mixture
    point, unravel = flat_coordinates(mixture)
    mask, unfitted = split_coordinates(inputs)
    identity = jnp.eye(len(point), dtype=point.dtype)
    product = information_product(inputs, mask)

    def information_row(unit: Array) -> Array:
        return jax.lax.cond((mask & (unit > 0)).any(), product, lambda held: held, unit)

    moves, flat, at_maximum = _one_sigma_moves(jax.lax.map(information_row, identity))
    moves = jnp.where(mask[None], moves, 0)
    if unfitted is not None:
        moves, flat = jnp.vstack([moves, unfitted]), jnp.append(flat, True)

    def change(move: Array) -> PyTree:
        return jax.jvp(lambda at: function(constrain(mixture, unravel(at))), (point,), (move,))[1]

    return Effects(jax.vmap(change)(moves), flat, at_maximum)


def split_coordinates(inputs: ModelInputs) -> tuple[Array, Array | None]:
    """Return a mask of the fitted coordinates, and a long move of any that lacked values."""
    mixture, batch, flags, constraints, _ = inputs
    free = fitted_coordinates(mixture, constraints)
    if not flags.missing:
        return free, None
    mask = fitted_coordinates(mixture, constraints, expect_rows(mixture, batch, flags).sums)
    # Equal steps in log a and log b would leave the mean where it is.
    steps = np.random.default_rng(0).uniform(1, 100, len(mask)).astype(mixture.weights.dtype)
    return mask, jnp.where(free & ~mask, steps, 0)


def _one_sigma_moves(information: Array) -> tuple[Array, Array, Array]:
    """Return independent moves of one standard error as rows, and which lie in flat directions.

    Also tell whether the information is that of a maximum.
    """
    # With a unit diagonal, rounding error is the same in all directions, however well determined.
    scales = jax.lax.rsqrt(jnp.maximum(jnp.abs(jnp.diag(information)), FLAT))
    curvatures, axes = jnp.linalg.eigh(scales[:, None] * information * scales[None])
    moves = axes.T * scales[None]
    lengths = (moves**2).sum(axis=1)
    noise = 100 * float(np.finfo(information.dtype).eps)
    least = jnp.maximum(FLAT * lengths, noise)
    at_maximum = (curvatures > -jnp.maximum(SADDLE * lengths, 10 * noise)).all()
    return (
        moves * jax.lax.rsqrt(jnp.maximum(curvatures, least))[:, None],
        curvatures < least,
        at_maximum,
    )
