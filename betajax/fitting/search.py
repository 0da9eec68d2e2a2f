"""The search for the best maximum: fresh starts, then swaps, on a summary of the data."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.climb import CALM_STEPS, Rules, Run, begin, climb
from betajax.fitting.problem import Problem, summarise
from betajax.fitting.starts import Sketch, count_dice, draw_sketch, fresh_start
from betajax.fitting.swaps import propose_swap
from betajax.tracing import AnyArray, choose, is_traced, namespace, repeat, to_host

_TRIAL_TOL = 0.05
"""Trials are compared after a rough climb, to this many nats."""
_TRIAL_ITERATIONS = 100
_REAL_GAIN = 0.5
"""A smaller gain is the same maximum, reached more closely."""
PATIENCE = [3]


class Progress(NamedTuple):
    """The state of a search."""

    best: Run
    trial: AnyArray
    failures: AnyArray
    """Swaps in a row that gained nothing."""


@functools.partial(jax.jit, static_argnames="history_size")
def _set_up(
    key: Array, problem: Problem, x: AnyArray, active: Array, history_size: int
) -> tuple[Problem | None, Sketch, Run]:
    """Return the summary, if one is needed, its sketch, and a run that any other beats."""
    dice = jax.random.uniform(key, (2, count_dice(len(active))), jnp.float32)
    dice = dice.astype(problem.unit.dtype)
    summary, evidence = summarise(problem, x, dice[0, -1], len(active)) or (
        None,
        jnp.ones_like(problem.unit),
    )
    sketch = draw_sketch(key, summary or problem, evidence, active, dice)
    shapes = jax.eval_shape(fresh_start, summary or problem, sketch, np.int32(0))
    blank = begin(problem.family, *jax.tree.map(jnp.ones_like, shapes), history_size)
    return summary, sketch, blank._replace(unsound=active)


@jax.jit
def _fresh(summary: Problem, sketch: Sketch, state: Progress) -> Run:
    start = fresh_start(summary, sketch, state.trial)
    return begin(summary.family, *start, len(state.best.history))


@jax.jit
def _swapped(summary: Problem, sketch: Sketch, state: Progress) -> Run:
    *start, worth = propose_swap(summary, sketch, state.best, state.trial, state.failures)
    run = begin(summary.family, *start, len(state.best.history))
    return run._replace(stopped=~worth, unsound=sketch.active)


def outranks(run: Run, other: Run, margin: AnyArray = 0) -> AnyArray:
    """Tell whether `run` is better: it has fewer unsound components, or else a higher objective."""
    (faults, objective), (other_faults, other_objective) = to_host(
        ((run.unsound, run.spot.objective), (other.unsound, other.spot.objective))
    )
    fewer = other_faults.sum() - faults.sum()
    higher = objective > other_objective + margin
    return (objective > -np.inf) & ((fewer > 0) | ((fewer == 0) & higher))


def search(
    key: Array,
    problem: Problem,
    x: AnyArray,
    active: AnyArray,
    n_init: AnyArray,
    rules: Rules,
    history_size: int,
    report: Callable[[Run], None] | None,
) -> Run:
    """Return the best run found, ready to be finished on `problem`."""
    summary, sketch, blank = _set_up(key, problem, x, active, history_size)
    exact, summary = summary is None, summary or problem
    evidence, xp = to_host(sketch.evidence), namespace(sketch, rules)
    n_active = active.sum()
    n_init = xp.where(n_active > 1, n_init, 1)
    patience = xp.where(n_active > 1, PATIENCE[0], 0)
    trial_rules = rules._replace(
        tol=xp.maximum(rules.tol, _TRIAL_TOL) * evidence,
        max_iter=xp.minimum(rules.max_iter, _TRIAL_ITERATIONS),
    )

    def go_on(state: Progress) -> AnyArray:
        swapping = (state.failures < patience) & (state.trial < n_init + 6 * n_active)
        return (state.trial < n_init) | swapping

    def attempt(state: Progress) -> Progress:
        fresh = state.trial < n_init
        if is_traced(state):
            run = jax.lax.cond(fresh, _fresh, _swapped, summary, sketch, state)
        else:
            run = (_fresh if fresh else _swapped)(summary, sketch, state)
        unsound, objective = to_host((state.best.unsound, state.best.spot.objective))
        bar = xp.where(unsound.any(), rules.bar, objective)
        run = climb(summary, run, trial_rules._replace(bar=bar), report)
        gained = fresh | outranks(run, state.best, _REAL_GAIN * evidence)
        best = choose((state.trial == 0) | outranks(run, state.best), run, state.best)
        return Progress(best, state.trial + 1, xp.where(gained, 0, state.failures + 1))

    best = repeat(go_on, attempt, Progress(blank, np.int32(0), np.int32(0))).best
    best = _resume(best, rules)
    if exact:
        return best
    # Bins stand for the data so well that their optimum is often the answer; a subsample's is not.
    tol = xp.where(evidence > 1, trial_rules.tol, rules.tol / 10)
    return _hand_over(climb(summary, best, rules._replace(tol=tol), report))


def _resume(run: Run, rules: Rules) -> Run:
    """Let a run that stopped on a trial's looser rules go on."""
    calm, n_iter = to_host((run.calm, run.n_iter))
    xp = namespace(run)
    return run._replace(calm=xp.minimum(calm, CALM_STEPS - 2), stopped=n_iter >= rules.max_iter)


def _hand_over(run: Run) -> Run:
    """Move a run from the summary to all the data. It keeps the curvature that it has learnt."""
    xp, dtype = namespace(run), run.stride.dtype
    spot = run.spot._replace(
        objective=np.array(-np.inf, dtype), slopes=np.zeros(run.spot.slopes.shape, dtype)
    )
    return run._replace(
        spot=spot,
        stride=np.zeros((), dtype),
        n_iter=np.int32(0),
        calm=xp.minimum(to_host(run.calm), CALM_STEPS - 1),
        stopped=np.False_,
        history=np.full(run.history.shape, np.nan, dtype),
    )
