"""What drives a run of EM: one compiled loop, or the host, which can share out each pass."""

import functools
from collections.abc import Callable, Iterable

import jax
import numpy as np
from numpy.typing import DTypeLike

from betajax.data.batch import Batch, DataFlags
from betajax.data.devices import Placement
from betajax.em import Statistics
from betajax.fitting.accelerated_em import advance, candidate, update
from betajax.fitting.degeneracy import mark_unsound
from betajax.fitting.em_state import EMState
from betajax.fitting.options import Callback
from betajax.fitting.problem import Problem
from betajax.fitting.settings import EM
from betajax.fitting.stopping import StoppingRule
from betajax.mixture import Mixture
from betajax.mixture.scorer import Block
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree, is_on_host_cpu, run_in_stretches

_candidate, _update, _mark_unsound = program(candidate), program(update), program(mark_unsound)
_expect_span = program(Problem.expect)


def run_em(
    problem: Problem, state: EMState, rule: StoppingRule, callback: Callback | None
) -> EMState:
    """Iterate until the stop rule holds."""
    spans = _spans(problem)
    if len(spans) > 1 and is_on_host_cpu(problem, state, rule):

        def expect(mixture: Mixture) -> Statistics:
            parts = _expect_span.in_threads([(problem, mixture, span) for span in spans])
            return add_on_host(parts, mixture.weights.dtype)

        return run_pass_by_pass(problem, state, rule, expect, callback)

    def report(before: EMState, after: EMState) -> None:
        if callback is not None:
            reached = problem.log_likelihood(after.iterate.statistics)
            callback(int(after.n_iter) - int(before.n_iter), float(reached))

    iterate = functools.partial(advance, problem, rule)
    n_passes = passes_per_stretch(problem, state)
    return run_in_stretches(iterate, lambda state: state.stop.stopped, state, n_passes, report)


def run_pass_by_pass(
    problem: Problem,
    state: EMState,
    rule: StoppingRule,
    expect: Callable[[Mixture], Statistics],
    callback: Callback | None,
) -> EMState:
    """Iterate on the host until the stop rule holds, with `expect` as the E-step."""
    # Without the rows, these programs serve data of any length.
    model = problem._replace(blocks=Block(None, None))  # type: ignore[arg-type]
    while not np.asarray(state.stop.stopped):
        state = _update(model, rule, state, expect(_candidate(model, state)[0]))
        if callback is not None:
            callback(1, float(problem.log_likelihood(state.iterate.statistics)))
    return _mark_unsound(model, state)


@program
def over_devices(
    placement: Placement,
    mixture: Mixture,
    rows: Batch,
    flags: DataFlags,
    *,
    function: Callable[..., PyTree],
) -> PyTree:
    """Add up ``function(mixture, rows, flags)`` over the devices that hold the rows."""
    return placement.sum(
        lambda shared, own: function(shared[0], own, shared[1]), (mixture, flags), rows
    )


def add_on_host(parts: Iterable[PyTree], dtype: DTypeLike) -> PyTree:
    """Add up pytrees in order, in float64."""
    exact = (jax.tree.map(lambda leaf: np.asarray(leaf, float), part) for part in parts)
    add = np.errstate(invalid="ignore")(lambda a, b: a + b)  # EM rejects a pass that is not finite.
    total = functools.reduce(functools.partial(jax.tree.map, add), exact)
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), total)


def passes_per_stretch(problem: Problem, state: EMState) -> int:
    """Return how many passes to make between two looks at the progress."""
    # A coordinate's M-step costs about 500 multiplications.
    work = _e_step_work(problem) + 500 * state.step.direction.size
    return int(EM.work_per_stretch / work) + 1


def _e_step_work(problem: Problem) -> float:
    """Count the multiplications in a pass, with 10 for an exponential."""
    n_features = sum(leaf.size for leaf in jax.tree.leaves(problem.blocks))
    per_component = n_features + 10 * problem.blocks.weights.size
    return problem.family.pass_cost(problem.encoding.flags) * per_component * len(problem.active)


def _spans(problem: Problem) -> list[np.ndarray]:
    """Cut the blocks into runs for threads. The cores play no part, so they do not change a sum."""
    n_blocks = len(problem.blocks.weights)
    # Every part tabulates the cells of any levels again.
    n_levels = sum(leaf.size for leaf in jax.tree.leaves(problem.encoding.flags))
    least = EM.work_per_thread + EM.work_per_level * n_levels * len(problem.active)
    most = min(int(_e_step_work(problem) / least), EM.max_parts, n_blocks)
    ends = np.linspace(0, n_blocks, 2 ** (max(most, 1).bit_length() - 1) + 1).astype(np.int32)
    return [ends[i : i + 2] for i in range(len(ends) - 1)]
