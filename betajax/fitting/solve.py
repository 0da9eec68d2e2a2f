"""The order of work in a fit: a warm start or a search, then runs on all the data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.data.batch import DataFlags
from betajax.data.blocks import SINGLE_BLOCK
from betajax.fitting.columns.search import ColumnSearch, averaged
from betajax.fitting.degeneracy import copies, likelihood_loss, mark_redundant
from betajax.fitting.driver import over_devices, run_em
from betajax.fitting.em_state import EMState, initial_state, outranks, transfer
from betajax.fitting.implicit import attach_derivatives
from betajax.fitting.inputs import Inputs
from betajax.fitting.options import Callback
from betajax.fitting.point_masses import (
    Solved,
    shortest_message,
    solve_rivals,
    solve_traced,
    with_masses,
)
from betajax.fitting.problem import Problem, encode
from betajax.fitting.refinement import mark_unrefined, mark_unscreened, refine
from betajax.fitting.result import FitResult, finalise, publish, trim
from betajax.fitting.search.relabelling import contradicts_labels
from betajax.fitting.search.stages import search
from betajax.fitting.settings import EM
from betajax.fitting.stopping import StoppingRule, StopReason
from betajax.mixture import Mixture
from betajax.mixture.density import sum_log_probs
from betajax.mixture.inputs import as_recorded
from betajax.mixture.slots import takes_spare_slots, tight_slots
from betajax.mixture.ties import pool_sums
from betajax.runtime.arrays import choose
from betajax.runtime.batching import by_member
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, certainly, is_traced, only_if, repeat, to_host


def solve(
    key: Array,
    inputs: Inputs,
    problem: Problem,
    callback: Callback | None = None,
    columns: ColumnSearch | None = None,
) -> FitResult:
    """Fit the active components. The others get weight 0 and come last.

    With a search for `columns`, the fit chooses those too.
    """
    if columns is None:
        reached = reach_maximum(key, inputs, problem, callback)
    else:
        rough = averaged(inputs, problem)
        start = columns.start(inputs, rough, callback)
        inputs = inputs._replace(encoding=inputs.encoding._replace(cells=start.cells))
        problem = rough if inputs.scouting else problem
        problem = problem._replace(encoding=problem.encoding._replace(cells=start.cells))
        state = _warm_start(problem, start, inputs.blank_history)
        sort = np.bool_(inputs.init is None and inputs.batch.log_priors is None)
        reached = _finish(problem, state, inputs.rule, callback), sort
    result = finalise(inputs, *reached, problem.offset)
    if not inputs.encoding.flags.ties or (columns is None and certainly(bool, inputs.scouting)):
        return result
    mixture, flags = as_recorded(result.mixture, inputs.encoding.flags)
    total = over_devices(inputs.placement, mixture, inputs.batch, flags, function=sum_log_probs)
    return result._replace(log_likelihood=jax.device_put(to_host(inputs.unit) * to_host(total)))


def solve_inputs(key: Array, inputs: Inputs, callback: Callback | None) -> FitResult:
    """Encode and solve: step by step on the host, or as a differentiable program."""
    if not is_traced(key, inputs):
        return solve_best(key, inputs, callback)[1]
    # The form of a traced result cannot depend on the data, and a loop needs that of its start.
    if inputs.init is None or inputs.init.masses is not None:
        inputs = with_masses(inputs, inputs.encoding.cells.piles)
    # In lockstep a batch costs its slowest member at every stage, which a CPU cannot win back.
    one_by_one = jax.default_backend() == "cpu" and inputs.placement.mesh is None
    solve_whole = _solve_by_member if one_by_one else _solve_whole
    result = attach_derivatives(solve_whole(key, jax.lax.stop_gradient(inputs)), inputs)
    shown = publish(result)
    return mark_unscreened(inputs, mark_unrefined(inputs, shown, shown.mixture))


def solve_as_given(key: Array, inputs: Inputs) -> FitResult:
    """Fit a model whose point masses and number of components are settled, traced or not."""
    fixed = jax.lax.stop_gradient(inputs) if (traced := is_traced(key, inputs)) else inputs
    if len(inputs.constraints.active) == 1 and inputs.batch.x.shape[0] <= SINGLE_BLOCK:
        # There is nothing to search for, so the members of a batch can run in lockstep.
        problem = encode(fixed)
        history = inputs.blank_history[:1]
        state = run_em(problem, _single_start(problem, history), inputs.rule, None)
        result = finalise(fixed._replace(blank_history=history), state, np.False_, problem.offset)
    else:
        result = (_solve_each if traced else _solve_plainly)(key, fixed)
    return attach_derivatives(result, inputs) if traced else result


@program
def _single_start(problem: Problem, history: Array) -> EMState:
    weights = problem.block.weights[None]
    return initial_state(problem, jnp.ones(1, weights.dtype), problem.start(weights), history)


def _solve_plainly(key: Array, inputs: Inputs) -> FitResult:
    # Such a model has no cheaper likelihood, so its passes have given the exact one.
    return solve(key, inputs._replace(scouting=np.True_), encode(inputs))


_solve_each = by_member(program(_solve_plainly), lambda *arguments: arguments)


def solve_best(key: Array, inputs: Inputs, callback: Callback | None) -> Solved:
    """Fit on the host, and choose the point masses. Return the chosen model too."""
    columns = ColumnSearch.if_wanted(inputs)
    rivals = solve_rivals(
        _in_slots(inputs), lambda each: solve(key, each, encode(each), callback, columns)
    )
    model, result = shortest_message(rivals)
    result = publish(trim(result, len(inputs.constraints.active)))
    if finer := refine(inputs, result.mixture):
        return solve_best(key, finer, callback)
    return model._replace(constraints=inputs.constraints), result


def _in_slots(inputs: Inputs) -> Inputs:
    """Add a few spare components, unless a start or labels give their number."""
    k = len(inputs.constraints.active)
    if inputs.init is None and inputs.batch.log_priors is None and takes_spare_slots(inputs.family):
        active = np.arange(tight_slots(k)) < k
        return inputs._replace(constraints=inputs.constraints._replace(active=active))
    return inputs


@program
def _solve_whole(key: Array, inputs: Inputs) -> FitResult:
    if inputs.batch.valid is not None:
        # Invalid data must not hold up the rest of a batch.
        max_iter = jnp.where(inputs.batch.valid.all(), inputs.rule.max_iter, 0)
        inputs = inputs._replace(rule=inputs.rule._replace(max_iter=max_iter))
    k, inputs = len(inputs.constraints.active), _in_slots(inputs)
    return trim(solve_traced(inputs, lambda each: solve(key, each, encode(each))), k)


def _adapt_to_member(key: Array, inputs: Inputs) -> tuple[Array, Inputs]:
    """Drop the flags of a member of a batch that needs none, or find those for its search."""
    cells, flags = inputs.encoding
    if inputs.family.encoder.find_flags(inputs.batch.x, to_host(cells)) == DataFlags():
        plain = Encoding(cells, DataFlags(constants=flags.constants))
        return key, inputs._replace(encoding=plain, search_flags=None)
    return key, inputs._replace(search_flags=inputs.family.encoder.search_flags(inputs.encoding))


_solve_by_member = by_member(_solve_whole, _adapt_to_member)


def reach_maximum(
    key: Array, inputs: Inputs, problem: Problem, callback: Callback | None
) -> tuple[EMState, AnyArray]:
    """Return the finished run, and whether to sort its components, whose order nobody chose."""
    unlabelled = np.bool_(inputs.batch.log_priors is None)

    def afresh() -> EMState:
        return _finish(problem, _search(key, inputs, problem, callback), inputs.rule, callback)

    if inputs.init is None:
        return afresh(), unlabelled
    warm = go_on_from_start(inputs, problem, callback)
    if inputs.constraints.fixed is not None or certainly(bool, inputs.searched):
        return warm, np.False_
    in_doubt = _in_doubt(problem, inputs.init, warm)
    kept: tuple[EMState, AnyArray] = warm, np.False_
    return only_if(in_doubt, lambda: _better_of(afresh(), warm, unlabelled), kept)


def go_on_from_start(inputs: Inputs, problem: Problem, callback: Callback | None = None) -> EMState:
    """Return the finished run that begins at the inputs' `init`."""
    warm = _warm_start(problem, inputs.init, inputs.blank_history)
    return _finish(problem, warm, inputs.rule, callback)


