"""What a fit does when its cells fall short: an eager one starts again, a traced one says so."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.piles import has_edge_pile
from betajax.families.protocols import Encoder
from betajax.fitting.inputs import Inputs
from betajax.fitting.result import FitResult, Status
from betajax.mixture import Mixture
from betajax.mixture.forms import public_form
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, certainly, namespace, to_host

_TOLERATED_BIAS = 0.01


def refine(inputs: Inputs, mixture: Mixture) -> Inputs | None:
    """Return inputs whose cells are all integrated, if that would change the fitted `mixture`."""
    encoder, (cells, flags) = inputs.family.encoder, inputs.encoding
    if inputs.scouting or not flags.ties:
        return None
    if not _is_biased(encoder, *to_host((public_form(mixture), inputs.batch.weights))):
        return None
    x, weights, cells = to_host((inputs.batch.x, inputs.batch.weights, cells))
    x, weights = x[weights > 0], weights[weights > 0]
    before, cells = cells.grid, encoder.with_grid(x, weights, cells)
    if len(jax.tree.leaves(cells.grid)) <= len(jax.tree.leaves(before)):
        return None
    # The old flags may know of rows that are not here, as in a fit over chunks.
    found, levels = encoder.find_flags(x, cells), encoder.find_levels(x, weights, cells)
    renewed = {name: getattr(found, name) for name in ("wide", "coarse", "closed", "parts")}
    flags = dataclasses.replace(flags, **renewed)
    encoding = Encoding(cells, flags.with_levels(levels))
    return inputs._replace(encoding=encoding, search_flags=encoder.search_flags(encoding))


def mark_unrefined(inputs: Inputs, result: FitResult, mixture: Mixture) -> FitResult:
    """Say in the status of a traced fit, which cannot start again, if it would have to."""
    if not inputs.encoding.flags.ties:
        return result
    mixture, weights = jax.lax.stop_gradient((mixture, inputs.batch.weights))
    return result._replace(status=_status(result.status, inputs.family.encoder, mixture, weights))


@program
def _status(status: Array, encoder: Encoder, mixture: Mixture, row_weights: Array) -> Array:
    biased = _is_biased(encoder, mixture, row_weights) & (status == int(Status.CONVERGED))
    return jnp.where(biased, int(Status.NEEDS_CELLS), status)


def mark_unscreened(inputs: Inputs, result: FitResult) -> FitResult:
    """Say in the status of a traced fit if it has treated a plain pile as censored values."""
    if not certainly(bool, inputs.unscreened):
        return result
    rows = jax.lax.stop_gradient((inputs.batch.x, inputs.batch.weights, inputs.encoding.cells))
    return result._replace(status=_status_by_piles(result.status, inputs.family.encoder, *rows))


@program
def _status_by_piles(
    status: Array, encoder: Encoder, x: Array, weights: Array, cells: Cells
) -> Array:
    piled = has_edge_pile(x, weights, cells) & encoder.may_pile(x.shape[1])
    return jnp.where(
        piled.any() & (status == int(Status.CONVERGED)), int(Status.NEEDS_CELLS), status
    )


def _is_biased(encoder: Encoder, mixture: Mixture, row_weights: AnyArray) -> AnyArray:
    """Tell whether the approximation may move some shape by more than its sampling error."""
    family, cells, xp = mixture.family, mixture.cells, namespace(mixture, row_weights)
    if (variances := family.variances_within_rows(mixture.params)) is None:
        return np.False_
    step = xp.where(cells.varies & encoder.approximated_columns(cells), cells.step, 0)
    # Rounding adds these shares to the variances. The mean log-density would count each twice, and
    # the term for the slope takes that back only while their sum is small.
    added = step[None] ** 2 / 12 / variances
    widening = 2 * added.max(axis=1) * xp.minimum(2 * added.sum(axis=1), 1)
    bias, counts = widening / (1 + widening), row_weights.sum() * mixture.weights
    return ((bias > _TOLERATED_BIAS) & (bias * xp.sqrt(counts) > 2)).any()
