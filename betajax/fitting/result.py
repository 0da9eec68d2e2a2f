"""The last stage of a fit: what it reports."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.em import Statistics
from betajax.fitting.em_state import EMState
from betajax.fitting.inputs import Inputs
from betajax.fitting.stopping import StopReason
from betajax.mixture import Mixture, assemble
from betajax.mixture.forms import public_form
from betajax.mixture.masses import means_with_masses
from betajax.mixture.slots import first_components
from betajax.runtime.arrays import first_that_holds, take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, to_host


class Status(enum.IntEnum):
    """How a fit ended. ``result.status == Status.CONVERGED`` also works under a trace."""

    CONVERGED = 0
    """The estimated remaining gain is below `tol`."""
    MAX_ITER = 1
    """The iterations ran out first."""
    DEGENERATE = 2
    """A component emptied, collapsed or copied another. Fewer components would do."""
    INVALID_INPUT = 3
    """Traced data was invalid. The parameters and the likelihood are NaN."""
    STALLED = 4
    """There is more to gain than `tol`, but no step of EM raised the objective."""
    SEPARATED = 5
    """A regression's likelihood rises as some coefficients grow without bound."""
    NEEDS_CELLS = 6
    """A traced fit met rounding or a pile that biases it. Give it the `cells` of an eager fit."""


class FitResult(NamedTuple):
    """What `fit` returns. Every field describes the one run that was kept.

    Attributes
    ----------
    mixture : Mixture
    log_likelihood : ()
        What `log_likelihood` gives for the mixture on the training data, with the same
        `sample_weight`, `labels` and `row_prior`. It includes no prior on the parameters.
    n_iter : ()
        Its iterations on all the data. Those on a summary, or on an approximate likelihood of
        rounded values, are not counted.
    status : ()
        A `Status` value.
    history : (≥ max_iter, up to 65,536)
        The log-likelihood after each iteration, then NaN. A rounded value counts with its cell.
        Under ``jax_debug_nans`` the padding is −inf.
    unsound : (K,)
        The components that made the status `DEGENERATE`.
    statistics : Statistics
        What `e_step` gives at the result, from which `online_step` can go on.
    """

    mixture: Mixture
    log_likelihood: AnyArray
    n_iter: AnyArray
    status: AnyArray
    history: AnyArray
    unsound: AnyArray
    statistics: Statistics | None = None

    def __repr__(self) -> str:
        status = to_host(self.status)
        if isinstance(status, np.ndarray) and status.shape == () and status.dtype.kind == "i":
            status = Status(int(status)).name
        return (
            f"FitResult(status={status}, log_likelihood={self.log_likelihood}, "
            f"n_iter={self.n_iter}, mixture={self.mixture})"
        )


@program
def finalise(inputs: Inputs, state: EMState, sort: AnyArray, offset: AnyArray) -> FitResult:
    """Order the components, and say how the run ended. The run's statistics lack `offset`."""
    family, cells, batch = inputs.family, inputs.encoding.cells, inputs.batch
    found, stats = state.iterate.mixture, state.iterate.statistics
    means = means_with_masses(public_form(found), family.sort_keys(found.params))
    by_means = _order(means, inputs.constraints.active, cells)
    params = family.describe_constants(found.params, cells)
    weights, params, unsound, counts, sums = take(
        (found.weights, params, state.unsound, stats.counts, stats.sums),
        jnp.where(sort, by_means, jnp.arange(len(by_means))),
    )
    stats = Statistics(counts, sums, stats.log_likelihood + offset, stats.constant + offset)

    log_likelihood = stats.log_likelihood
    valid = np.True_
    if batch.valid is not None:
        valid = batch.valid.all() & (batch.weights > 0).any()
        weights, params, log_likelihood = jax.tree.map(
            lambda leaf: jnp.where(valid, leaf, jnp.nan), (weights, params, log_likelihood)
        )
    statuses = {
        Status.INVALID_INPUT: ~valid,
        Status.DEGENERATE: unsound.any(),
        Status.CONVERGED: state.stop.is_due_to(StopReason.CONVERGED),
        Status.MAX_ITER: state.stop.is_due_to(StopReason.MAX_ITER, StopReason.ABANDONED),
    }
    made = jnp.arange(len(state.history), dtype=jnp.int32) < state.n_iter
    return FitResult(
        mixture=assemble(family, weights, params, cells),
        log_likelihood=inputs.unit * log_likelihood,
        n_iter=state.n_iter,
        status=first_that_holds(statuses, Status.STALLED),
        history=jnp.where(made, state.history, inputs.blank_history),
        unsound=unsound,
        statistics=stats.scaled(inputs.unit),
    )


def trim(result: FitResult, n_components: int) -> FitResult:
    """Drop the components that were not active."""
    mixture, stats = result.mixture, result.statistics
    if n_components == mixture.n_components:
        return result
    assert stats is not None
    weights, params, unsound, counts, sums = first_components(
        (mixture.weights, mixture.params, result.unsound, stats.counts, stats.sums), n_components
    )
    return result._replace(
        mixture=assemble(mixture.family, weights, params, mixture.cells),
        unsound=unsound,
        statistics=dataclasses.replace(stats, counts=counts, sums=sums),
    )


def publish(result: FitResult) -> FitResult:
    """Return the result with its mixture as users see it."""
    return result._replace(mixture=public_form(result.mixture))


def _order(means: Array, active: Array, cells: Cells) -> Array:
    """Sort by the mean of the first column that varies, then by all the columns together."""
    return jnp.lexsort((means.sum(axis=1), means[:, jnp.argmax(cells.varies)], ~active))
