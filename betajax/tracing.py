"""Run one piece of code on the host when values are known, and in JAX when they are traced.

Eager calls look at their data in NumPy, which needs no compilation, and loop in Python, which
answers Ctrl-C. The same functions run under `jit` and `vmap` through `jax.numpy` and `lax`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any
AnyArray: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer."""

P = ParamSpec("P")
T = TypeVar("T")


def is_traced(*trees: PyTree) -> bool:
    """Tell whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_spread(leaf: Any) -> bool:
    """Tell whether this is a concrete array whose parts lie on different devices."""
    return isinstance(leaf, jax.Array) and not is_traced(leaf) and not leaf.is_fully_replicated


def namespace(*trees: PyTree) -> Any:
    """Return `jax.numpy` if any leaf is traced or spread over devices, and `numpy` otherwise."""
    leaves = jax.tree.leaves(trees)
    return jnp if is_traced(leaves) or any(map(is_spread, leaves)) else np


def may_hold(mask: AnyArray) -> bool:
    """Tell whether any entry of `mask` can be true. Under a trace it always can."""
    return is_traced(mask) or bool(np.any(mask))


def jit_unless_on_host(function: Callable[P, T]) -> Callable[P, T]:
    """Compile `function` as a whole whenever its arguments need `jax.numpy`."""
    compiled = jax.jit(function)

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if namespace(args, kwargs) is np else compiled)(*args, **kwargs)

    return dispatch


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


def switch(index: AnyArray, branches: Sequence[Callable[..., T]], *operands: PyTree) -> T:
    """Call one of `branches`: directly, or through `lax.switch` under a trace."""
    if is_traced(index):
        return jax.lax.switch(index, branches, *operands)
    return branches[index](*operands)


def choose(condition: AnyArray, if_true: T, if_false: T) -> T:
    """Select between two pytrees of the same structure."""
    if not is_traced(condition):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def where_leading(condition: AnyArray, if_true: AnyArray, if_false: AnyArray) -> AnyArray:
    """Select by a `condition` on the leading axes, which are those of the rows or components."""
    rank = max(jnp.ndim(if_true), jnp.ndim(if_false))
    mask = condition.reshape(*condition.shape, *[1] * (rank - condition.ndim))
    return namespace(condition, if_true, if_false).where(mask, if_true, if_false)


def to_host(tree: T) -> T:
    """Turn every leaf into a NumPy array, unless one is traced."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)
