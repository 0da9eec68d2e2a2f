"""The search for the best maximum: fresh starts, swaps and shakes, on summaries of the data."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.climb import CALM_STEPS, Callback, Run, begin, climb, hand_over
from betajax.fitting.job import Job, Rules
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch, count_dice, draw_sketch, fresh_start, shaken_start
from betajax.fitting.summary import subsample_sizes, summarise
from betajax.fitting.swaps import propose_swap
from betajax.tracing import AnyArray, choose, is_traced, namespace, only_if, repeat, to_host

_SUBSAMPLE_TOL = 0.02
"""A subsample's optimum is many of its own nats from the data's, so a rough climb will do."""
_TRIAL_ITERATIONS = 300
_REAL_GAIN = 0.03
"""A trial that gains less has found the same maximum again."""
_CLEAR_GAIN = 10
"""On a subsample, only a swap that gains this many of its nats earns more tries."""
_AFFORDABLE_ROWS = 2**14
_FAILURES_PER_COMPONENT = 2
_SWAPS_PER_COMPONENT = 8
_FRESH, _SWAP, _SHAKE, _DONE = range(4)


class Progress(NamedTuple):
    """The state of a search."""

    best: Run
    trial: AnyArray
    failures: AnyArray
    """Swaps that were climbed in vain since the last gain."""
    refusals: AnyArray
    """Proposals in a row that were not worth a climb."""
    shakes: AnyArray
    """Shaken starts in a row that gained nothing."""
    in_doubt: AnyArray
    """Whether the last proposal found a component that the mixture could nearly do without."""


@functools.partial(jax.jit, static_argnames="size")
def _set_up(
    key: Array, job: Job, problem: Problem, active: Array, size: int | None
) -> tuple[Problem | None, Sketch, Run]:
    """Return the summary, if one is needed, its sketch, and a run that any other beats."""
    dice = jax.random.uniform(key, (2, count_dice(len(active))), jnp.float32)
    dice = dice.astype(problem.unit.dtype)
    summary, evidence = summarise(problem, job.data, size, dice[0, -1])
    sketch = draw_sketch(key, summary or problem, evidence, active, dice)
    weights, params = jax.tree.map(
        jnp.ones_like, _fresh_start.eval_shape(summary or problem, sketch, np.int32(0))
    )
    return (
        summary,
        sketch,
        begin(problem, weights, params, len(job.history))._replace(unsound=active),
    )


_fresh_start = jax.jit(fresh_start)


@jax.jit
def _fresh(summary: Problem, sketch: Sketch, state: Progress) -> tuple[Run, Array]:
    weights, params = _fresh_start(summary, sketch, state.trial)
    return begin(summary, weights, params, len(state.best.history)), state.in_doubt


@jax.jit
def _swapped(summary: Problem, sketch: Sketch, state: Progress) -> tuple[Run, Array]:
    weights, params, worth, in_doubt = propose_swap(
        summary, sketch, state.best, state.trial, state.failures
    )
    run = begin(summary, weights, params, len(state.best.history))
    return run._replace(stopped=~worth, unsound=sketch.active), in_doubt


@jax.jit
def _shaken(summary: Problem, sketch: Sketch, state: Progress) -> tuple[Run, Array]:
    start = shaken_start(
        summary, sketch, state.best.spot.weights, state.best.spot.params, state.trial
    )
    return begin(summary, *start, len(state.best.history)), state.in_doubt


def outranks(run: Run, other: Run, margin: AnyArray) -> AnyArray:
    """Tell whether `run` has fewer unsound components, or as many and a higher objective."""
    (faults, objective), (other_faults, other_objective) = to_host(
        ((run.unsound, run.spot.objective), (other.unsound, other.spot.objective))
    )
    fewer = other_faults.sum() - faults.sum()
    higher = (fewer == 0) & (objective - margin > other_objective)
    return (objective > -np.inf) & ((fewer > 0) | higher | ~(other_objective > -np.inf))


def _try_starts(
    summary: Problem,
    sketch: Sketch,
    best: Run,
    n_init: AnyArray,
    rules: Rules,
    thorough: AnyArray,
    callback: Callback | None,
) -> Progress:
    """Climb from `n_init` fresh starts, then from changes to the best run while they pay."""
    xp = namespace(sketch, rules)
    evidence, active = to_host((sketch.evidence, sketch.active))
    n_active, margin = active.sum(), _REAL_GAIN * evidence
    # Known labels tie components to their places.
    may_swap = len(active) > 1 and summary.blocks.log_priors is None
    most_swaps = _SWAPS_PER_COMPONENT * n_active * ((n_active > 1) & may_swap)
    rules = rules._replace(max_iter=xp.minimum(rules.max_iter, _TRIAL_ITERATIONS))

    # Small gains are noise on a subsample and dear on many rows, so those searches end sooner.
    whole = thorough & (evidence == 1)
    afford = min(1, _AFFORDABLE_ROWS / sketch.weights.size)
    patience = xp.maximum(whole * afford * _FAILURES_PER_COMPONENT * n_active, 1 + thorough)
    progress = xp.where(whole, margin, _CLEAR_GAIN * evidence)
    # With about as many parameters as rows, each row holds on to whichever component it started in.
    per_component = best.step.size // len(active)
    crowded = len(active) > 1 and per_component > 32 and 2 * best.step.size > sketch.weights.size
    shaky = crowded and summary.family.shakes > 0
    most_shakes = summary.family.shakes * ((n_active > 1) & shaky)
    proposals = [_fresh, _swapped if may_swap else _fresh] + [_shaken] * shaky

    def flattery(run: Run) -> AnyArray:
        # A few rows in thousands of columns gain more from fitting noise than real clusters do.
        rows = to_host(run.spot.counts) / evidence
        return evidence * per_component / 2 * (active / xp.maximum(rows - 1, 0.25)).sum()

    def next_kind(state: Progress) -> AnyArray:
        hopeful = (state.refusals <= n_active) & (state.failures < patience)
        swap = hopeful & (state.trial < n_init + most_swaps)
        shake = (state.shakes < most_shakes) & (state.trial < n_init + most_swaps + 4 * most_shakes)
        return xp.where(
            state.trial < n_init, _FRESH, xp.where(swap, _SWAP, xp.where(shake, _SHAKE, _DONE))
        )

    def attempt(state: Progress) -> Progress:
        kind = next_kind(state)
        if is_traced(state):
            run, in_doubt = jax.lax.switch(kind, proposals, summary, sketch, state)
        else:
            run, in_doubt = proposals[kind](summary, sketch, state)
        unsound, objective, refused, in_doubt = to_host(
            (state.best.unsound, state.best.spot.objective, run.stopped, in_doubt)
        )
        bar = xp.where(unsound.any(), rules.bar, objective + margin)
        run = climb(summary, run, rules._replace(bar=bar), callback)
        handicap = flattery(run) - flattery(state.best) if crowded else 0
        gained = outranks(run, state.best, margin + handicap)
        swapped = kind == _SWAP
        progressed = swapped & outranks(run, state.best, progress)
        # K + 1 refusals end the search, or two if every component is plainly needed.
        refusal = xp.where(in_doubt & whole, 1, n_active // 2 + 1)
        return Progress(
            best=choose(gained | ((kind == _FRESH) & (state.trial == 0)), run, state.best),
            trial=state.trial + 1,
            failures=xp.where(progressed, 0, state.failures + (swapped & ~refused)),
            refusals=xp.where(refused, state.refusals + refusal, state.refusals * ~swapped).astype(
                np.int32
            ),
            shakes=xp.where(gained, 0, state.shakes + (kind == _SHAKE)),
            in_doubt=in_doubt,
        )

    zero = np.int32(0)
    state = Progress(best, zero, zero, zero, zero, np.False_)
    return repeat(lambda state: next_kind(state) != _DONE, attempt, state)


def search(
    key: Array, job: Job, problem: Problem, active: AnyArray, callback: Callback | None
) -> Run:
    """Return the best run found, ready to be finished on `problem`."""
    xp = jnp if is_traced(key, job) else np

    def on_summary(size: int | None, earlier: Run | None) -> tuple[Run, AnyArray]:
        summary, sketch, best = job.placement.local(_set_up(key, job, problem, active, size))
        stage, rules = summary or problem, job.rules
        if summary is not None:
            evidence = to_host(sketch.evidence)
            rough = xp.maximum(rules.tol, _SUBSAMPLE_TOL) * evidence
            # Bins stand for the data so well that their optimum is often the answer.
            rules = rules._replace(tol=xp.where(evidence > 1, rough, rules.tol / 10))
        n_init = xp.where(active.sum() > 1, job.n_init, 1)
        if earlier is not None:
            best, n_init = climb(stage, earlier, rules, callback), 0 * n_init
        state = _try_starts(stage, sketch, best, n_init, rules, job.thorough, callback)
        best = _resume(state.best, rules) if summary is None else hand_over(state.best)
        return best, state.in_doubt & job.thorough

    first, *larger = subsample_sizes(problem, job.data, len(active))
    found, in_doubt = on_summary(first, None)
    if not larger:
        return found
    # A component that the subsample can spare may belong to a cluster that only more rows show.
    return only_if(in_doubt, lambda: on_summary(larger[0], found)[0], found)


def _resume(run: Run, rules: Rules) -> Run:
    """Let a run that used up a trial's iterations go on."""
    calm, n_iter = to_host((run.calm, run.n_iter))
    return run._replace(stopped=(calm >= CALM_STEPS) | (n_iter >= rules.max_iter))
