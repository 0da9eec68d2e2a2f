"""Fresh starts, swaps and shakes on one summary, for as long as they pay."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from betajax.fitting.climb import Callback, Run, begin, climb
from betajax.fitting.job import Rules
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch, fresh_start, shaken_start
from betajax.fitting.swaps import propose_swap
from betajax.tracing import AnyArray, choose, namespace, repeat, switch, to_host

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


@jax.jit
def _fresh(summary: Problem, sketch: Sketch, state: Progress) -> tuple[Run, Array]:
    weights, params = fresh_start(summary, sketch, state.trial)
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


class Budget(NamedTuple):
    """How long a search on one summary goes on."""

    n_init: AnyArray
    most_swaps: AnyArray
    most_shakes: AnyArray
    patience: AnyArray
    """The swaps that may be climbed in vain."""
    progress: AnyArray
    """The gain that renews that patience."""
    n_active: AnyArray
    whole: AnyArray
    """Whether the summary loses nothing, and the search is thorough."""

    def next_kind(self, state: Progress) -> AnyArray:
        """Return the kind of trial to make next, or `_DONE`."""
        xp, last_swap = namespace(self, state[1:]), self.n_init + self.most_swaps
        hopeful = (state.refusals <= self.n_active) & (state.failures < self.patience)
        swap = hopeful & (state.trial < last_swap)
        shake = (state.shakes < self.most_shakes) & (state.trial < last_swap + 4 * self.most_shakes)
        later = xp.where(swap, _SWAP, xp.where(shake, _SHAKE, _DONE))
        return xp.where(state.trial < self.n_init, _FRESH, later)


def _is_crowded(sketch: Sketch, run: Run) -> bool:
    """Tell whether parameters so outnumber rows that each row stays in its first component."""
    n_slots, n_parameters = len(sketch.active), run.step.size
    return n_slots > 1 and n_parameters // n_slots > 32 and 2 * n_parameters > sketch.weights.size


def _flattery(sketch: Sketch, run: Run) -> AnyArray:
    """Return what small components gain by fitting noise, which in a crowd beats real clusters."""
    evidence, active, counts = to_host((sketch.evidence, sketch.active, run.spot.counts))
    spare_rows = namespace(counts).maximum(counts / evidence - 1, 0.25)
    return evidence * (run.step.size // len(active)) / 2 * (active / spare_rows).sum()


def _plan_trials(
    summary: Problem, sketch: Sketch, best: Run, n_init: AnyArray, thorough: AnyArray
) -> tuple[Budget, Sequence[Callable[..., tuple[Run, Array]]]]:
    """Return the budget, and the function that proposes each kind of trial."""
    evidence, active = to_host((sketch.evidence, sketch.active))
    xp, n_active = namespace(sketch, thorough), active.sum()
    # Known labels tie components to their places.
    may_swap = len(active) > 1 and summary.blocks.log_priors is None
    may_shake = _is_crowded(sketch, best) and summary.family.shakes > 0
    # Small gains are noise on a subsample and dear on many rows, so those searches end sooner.
    whole = thorough & (evidence == 1)
    afford = min(1, _AFFORDABLE_ROWS / sketch.weights.size)
    budget = Budget(
        n_init=n_init,
        most_swaps=_SWAPS_PER_COMPONENT * n_active * ((n_active > 1) & may_swap),
        most_shakes=summary.family.shakes * ((n_active > 1) & may_shake),
        patience=xp.maximum(whole * afford * _FAILURES_PER_COMPONENT * n_active, 1 + thorough),
        progress=xp.where(whole, _REAL_GAIN * evidence, _CLEAR_GAIN * evidence),
        n_active=n_active,
        whole=whole,
    )
    return budget, [_fresh, _swapped if may_swap else _fresh] + [_shaken] * may_shake


def try_starts(
    summary: Problem,
    sketch: Sketch,
    best: Run,
    n_init: AnyArray,
    rules: Rules,
    thorough: AnyArray,
    callback: Callback | None,
) -> Progress:
    """Climb from `n_init` fresh starts, then from changes to the best run while they pay."""
    xp, margin = namespace(sketch, rules), _REAL_GAIN * to_host(sketch.evidence)
    rules = rules._replace(max_iter=xp.minimum(rules.max_iter, _TRIAL_ITERATIONS))
    budget, proposals = _plan_trials(summary, sketch, best, n_init, thorough)

    def attempt(state: Progress) -> Progress:
        kind, best = budget.next_kind(state), state.best
        run, in_doubt = switch(kind, proposals, summary, sketch, state)
        unsound, objective, refused, in_doubt = to_host(
            (best.unsound, best.spot.objective, run.stopped, in_doubt)
        )
        bar = xp.where(unsound.any(), rules.bar, objective + margin)
        run = climb(summary, run, rules._replace(bar=bar), callback)
        crowded, swapped = _is_crowded(sketch, run), kind == _SWAP
        handicap = _flattery(sketch, run) - _flattery(sketch, best) if crowded else 0
        gained = outranks(run, best, margin + handicap)
        progressed = swapped & outranks(run, best, budget.progress)
        # K + 1 refusals end the search, or two if every component is plainly needed.
        refusal = xp.where(in_doubt & budget.whole, 1, budget.n_active // 2 + 1)
        refusals = xp.where(refused, state.refusals + refusal, state.refusals * ~swapped)
        return Progress(
            best=choose(gained | ((kind == _FRESH) & (state.trial == 0)), run, best),
            trial=state.trial + 1,
            failures=xp.where(progressed, 0, state.failures + (swapped & ~refused)),
            refusals=refusals.astype(np.int32),
            shakes=xp.where(gained, 0, state.shakes + (kind == _SHAKE)),
            in_doubt=in_doubt,
        )

    zero = np.int32(0)
    state = Progress(best, zero, zero, zero, zero, np.False_)
    return repeat(lambda state: budget.next_kind(state) != _DONE, attempt, state)
