"""Programs that give a result for each row, block by block and on all the cores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.data.blocks import count_rows, join_blocks, pad_rows, split_rows
from betajax.runtime.arrays import aligned_empty, take
from betajax.runtime.compiled import Program, needs_jit
from betajax.runtime.fingerprint import count_cores
from betajax.runtime.tracing import AnyArray, PyTree, to_host


def by_row(
    run: Program, shared: tuple[Any, ...], rows: PyTree, padding: float = 0, **static: Any
) -> PyTree:
    """Return ``run(*shared, blocks, **static)`` for the blocks of `rows`, joined again."""
    n = count_rows(rows)
    if needs_jit() or jax.default_backend() != "cpu":
        return join_blocks(run(*shared, split_rows(rows, padding), **static), n)
    blocks = split_rows(to_host(rows), padding)
    size = math.ceil(count_rows(blocks) / count_cores())
    firsts = range(0, count_rows(blocks), size)
    shares = (pad_rows(take(blocks, slice(first, first + size)), size, padding) for first in firsts)
    results = run.in_threads([(*shared, share) for share in shares], **static)

    def join(*leaves: Array) -> Array:
        whole = aligned_empty((size * len(leaves), *leaves[0].shape[1:]), leaves[0].dtype)
        np.concatenate(leaves, out=whole)
        return jax.device_put(whole.reshape(math.prod(whole.shape[:2]), *whole.shape[2:])[:n])

    return jax.tree.map(join, *results)


def draw_blocks(draw: Callable[..., PyTree], key: Array, blocks: PyTree) -> PyTree:
    """Call ``draw(key, size, per_row)`` for the `blocks` of `draw_rows`, each with a fresh key."""

    def draw_block(block: tuple[Array, Array | None]) -> PyTree:
        numbers, per_row = block
        return draw(jax.random.fold_in(key, numbers[:1].sum()), len(numbers), per_row)

    return jax.lax.map(draw_block, blocks)


def draw_rows(run: Program, key: Array, n: int, model: PyTree, per_row: AnyArray = None) -> PyTree:
    """Make `n` random rows by ``run(key, model, blocks)``, the same on any number of cores."""
    numbers = (jnp if needs_jit() else np).arange(n, dtype=np.int32)
    return by_row(run, (key, model), (numbers, per_row))
