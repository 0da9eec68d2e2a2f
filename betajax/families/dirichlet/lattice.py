"""The probability that a composition is rounded to a point of a grid.

Each step is divided again, and the Dirichlet distribution is replaced by one on that finer lattice,
in which a composition weighs the product of its parts' weights. The weight of all the compositions
in a box is then a convolution, so the work grows only with the square of the number of parts.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.data.batch import DataFlags
from betajax.families.core.marked_rows import on_marked_rows, zero_unless
from betajax.families.dirichlet.readings import Absence, sum_rule
from betajax.runtime.arrays import dot
from betajax.runtime.tracing import AnyArray
from betajax.special.gamma import HALF_LOG_TWO_PI, stirling_remainder

MAX_STEPS = 20
"""A grid with more steps in the whole needs the lattice only for narrow components."""
FEW_STEPS = 10
"""With fewer, each step is divided more finely."""

_MAX_CONVOLVED, _MAX_CONVOLVED_FINE = 16, 6
"""The sum of more parts is taken to be normal, which it is sooner on a fine grid."""
_TOLERANCE = 0.02
"""A value within this share of a step from the grid lies on it."""
_CHUNK_SIZE = 2**19
_SUMMED_NODES = 256
_NOTHING = -1e30
_MOST_LISTED = 8
"""A row's missing parts beyond so many count with their expected shapes."""


class Boxes(NamedTuple):
    """A cell as a signed sum of C boxes, within a window of nodes around each value's own."""

    places: Array  # (S + 1, C): the nodes of the window that each box takes, in every part.
    masks: Array  # (S + 1, C): how much of each it takes.
    signs: Array  # (C,)
    window: Array  # (W,): the window's nodes, counted from the value's.


class _Gammas(NamedTuple):
    """The Gamma variables behind the parts."""

    rate: Array  # (K, B) or (K, 1)
    excess: Array  # (d, K, B) or (d, K, 1): the log of the sum of each one's weights.


class GridRows(NamedTuple):
    """The rows of a block on the lattice."""

    marked: Array  # (B,): the rows that lie on the grid.
    nodes: Array  # (d, B): the node of each value.
    missing: Array | None  # (d, B)
    n_nodes: Array  # The node that stands for the whole.
    boxes: Boxes
    flags: DataFlags


def on_grid(x: Array, n_steps: Array) -> Array:
    """Tell which rows, (N, d), hold only whole steps, half steps and NaN."""
    halves = 2 * n_steps * x
    return ~(abs(halves - halves.round()) > 2 * _TOLERANCE).any(axis=1)


def keeps_sum(x: Array, n_steps: Array) -> Array:
    """Tell which rows on the grid sum to 1."""
    return abs(x.sum(axis=1) - 1) * n_steps < 0.4


