"""Rows cut into blocks, so that no array of rows × components is ever whole."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.tracing import AnyArray, PyTree

FILLER = 0.5
"""Stands in for the values of rows that carry no weight. Every family can score it."""
SINGLE_BLOCK = 4096
"""Data with at most this many rows is one block."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """The non-zero entries of a table, sorted by row. It is always one block.

    Entries that have the same column and value share a *pair*, which is evaluated once.
    """

    rows: AnyArray
    pairs: AnyArray
    pair_columns: AnyArray
    pair_values: AnyArray
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.pair_values.dtype


def padded_size(n: int) -> int:
    """Round `n` up to one of a few sizes, so that similar inputs share a compiled program."""
    sizes_per_octave = 2 if n <= SINGLE_BLOCK else 8
    grain = max(2 ** (n - 1).bit_length() // (2 * sizes_per_octave), 64)
    return grain * math.ceil(n / grain)


def pad_rows(x: AnyArray, n: int, fill: float = FILLER) -> AnyArray:
    """Extend `x` to `n` rows."""
    if isinstance(x, SparseRows):
        return dataclasses.replace(x, shape=(n, x.shape[1]))
    if len(x) == n:
        return x
    xp = np if isinstance(x, np.ndarray) else jnp
    return xp.concatenate([x, xp.full((n - len(x), *x.shape[1:]), fill, x.dtype)])


def split_rows(x: AnyArray, *per_row: Array | None) -> tuple[AnyArray, ...]:
    """Cut `x`, and arrays that go with its rows, into equal blocks along a new first axis."""
    if isinstance(x, SparseRows):
        return jax.tree.map(lambda leaf: leaf[None], (x, *per_row))
    n = len(x)
    # A CPU wants a block to stay in its cache; an accelerator wants few, large kernels.
    most = 2048 if jax.default_backend() == "cpu" else 2**18
    n_blocks = 1 if n <= SINGLE_BLOCK else math.ceil(n / most)
    size = math.ceil(n / n_blocks)
    padded = jax.tree.map(lambda array: pad_rows(array, n_blocks * size, 0), per_row)
    arrays = (pad_rows(x, n_blocks * size), *padded)
    return jax.tree.map(lambda array: array.reshape(n_blocks, size, *array.shape[1:]), arrays)


def map_rows(function: Callable[..., PyTree], x: AnyArray, *per_row: Array | None) -> PyTree:
    """Apply a function from rows to arrays with one entry a row, block by block."""
    results = jax.lax.map(lambda block: function(*block), split_rows(x, *per_row))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[: x.shape[0]], results)


def draw_rows(draw: Callable[..., PyTree], key: Array, n: int, *per_row: Array | None) -> PyTree:
    """Make `n` random rows by ``draw(key, size, *per_row)``, with a fresh key for each block."""

    def draw_block(rows: Array, *per_row: Array | None) -> PyTree:
        return draw(jax.random.fold_in(key, rows[:1].sum()), len(rows), *per_row)

    return map_rows(draw_block, jnp.arange(n), *per_row)


def sum_blocks(function: Callable[[PyTree], PyTree], blocks: PyTree) -> PyTree:
    """Add up `function` over the first axis of `blocks`."""
    first = jax.tree.map(lambda leaf: leaf[0], blocks)
    if len(jax.tree.leaves(blocks)[0]) == 1:
        return function(first)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))

    def add(carry: PyTree, block: PyTree) -> tuple[PyTree, None]:
        total, lost = carry
        term = function(block)
        if jax.tree.leaves(term)[0].dtype == jnp.float64:
            return (jax.tree.map(jnp.add, total, term), lost), None
        # Kahan's summation: thousands of float32 blocks would otherwise lose three digits.
        term = jax.tree.map(jnp.add, term, lost)
        new = jax.tree.map(jnp.add, total, term)
        return (new, jax.tree.map(lambda t, old, n: t - (n - old), term, total, new)), None

    return jax.lax.scan(add, (zeros, zeros), blocks)[0][0]
