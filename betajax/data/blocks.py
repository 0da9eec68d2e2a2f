"""Rows cut into blocks, so that no array of rows × components is ever whole."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.runtime.arrays import aligned_empty, take
from betajax.runtime.tracing import AnyArray, PyTree, namespace

SINGLE_BLOCK = 4096
"""Data with at most this many rows is one block."""

_SMALL_SIZES = (64, 144, 256, 384, 576, 768, 1152, 1536, 2304, 3072, SINGLE_BLOCK)
"""Round numbers lie well inside these, so that "about 1,000 rows" is one size."""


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
    if n <= SINGLE_BLOCK:
        return next(size for size in _SMALL_SIZES if size >= n)
    grain = 2 ** (n - 1).bit_length() // 16
    return grain * math.ceil(n / grain)


def _is_table(node: Any) -> bool:
    return isinstance(node, SparseRows)


def count_rows(rows: PyTree) -> int:
    """Return the length of arrays that have the rows on their first axis."""
    return jax.tree.leaves(rows, is_leaf=_is_table)[0].shape[0]


def map_with_padding(function: Callable[..., AnyArray], rows: PyTree, padding: PyTree) -> PyTree:
    """Call ``function(array, value)`` on each array. `padding` is one value, or one per part."""

    def map_part(value: float, part: PyTree) -> PyTree:
        return jax.tree.map(lambda array: function(array, value), part, is_leaf=_is_table)

    return jax.tree.map(map_part, padding, rows)


def pad_rows(rows: PyTree, n: int, padding: PyTree = 0) -> PyTree:
    """Extend `rows` to `n` of them."""

    def pad(x: AnyArray, value: float) -> AnyArray:
        if _is_table(x):
            return dataclasses.replace(x, shape=(n, x.shape[1]))
        if len(x) == n:
            return x
        if not isinstance(x, np.ndarray):
            return jnp.concatenate([x, jnp.full((n - len(x), *x.shape[1:]), value, x.dtype)])
        padded = aligned_empty((n, *x.shape[1:]), x.dtype)
        padded[: len(x)], padded[len(x) :] = x, value
        return padded

    return map_with_padding(pad, rows, padding)


def split_rows(rows: PyTree, padding: PyTree = 0) -> PyTree:
    """Cut `rows` into equal blocks along a new first axis."""
    if any(map(_is_table, jax.tree.leaves(rows, is_leaf=_is_table))):
        return jax.tree.map(lambda leaf: leaf[None], rows)
    n = count_rows(rows)
    # A CPU wants a block to stay in its cache; an accelerator wants few, large kernels.
    most = 2048 if jax.default_backend() == "cpu" else 2**18
    n_blocks = 1 if n <= SINGLE_BLOCK else math.ceil(n / most)
    size = math.ceil(n / n_blocks)
    padded = pad_rows(rows, n_blocks * size, padding)
    return jax.tree.map(lambda array: array.reshape(n_blocks, size, *array.shape[1:]), padded)


def join_blocks(blocks: PyTree, n: int) -> PyTree:
    """Invert `split_rows` for results with one entry per row, of which there were `n`."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:n], blocks)


def stratified_rows(weights: AnyArray, uniforms: AnyArray) -> AnyArray:
    """Draw one row from each of as many strata of equal weight as there are `uniforms`."""
    xp, n = namespace(weights, uniforms), len(uniforms)
    cumulative = xp.cumsum(weights)
    places = ((np.arange(n, dtype=uniforms.dtype) + uniforms) / n).astype(cumulative.dtype)
    return xp.searchsorted(cumulative, xp.minimum(places, 1 - 1e-6) * cumulative[-1], side="right")


def sum_blocks(
    function: Callable[[PyTree], PyTree], blocks: PyTree, span: Array | None = None
) -> PyTree:
    """Add up `function` over the first axis of `blocks`, or from ``span[0]`` up to ``span[1]``."""
    first = take(blocks, 0)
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

    if span is None:
        return jax.lax.scan(add, (zeros, zeros), blocks)[0][0]
    return jax.lax.fori_loop(
        span[0], span[1], lambda i, carry: add(carry, take(blocks, i))[0], (zeros, zeros)
    )[0]
