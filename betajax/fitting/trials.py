"""Runs of EM from many starts on one summary, for as long as the best one is in doubt."""

import enum
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from betajax.fitting.annealing import annealed_start
from betajax.fitting.climb import Callback, Run, begin, climb
from betajax.fitting.problem import Problem
from betajax.fitting.relabelling import match_labels
from betajax.fitting.starts import Sketch, Style, fresh_start
from betajax.fitting.stopping import Rules
from betajax.fitting.swaps import propose_swap
from betajax.tracing import AnyArray, PyTree, choose, namespace, only_if, repeat, switch, to_host

_TRIAL_ITERATIONS = 300
_REAL_GAIN = 0.03
"""A trial that gains fewer nats has found the same maximum again."""
_OPTIMISM, _NOISE = 3, 30
"""A merge is cheap below `_OPTIMISM` × the best gain + `_NOISE` nats, since refits are short."""
_FEW_ROWS = 30
"""A smaller component has many maxima that differ in a few rows, so it is always in doubt."""
_DISTINCT = 0.3
"""Components are distinct if every merge costs this many nats per row of an average component."""
_STYLES = np.array([Style.K_MEANS, Style.BACKGROUND, *[Style.SCATTERED] * 4], np.int32)


class Kind(enum.IntEnum):
    """The kinds of trial."""

    FRESH = 0
    SWAP = 1
    ANNEALED = 2
    DONE = 3


class Budget(NamedTuple):
    """How long a search on one summary goes on.

    Attributes
    ----------
    n_init : ()
        The fresh starts that come first.
    patience : ()
        The runs in a row that may fail to make `progress`.
    progress : ()
        A gain in nats.
    confirmations : ()
        The scattered starts that must reach a maximum of overlapping components to settle it.
    """

    n_init: AnyArray
    patience: AnyArray
    progress: AnyArray
    confirmations: AnyArray


class Proposal(NamedTuple):
    """A start, what a swap's candidates showed, and the effort that annealing took, in trials."""

    weights: Array
    params: PyTree
    cheap: AnyArray = np.False_
    distinct: AnyArray = np.False_
    effort: AnyArray = np.int32(0)


class Progress(NamedTuple):
    """The state of a search."""

    best: Run
    trial: AnyArray = np.int32(0)
    n_fresh: AnyArray = np.int32(0)
    failures: AnyArray = np.int32(0)
    """Runs since the last one that made progress."""
    confirmations: AnyArray = np.int32(0)
    """Scattered starts that have reached the best maximum."""
    refusals: AnyArray = np.int32(0)
    """Proposals of a swap in a row that found no cheap merge in the best run."""
    distinct: AnyArray = np.False_
    """Whether the last of them found the components distinct."""
    swapped_in_vain: AnyArray = np.False_
    """Whether the last trial was a swap that gained nothing."""
    annealing: AnyArray = np.int32(0)
    """The effort that has gone into annealing since the last progress."""


def _style(state: Progress) -> AnyArray:
    """Return the `Style` of the next fresh start. Only scattered ones can confirm a maximum."""
    xp = namespace(state.trial)
    in_turn = xp.asarray(_STYLES)[state.n_fresh % len(_STYLES)]
    return xp.where(state.refusals > 0, _STYLES[-1], in_turn)


def _fresh(summary: Problem, sketch: Sketch, state: Progress) -> Proposal:
    return Proposal(*fresh_start(summary, sketch, state.trial, _style(state)))


@jax.jit
def _swapped(summary: Problem, sketch: Sketch, state: Progress) -> Proposal:
    # After failures, noise in the scores lets other moves have their turn.
    noise = (3 * state.failures).clip(max=20).astype(sketch.weights.dtype)
    swap = propose_swap(summary, sketch, state.best, state.trial, noise)
    mean_count = sketch.weights.sum() / sketch.active.sum(dtype=noise.dtype)
    small = sketch.active & (state.best.spot.statistics.counts < _FEW_ROWS)
    # On a line, two tails can look distinct where one wide component would cover both.
    on_a_line = summary.family.lies_on_a_line(summary.encoding.cells)
    return Proposal(
        swap.weights,
        swap.params,
        cheap=small.any() | (swap.least_cost < _OPTIMISM * swap.most_gain.clip(min=0) + _NOISE),
        distinct=(swap.least_cost > _DISTINCT * mean_count) & (not on_a_line),
    )


@jax.jit
def _annealed(summary: Problem, sketch: Sketch, state: Progress) -> Proposal:
    weights, params, slow = annealed_start(summary, sketch, state.best.spot, state.trial)
    return Proposal(weights, params, effort=1 + 2 * slow.astype(np.int32))


@jax.jit
def begin_trial(summary: Problem, weights: Array, params: PyTree, history: Array) -> Run:
    """Begin a run, with the components in the order that any labels favour."""
    return begin(summary, *match_labels(summary, weights, params), history)


def outranks(run: Run, other: Run, margin: AnyArray) -> AnyArray:
    """Tell whether `run` has fewer unsound components, or as many and a higher objective."""
    (faults, objective), (other_faults, other_objective) = to_host(
        ((run.unsound, run.spot.objective), (other.unsound, other.spot.objective))
    )
    fewer = other_faults.sum() - faults.sum()
    higher = (fewer == 0) & (objective - margin > other_objective)
    return (objective > -np.inf) & ((fewer > 0) | higher | ~(other_objective > -np.inf))


def _agree(run: Run, other: Run) -> AnyArray:
    """Tell whether two runs have the same objective, as far as the dtype can show."""
    first, second = to_host((run.spot.objective, other.spot.objective))
    slack = 3 * _REAL_GAIN + 8 * float(np.finfo(first.dtype).eps) * abs(second)
    with np.errstate(invalid="ignore"):
        return abs(first - second) < slack


