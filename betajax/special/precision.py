"""Carry float64 numbers into a float32 computation, without losing complements and logarithms.

Float32 rounds 1 − 10⁻⁹ to 1 and 10⁻⁶⁰ to 0. `split` keeps what such a cast drops, outside `jit`.
`locate` puts it to use inside, where the ends of the range may be traced.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from betajax.runtime.compiled import program
from betajax.runtime.tracing import is_traced

_FLOOR = 2.0**-100
"""Below this every Beta tail is a power law, and it can still be divided by a range's length."""


class Precise(NamedTuple):
    """The numbers (`head` + `rest`)·exp(`depth`). Parts that are not needed are None.

    Attributes
    ----------
    head
        The nearest numbers of the dtype, but no nearer to 0 than 2⁻¹⁰⁰ unless they are 0.
    rest
        What rounding left over.
    depth
        0, or negative for a number that was raised to that floor.
    """

    head: Any
    rest: Any = None
    depth: Any = None


class Place(NamedTuple):
    """A point `x` of the unit range and `y` = 1 − x. The smaller is scaled by exp(`depth`)."""

    x: Array
    y: Array
    depth: Array | None = None


def lossless_dtype(values: Any) -> DTypeLike | None:
    """Return float64 for concrete values that float32 might not hold, and otherwise None."""
    if is_traced(values):
        return None
    dtype = np.asarray(values).dtype
    return None if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4 else np.float64


def split(values: Any, dtype: DTypeLike) -> Precise:
    """Cast an array or a number to `dtype`, and keep what that loses."""
    given = values if isinstance(values, Array) else np.asarray(values)
    wider = given.dtype.itemsize > 4 or jnp.issubdtype(given.dtype, jnp.integer)
    if np.dtype(dtype) != np.float32 or not wider:
        return Precise(given if given.dtype == dtype else given.astype(dtype))
    if is_traced(given):
        return _split_traced(given)
    exact, depth = np.asarray(given, np.float64), None
    deep = (exact < _FLOOR) & (exact > -_FLOOR) & (exact != 0)
    if deep.any():
        depth = np.log(np.where(deep, abs(exact), _FLOOR) / _FLOOR).astype(dtype)
        exact = np.where(deep, np.copysign(_FLOOR, exact), exact)
    with np.errstate(over="ignore", invalid="ignore"):
        head = exact.astype(dtype)
        return Precise(head, np.where(np.isfinite(head), (exact - head).astype(dtype), 0), depth)


@program
def _split_traced(values: Array) -> Precise:
    head = values.astype(np.float32)
    back = head.astype(values.dtype)
    # Unsigned integers would wrap around.
    rest = (values - back).astype(head.dtype)
    rest = jnp.where(values < back, -(back - values).astype(head.dtype), rest)
    return Precise(head, jnp.where(jnp.isfinite(head), rest, 0))


def minus(first: Precise, second: Precise) -> Array:
    """Subtract numbers that may be close. Their `depth` is ignored."""
    gap = first.head - second.head
    if first.rest is None and second.rest is None:
        return gap
    rests = [0 if number.rest is None else number.rest for number in (first, second)]
    # XLA would add a constant head to its constant rest first, which rounds the rest away.
    return jax.lax.optimization_barrier(gap) + (rests[0] - rests[1])


def locate(point: Precise, bounds: Precise | None = None) -> Place:
    """Return where points lie in [0, 1], or between a pair of `bounds`."""
    if bounds is None:
        return Place(point.head, minus(Precise(1), point), point.depth)
    low, high = (jax.tree.map(lambda pair, side=side: pair[side], bounds) for side in (0, 1))
    # An infinite point must not reach the derivatives with respect to the bounds.
    infinite = jnp.isinf(point.head)
    finite, span = point._replace(head=jnp.where(infinite, 0, point.head)), minus(high, low)
    x = jnp.where(infinite, point.head, minus(finite, low) / span)
    y = jnp.where(infinite, -point.head, minus(high, finite) / span)
    if point.depth is None:
        return Place(x, y)
    return Place(x, y, jnp.where((low.head == 0) | (high.head == 0), point.depth, 0))


def log_share(share: Array, depth: Array | None) -> Array:
    """Return the logarithm of `share`·exp(`depth`), with derivative 0 where it is −inf."""
    log = jnp.where(share == 0, -jnp.inf, jnp.log(jnp.where(share == 0, 1, share)))
    return log if depth is None else log + depth
