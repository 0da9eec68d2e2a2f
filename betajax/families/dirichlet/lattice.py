"""The probability that a composition is rounded to a point of a coarse grid.

Each step is divided again, and the Dirichlet distribution is replaced by one on that finer lattice,
in which a composition weighs the product of its parts' weights. The weight of all the compositions
in a box is then a convolution, so the work grows only with the square of the number of parts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.families.core.marked_rows import on_marked_rows
from betajax.runtime.arrays import dot

MAX_STEPS = 20
"""On a grid with more steps in the whole, the second-order formula is as accurate."""
MAX_PARTS = 16
FEW_STEPS = 10
"""With fewer, each step is divided more finely."""

_TOLERANCE = 0.02
"""A value within this share of a step from the grid lies on it."""
_CHUNK_SIZE = 2**21


class GridRows(NamedTuple):
    """The rows of a block on the lattice. A row's cell is a signed sum of C boxes."""

    marked: Array  # (B,): the rows that lie on the grid.
    nodes: Array  # (d, B): the node of each value.
    n_nodes: Array  # The node that stands for the whole.
    starts: Array  # (C,): each box's first node in every part, counted from the value's node.
    masks: Array  # (S + 1, C): how much of each node from there it takes.
    signs: Array  # (C,)


def on_grid(x: Array, n_steps: Array) -> Array:
    """Tell which rows, (N, d), hold only whole or half steps."""
    halves = 2 * n_steps * x
    return (abs(halves - halves.round()) < 2 * _TOLERANCE).all(axis=1)


def keeps_sum(x: Array, n_steps: Array) -> Array:
    """Tell which rows on the grid sum to 1."""
    return abs(x.sum(axis=1) - 1) * n_steps < 0.4