def _search(key: Array, inputs: Inputs, problem: Problem, callback: Callback | None) -> EMState:
    """Search with a cheaper likelihood if the family has one, and move the best run over."""
    if inputs.search_flags is None:
        return search(key, inputs, problem, callback)
    cells, flags = inputs.encoding
    inputs = inputs._replace(encoding=Encoding(cells, inputs.search_flags))
    found = search(key, inputs, encode(inputs), callback)
    differs = np.True_ if flags.levels is None or flags.wide else (flags.levels < 1).any()
    return only_if(differs, lambda: transfer(found, np.ones((), inputs.unit.dtype)), found)


def _finish(
    problem: Problem, state: EMState, rule: StoppingRule, callback: Callback | None
) -> EMState:
    """Run EM on all the data, and once more if some parameters had to be pooled."""

    def one_round(carry: tuple[EMState, AnyArray]) -> tuple[EMState, AnyArray]:
        return _pool_scarce_columns(problem, run_em(problem, carry[0], rule, callback), carry[1])

    if problem.encoding.flags.missing:
        # A loop, so that a traced fit holds one copy of EM for both rounds.
        state = repeat(lambda carry: to_host(carry[1]) > 0, one_round, (state, np.int32(2)))[0]
    else:
        state = run_em(problem, state, rule, callback)
    return mark_redundant(problem, state, functools.partial(likelihood_loss, problem))


