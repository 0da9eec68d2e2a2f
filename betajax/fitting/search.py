"""The search for the best maximum, on one or two summaries of the data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.blocks import SINGLE_BLOCK
from betajax.fitting.climb import Callback, Run, begin, climb, hand_over
from betajax.fitting.job import Job
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch, draw_sketch, fresh_start, throw_dice
from betajax.fitting.stopping import Reason, Rules, Verdict
from betajax.fitting.summary import subsample_sizes, summarise
from betajax.fitting.trials import Budget, begin_trial, try_starts
from betajax.tracing import AnyArray, choose, namespace, only_if, to_host

_SUBSAMPLE_TOL = 0.02
"""A subsample's optimum is many of its own nats from the data's, so a rough climb will do."""
_PROGRESS, _SUBSAMPLE_PROGRESS = 0.3, 3
"""The gains, in nats, that earn more trials. On a subsample, smaller ones are noise."""
_CONFIRMATIONS = 3
"""Bins of many rows get twice as many: trials cost no more, and a miss costs more nats."""
_MOST_PATIENCE = 24
_AFFORDABLE_ROWS = 2**14
"""On a larger summary the search is less patient, and on bins, which are cheap, more so."""


@functools.partial(jax.jit, static_argnames="size")
def _set_up(
    key: Array, job: Job, problem: Problem, active: Array, size: int | None
) -> tuple[Problem | None, Sketch, Run]:
    """Return the summary, if one is needed, its sketch, and a run that any other beats."""
    dice = throw_dice(key, len(active), problem.unit.dtype)
    summary, thinning = summarise(problem, job.data, size, dice[0, -1, -1])
    sketch = draw_sketch(key, summary or problem, thinning, active, dice)
    weights, params = fresh_start.eval_shape(summary or problem, sketch, np.int32(0), np.int32(0))
    free = jax.eval_shape(jax.vmap(job.family.unconstrain), params)
    origin = jax.vmap(job.family.constrain)(jax.tree.map(jnp.zeros_like, free))
    worst = begin(problem, jnp.ones_like(weights), origin, job.history)
    return summary, sketch, worst._replace(unsound=active)


def search(
    key: Array, job: Job, problem: Problem, active: AnyArray, callback: Callback | None
) -> Run:
    """Return the best run found, ready to be finished on `problem`."""

    def on_summary(size: int | None, earlier: Run | None) -> tuple[Run, AnyArray]:
        summary, sketch, best = job.placement.local(_set_up(key, job, problem, active, size))
        stage, rules, thinning = summary or problem, job.rules, to_host(sketch.thinning)
        budget = _budget(job, sketch, binned=summary is not None and size is None)
        if summary is not None:
            xp = namespace(thinning, rules)
            # Bins stand for the data so well that their optimum is often the answer.
            rough = xp.maximum(rules.tol, _SUBSAMPLE_TOL)
            rules = rules._replace(tol=xp.where(thinning > 1, rough, rules.tol / 10))
        if earlier is not None:
            best = climb(stage, hand_over(earlier, 1 / thinning), rules, callback)
            budget = budget._replace(n_init=np.int32(0))
        state = try_starts(stage, sketch, best, budget, rules, callback)
        best, in_doubt = state.best, (state.refusals == 0) & job.thorough & (active.sum() > 1)
        if summary is None:
            return _resume(best, rules), in_doubt
        if stage.blocks.log_priors is not None:
            # The labels weigh so little in a subsample that a run may have drifted from them.
            best = begin_trial(stage, best.spot.weights, best.spot.params, best.history)
        return hand_over(best, thinning), in_doubt

    first, *larger = subsample_sizes(problem, job.data, len(active))
    found, in_doubt = on_summary(first, None)
    if not larger:
        return found
    # A component that the subsample can spare may belong to a cluster that only more rows show.
    return only_if(in_doubt, lambda: on_summary(larger[0], found)[0], found)


def _budget(job: Job, sketch: Sketch, binned: bool) -> Budget:
    """Return the budget of a search, which grows with K and with how cheap its trials are."""
    thinning, active = to_host((sketch.thinning, sketch.active))
    xp, n_active = namespace(thinning, active, job.thorough), active.sum(dtype=np.int32)
    n = job.data.x.shape[0]
    if binned:
        scale = np.clip(n / _AFFORDABLE_ROWS, 4, 9) ** 0.5
    else:
        scale = min(_AFFORDABLE_ROWS / sketch.weights.size, 1) ** 0.5
    patience = xp.minimum(3 * n_active, _MOST_PATIENCE).astype(thinning.dtype) * float(scale)
    return Budget(
        n_init=xp.where(n_active > 1, job.n_init, 1),
        patience=xp.where(job.thorough, xp.maximum(patience, 4), 1).astype(np.int32),
        progress=xp.where(thinning > 1, _SUBSAMPLE_PROGRESS, _PROGRESS).astype(thinning.dtype),
        confirmations=np.int32(_CONFIRMATIONS * (2 if binned and n > SINGLE_BLOCK else 1)),
    )


def _resume(run: Run, rules: Rules) -> Run:
    """Let a run go on if only the limits of a trial stopped it."""
    verdict, n_iter = to_host((run.verdict, run.n_iter))
    cut_short = (verdict.reason == int(Reason.ABANDONED)) | (verdict.reason == int(Reason.MAX_ITER))
    exhausted = verdict._replace(reason=np.int32(Reason.MAX_ITER))
    return run._replace(
        verdict=choose(cut_short, choose(n_iter < rules.max_iter, Verdict(), exhausted), verdict)
    )
