"""Batches whose members run apart, and on all the cores where they can."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap, sequential_vmap

from betajax.runtime.arrays import take
from betajax.runtime.compiled import Program, needs_jit
from betajax.runtime.tracing import PyTree, is_on_host_cpu

_RUN = 10


def by_member[T](program: Program[T], adapt: Callable[..., tuple[Any, ...]]) -> Callable[..., T]:
    """Return `program` with this rule.

    Inside `jit` the members run in turn, on one core. A bare `vmap` hands the rule its values, so
    threads share out the members, and `adapt` may look at the arguments of each and change them.
    """
    wrapped = custom_vmap(lambda *args: program(*args))

    @jax.jit
    def in_turn(own: PyTree, shared: PyTree) -> T:
        # It is `sequential_vmap` that keeps the members of an outer batch apart too.
        run = sequential_vmap(lambda *args: program(*args))
        return jax.lax.map(lambda member: run(*_join(member, shared)), own)

    @wrapped.def_vmap
    def rule(size: int, batched: list[PyTree], *args: PyTree) -> tuple[T, PyTree]:
        own = jax.tree.map(lambda many, leaf: leaf if many else None, tuple(batched), args)
        shared = jax.tree.map(lambda many, leaf: None if many else leaf, tuple(batched), args)
        if size > 0 and is_on_host_cpu(args) and not needs_jit():
            own = jax.tree.map(_readable, own)
            results = program.in_threads([adapt(*_join(take(own, i), shared)) for i in range(size)])
            result = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *results))
        else:
            result = in_turn(own, shared)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def replicate[T](program: Program[T], key: jax.Array, n: int, *shared: PyTree) -> T:
    """Return ``program(key, indices, *shared)`` for the first `n` indices.

    Outside a trace, threads share out short runs of the indices, so one program serves any `n`.
    """
    if needs_jit():
        return program(key, np.arange(n, dtype=np.int32), *shared)
    runs = np.arange(n + -n % _RUN, dtype=np.int32).reshape(-1, _RUN)
    shared = jax.device_put(shared)
    results = program.in_threads([(key, indices, *shared) for indices in runs])
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:n], *results)


def _join(own: PyTree, shared: PyTree) -> PyTree:
    """Join two pytrees of one structure, each of which has None where the other has a leaf."""
    return jax.tree.map(
        lambda first, second: second if first is None else first,
        *(own, shared),
        is_leaf=lambda node: node is None,
    )


def _readable(leaf: Any) -> Any:
    """Return a NumPy view, which is far quicker to index, unless these are random keys."""
    return leaf if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else np.asarray(leaf)