def place_on_lattice(x: Array, encoding: Encoding) -> GridRows:
    """Describe the cells of rows, (B, d)."""
    (n_steps, closed), flags = encoding.cells.grid, encoding.flags
    used, missing = encoding.cells.varies[None], jnp.isnan(x)
    x, missing = jnp.where(missing, 0, x), missing & used
    if flags.missing and flags.closed:
        # Where sums were kept, a single missing part is known.
        known = missing & (missing.sum(axis=1, keepdims=True) == 1) & (closed > 0)
        rest = jnp.maximum(1 - x.sum(axis=1, keepdims=True), 0)
        x, missing = jnp.where(known, rest, x), missing & ~known
    marked = on_grid(x, n_steps) & (keeps_sum(x, n_steps) | (closed == 0) | missing.any(axis=1))
    marked &= (used | (x == 0)).all(axis=1)
    # Narrow components need many nodes, unless the boxes for kept sums make those too costly.
    finely = flags.wide and (not flags.closed or x.shape[1] > _MAX_CONVOLVED_FINE)
    size = 6 if flags.rough else 20 if flags.few_levels or finely else 10
    nodes = jnp.where(marked[None], (2 * n_steps * x.T).round(), 0).astype(jnp.int32) * (size // 2)
    n_nodes = size * n_steps.round().astype(jnp.int32)
    # Ties in the remainders matter where many parts or narrow components make them common.
    spread = 0.125 if flags.wide or x.shape[1] > _MAX_CONVOLVED else 0.5
    boxes = _boxes(size, x.dtype, closed if flags.closed else None, spread)
    return GridRows(marked, nodes, missing.T if flags.missing else None, n_nodes, boxes, flags)


def _boxes(size: int, dtype: np.dtype, closed: Array | None = None, spread: float = 0.5) -> Boxes:
    """Return the boxes for steps of `size` nodes, with those for kept sums if `closed` is 1.

    Those come in pairs, whose top nodes weigh ½ ± `spread`.
    """
    # Parts that were rounded separately lie within half a step of their values.
    starts, masks = [-size // 2], [np.r_[0.5, [1] * (size - 1), 0.5]]
    signs = [jnp.ones((), dtype) if closed is None else 1 - closed]
    if closed is not None:
        # Otherwise the largest remainders were rounded up, so all the errors lie within one step of
        # the greatest. For each place of that, take the slope of a box's weight in its top node's.
        for top, sign in [(0.5 + spread, closed), (0.5 - spread, -closed)]:
            starts += range(-size, 0)
            masks += [np.r_[0.5, [1] * (size - 1), top]] * size
            signs += [sign / (2 * spread)] * size
    reach = -min(starts)
    places = (reach + np.add.outer(np.arange(size + 1), starts)).astype(np.int32)
    window = jnp.arange(-reach, reach + 1, dtype=jnp.int32)
    return Boxes(jnp.array(places), jnp.array(np.array(masks).T, dtype), jnp.stack(signs), window)


def log_cell_densities(
    shapes: Array, rows: GridRows, like: Array, absence: Absence | None = None
) -> Array:
    """Return each marked row's log cell probability over a step's volume, (K, B). Others get 0."""
    size, (k, d) = len(rows.boxes.masks) - 1, shapes.shape
    fine = rows.flags.wide and not rows.flags.few_levels
    normal = d > (_MAX_CONVOLVED_FINE if fine else _MAX_CONVOLVED)
    whole = rows.n_nodes.astype(shapes.dtype)
    # The lattice cannot show a narrower component, and the sums would underflow for one.
    shapes *= jnp.minimum(whole**2 / 4 / shapes.sum(axis=1, keepdims=True), 1)
    used = shapes.T[..., None] > 0
    own, log_steps = jnp.where(used, shapes.T[..., None], 1), jnp.log(whole / size)
    constant = (used.sum(axis=0, dtype=shapes.dtype) - 1) * log_steps

    def weigh(nodes: Array, recorded: Array, boxes: Boxes, gammas: _Gammas) -> tuple[Array, Array]:
        """Return the weights in the windows, (d, W, K, B), and the log of their scale, (K, B)."""
        zeros, nodes = nodes == 0, nodes[:, None, None] + boxes.window[None, :, None, None]
        logs = _log_weights(own[:, None], gammas.rate[None, None], nodes) - gammas.excess[:, None]
        if absence is not None:
            absent, present = (each.T[:, None, :, None] for each in absence)
            absent = jnp.where(zeros[:, None, None] & (nodes == 0), absent, _NOTHING)
            logs = jnp.logaddexp(logs + present, absent)
        counted = (used & recorded[:, None])[:, None]
        logs = jnp.where(counted, logs, jnp.where(nodes == 0, 0, _NOTHING))
        tops = jax.lax.stop_gradient(logs.max(axis=1))
        return jnp.exp(logs - tops[:, None]), tops.sum(axis=0)

    def left_over(nodes: Array, boxes: Boxes) -> Array:
        """Return how many nodes the parts must rise above each box's corner, (C, B)."""
        corners = boxes.window[boxes.places[0]]
        return rows.n_nodes - nodes.sum(axis=0, dtype=jnp.int32)[None] - d * corners[:, None]

    def given_sum(
        log_weight: Callable[[_Gammas], Array], nodes: Array, zeros: Array, pooled: Array | None
    ) -> Array:
        """Take the parts for Gamma variables, and condition on their sum."""
        total, rule = shapes.sum(axis=1, keepdims=True), None
        if absence is not None:
            others = dot(shapes, (nodes > 0).astype(shapes.dtype))
            others += 0 if pooled is None else pooled
            total, *rule = sum_rule(shapes, absence, zeros & used[:, 0], others, size / whole / 2)
        # Any rate would do, and this centres the sum.
        excess, offset = _log_excess(own, (total / whole)[None]), constant
        if pooled is not None:
            own_excess = _log_excess(jnp.where(pooled > 0, pooled, 1), total / whole)
            offset -= jnp.where(pooled > 0, own_excess, 0)

        def at(sums: Array) -> Array:
            logs = offset + log_weight(_Gammas(sums / whole, excess))
            return logs - _log_gamma_density(total, sums / whole, whole)

        if rule is None:
            return at(total)
        return jax.nn.logsumexp(jax.lax.map(at, rule[0]) + rule[1], axis=0)

    def complete(nodes: Array) -> Array:
        left = left_over(nodes, rows.boxes)

        def log_weight(gammas: _Gammas) -> Array:
            weights, scale = weigh(nodes, used[:, 0], rows.boxes, gammas)
            if normal:
                logs = _log_normal_sums(weights, rows.boxes, left[None])[0]
                top = jax.lax.stop_gradient(logs.max(axis=0))
                boxes, scale = jnp.exp(logs - top[None]), scale + top
            else:
                boxes = _weigh_sum(_in_boxes(weights, rows.boxes), left)
            cells = dot(rows.boxes.signs, boxes.reshape(len(boxes), -1)).reshape(boxes.shape[1:])
            return scale + _floored_log(cells)

        return given_sum(log_weight, nodes, nodes == 0, None)

    def with_pooled(nodes: Array, missing: Array, pooled: Array) -> Array:
        """Let the missing parts make one of this shape, which takes up what the others leave."""
        box, rises = _boxes(size, shapes.dtype), _count(d * size + 1)[:, None, None]
        left, shape = left_over(nodes, box)[None] - rises, jnp.where(pooled > 0, pooled, 1)

        def log_weight(gammas: _Gammas) -> Array:
            weights, scale = weigh(nodes, ~missing, box, gammas)
            if normal:
                logs = _log_normal_sums(weights, box, rises)
            else:
                sums = _convolve_all(_in_boxes(weights, box))
                logs = jnp.where(sums > 0, _floored_log(sums), _NOTHING)
            rest = _log_weights(shape[None], gammas.rate[None], left)
            rest = jnp.where(pooled[None] > 0, rest, jnp.where(left == 0, 0, _NOTHING))
            return scale + jnp.maximum(jax.nn.logsumexp(logs[:, 0] + rest, axis=0), -1e4)

        n_missing = missing.sum(axis=0, dtype=shapes.dtype, keepdims=True)
        logs = given_sum(log_weight, nodes, (nodes == 0) & ~missing, pooled)
        return logs + (1 - n_missing) * log_steps

    def incomplete(chunk: tuple[Array, Array]) -> Array:
        nodes, missing = chunk

        def add_up(by_part: Array, marks: Array) -> Array:
            return dot(by_part, marks.astype(shapes.dtype))

        if absence is None:
            return with_pooled(nodes, missing, add_up(shapes, missing))
        expected = shapes * jnp.exp(absence.present)
        doubtful = missing & (absence.present < 0).any(axis=0)[:, None]
        ranks = doubtful.cumsum(axis=0, dtype=jnp.int32) - 1
        listed = doubtful & (ranks < _MOST_LISTED)
        bits = jnp.where(listed, 1 << ranks.clip(0, _MOST_LISTED), 0)

        def read(pattern: Array) -> Array:
            absent, fits = (pattern & bits) > 0, pattern <= bits.sum(axis=0, dtype=bits.dtype)
            prior = add_up(absence.absent, absent) + add_up(absence.present, listed & ~absent)
            pooled = add_up(shapes, listed & ~absent) + add_up(expected, missing & ~listed)
            logs = zero_unless(fits.any(), lambda: with_pooled(nodes, missing, pooled), prior)
            return jnp.where(fits[None], prior + logs, _NOTHING)

        return jax.nn.logsumexp(jax.lax.map(read, _count(2 ** min(d, _MOST_LISTED))), axis=0)

    most = max(_CHUNK_SIZE // (k * d * (4 * size if normal else d * rows.boxes.masks.size)), 4)
    if rows.missing is None:
        return on_marked_rows(complete, rows.marked, rows.nodes, like, most)
    gaps = rows.missing.any(axis=0)
    return on_marked_rows(complete, rows.marked & ~gaps, rows.nodes, like, most) + on_marked_rows(
        incomplete, rows.marked & gaps, (rows.nodes, rows.missing), like, most
    )


def _count(n: int) -> np.ndarray:
    return np.arange(n, dtype=np.int32)


def _floored_log(weights: Array) -> Array:
    return jnp.log(jnp.maximum(weights, float(np.finfo(weights.dtype).tiny) ** 0.5))


def _log_gamma_density(a: Array, rate: Array, x: Array) -> Array:
    mean = a / rate
    at_mean = jnp.log(rate) - jnp.log(a) / 2 - HALF_LOG_TWO_PI - stirling_remainder(a)
    return at_mean + (a - 1) * jnp.log(x / mean) - rate * (x - mean)


def _log_weights(a: Array, rate: Array, nodes: Array) -> Array:
    """Return the log weight of a Gamma variable at each of the `nodes`."""
    # The trapezoidal rule for xᵃ⁻¹, with its first interval and its end correction done exactly.
    first, second = rate - jnp.log(a * (a + 1)), jnp.log(1 / (a + 1) + (a + 5) / 12)
    logs = _log_gamma_density(a, rate, jnp.maximum(nodes, 1).astype(a.dtype))
    logs += jnp.where(nodes == 0, first, jnp.where(nodes == 1, second, 0))
    return jnp.where(nodes < 0, _NOTHING, logs)


def _log_excess(a: Array, rate: Array) -> Array:
    """Return the log of the sum of all the weights, which is 0 unless few nodes hold them."""
    first = jnp.maximum(a / rate - _SUMMED_NODES / 2, 0).astype(jnp.int32)
    nodes = first[None] + _count(_SUMMED_NODES).reshape(-1, *[1] * a.ndim)
    reach = (4 * jnp.sqrt(a) + 4) / rate
    covered = jnp.clip(2 - 4 * reach / _SUMMED_NODES, 0, 1)
    return covered * jax.nn.logsumexp(_log_weights(a[None], rate[None], nodes), axis=0)


def _in_boxes(weights: Array, boxes: Boxes) -> Array:
    """Return the weight of each part's rise above each box's corner, (d, S + 1, C, K, B)."""
    return weights[:, boxes.places] * boxes.masks[None, ..., None, None]


def _weigh_sum(weights: Array, wanted: Array) -> Array:
    """Return the weight, (C, K, B), with which the parts' rises add up to `wanted`, (C, B)."""
    first, second = map(_convolve_all, jnp.split(weights, [len(weights) // 2]))
    left = (wanted[None] - _count(len(second))[:, None, None])[:, :, None]
    found = jnp.take_along_axis(first, left.clip(0, len(first) - 1), axis=0)
    return (jnp.where((left >= 0) & (left < len(first)), found, 0) * second).sum(axis=0)


def _convolve_all(weights: Array) -> Array:
    """Return the weight of each sum of n parts' rises, (n·S + 1, …), from theirs, (n, S + 1, …)."""
    return functools.reduce(_convolve, jnp.unstack(weights))


def _convolve(long: Array, short: Array) -> Array:
    # In rows that are one entry shorter, each row of the products moves one place further.
    n, others = len(short), long.shape[1:]
    products = jnp.pad(short[:, None] * long[None], [(0, 0), (0, n)] + [(0, 0)] * len(others))
    return products.reshape(-1, *others)[:-n].reshape(n, -1, *others).sum(axis=0)


def _log_normal_sums(weights: Array, boxes: Boxes, sums: AnyArray) -> Array:
    """Return the log weights, (L, C, K, B), of `sums` of rises, (L, C, B), from their moments."""
    powers = (np.arange(len(boxes.masks)) ** np.arange(3)[:, None]).astype(weights.dtype)
    picks = jax.nn.one_hot(boxes.places, len(boxes.window), dtype=weights.dtype)
    picks = jnp.einsum("ms,sc,scw->mcw", powers, boxes.masks, picks, precision="highest")
    masses, first, second = jnp.einsum("mcw,dwkb->mcdkb", picks, weights, precision="highest")
    masses = jnp.maximum(masses, float(np.finfo(weights.dtype).tiny) ** 0.25)
    means = first / masses
    # The least variance gives a sum that is certain the probability 1.
    variance = jnp.hypot((second / masses - means**2).sum(axis=1), 0.5 / np.pi)
    scale = jnp.log(masses).sum(axis=1) - jnp.log(variance) / 2 - HALF_LOG_TWO_PI
    misses = sums[:, :, None].astype(weights.dtype) - means.sum(axis=1)[None]
    return scale[None] - misses**2 / (2 * variance[None])
