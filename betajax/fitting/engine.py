"""The order of work in a fit: a warm start or a search, the final climb, and the result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap

from betajax.fitting.climb import Callback, Run, begin, climb, copies, pool_scarce_groups
from betajax.fitting.implicit import attach_derivatives
from betajax.fitting.job import Job
from betajax.fitting.problem import Problem, prepare
from betajax.fitting.redundancy import mark_redundant
from betajax.fitting.relabelling import contradicts_labels
from betajax.fitting.result import FitResult, conclude
from betajax.fitting.search import search
from betajax.fitting.stopping import Reason, Rules
from betajax.fitting.trials import outranks
from betajax.mixture import Mixture
from betajax.tracing import AnyArray, choose, only_if, repeat, to_host

_REAL_GAIN = 0.1
"""A fresh start must gain this many nats to replace a sound warm start."""


def reach_optimum(
    key: Array,
    job: Job,
    problem: Problem,
    active: AnyArray,
    init: Mixture | None,
    callback: Callback | None,
) -> tuple[Run, AnyArray]:
    """Return the finished run, and whether its components are in no order that the caller chose."""
    unlabelled = np.bool_(job.data.log_priors is None)

    def afresh() -> Run:
        return _finish(problem, search(key, job, problem, active, callback), job.rules, callback)

    if init is None:
        return afresh(), unlabelled
    warm = _finish(problem, _warm_start(problem, init, job.history), job.rules, callback)
    if job.fixed is not None:
        return warm, np.False_
    fresh = only_if(to_host(_in_doubt(problem, init, warm)), afresh, warm)
    renewed = outranks(fresh, warm, _REAL_GAIN)
    return choose(renewed, fresh, warm), renewed & unlabelled


def _finish(problem: Problem, run: Run, rules: Rules, callback: Callback | None) -> Run:
    """Climb on all the data, and once more if some shapes had to be taken from whole columns."""

    def one_round(state: tuple[Run, AnyArray]) -> tuple[Run, AnyArray]:
        run, rounds_left = climb(problem, state[0], rules, callback), state[1] - 1
        if not problem.encoding.traits.gaps:
            return run, 0 * rounds_left
        pooled, changed = pool_scarce_groups(problem, run)
        again = to_host(changed) & (rounds_left > 0)
        return choose(again, pooled, run), again.astype(np.int32)

    run = repeat(lambda state: state[1] > 0, one_round, (run, np.int32(2)))[0]
    # Labels and fixed parameters tell components apart even if their densities are the same.
    interchangeable = problem.blocks.log_priors is None and problem.fixed is None
    return mark_redundant(problem, run) if interchangeable and len(run.unsound) > 1 else run


def carry_out(
    key: Array,
    job: Job,
    active: AnyArray,
    init: Mixture | None = None,
    callback: Callback | None = None,
) -> FitResult:
    """Fit the `active` components, (K,). The others get weight 0 and come last."""
    problem = prepare(job)
    return conclude(job, *reach_optimum(key, job, problem, active, init, callback), problem.offset)


@jax.jit
def carry_out_traced(key: Array, job: Job, active: Array, init: Mixture | None) -> FitResult:
    """Do the same as one compiled, differentiable program."""
    frozen, init = jax.lax.stop_gradient((job, init))
    if job.data.valid is not None:
        # Invalid data must not hold up the rest of a batch.
        max_iter = jnp.where(job.data.valid.all(), job.rules.max_iter, 0)
        frozen = frozen._replace(rules=frozen.rules._replace(max_iter=max_iter))
    # In lockstep a batch costs its slowest member at every stage, which a CPU cannot win back.
    one_by_one = jax.default_backend() == "cpu" and job.placement.mesh is None
    solve = functools.partial(carry_out, callback=None)
    result = (sequential_vmap(solve) if one_by_one else solve)(key, frozen, active, init)
    return attach_derivatives(result, job)


@jax.jit
def _warm_start(problem: Problem, init: Mixture, history: Array) -> Run:
    weights = jnp.maximum(init.weights, float(np.finfo(init.weights.dtype).tiny) ** 0.5)
    return begin(problem, weights, init.params, history)


@jax.jit
def _in_doubt(problem: Problem, init: Mixture, warm: Run) -> Array:
    """Tell whether a warm start began or ended badly. Near-twins may sit on a saddle."""
    twins = copies(problem, warm.spot, 0.1) & (warm.verdict.reason == int(Reason.CONVERGED))
    faulty = (warm.unsound | twins | init.family.collapsed(init.params, init.cells)).any()
    if problem.blocks.log_priors is None:
        return faulty
    return faulty | contradicts_labels(problem, warm.spot.weights, warm.spot.params)
