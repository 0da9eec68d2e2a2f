"""The search for the best maximum, on one or two summaries of the data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.climb import CALM_STEPS, Callback, Run, begin, climb, hand_over
from betajax.fitting.job import Job, Rules
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch, count_dice, draw_sketch, fresh_start
from betajax.fitting.summary import subsample_sizes, summarise
from betajax.fitting.trials import try_starts
from betajax.tracing import AnyArray, is_traced, only_if, to_host

_SUBSAMPLE_TOL = 0.02
"""A subsample's optimum is many of its own nats from the data's, so a rough climb will do."""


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
        jnp.ones_like, fresh_start.eval_shape(summary or problem, sketch, np.int32(0))
    )
    return (
        summary,
        sketch,
        begin(problem, weights, params, len(job.history))._replace(unsound=active),
    )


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
        state = try_starts(stage, sketch, best, n_init, rules, job.thorough, callback)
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
