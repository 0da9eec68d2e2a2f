"""Random rows, drawn block by block, so that a key gives the same ones on any number of cores."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.data.blocks import join_blocks, pad_rows, split_rows
from betajax.runtime.arrays import aligned_empty, take
from betajax.runtime.compiled import Program, needs_jit
from betajax.runtime.fingerprint import count_cores
from betajax.runtime.tracing import AnyArray, PyTree, to_host


def draw_blocks(draw: Callable[..., PyTree], key: Array, blocks: PyTree) -> PyTree:
    """Call ``draw(key, size, per_row)`` for the `blocks` of `draw_rows`, each with a fresh key."""

    def draw_block(block: tuple[Array, Array | None]) -> PyTree:
        numbers, per_row = block
        return draw(jax.random.fold_in(key, numbers[:1].sum()), len(numbers), per_row)

    return jax.lax.map(draw_block, blocks)


def draw_rows(run: Program, key: Array, n: int, model: PyTree, per_row: AnyArray = None) -> PyTree:
    """Make `n` random rows by ``run(key, model, blocks)``. Outside a trace, cores share them."""
    if needs_jit() or jax.default_backend() != "cpu":
        blocks = split_rows((jnp.arange(n, dtype=jnp.int32), per_row))
        return join_blocks(run(key, model, blocks), n)
    blocks = split_rows((np.arange(n, dtype=np.int32), to_host(per_row)))
    size = math.ceil(len(blocks[0]) / min(count_cores(), len(blocks[0])))
    blocks = pad_rows(blocks, size * math.ceil(len(blocks[0]) / size))
    firsts = range(0, len(blocks[0]), size)
    shares = run.in_threads([(key, model, take(blocks, slice(i, i + size))) for i in firsts])

    def join(*leaves: Array) -> Array:
        whole = aligned_empty((len(blocks[0]), *leaves[0].shape[1:]), leaves[0].dtype)
        np.concatenate(leaves, out=whole)
        return jax.device_put(whole.reshape(blocks[0].size, *whole.shape[2:])[:n])

    return jax.tree.map(join, *shares)