def place_on_lattice(x: Array, encoding: Encoding) -> GridRows:
    """Describe the cells of rows, (B, d)."""
    (n_steps, closed), flags = encoding.cells.grid, encoding.flags
    size = 6 if flags.rough else 20 if flags.few_levels else 10
    marked = on_grid(x, n_steps) & (keeps_sum(x, n_steps) | (closed == 0))
    marked &= (encoding.cells.varies[None] | (x == 0)).all(axis=1)
    nodes = jnp.where(marked[None], (2 * n_steps * x.T).round(), 0).astype(jnp.int32) * (size // 2)

    # Parts that were rounded separately lie within half a step of their values.
    starts, masks, signs = [-size // 2], [np.r_[0.5, [1] * (size - 1), 0.5]], [1 - closed]
    if flags.closed:
        # Otherwise the largest remainders were rounded up, so all the errors lie within one step of
        # the greatest. For each place of that, take a box less the part that does not reach it.
        for top, sign in [(1, closed), (0, -closed)]:
            starts += range(-size, 0)
            masks += [np.r_[0.5, [1] * (size - 1), top]] * size
            signs += [sign] * size
    boxes = jnp.array(starts, jnp.int32), jnp.array(np.array(masks).T, x.dtype), jnp.stack(signs)
    return GridRows(marked, nodes, size * n_steps.round().astype(jnp.int32), *boxes)


def log_cell_densities(shapes: Array, rows: GridRows, like: Array) -> Array:
    """Return the log of the mean density over each marked row's cell, (K, B), and 0 for others."""
    size, (k, d) = len(rows.masks) - 1, shapes.shape
    logs = _log_weights(shapes, rows.n_nodes, size * MAX_STEPS)
    n_steps = rows.n_nodes.astype(shapes.dtype) / size
    constant = ((shapes > 0).sum(axis=1, dtype=shapes.dtype) - 1) * jnp.log(n_steps)
    constant -= jnp.log(_total_weight(jnp.exp(logs), rows.n_nodes))
    logs = jnp.pad(logs, ((0, 0), (size, size), (0, 0)), constant_values=-jnp.inf)

    def integrate(nodes: Array) -> Array:
        return constant[:, None] + _log_cell_weights(logs, nodes, rows)

    most = max(_CHUNK_SIZE // (k * d * d * size * len(rows.starts)), 4)
    return on_marked_rows(integrate, rows.marked, rows.nodes, like, most)


def _log_weights(shapes: Array, n_nodes: Array, most: int) -> Array:
    """Return the log weight of each part at each node, (d, `most` + 1, K). The greatest is 0."""
    whole, total = n_nodes.astype(shapes.dtype), shapes.sum(axis=1)
    # The lattice cannot show a narrower component, and the sums would underflow for one.
    scale = jnp.minimum(whole**2 / total, 1)
    used = shapes.T[:, None] > 0
    a = jnp.where(used, shapes.T[:, None] * scale[None, None], 1)
    nodes = np.arange(most + 1, dtype=shapes.dtype)[None, :, None]
    # The trapezoidal rule for xᵃ⁻¹, with its first interval and its end correction done exactly.
    first = jnp.log(jnp.hstack([1 / (a * (a + 1)), 1 / (a + 1) + (a + 5) / 12]))
    # A factor that is exponential in the node cancels out, and keeps the terms near 1.
    rate = jax.lax.stop_gradient(scale * total / whole)[None, None]
    peak = jax.lax.stop_gradient(jnp.maximum(a / rate, 1))
    powers = jnp.hstack([first - (a - 1) * jnp.log(peak), (a - 1) * jnp.log(nodes[:, 2:] / peak)])
    logs = jnp.where(used, powers - rate * (nodes - peak), jnp.where(nodes == 0, 0, -jnp.inf))
    return logs - jax.lax.stop_gradient(logs.max(axis=1, keepdims=True))


def _total_weight(weights: Array, n_nodes: Array) -> Array:
    """Return the weight of all the compositions, (K,)."""
    lags = np.subtract.outer(*[np.arange(weights.shape[1], dtype=np.int32)] * 2)

    def convolve(total: Array, part: Array) -> tuple[Array, None]:
        return (jnp.where(lags[..., None] >= 0, part[abs(lags)], 0) * total[None]).sum(axis=1), None

    return jax.lax.scan(convolve, weights[0], weights[1:])[0][n_nodes]


def _log_cell_weights(logs: Array, nodes: Array, rows: GridRows) -> Array:
    """Return the log weight of the compositions in each cell, (K, B), for `nodes`, (d, B)."""
    size, d = len(rows.masks) - 1, len(nodes)
    offsets = np.arange(2 * size + 1, dtype=np.int32)[None, :, None]
    windows = logs[np.arange(d, dtype=np.int32)[:, None, None], nodes[:, None] + offsets].mT
    floor = float(np.finfo(logs.dtype).tiny) ** 0.5
    tops = jax.lax.stop_gradient(windows.max(axis=1, initial=-1e30))
    places = size + rows.starts[None] + offsets[0, : size + 1]
    weights = jnp.exp(windows - tops[:, None])[:, places] * rows.masks[None, ..., None, None]

    def convolve(total: Array, part: Array) -> tuple[Array, None]:
        padded = jnp.pad(total, ((size, 0), (0, 0), (0, 0), (0, 0)))
        terms = (padded[size - s :][: len(total)] * part[s][None] for s in range(size + 1))
        return sum(terms, jnp.zeros_like(total)), None

    # The last part is whatever the others leave, so it needs no whole convolution.
    length = (d - 1) * size + 1
    first = jnp.pad(weights[0], ((0, length - size - 1), (0, 0), (0, 0), (0, 0)))
    others = jax.lax.scan(convolve, first, weights[1:-1])[0]
    wanted = rows.n_nodes - nodes.sum(axis=0, dtype=jnp.int32)[None] - d * rows.starts[:, None]
    left = (wanted[None] - offsets[0, : size + 1, None])[:, :, None]
    found = jnp.take_along_axis(others, left.clip(0, length - 1), axis=0)
    boxes = (jnp.where((left >= 0) & (left < length), found, 0) * weights[-1]).sum(axis=0)
    cells = dot(rows.signs, boxes.reshape(len(boxes), -1)).reshape(boxes.shape[1:])
    return tops.sum(axis=0) + jnp.log(jnp.maximum(cells, floor))
