"""What the public special functions accept."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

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
