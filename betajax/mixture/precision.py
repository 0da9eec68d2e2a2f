"""Calls that compute in float64 when their data needs it, although JAX is in 32-bit mode."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from betajax.cells import Cells
from betajax.data.precision import needs_double

P = ParamSpec("P")
T = TypeVar("T")


def keeps_precision(function: Callable[P, T]) -> Callable[P, T]:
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


def in_double_if(needed: bool, compute: Callable[[], T]) -> T:
    """Return `compute()` in JAX's usual dtypes, from a computation in float64 if it is `needed`."""
    if not needed:
        return compute()
    with jax.enable_x64(True):
        result = compute()
    return jax.tree.map(_narrow, result, is_leaf=lambda node: isinstance(node, Cells))


def _narrow(leaf: Any) -> Any:
    if isinstance(leaf, Cells):
        # As NumPy arrays they keep the digits that later calls on such data need.
        return jax.tree.map(np.asarray, leaf)
    return jax.device_put(np.asarray(leaf)) if isinstance(leaf, jax.Array) else leaf
