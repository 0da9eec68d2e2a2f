"""Loops that run in Python on the host, where they answer Ctrl-C, and in `lax` under a trace."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from betajax.runtime.tracing import AnyArray, is_traced

T = TypeVar("T")


def repeat(go_on: Callable[[T], AnyArray], step: Callable[[T], T], state: T) -> T:
    """Apply `step` while `go_on` holds: a Python loop, or `lax.while_loop` under a trace."""
    if is_traced(state):
        return jax.lax.while_loop(go_on, step, state)
    while go_on(state):
        state = step(state)
    return state


def only_if(condition: AnyArray, compute: Callable[[], T], otherwise: T) -> T:
    """Return `compute()` if `condition` holds.

    It is a loop of at most one turn, which stays idle under `vmap` unless some member needs it;
    `lax.cond` would always run both branches there.
    """
    return repeat(lambda s: s[1], lambda _: (compute(), np.False_), (otherwise, condition))[0]


def run_in_stretches(
    advance: Callable[[T, AnyArray], T],
    is_finished: Callable[[T], AnyArray],
    state: T,
    n_steps: int,
    report: Callable[[T, T], None],
) -> T:
    """Drive a compiled loop to its end. ``advance(state, n)`` makes at most `n` of its steps.

    On the host the loop pauses every `n_steps` to `report` the states before and after.
    """
    if is_traced(state):
        return advance(state, np.int32(np.iinfo(np.int32).max))
    while not np.asarray(is_finished(state)):
        before, state = state, advance(state, np.int32(n_steps))
        report(before, state)
    return state
