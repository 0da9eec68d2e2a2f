"""`fit`: check the data, search for a start, climb to the maximum and report."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from betajax.blocks import pad_rows, padded_size
from betajax.cells import Cells, Encoding, Traits
from betajax.families import Beta
from betajax.families.base import Family, Prior
from betajax.fitting.climb import CALM_STEPS, Rules, Run, begin, climb
from betajax.fitting.problem import prepare
from betajax.fitting.search import outranks, search
from betajax.mixture import Mixture, assemble, cast, check_mixture, sum_log_probs
from betajax.tracing import AnyArray, choose, is_traced, jit_if_traced, repeat, to_host
from betajax.validation import (
    Checked,
    as_floats,
    as_prior,
    as_resolution,
    as_rows,
    as_weights,
    check_count,
    check_rows,
    check_size,
    new_cells,
)

N_INIT = 2
TOL = 1e-3
MAX_ITER = 1000
_HISTORY_SIZE = 1024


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
    """

    mixture: Mixture
    log_likelihood: Array
    n_iter: Array
    status: Array
    history: Array
    unsound: Array

    def __repr__(self) -> str:
        single = isinstance(self.status, np.ndarray | Array) and self.status.shape == ()
        status = Status(int(self.status)).name if single and not is_traced(self) else self.status
        return (
            f"FitResult(status={status}, log_likelihood={self.log_likelihood}, "
            f"n_iter={self.n_iter}, mixture={self.mixture})"
        )


class Job(NamedTuple):
    """Checked data and settings: all of a fit that does not depend on the number of components."""

    family: Family
    data: Checked
    encoding: Encoding
    prior: Prior
    rules: Rules
    n_init: AnyArray
    history: AnyArray
    """An empty history, whose size is static."""


def fit(
    key: Array,
    x: ArrayLike,
    n_components: int,
    *,
    family: Family | None = None,
    sample_weight: ArrayLike | None = None,
    init: Mixture | None = None,
    n_init: int = N_INIT,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    accelerate: bool = True,
    bounds: Any = None,
    resolution: ArrayLike | None = None,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
    callback: Callable[[], Any] | None = None,
) -> FitResult:
    """Fit a mixture by maximum likelihood.

    Starts are tried on a summary of the data and improved by split-and-merge moves; the best is
    then finished on all of it. Exact zeros and ones, rounding and gaps need no option.

    Parameters
    ----------
    key : PRNG key
    x : array_like, shape (N, d) or (N,)
        The data. Its dtype, at least float32, is that of the computation.
    n_components : int
        The number of components, K. Static under `jit`.
    family : Family, optional
        By default that of `init`, or else ``Beta()``.
    sample_weight : array_like, shape (N,), optional
        Frequencies. A row of weight zero has no effect, whatever it holds.
    init : Mixture, optional
        A mixture to go on from, whose order of components is kept. If it is not finite, or leads
        to a degenerate fit, the fit starts afresh.
    n_init : int, default 2
        The number of k-means++ starts.
    tol : float, default 1e-3
        Stop when the estimated remaining gain in log-likelihood is below this many nats.
    max_iter : int, default 1000
        The most passes over the data in one run.
    accelerate : bool, default True
        False gives textbook EM.
    bounds : array_like, shape (2,) or (d, 2), optional
        The range of the data. By default that of `init`, or else [0, 1].
    resolution : float or array_like, shape (d,), optional
        The step to which values were rounded, in their own units; 0 for exact values. By default
        it is found from the ties.
    weight_concentration_prior : float ≥ 1, optional
        The concentration of a symmetric Dirichlet prior on the weights.
    shape_prior : (float, float), optional
        The shape and the rate of a Gamma prior on every shape a. The mode is taken over log a, so
        a weak prior such as (0.1, 0.1) has one.
    clean : bool, default False
        Promise that `x` has no edge values, no gaps and no ties, which makes a traced call cheaper.
        Eager calls find that out for themselves.
    callback : callable, optional
        Called without arguments every fraction of a second of an eager fit, to show progress.

    Returns
    -------
    FitResult
        From automatic starts, the components are ordered by their means, first column first.

    Raises
    ------
    ValueError
        If `x` is misshapen, or concrete and invalid. Invalid traced data gives
        `Status.INVALID_INPUT`.

    Examples
    --------
    >>> import jax, betajax as bj
    >>> result = bj.fit(jax.random.key(0), [0.1, 0.12, 0.15, 0.8, 0.85, 0.9], 2)
    >>> bool(result.status == bj.Status.CONVERGED)
    True
    """
    n_components = check_count("n_components", n_components, 1)
    if init is not None:
        check_mixture(init)
        family = init.family if family is None else family
        bounds = init.cells.bounds if bounds is None else bounds
        if (init.family, init.n_components) != (family, n_components):
            raise ValueError(
                f"init has {init.n_components} components of {init.family}, but the fit asks for "
                f"{n_components} of {family}."
            )
    job = plan(
        x,
        n_components,
        family=Beta() if family is None else family,
        n_columns=None if init is None else init.n_columns,
        sample_weight=sample_weight,
        n_init=n_init,
        tol=tol,
        max_iter=max_iter,
        accelerate=accelerate,
        bounds=bounds,
        resolution=resolution,
        weight_concentration_prior=weight_concentration_prior,
        shape_prior=shape_prior,
        clean=clean,
    )
    init = None if init is None else cast(init, job.data.x.dtype)
    if is_traced(key, job, init):
        return _carry_out_traced(key, job, np.ones(n_components, bool), init)
    return carry_out(key, job, np.ones(n_components, bool), init, callback)


