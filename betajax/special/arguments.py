"""What the public special functions accept."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from betajax.runtime.tracing import is_traced
from betajax.special.precision import Precise, split

Numbers = ArrayLike | Sequence[Any]


def common_dtype(*arrays: Any) -> np.dtype:
    """Return the widest floating type of the arrays, and at least single precision.

    As in JAX's standard promotion, integers and Python numbers adapt to the others.
    """
    types = [jax.typeof(array) for array in arrays]
    for kind in types:
        if jnp.issubdtype(kind.dtype, jnp.complexfloating):
            raise TypeError(f"Expected real arguments, got {kind.dtype}.")
    sizes = [
        t.dtype.itemsize for t in types if jnp.issubdtype(t.dtype, jnp.floating) and not t.weak_type
    ]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) < 8 else np.float64)


def broadcast_floats(*arguments: Numbers) -> Sequence[Array]:
    """Broadcast the arguments and give them one floating type, of at least single precision."""
    arrays = [jnp.asarray(argument) for argument in arguments]
    dtype = common_dtype(*arrays)
    return jnp.broadcast_arrays(*(array.astype(dtype) for array in arrays))


def shapes_and_point(a: Numbers, b: Numbers, x: Numbers) -> tuple[Any, Any, Precise]:
    """Prepare the arguments of a compiled function, before `jit` can round the point."""
    a, b, x = map(_as_array, (a, b, x))
    return a, b, split(x, common_dtype(a, b, x))


def broadcast_point(a: Array, b: Array, point: Any) -> tuple[Array, Array, Any]:
    """Broadcast shapes and a pytree of the point's parts, and give them the point's dtype."""
    parts, structure = jax.tree.flatten(point)
    a, b, *parts = jnp.broadcast_arrays(*(part.astype(parts[0].dtype) for part in (a, b, *parts)))
    return a, b, jax.tree.unflatten(structure, parts)


def _as_array(values: Numbers) -> Any:
    if isinstance(values, Array | np.ndarray | int | float):
        return values
    return jnp.asarray(values) if is_traced(values) else np.asarray(values)
