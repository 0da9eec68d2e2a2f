"""What a fit returns."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.em import Statistics
from betajax.fitting.climb import CALM_STEPS, Run
from betajax.fitting.job import Job
from betajax.mixture import Mixture, assemble, sum_log_probs
from betajax.tracing import AnyArray, is_traced


class Status(enum.IntEnum):
    """How a fit ended. ``result.status == Status.CONVERGED`` also works under a trace."""

    CONVERGED = 0
    """The estimated remaining gain is below `tol`."""
    MAX_ITER = 1
    """The iterations ran out first."""
    DEGENERATE = 2
    """In every start, some component emptied, collapsed or copied another."""
    INVALID_INPUT = 3
    """Traced data was invalid. The parameters and the likelihood are NaN."""


class FitResult(NamedTuple):
    """What `fit` returns. Every field describes the one run that was kept.

    Attributes
    ----------
    mixture : Mixture
    log_likelihood : ()
        Equal to `log_likelihood` of the mixture on the training data.
    n_iter : ()
        Its iterations on all the data. Those on a summary of large data are not counted.
    status : ()
        A `Status` value.
    history : (≥ max_iter,)
        The log-likelihood after each iteration, then NaN. With ties it is the bound that EM raises.
    unsound : (K,)
        The components that made the status `DEGENERATE`.
    statistics : Statistics
        The `counts` and `sums` at the result, from which `online_step` can go on.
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
def conclude(job: Job, run: Run, reorder: AnyArray, unit: AnyArray) -> FitResult:
    """Order the components, and say how the run ended."""
    family, (cells, traits), spot = job.family, job.encoding, run.spot
    by_means = _order(family.sort_keys(spot.params), spot.weights, cells)
    order = jnp.where(reorder, by_means, jnp.arange(len(by_means)))
    parts = (spot.weights, family.describe_constants(spot.params, cells), run.unsound)
    weights, params, unsound = jax.tree.map(lambda leaf: leaf[order], parts)

    counts, sums = jax.tree.map(lambda leaf: unit * leaf[order], (spot.counts, spot.sums))
    statistics = Statistics(counts, sums, spot.log_likelihood, jnp.zeros_like(unit))

    log_likelihood = spot.log_likelihood
    if traits.ties:
        shared = (assemble(family, weights, params, cells), traits.untied)
        log_likelihood = job.placement.sum(
            lambda s, rows: sum_log_probs(s[0], rows, s[1]), shared, job.data
        )
    status = jnp.where(run.calm >= CALM_STEPS, Status.CONVERGED, Status.MAX_ITER)
    status = jnp.where(unsound.any(), Status.DEGENERATE, status)
    if job.data.valid is not None:
        valid = job.data.valid.all() & (job.data.weights > 0).any()
        status = jnp.where(valid, status, Status.INVALID_INPUT)
        weights, params, log_likelihood = jax.tree.map(
            lambda leaf: jnp.where(valid, leaf, jnp.nan), (weights, params, log_likelihood)
        )
    mixture = assemble(family, weights, params, cells)
    return FitResult(
        mixture,
        log_likelihood,
        run.n_iter,
        status.astype(jnp.int32),
        run.history,
        unsound,
        statistics,
    )


def _order(means: Array, weights: Array, cells: Cells) -> Array:
    """Sort by the mean of the first column that varies, then by all the columns together."""
    return jnp.lexsort((means.sum(axis=1), means[:, jnp.argmax(cells.varies)], weights == 0))
