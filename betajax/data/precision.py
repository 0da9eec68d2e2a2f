"""Whether data would lose its distance to a bound in float32.

Without JAX's 64-bit mode, 1 − 1e-9 would become 1 and 1e-50 would become 0, although the likelihood
depends on the logarithms of those distances.
"""

from typing import Any

import jax
import numpy as np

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
    try:
        values, limits = np.asarray(x), np.asarray((0, 1) if bounds is None else bounds, float)
        values = values.astype(float) if values.dtype == object else values
        if values.dtype != np.float64 or values.size == 0:
            return False
        low, high = np.moveaxis(limits, -1, 0)
        low_zone, high_zone = (abs(end) * _SINGLE.eps / 4 / _MOST_ERROR for end in (low, high))
        near_low = (values > low) & (values < low + low_zone + _SINGLE.tiny / _MOST_ERROR)
        return bool(near_low.any() or ((values < high) & (values > high - high_zone)).any())
    except (TypeError, ValueError):
        return False  # Traced, or invalid in a way that the input check will name.
