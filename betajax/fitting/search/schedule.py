"""Which kind of trial comes next, and when the search ends.

After the first fresh starts come swaps, with a fresh start after each one that fails. A swap that
does not look promising is declined without a run of EM, which is evidence for the best run. If the
components are distinct, a second declined swap ends the search. If they overlap, scattered starts
must reach the same maximum a few times. The search also ends when its patience runs out.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.settings import SEARCH
from betajax.runtime.arrays import first_that_holds
from betajax.runtime.tracing import AnyArray


class Trial(enum.IntEnum):
    """The kinds of trial."""

    FRESH = 0
    SWAP = 1
    ANNEALED = 2  # A restart from a few rows, which is annealed if they show too little.
    CONTINUED = 3  # An earlier run goes on, without the limits of a trial.
    NONE = 4


class Budget(NamedTuple):
    """How long a search on one summary may go on."""

    n_init: Array  # The fresh starts that come first.
    patience: Array  # The runs in a row that may fail to gain `progress` nats.
    progress: Array
    confirmations: Array
    max_trials: Array
    annealing_effort: Array
    max_annealed_trials: Array


class Tally(NamedTuple):
    """What the trials so far have shown."""

    n_trials: AnyArray = np.int32(0)
    n_fresh: AnyArray = np.int32(0)
    failures: AnyArray = np.int32(0)  # Runs since the last progress.
    confirmations: AnyArray = np.int32(0)  # Scattered starts that have reached the best maximum.
    declined: AnyArray = np.int32(0)  # Swaps in a row that were declined at the best maximum.
    distinct: AnyArray = np.False_
    """Whether the last swap that was proposed found the components distinct."""
    swap_failed: AnyArray = np.False_  # Whether the last trial was a swap that gained nothing.
    annealing_effort: AnyArray = np.int32(0)
    """The effort that has gone into annealing since the last progress."""


class Proposal(NamedTuple):
    """What is known about a start before it is run."""

    declined: AnyArray = np.False_
    distinct: AnyArray = np.False_
    annealing_effort: AnyArray = np.int32(0)


class Outcome(NamedTuple):
    """How a trial's run compares with the best one before it."""

    better: Array
    progressed: Array  # It is better by enough to renew the patience.
    same_maximum: Array


def next_trial(tally: Tally, budget: Budget, n_active: Array) -> Array:
    """Return the kind of the next trial: fresh, a swap, annealed or none."""
    trusted = tally.declined > 0
    reached_often = tally.confirmations >= budget.confirmations
    confirmed = jnp.where(tally.distinct, tally.declined > 1, reached_often)
    patient = (tally.failures < budget.patience) & (tally.n_trials < budget.max_trials)
    searching = patient & ~(trusted & confirmed) & (n_active > 1)
    swap_is_due = jnp.where(trusted, tally.distinct, ~tally.swap_failed)
    anneals = tally.annealing_effort < budget.annealing_effort
    anneals &= tally.n_trials < budget.max_annealed_trials
    return first_that_holds(
        {
            Trial.FRESH: (tally.n_trials < budget.n_init) | (searching & ~swap_is_due),
            Trial.SWAP: searching,
            Trial.ANNEALED: anneals,
        },
        Trial.NONE,
    )


def is_scattered(tally: Tally) -> Array:
    """Tell whether the next fresh start is a scattered one, as it must be to confirm a maximum."""
    return (tally.declined > 0) | (tally.n_fresh % SEARCH.k_means_period > 0)


def count_trial(tally: Tally, trial: Array, proposal: Proposal, outcome: Outcome) -> Tally:
    """Return the tally after one more trial."""
    fresh, swap, annealed = (
        trial == int(kind) for kind in (Trial.FRESH, Trial.SWAP, Trial.ANNEALED)
    )
    new_maximum = outcome.better & ~outcome.same_maximum & ~annealed
    scattered = fresh & is_scattered(tally)

    def count(counter: Array, event: Array, reset: AnyArray = np.False_) -> Array:
        return jnp.where(reset, 0, counter) + event.astype(jnp.int32)

    # Annealing comes last, and its gains do not reopen the rest of the search.
    return Tally(
        n_trials=tally.n_trials + 1,
        n_fresh=count(tally.n_fresh, fresh),
        failures=count(
            tally.failures,
            ~proposal.declined & ~outcome.progressed,
            reset=outcome.progressed & ~annealed,
        ),
        confirmations=count(
            tally.confirmations, scattered & (new_maximum | outcome.same_maximum), reset=new_maximum
        ),
        declined=count(
            tally.declined, proposal.declined, reset=new_maximum | (swap & ~proposal.declined)
        ),
        distinct=jnp.where(swap, proposal.distinct, tally.distinct),
        swap_failed=swap & ~outcome.better,
        annealing_effort=jnp.where(
            outcome.progressed, 0, tally.annealing_effort + proposal.annealing_effort
        ),
    )
