"""Tables of normal scores, which spare a fit one `betainc` for each row, column and component.

As a function of the logit of x, the score is smooth on a scale of about 1, however narrow the
distribution. So one fixed grid serves all shapes, and a row's place on it is found once. Data with
few levels, such as 8-bit pixels, goes a step further and looks its scores up.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import half_widths
from betajax.data.batch import DataFlags
from betajax.runtime.tracing import AnyArray, namespace

_FITTING_NODES, EXACT_NODES = 160, 1600
_STENCIL = np.arange(-2, 4)
_TO_POWERS = np.linalg.inv(np.vander(_STENCIL, increasing=True))
_EVEN_LOGITS = 4
"""The nodes are even in asinh(logit/4): dense in the middle, and sparse on the way to 10⁻³⁰⁸."""
_LEVELS = 256
_LEVELS_GRID = (-1.3, 0.0553, 48)
"""Levels lie between 1/255 and 254/255, so they need only the middle of the grid."""


class Places(NamedTuple):
    """Where values lie in a table. All fields are (d, B)."""

    interval: (
        Array  # The index of the grid's interval, or of the level, counted through the columns.
    )
    fraction: Array | None = None  # How far into the interval the value lies. None for levels.
    blur: Array | None = None  # A rounded value's standard deviation in its cell, in intervals.


def _grid(dtype: DTypeLike, flags: DataFlags) -> tuple[float, float, int]:
    """Return the first node and the spacing, in the warped logit, and the number of nodes."""
    if flags.few_levels:
        return _LEVELS_GRID
    info, n_nodes = np.finfo(dtype), EXACT_NODES if flags.exact else _FITTING_NODES
    first = math.asinh((math.log(info.tiny) + 0.5) / _EVEN_LOGITS)
    last = math.asinh(-math.log(info.eps) / _EVEN_LOGITS)
    return first, (last - first) / (n_nodes - 3), n_nodes


def nodes(dtype: DTypeLike, flags: DataFlags) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid's values of x and of 1 − x."""
    first, spacing, n_nodes = _grid(dtype, flags)
    logits = _EVEN_LOGITS * np.sinh(first + spacing * np.arange(n_nodes))
    return (1 / (1 + np.exp(-logits))).astype(dtype), (1 / (1 + np.exp(logits))).astype(dtype)


def _count_steps(cells: Cells) -> AnyArray:
    """Return how many steps fill each column's range, (d, 1), or 1 if it has no step."""
    xp = namespace(cells)
    return xp.round(1 / xp.where(cells.step > 0, cells.step, 1))[:, None]


def has_few_levels(x: np.ndarray, cells: Cells) -> bool:
    """Tell whether a table of levels would cover the rows."""
    n_steps = _count_steps(cells)[cells.varies]
    coarse = n_steps.size and ((n_steps > 1) & (n_steps < _LEVELS)).all()
    if not coarse:
        return False
    levels = x.T[cells.varies] * n_steps
    return bool((abs(levels - levels.round()) < 1e-3).all())


def locate_logits(logits: Array, flags: DataFlags) -> Places:
    """Return the places on the grid of `logits`, (d, B)."""
    first, spacing, n_nodes = _grid(logits.dtype, flags)
    place = (jnp.arcsinh(logits / _EVEN_LOGITS) - first) / spacing + int(_STENCIL[0])
    n_intervals = n_nodes - len(_STENCIL) + 1
    interval = jnp.clip(place.astype(jnp.int32), 0, n_intervals - 1)
    starts = _column_starts(logits, n_intervals)
    return Places(interval + starts, place - interval.astype(logits.dtype))


def _on_grid(x: Array, inside: Array, encoding: Encoding) -> Places:
    logit = jnp.log(x / (1 - x))
    places = locate_logits(logit, encoding.flags)
    if not encoding.flags.ties:
        return places
    half_logit = inside.astype(x.dtype) * half_widths(x, encoding.cells.step) / (x * (1 - x))
    spacing = _grid(x.dtype, encoding.flags)[1]
    return places._replace(blur=half_logit / spacing / jnp.sqrt(3 * (logit**2 + _EVEN_LOGITS**2)))


def _column_starts(x: Array, size: int) -> np.ndarray:
    return size * np.arange(len(x), dtype=np.int32)[:, None]


def locate(x: Array, inside: Array, encoding: Encoding) -> Places:
    """Return the places of values, (d, B). Those that are not `inside` (0, 1) hold the padding."""
    if not encoding.flags.few_levels:
        return _on_grid(x, inside, encoding)
    levels = jnp.round(inside.astype(x.dtype) * x * _count_steps(encoding.cells)).astype(jnp.int32)
    return Places(levels + _column_starts(x, _LEVELS))


def tabulate(scores: Array) -> Array:
    """Turn the scores at the nodes, (K, d, nodes), into quintics, (intervals, 6, K)."""
    starts = np.arange(scores.shape[-1] - len(_STENCIL) + 1)
    windows = scores[..., starts[:, None] + np.arange(len(_STENCIL))]
    powers = jnp.matmul(windows, _TO_POWERS.T.astype(scores.dtype), precision="highest")
    return jnp.moveaxis(powers.reshape(len(scores), -1, len(_STENCIL)), 0, -1)


def _pick(table: Array, places: Places) -> Array:
    return table.at[places.interval].get(mode="promise_in_bounds")


def _by_component(values: Array) -> Array:
    return jax.lax.optimization_barrier(jnp.moveaxis(values, -1, 0))


def interpolate(table: Array, places: Places) -> tuple[Array, Array | None]:
    """Return the scores, (K, d, B), and for rounded values their deviations within the cells."""
    assert places.fraction is not None
    terms = jnp.unstack(_pick(table, places), axis=2)
    scores = terms[-1]
    for term in terms[-2::-1]:
        scores = scores * places.fraction[..., None] + term
    if places.blur is None:
        return _by_component(scores), None
    return _by_component(scores), _by_component(places.blur[..., None] * (terms[1] + terms[2]))


def levels(encoding: Encoding) -> tuple[Array, Places]:
    """Return each column's levels, (d, L), with 0 for those not inside, and their places."""
    x = np.arange(_LEVELS, dtype=encoding.cells.step.dtype)[None] / _count_steps(encoding.cells)
    inside = (x > 0) & (x < 1 - 0.5 / _LEVELS)
    return jnp.where(inside, x, 0), _on_grid(jnp.where(inside, x, 0.5), inside, encoding)


def tabulate_levels(*quantities: Array) -> Array:
    """Lay out `quantities` of each level, all (K, d, L), for `look_up`."""
    return jnp.stack(quantities).reshape(len(quantities), len(quantities[0]), -1).mT


def look_up(table: Array, places: Places) -> list[Array]:
    """Return each row's sum of the first quantity, (K, B), and the others, (K, d, B)."""
    total = functools.reduce(jnp.add, _pick(table[0], places))
    return [_by_component(part) for part in (total, *(_pick(one, places) for one in table[1:]))]
