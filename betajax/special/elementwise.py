"""Derivative rules and blocking for elementwise functions."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

_BLOCK = 512


def same_rank(*arrays: Any) -> list[Array]:
    """Add leading axes of length 1, so that the arrays broadcast without rank promotion.

    Unlike broadcasting them first, this does not repeat the work that depends on one alone.
    """
    rank = max(map(jnp.ndim, arrays))
    return [jax.lax.broadcast_to_rank(array, rank) for array in arrays]


def define_partials(function: jax.custom_jvp, *partials: Callable[..., Array]) -> None:
    """Give an elementwise function its partial derivatives, of which only those in use are traced.

    `custom_jvp.defjvps` would evaluate them all, and multiply the unused ones by zero.
    """

    @partial(function.defjvp, symbolic_zeros=True)
    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
        terms = (_times(partials[i](*same_rank(*primals)), tangents[i]) for i in _moving(tangents))
        return function(*primals), sum(terms)


def _times(slope: Array, tangent: Array) -> Array:
    return jnp.multiply(*same_rank(slope, tangent))


def _moving(tangents: tuple[Any, ...]) -> list[int]:
    return [i for i, dot in enumerate(tangents) if not isinstance(dot, SymbolicZero | None)]


def forward_differentiated(function: Callable[..., Any]) -> Callable[..., Any]:
    """Take the partial derivatives of an elementwise function in forward mode, to any order.

    Reverse mode then only multiplies by them. It never enters a `while_loop`, which it cannot do,
    nor the discarded side of a `where`, whose NaN it would spread.
    """
    wrapped = jax.custom_jvp(function)

    @partial(wrapped.defjvp, symbolic_zeros=True)
    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = _moving(tangents)

        def with_partials(*arguments: Array) -> tuple[Any, Any]:
            def along(*seeds: Array) -> tuple[Any, Any]:
                def restricted(*moved: Array) -> Any:
                    changed = dict(zip(moving, moved, strict=True))
                    return function(*(changed.get(i, fixed) for i, fixed in enumerate(arguments)))

                starts = [arguments[i] for i in moving]
                directions = [jnp.full_like(*pair) for pair in zip(starts, seeds, strict=True)]
                return jax.jvp(restricted, starts, directions)

            # All the directions at once, so that a loop in the function is compiled and run once.
            values, slopes = jax.vmap(along, out_axes=(None, 0))(*np.eye(len(moving), dtype=bool))
            partials = [jax.tree.map(itemgetter(i), slopes) for i in range(len(moving))]
            # Or XLA copies the last steps into each consumer, and compiles many more kernels.
            return jax.lax.optimization_barrier((values, partials))

        def chain(*partials: Array) -> Any:
            return sum(
                _times(slope, tangents[i]) for i, slope in zip(moving, partials, strict=True)
            )

        value, partials = forward_differentiated(with_partials)(*primals)
        return value, jax.tree.map(chain, *partials)

    return wrapped


def blockwise(function: Callable[..., Array], *arguments: Any, slow: Array | None = None) -> Array:
    """Apply an elementwise function to one block at a time of arrays, or pytrees, of one shape.

    A block stays in the cache through the function's loops, and a slow element holds up only its
    own block. Elements marked as `slow` are first moved together, so that they hold up few.
    """
    first = jax.tree.leaves(arguments)[0]
    shape, size = first.shape, first.size
    if size <= 16 * _BLOCK:
        return function(*arguments)
    flat = jax.tree.map(jnp.ravel, arguments)
    if slow is not None:
        ahead = jnp.cumsum(slow, dtype=int)
        place = jnp.where(slow.ravel(), size - ahead, jnp.arange(size) - ahead)
        moved = jax.tree.map(lambda array: jnp.empty_like(array).at[place].set(array), flat)
        return blockwise(function, *moved)[place].reshape(shape)
    blocks = jax.tree.map(
        lambda array: jnp.pad(array, (0, -size % _BLOCK), "edge").reshape(-1, _BLOCK), flat
    )
    return jax.lax.map(lambda block: function(*block), blocks).ravel()[:size].reshape(shape)