@program
def _pool_scarce_columns(problem: Problem, state: EMState, rounds: Array) -> tuple[EMState, Array]:
    """Start again if pooling moves a parameter and a round is left. Return the rounds to go."""
    (mixture, coordinates, *_), constraints = state.iterate, problem.constraints
    sums = pool_sums(problem.family, state.iterate.statistics.sums, mixture.cells)
    params = problem.family.pool(mixture.params, sums, mixture.cells, constraints.prior)
    params = constraints.keep_fixed(mixture.params, params)
    pooled = initial_state(problem, mixture.weights, params, state.history)
    moved = (jnp.abs(pooled.iterate.coordinates - coordinates) > EM.pooling_distance).any()
    rounds = jnp.where(moved, rounds - 1, 0)
    return choose(rounds > 0, pooled, state), rounds


@program
def _warm_start(problem: Problem, init: Mixture, history: Array) -> EMState:
    weights = jnp.maximum(init.weights, float(np.finfo(init.weights.dtype).tiny) ** 0.5)
    return initial_state(problem, weights, init.params, history)


@program
def _in_doubt(problem: Problem, init: Mixture, warm: EMState) -> Array:
    """Tell whether a warm start began or ended so badly that a fresh search is worth its time."""
    mixture, converged = warm.iterate.mixture, warm.stop.is_due_to(StopReason.CONVERGED)
    saddle = converged & copies(problem, mixture, EM.saddle_distance)
    faulty = (warm.unsound | saddle | init.family.collapsed(init.params, init.cells)).any()
    if problem.blocks.log_priors is None:
        return faulty
    return faulty | contradicts_labels(problem, mixture)


@program
def _better_of(fresh: EMState, warm: EMState, unlabelled: Array) -> tuple[EMState, Array]:
    renewed = outranks(fresh, warm, EM.restart_gain)
    return choose(renewed, fresh, warm), renewed & unlabelled
