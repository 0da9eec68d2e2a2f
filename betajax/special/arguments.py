"""What the public special functions accept."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Numbers = ArrayLike | Sequence[Any]


def broadcast_floats(*arguments: Numbers) -> Sequence[Array]:
    """Broadcast the arguments and give them one floating type, of at least single precision."""
    arrays = [jnp.asarray(argument) for argument in arguments]
    dtype = jnp.promote_types(jnp.result_type(0.0, *arrays), jnp.float32)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Expected real arguments, got {dtype}.")
    return jnp.broadcast_arrays(*(array.astype(dtype) for array in arrays))
