"""One piece of code for values that are known on the host, and for those that JAX traces.

An eager call looks at its data in NumPy, which needs no compilation, and loops in Python, which
answers Ctrl-C. Under `jit`, `vmap` or `grad` the same code must assume that the data can hold
anything, and loops in `lax`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from betajax.runtime.compiled import program

type PyTree = Any
type AnyArray = Any
"""A NumPy array, a JAX array or a tracer."""


def is_traced(*trees: PyTree) -> bool:
    """Tell whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_spread(leaf: Any) -> bool:
    """Tell whether this is a concrete array whose parts lie on different devices."""
    return isinstance(leaf, jax.Array) and not is_traced(leaf) and not leaf.is_fully_replicated


def is_on_host_cpu(*trees: PyTree) -> bool:
    """Tell whether the leaves are concrete, and each lies on one CPU device."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    return not is_traced(arrays) and all(
        [device.platform for device in array.devices()] == ["cpu"] for array in arrays
    )


def namespace(*trees: PyTree) -> Any:
    """Return `jax.numpy` if any leaf is traced or spread over devices, and `numpy` otherwise."""
    leaves = jax.tree.leaves(trees)
    return jnp if is_traced(leaves) or any(map(is_spread, leaves)) else np


def may_hold(mask: AnyArray) -> bool:
    """Tell whether any entry of `mask` can be true. Under a trace it always can."""
    return is_traced(mask) or bool(np.any(mask))


def possibly(test: Callable[..., AnyArray], *values: PyTree) -> bool:
    """Tell whether `test` can be true for any entry. It is not called on traced `values`."""
    return is_traced(values) or bool(np.any(test(*values)))


def certainly(test: Callable[..., AnyArray], *values: PyTree) -> bool:
    """Tell whether `values` are on the host, and `test` is true for any entry."""
    return namespace(values) is np and bool(np.any(test(*to_host(values))))


def jit_unless_on_host[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Compile `function` as a whole whenever its arguments need `jax.numpy`."""
    compiled = program(function)

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if namespace(args, kwargs) is np else compiled)(*args, **kwargs)

    return dispatch


def to_host[T](tree: T) -> T:
    """Turn every leaf into a NumPy array, unless one is traced."""
    return tree if is_traced(tree) else jax.tree.map(_fetch, tree)


def _fetch(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable and is_spread(leaf):
        return multihost_utils.process_allgather(leaf, tiled=True)  # Other processes hold parts.
    return np.asarray(leaf)


def repeat[T](go_on: Callable[[T], AnyArray], step: Callable[[T], T], state: T) -> T:
    """Apply `step` while `go_on` holds: a Python loop, or `lax.while_loop` under a trace."""
    if is_traced(state):
        return jax.lax.while_loop(go_on, step, state)
    while go_on(state):
        state = step(state)
    return state


def only_if[T](condition: AnyArray, compute: Callable[[], T], otherwise: T) -> T:
    """Return `compute()` if `condition` holds.

    It is a loop of at most one turn, which stays idle under `vmap` unless some member needs it;
    `lax.cond` would always run both branches there.
    """
    return repeat(lambda s: s[1], lambda _: (compute(), np.False_), (otherwise, condition))[0]


def run_in_stretches[T](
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
