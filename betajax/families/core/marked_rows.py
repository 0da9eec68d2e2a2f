"""Costly terms of a log-density that only some of a block's rows need."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.runtime.tracing import PyTree

_CHUNKS = 12
_LEAST_ROWS = 96


def zero_unless(needed: Array, compute: Callable[[], Array], like: Array) -> Array:
    """Return ``compute()`` if it is `needed`, and otherwise zeros, in derivatives too."""
    # Without the checkpoint, the other branch would fill in every intermediate value with zeros.
    return jax.lax.cond(needed, jax.checkpoint(compute), lambda: jnp.zeros_like(like))


def on_marked_rows(
    function: Callable[[PyTree], Array], marked: Array, rows: PyTree, like: Array, most: int = 2**20
) -> Array:
    """Return ``function(rows)``, (K, B), for the `marked` rows, and 0 for the others.

    The arrays in `rows` have the rows on their last axis. The marked ones are moved together into
    chunks of at `most` so many rows, and empty chunks are skipped.
    """
    return zero_unless(marked.any(), lambda: _in_chunks(function, marked, rows, like, most), like)


def _in_chunks(
    function: Callable[[PyTree], Array], marked: Array, rows: PyTree, like: Array, most: int
) -> Array:
    n_rows = len(marked)
    n_chunks = max(min(n_rows // _LEAST_ROWS, _CHUNKS), -(-n_rows // most))
    size = -(-n_rows // n_chunks)
    ranks = jnp.cumsum(marked, dtype=jnp.int32) - 1
    picks = jnp.full(n_chunks * size, marked.argmax(), jnp.int32)
    places = jnp.where(marked, ranks, len(picks))
    picks = picks.at[places].set(np.arange(n_rows, dtype=np.int32), mode="drop").reshape(-1, size)
    chunks = jax.tree.map(lambda leaf: jnp.moveaxis(leaf[..., picks], -2, 0), rows)

    def visit(entry: tuple[Array, PyTree]) -> Array:
        return zero_unless(entry[0], lambda: function(entry[1]), like[:, :size])

    in_use = np.arange(0, picks.size, size, dtype=np.int32) <= ranks[-1]
    results = jax.lax.map(visit, (in_use, chunks)).swapaxes(0, 1).reshape(len(like), -1)
    return jnp.where(marked[None], results[:, ranks], 0)
