"""What a fit returns."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.em import Statistics
from betajax.fitting.climb import Run
from betajax.fitting.job import Job
from betajax.fitting.stopping import Reason
from betajax.mixture import Mixture, assemble, sum_log_probs
from betajax.tracing import AnyArray, is_traced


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


class FitResult(NamedTuple):
    """What `fit` returns. Every field describes the one run that was kept.

    Attributes
    ----------
    mixture : Mixture
    log_likelihood : ()
        What `log_likelihood` gives for the mixture on the training data, with the same
        `sample_weight`, `labels` and `row_prior`. It includes no prior on the parameters.
    n_iter : ()
        Its iterations on all the data. Those on a summary of large data are not counted.
    status : ()
        A `Status` value.
    history : (≥ max_iter,)
        The log-likelihood after each iteration, then NaN. With ties it is the bound that EM raises.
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
        single = isinstance(self.status, np.ndarray | Array) and self.status.shape == ()
        status = Status(int(self.status)).name if single and not is_traced(self) else self.status
        return (
            f"FitResult(status={status}, log_likelihood={self.log_likelihood}, "
            f"n_iter={self.n_iter}, mixture={self.mixture})"
        )


@jax.jit
def conclude(job: Job, run: Run, reorder: AnyArray, offset: AnyArray) -> FitResult:
    """Order the components, and say how the run ended. The run's statistics lack `offset`."""
    family, (cells, traits), spot = job.family, job.encoding, run.spot
    by_means = _order(family.sort_keys(spot.params), spot.weights, cells)
    order = jnp.where(reorder, by_means, jnp.arange(len(by_means)))
    parts = (spot.weights, family.describe_constants(spot.params, cells), run.unsound)
    weights, params, unsound = jax.tree.map(lambda leaf: leaf[order], parts)

    stats = spot.statistics
    counts, sums = jax.tree.map(lambda leaf: leaf[order], (stats.counts, stats.sums))
    stats = Statistics(counts, sums, stats.log_likelihood + offset, stats.constant + offset)

    log_likelihood = stats.log_likelihood
    if traits.ties:
        shared = (assemble(family, weights, params, cells), traits.untied)
        log_likelihood = job.placement.sum(
            lambda s, rows: sum_log_probs(s[0], rows, s[1]), shared, job.data
        )
    reason = run.verdict.reason
    status = jnp.where(reason == int(Reason.MAX_ITER), int(Status.MAX_ITER), int(Status.STALLED))
    status = jnp.where(reason == int(Reason.CONVERGED), int(Status.CONVERGED), status)
    status = jnp.where(unsound.any(), int(Status.DEGENERATE), status)
    if job.data.valid is not None:
        valid = job.data.valid.all() & (job.data.weights > 0).any()
        status = jnp.where(valid, status, int(Status.INVALID_INPUT))
        weights, params, log_likelihood = jax.tree.map(
            lambda leaf: jnp.where(valid, leaf, jnp.nan), (weights, params, log_likelihood)
        )
    mixture = assemble(family, weights, params, cells)
    made = jnp.arange(len(run.history), dtype=jnp.int32) < run.n_iter
    return FitResult(
        mixture,
        job.unit * log_likelihood,
        run.n_iter,
        status.astype(jnp.int32),
        jnp.where(made, run.history, job.history),
        unsound,
        stats.scaled(job.unit),
    )


def _order(means: Array, weights: Array, cells: Cells) -> Array:
    """Sort by the mean of the first column that varies, then by all the columns together."""
    return jnp.lexsort((means.sum(axis=1), means[:, jnp.argmax(cells.varies)], weights == 0))
