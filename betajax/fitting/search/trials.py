"""The loop that proposes a start, runs EM from it and keeps the best run, as one program."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.accelerated_em import advance
from betajax.fitting.driver import passes_per_stretch
from betajax.fitting.em_state import EMState, initial_state, outranks
from betajax.fitting.options import Callback
from betajax.fitting.problem import Problem
from betajax.fitting.search.annealing import allowed_effort, annealed_start, small_cluster_penalty
from betajax.fitting.search.embedding import Embedding
from betajax.fitting.search.relabelling import match_labels
from betajax.fitting.search.schedule import (
    Budget,
    Outcome,
    Proposal,
    Tally,
    Trial,
    count_trial,
    is_scattered,
    next_trial,
)
from betajax.fitting.search.split_merge import propose_swap
from betajax.fitting.search.starts import fresh_start
from betajax.fitting.settings import SEARCH
from betajax.fitting.stopping import StoppingRule, StopReason, StopState
from betajax.runtime.arrays import choose
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree, run_in_stretches, to_host


class Stage(NamedTuple):
    """What stays the same during the search of one summary."""

    key: Array
    embedding: Embedding
    budget: Budget
    rule: StoppingRule


class SearchState(NamedTuple):
    """A search between two passes over its summary."""

    best: EMState
    current: EMState
    """The run of the trial in progress. Once it has stopped, the next trial is due."""
    trial: Array  # The `Trial` kind of that run, or of the one that is due.
    proposal: Proposal
    tally: Tally
    n_passes: Array


def run_trials(
    summary: Problem, stage: Stage, state: SearchState, callback: Callback | None
) -> SearchState:
    """Make trials until the schedule has none left."""

    def report(before: SearchState, after: SearchState) -> None:
        if callback is not None:
            runs = after.best, after.current
            reached = max(summary.log_likelihood(run.iterate.statistics) for run in runs)
            callback(int(after.n_passes) - int(before.n_passes), float(reached))

    return run_in_stretches(
        functools.partial(_advance_search, summary, stage),
        lambda state: to_host(state.trial) == int(Trial.NONE),
        state,
        passes_per_stretch(summary, state.best),
        report,
    )


@program
def _advance_search(
    summary: Problem, stage: Stage, state: SearchState, max_passes: Array
) -> SearchState:
    first = state.n_passes

    def go_on_with_trial(state: SearchState) -> SearchState:
        begin = functools.partial(_begin_trial, summary, stage)
        state = jax.lax.cond(state.current.stop.stopped, begin, lambda state: state, state)
        left = max_passes - (state.n_passes - first)
        run = advance(summary, _rule_for_trial(stage, state), state.current, left)
        made = run.n_iter - state.current.n_iter
        state = state._replace(current=run, n_passes=state.n_passes + made)
        end = functools.partial(_end_trial, summary, stage)
        return jax.lax.cond(run.stop.stopped, end, lambda state: state, state)

    def goes_on(state: SearchState) -> Array:
        return (state.trial != int(Trial.NONE)) & (state.n_passes - first < max_passes)

    return jax.lax.while_loop(goes_on, go_on_with_trial, state)


def _begin_trial(summary: Problem, stage: Stage, state: SearchState) -> SearchState:
    """Propose a start of the kind that is due, with its components in the order of any labels."""
    # Only the kinds that can come up are compiled.
    k = len(summary.active)
    n_kinds = 3 if allowed_effort(summary, state.best, k) else min(k, 2)
    proposers = [_fresh, _swap, _annealed][:n_kinds]
    key = jax.random.fold_in(stage.key, state.tally.n_trials)
    weights, params, proposal = jax.lax.switch(state.trial, proposers, key, summary, stage, state)
    run = initial_state(summary, *match_labels(summary, weights, params), state.best.history)
    run = run._replace(stop=run.stop._replace(stopped=proposal.declined))
    return state._replace(current=run, proposal=proposal)


def _fresh(key: Array, summary: Problem, stage: Stage, state: SearchState) -> PyTree:
    return *fresh_start(key, summary, stage.embedding, is_scattered(state.tally)), Proposal()


def _swap(key: Array, summary: Problem, stage: Stage, state: SearchState) -> PyTree:
    weights, params, loss, gain = propose_swap(key, summary, stage.embedding, state.best)
    # Partial EM is short, so it overstates losses and understates gains.
    promising = loss < SEARCH.gain_factor * gain.clip(min=0) + SEARCH.gain_slack
    mean_count = stage.embedding.weights.sum() / summary.active.sum(dtype=loss.dtype)
    # On a line, two tails can look distinct where one wide component would cover both.
    trusted = not (summary.lies_on_a_line or summary.family.couples_components())
    distinct = (loss > SEARCH.distinct_loss * mean_count) & trusted
    return weights, params, Proposal(declined=~promising, distinct=distinct)


def _annealed(key: Array, summary: Problem, stage: Stage, state: SearchState) -> PyTree:
    *start, slow = annealed_start(key, summary, state.best.iterate.mixture)
    effort = jnp.where(slow, np.int32(SEARCH.annealed_cost), 1)
    return *start, Proposal(annealing_effort=effort)


def _rule_for_trial(stage: Stage, state: SearchState) -> StoppingRule:
    """Limit a trial's iterations, and let it be abandoned if it cannot beat a sound best run."""
    rule, best = stage.rule, state.best
    target = jnp.where(best.unsound.any(), -jnp.inf, best.iterate.objective + SEARCH.same_maximum)
    limited = rule._replace(max_iter=rule.max_iter.clip(max=SEARCH.trial_iterations), target=target)
    return choose(state.trial == int(Trial.CONTINUED), rule, limited)


def _end_trial(summary: Problem, stage: Stage, state: SearchState) -> SearchState:
    """Keep the run if it is the best, count it, and say which trial is due."""
    continued, outcome = state.trial == int(Trial.CONTINUED), _compare(summary, stage, state)
    nothing_yet = ~jnp.isfinite(state.best.iterate.objective) & ~state.proposal.declined
    best = choose(outcome.better | continued | nothing_yet, state.current, state.best)
    tally = count_trial(state.tally, state.trial, state.proposal, outcome)
    tally = choose(continued, state.tally, tally)
    trial = next_trial(tally, stage.budget, summary.active.sum())
    state = state._replace(best=best, trial=trial, tally=tally)

    # At the end, the best run goes on if only the limits of a trial stopped it.
    limited = best.stop.is_due_to(StopReason.ABANDONED, StopReason.MAX_ITER)
    unfinished = (trial == int(Trial.NONE)) & limited & (best.n_iter < stage.rule.max_iter)
    return choose(unfinished, continuing(state, best._replace(stop=StopState())), state)


def continuing(state: SearchState, run: EMState) -> SearchState:
    """Make it the trial in progress to let `run` go on."""
    return state._replace(current=run, trial=jnp.int32(Trial.CONTINUED))


def _compare(summary: Problem, stage: Stage, state: SearchState) -> Outcome:
    run, best = state.current, state.best
    own, rival = (small_cluster_penalty(summary, each) for each in (run, best))
    objective = best.iterate.objective
    rounding = 8 * float(np.finfo(objective.dtype).eps) * jnp.abs(objective)
    return Outcome(
        better=outranks(run, best, SEARCH.min_gain + own - rival),
        progressed=outranks(run, best, stage.budget.progress + own - rival),
        same_maximum=jnp.abs(run.iterate.objective - objective) < SEARCH.same_maximum + rounding,
    )