def _is_crowded(sketch: Sketch, run: Run) -> bool:
    """Tell whether parameters so outnumber rows that each row stays in its first component."""
    n_slots, n_parameters = len(sketch.active), run.step.size
    return n_slots > 1 and n_parameters // n_slots > 32 and 2 * n_parameters > sketch.weights.size


def _small_cluster_penalty(sketch: Sketch, run: Run) -> AnyArray:
    """Return what small components gain by fitting noise, which in a crowd beats real clusters."""
    if not _is_crowded(sketch, run):
        return 0
    active, counts = to_host((sketch.active, run.spot.statistics.counts))
    xp = namespace(counts, active)
    per_parameter = xp.where(active, 0.5 / xp.maximum(counts - 1, 0.25), 0)
    return (run.step.size // len(active)) * per_parameter.sum()


def _next_kind(state: Progress, budget: Budget, n_active: AnyArray, anneals: int) -> AnyArray:
    """Return the `Kind` of the next trial.

    Swaps and fresh starts take turns while some merge is cheap. Once none is, distinct components
    get a second look, and overlapping ones need confirmation by fresh starts.
    """
    xp = namespace(state.trial)
    confirmed = state.confirmations >= budget.confirmations
    settled = xp.where(state.distinct, state.refusals > 1, confirmed) & (state.refusals > 0)
    in_time = state.trial < budget.n_init + 2 * budget.patience + 8 * n_active
    searching = ~settled & (state.failures < budget.patience) & in_time
    swap = xp.where(state.refusals > 0, state.distinct, ~state.swapped_in_vain)
    annealing = (state.annealing < anneals) & (state.trial < budget.n_init + 200 + 8 * n_active)
    kind = xp.where(annealing, int(Kind.ANNEALED), int(Kind.DONE))
    kind = xp.where(searching, xp.where(swap, int(Kind.SWAP), int(Kind.FRESH)), kind)
    kind = xp.where(n_active > 1, kind, int(Kind.DONE))
    return xp.where(state.trial < budget.n_init, int(Kind.FRESH), kind)


def _record(
    state: Progress, kind: AnyArray, proposal: Proposal, run: Run, sketch: Sketch, budget: Budget
) -> Progress:
    """Return the state after a trial."""
    xp, best = namespace(state.trial), state.best
    fresh, swapped = kind == int(Kind.FRESH), kind == int(Kind.SWAP)
    scattered = fresh & (_style(state) == int(Style.SCATTERED))
    refused = swapped & ~proposal.cheap
    handicap = _small_cluster_penalty(sketch, run) - _small_cluster_penalty(sketch, best)
    gained = outranks(run, best, _REAL_GAIN + handicap) | (fresh & (state.trial == 0))
    progressed = outranks(run, best, budget.progress + handicap)
    agrees = _agree(run, best)
    moved = gained & ~agrees

    def count(counter: AnyArray, event: AnyArray, reset: AnyArray = np.False_) -> AnyArray:
        return xp.where(reset, 0, counter).astype(np.int32) + event.astype(np.int32)

    return Progress(
        best=choose(gained, run, best),
        trial=state.trial + 1,
        n_fresh=count(state.n_fresh, fresh),
        failures=count(
            state.failures, ~refused & ~progressed, progressed & (kind != int(Kind.ANNEALED))
        ),
        confirmations=count(state.confirmations, scattered & (moved | agrees), moved),
        refusals=count(
            state.refusals, refused, (moved & (kind != int(Kind.ANNEALED))) | (swapped & ~refused)
        ),
        distinct=xp.where(swapped, proposal.distinct, state.distinct),
        swapped_in_vain=swapped & ~gained,
        annealing=xp.where(progressed, 0, state.annealing + proposal.effort).astype(np.int32),
    )


def try_starts(
    summary: Problem,
    sketch: Sketch,
    best: Run,
    budget: Budget,
    rules: Rules,
    callback: Callback | None,
) -> Progress:
    """Run EM from fresh starts and from changes to the best run, until that one is trusted."""
    xp, n_active = namespace(sketch, rules, best), to_host(sketch.active).sum(dtype=np.int32)
    rules = rules._replace(max_iter=xp.minimum(rules.max_iter, _TRIAL_ITERATIONS))
    anneals = summary.family.shakes * _is_crowded(sketch, best)
    if anneals:
        # There, annealing finds what swaps and fresh starts cannot.
        budget = budget._replace(patience=xp.minimum(budget.patience, 4))
    proposers = [_fresh] + [_swapped] * (len(sketch.active) > 1) + [_annealed] * (anneals > 0)

    def attempt(state: Progress) -> Progress:
        kind = _next_kind(state, budget, n_active, anneals)
        proposal = switch(kind, proposers, summary, sketch, state)
        proposal = Proposal(*proposal[:2], *to_host(proposal[2:]))
        unsound, objective = to_host((state.best.unsound, state.best.spot.objective))
        target = xp.where(unsound.any(), rules.target, objective + 3 * _REAL_GAIN)

        def run_em() -> Run:
            run = begin_trial(summary, proposal.weights, proposal.params, state.best.history)
            return climb(summary, run, rules._replace(target=target), callback)

        run = only_if((kind != int(Kind.SWAP)) | proposal.cheap, run_em, state.best)
        return _record(state, kind, proposal, run, sketch, budget)

    def goes_on(state: Progress) -> AnyArray:
        return _next_kind(state, budget, n_active, anneals) != int(Kind.DONE)

    return repeat(goes_on, attempt, Progress(best))
