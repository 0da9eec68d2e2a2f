"""Float64 for a call whose data would lose its distance to a bound in float32.

Without JAX's 64-bit mode, 1 − 1e-9 would become 1 and 1e-50 would become 0, although the likelihood
depends on the logarithms of those distances.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from betajax.data.intervals import Intervals
from betajax.runtime.tracing import PyTree, is_traced

_SINGLE = np.finfo(np.float32)

_MOST_ERROR = 1e-3
"""The relative error in a distance to a bound that float32 may cause."""


def needs_double(x: Any, bounds: Any, *others: PyTree) -> bool:
    """Tell whether JAX would compute on `x` in float32, and lose digits that matter.

    The answer is no if the call's `others` arguments are traced, because JAX cannot differentiate
    across a change of its 64-bit mode.
    """
    if jax.config.jax_enable_x64 or isinstance(x, jax.Array) or is_traced(others):
        return False
    if isinstance(x, Intervals):
        return any(needs_double(end, bounds, x) for end in (x.low, x.high))
    if isinstance(bounds, str):
        # Estimated bounds may lie anywhere.
        return not is_traced(x) and getattr(x, "dtype", None) != np.float32
    try:
        values, limits = np.asarray(x), np.asarray((0, 1) if bounds is None else bounds, float)
        values = values.astype(float) if values.dtype == object else values
        if values.dtype != np.float64 or values.size == 0:
            return False
        low, high = np.moveaxis(limits, -1, 0)
        low_zone, high_zone = (abs(end) * _SINGLE.eps / 4 / _MOST_ERROR for end in (low, high))
        near_low = (values > low) & (values < low + low_zone + _SINGLE.tiny / _MOST_ERROR)
        return bool(near_low.any() or ((values < high) & (values > high - high_zone)).any())
    except TypeError, ValueError:
        return False  # Traced, or invalid in a way that the input check will name.


def keeps_precision[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Let an eager call of ``function(mixture, …, x, …)`` use float64 if `x` needs it."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.config.jax_enable_x64:
            return function(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        bounds = getattr(getattr(given["mixture"], "cells", None), "bounds", None)
        needed = needs_double(given["x"], bounds, args, kwargs)
        return in_double_if(needed, lambda: function(*args, **kwargs))

    return call


def in_double_if[T](needed: bool, compute: Callable[[], T]) -> T:
    """Return `compute()` in JAX's usual dtypes, from a computation in float64 if it is `needed`."""
    if not needed:
        return compute()
    with jax.enable_x64(True):
        result = compute()
    return jax.tree.map(_narrow, result, is_leaf=_is_cells)


def _is_cells(node: Any) -> bool:
    return hasattr(node, "bounds")


def _narrow(leaf: Any) -> Any:
    if _is_cells(leaf):
        # As NumPy arrays they keep the digits that later calls on such data need.
        return jax.tree.map(np.asarray, leaf)
    return jax.device_put(np.asarray(leaf)) if isinstance(leaf, jax.Array) else leaf
