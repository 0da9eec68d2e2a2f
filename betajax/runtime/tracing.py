"""Whether values are known on the host, or traced by `jit`, `vmap` or `grad`.

An eager call looks at its data in NumPy, which needs no compilation. These helpers let the same
code run under a trace, where it must assume that the data can hold anything.
"""

import functools
from collections.abc import Callable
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


def possibly(test: Callable[..., AnyArray], *values: PyTree) -> bool:
    """Tell whether `test` can be true for any entry. It is not called on traced `values`."""
    return is_traced(values) or bool(np.any(test(*values)))


def certainly(test: Callable[..., AnyArray], *values: PyTree) -> bool:
    """Tell whether `values` are on the host, and `test` is true for any entry."""
    return namespace(values) is np and bool(np.any(test(*to_host(values))))


def jit_unless_on_host(function: Callable[P, T]) -> Callable[P, T]:
    """Compile `function` as a whole whenever its arguments need `jax.numpy`."""
    compiled = jax.jit(function)

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if namespace(args, kwargs) is np else compiled)(*args, **kwargs)

    return dispatch


def to_host(tree: T) -> T:
    """Turn every leaf into a NumPy array, unless one is traced."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)