def plan(
    x: Any,
    n_components: int,
    *,
    family: Family,
    n_columns: int | None = None,
    sample_weight: Any = None,
    n_init: int = N_INIT,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    accelerate: bool = True,
    bounds: Any = None,
    resolution: Any = None,
    weight_concentration_prior: Any = None,
    shape_prior: Any = None,
    clean: bool = False,
) -> Job:
    """Check the arguments of `fit`, and look at how the data was recorded."""
    x = as_rows(family, x, n_columns)
    check_size(n_components, x)
    max_iter, n_init = check_count("max_iter", max_iter, 1), check_count("n_init", n_init, 1)
    tolerance = as_floats(tol, x.dtype)
    if tolerance.shape or not (is_traced(tolerance) or tolerance >= 0):
        raise ValueError(f"tol must be a number of nats ≥ 0; got {tol!r}.")
    rules = Rules(tolerance, np.int32(max_iter), np.bool_(accelerate), np.array(-np.inf, x.dtype))
    prior = as_prior(weight_concentration_prior, shape_prior, x.dtype)
    resolution = as_resolution(0 if clean and resolution is None else resolution, x)

    cells = new_cells(x, bounds)
    data = check_rows(family, x, as_weights(sample_weight, x, need_some=True), cells, clean)
    cells = _find_cells(family, data, cells, resolution)
    traits = family.find_traits(data.x, cells)
    if clean:
        traits = Traits(ties=not is_traced(resolution) and bool(resolution.any()))
    weights = np.ones(x.shape[0], x.dtype) if data.weights is None else data.weights
    data = data._replace(weights=weights)
    if not is_traced(data):
        size = padded_size(x.shape[0])
        data = Checked(pad_rows(family.pack(data.x), size), pad_rows(weights, size, 0), None)
    history = np.empty(min(max(_HISTORY_SIZE, 2 ** (max_iter - 1).bit_length()), 2**16), bool)
    return Job(family, data, Encoding(cells, traits), prior, rules, np.int32(n_init), history)


@jit_if_traced
def _find_cells(family: Family, data: Checked, cells: Cells, resolution: AnyArray | None) -> Cells:
    x, weights = jax.lax.stop_gradient(data[:2]) if is_traced(data) else data[:2]
    return family.find_cells(x, weights, cells, resolution)


def carry_out(
    key: Array,
    job: Job,
    active: AnyArray,
    init: Mixture | None = None,
    callback: Callable[[], Any] | None = None,
) -> FitResult:
    """Fit the `active` components, (K,). The others get weight 0 and come last."""
    job = job._replace(data=jax.device_put(job.data)) if not is_traced(job.data) else job
    problem = prepare(job.family, job.encoding, job.data.x, job.data.weights, job.prior)
    report = None if callback is None else lambda _: callback()

    def afresh() -> Run:
        found = search(
            key, problem, job.data.x, active, job.n_init, job.rules, len(job.history), report
        )
        return climb(problem, found, job.rules, report)

    if init is None:
        return _conclude(job, afresh(), np.True_)

    def retry(state: tuple[Run, AnyArray, AnyArray]) -> tuple[Run, AnyArray, AnyArray]:
        fresh = afresh()
        better = outranks(fresh, state[0], np.inf) | ~(to_host(state[0].spot.objective) > -np.inf)
        return choose(better, fresh, state[0]), better, np.False_

    warm = climb(problem, _warm_start(init, job.history), job.rules, report)
    # A loop of at most one turn: unlike `lax.cond`, it stays idle under `vmap` if no member needs it.
    run, renewed, _ = repeat(lambda s: s[2], retry, (warm, np.False_, to_host(warm.unsound).any()))
    return _conclude(job, run, renewed)


_carry_out_traced = jax.jit(carry_out)


@jax.jit
def _warm_start(init: Mixture, history: Array) -> Run:
    weights = jnp.maximum(init.weights, np.finfo(init.weights.dtype).tiny)
    return begin(init.family, weights, init.params, len(history))


@jax.jit
def _conclude(job: Job, run: Run, reorder: Array) -> FitResult:
    """Order the components, and say how the run ended."""
    family, (cells, traits), spot = job.family, job.encoding, run.spot
    params = family.describe_constants(spot.params, cells)
    order = jnp.where(
        reorder,
        _order(family.means(spot.params), spot.weights, cells),
        jnp.arange(len(spot.weights)),
    )
    weights, params, unsound = jax.tree.map(
        lambda leaf: leaf[order], (spot.weights, params, run.unsound)
    )
    mixture = assemble(family, weights, params, cells)

    log_likelihood = spot.log_likelihood
    if traits.ties:
        log_likelihood = sum_log_probs(mixture, job.data, Traits(traits.edges, traits.gaps))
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
        mixture, log_likelihood, run.n_iter, status.astype(jnp.int32), run.history, unsound
    )


def _order(means: Array, weights: Array, cells: Cells) -> Array:
    """Sort by the mean of the first column that varies, then by all the columns together."""
    return jnp.lexsort((means.sum(axis=1), means[:, jnp.argmax(cells.varies)], weights == 0))
