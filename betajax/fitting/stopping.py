"""The stop rule: when a run of EM ends, and why.

A small last step does not show convergence, because EM can crawl for thousands of nats. So the rule
bounds an estimate of all the gain that remains, and a reason must hold on several steps in a row.
"""

import enum
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.settings import EM
from betajax.runtime.arrays import choose, first_that_holds
from betajax.runtime.tracing import AnyArray


class StopReason(enum.IntEnum):
    """Why a run stopped, or why it is about to."""

    NONE = 0
    CONVERGED = 1  # The estimated remaining gain is below the tolerance.
    ABANDONED = 2  # It will not overtake the best run so far.
    STALLED = 3  # There is more to gain, but the M-step does not lead uphill.
    COLLAPSED = 4  # A component shrank to a point, or the start was not finite.
    MAX_ITER = 5


class StoppingRule(NamedTuple):
    """When a run stops, and how it steps. All are arrays, so that none causes a compilation."""

    tol: AnyArray
    max_iter: AnyArray
    accelerate: AnyArray
    target: AnyArray
    """The run is abandoned once this objective looks out of reach. It is −inf if there is none."""


class StopState(NamedTuple):
    """What the latest steps say about stopping."""

    reason: AnyArray = np.int32(StopReason.NONE)
    streak: AnyArray = np.int32(0)  # The number of steps in a row on which `reason` has held.
    stopped: AnyArray = np.False_

    def is_due_to(self, *reasons: StopReason) -> Array:
        """Tell whether `reason` is one of these."""
        return functools.reduce(jnp.logical_or, [self.reason == int(each) for each in reasons])

    def reopened(self) -> StopState:
        """Let a run go on with other data. If it had converged, one more step must confirm that."""
        return StopState(self.reason, self.streak.clip(max=EM.confirming_steps - 1))


class StepReport(NamedTuple):
    """What the stop rule needs to know about one step."""

    objective: Array
    remaining: Array  # The estimated gain that is left, beyond rounding error.
    remaining_by_em: Array  # The same, from the rate at which the gains of plain EM shrink.
    accepted: Array
    stalled: Array
    collapsed: Array


def check_stop(before: StopState, step: StepReport, n_iter: Array, rule: StoppingRule) -> StopState:
    """Return the state after iteration `n_iter`, where 0 is the evaluation of the start."""
    reason = _first_reason(step, rule)
    streak = jnp.where(reason == before.reason, before.streak + 1, 1)
    # A rejected step leaves the run where it was, so it confirms nothing.
    informative = step.accepted | step.stalled | step.collapsed
    reason, streak = choose(informative, (reason, streak), (before.reason, before.streak))

    may_be_kept = step.collapsed & ~jnp.isfinite(rule.target)
    needed = jnp.where(may_be_kept, np.int32(EM.steps_after_collapse), EM.confirming_steps)
    confirmed = (reason != int(StopReason.NONE)) & (streak >= needed)
    # A run too short for that has converged if all its steps say so, by both estimates.
    unanimous = (reason == int(StopReason.CONVERGED)) & (streak > n_iter)
    unanimous &= step.remaining_by_em <= rule.tol
    exhausted = n_iter >= rule.max_iter
    reason = jnp.where(exhausted & ~confirmed & ~unanimous, int(StopReason.MAX_ITER), reason)

    failed = ~jnp.isfinite(step.objective)
    reason = jnp.where(failed, int(StopReason.COLLAPSED), reason)
    return StopState(reason, streak, confirmed | exhausted | failed)


def _first_reason(step: StepReport, rule: StoppingRule) -> Array:
    return first_that_holds(
        {
            StopReason.COLLAPSED: step.collapsed,
            StopReason.ABANDONED: step.objective + EM.abandon_factor * step.remaining < rule.target,
            StopReason.CONVERGED: step.remaining <= rule.tol,
            StopReason.STALLED: step.stalled,
        },
        StopReason.NONE,
    )
