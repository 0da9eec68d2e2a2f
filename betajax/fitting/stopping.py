"""The stop rule: when a run of EM ends, and why."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.tracing import AnyArray

CONFIRMING_STEPS = 3
"""A reason to stop must hold on this many steps in a row."""
_STEPS_AFTER_COLLAPSE = 20
"""After a collapse the other components get this many steps, unless a sound run is at hand."""
_OPTIMISM = 100
"""A run is abandoned if this many times its estimated remaining gain would not catch up."""


class Reason(enum.IntEnum):
    """Why a run stopped, or why it is about to."""

    NONE = 0
    CONVERGED = 1
    """The estimated remaining gain is below the tolerance."""
    ABANDONED = 2
    """It will not overtake the best run so far."""
    STALLED = 3
    """There is more to gain, but the M-step does not lead uphill."""
    COLLAPSED = 4
    """A component shrank to a point, or the start was not finite."""
    MAX_ITER = 5


class Rules(NamedTuple):
    """When a run stops, and how it steps. All are dynamic, so that none causes a compilation."""

    tol: AnyArray
    max_iter: AnyArray
    accelerate: AnyArray
    target: AnyArray
    """Abandon the run once this objective looks out of reach."""


class Verdict(NamedTuple):
    """What the latest steps say about stopping.

    Attributes
    ----------
    reason : ()
        A `Reason`.
    streak : ()
        The number of steps in a row for which it has held.
    final : ()
        Whether the run has stopped.
    """

    reason: AnyArray = np.int32(Reason.NONE)
    streak: AnyArray = np.int32(0)
    final: AnyArray = np.False_


class Outlook(NamedTuple):
    """What one step shows.

    Attributes
    ----------
    objective : ()
    remaining : ()
        The estimated gain that is left, beyond rounding error.
    remaining_by_em : ()
        The same, from the rate at which the gains of plain EM shrink.
    accepted, stalled, collapsed : ()
        Whether the step was taken, whether no EM step can be, and whether a component collapsed.
    """

    objective: Array
    remaining: Array
    remaining_by_em: Array
    accepted: Array
    stalled: Array
    collapsed: Array


def judge(before: Verdict, outlook: Outlook, n_iter: Array, rules: Rules) -> Verdict:
    """Return the verdict after iteration `n_iter`, where 0 is the look at the start."""
    reason = _reason(outlook, rules)
    # A rejected step leaves the run where it was, so it confirms nothing.
    counts = outlook.accepted | outlook.stalled | outlook.collapsed
    streak = jnp.where(reason == before.reason, before.streak + 1, 1)
    reason = jnp.where(counts, reason, before.reason)
    streak = jnp.where(counts, streak, before.streak)

    lingers = outlook.collapsed & ~jnp.isfinite(rules.target)
    needed = jnp.where(lingers, np.int32(_STEPS_AFTER_COLLAPSE), CONFIRMING_STEPS)
    confirmed = (reason != int(Reason.NONE)) & (streak >= needed)
    # A run too short for that has converged if all its steps say so, by both estimates.
    unanimous = (reason == int(Reason.CONVERGED)) & (streak > n_iter)
    unanimous &= outlook.remaining_by_em <= rules.tol
    exhausted = n_iter >= rules.max_iter
    reason = jnp.where(exhausted & ~confirmed & ~unanimous, int(Reason.MAX_ITER), reason)

    failed = ~jnp.isfinite(outlook.objective)
    return Verdict(
        jnp.where(failed, int(Reason.COLLAPSED), reason), streak, confirmed | exhausted | failed
    )


def _reason(outlook: Outlook, rules: Rules) -> Array:
    """Return the first reason to stop that holds on this step."""
    conditions = {
        Reason.COLLAPSED: outlook.collapsed,
        Reason.ABANDONED: outlook.objective + _OPTIMISM * outlook.remaining < rules.target,
        Reason.CONVERGED: outlook.remaining <= rules.tol,
        Reason.STALLED: outlook.stalled,
    }
    reason = jnp.int32(Reason.NONE)
    for candidate, holds in reversed(conditions.items()):
        reason = jnp.where(holds, int(candidate), reason)
    return reason


def reopen(verdict: Verdict) -> Verdict:
    """Let a run go on with other data. If it had converged, one more step must confirm that."""
    return Verdict(verdict.reason, verdict.streak.clip(max=CONFIRMING_STEPS - 1), np.False_)
