"""Objects that JAX treats as constants of a compiled program."""

import copy
import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import jax
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """A value that selects a compiled program, so its equality covers every attribute."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and _settings(self) == _settings(other)

    def __hash__(self) -> int:
        return hash((type(self), _settings(self)))

    def snapshot(self) -> Self:
        """Return a copy that later changes to this instance or to its arrays do not reach."""
        if not vars(self):
            return self
        twin = copy.copy(self)
        vars(twin).update(
            jax.tree.map(lambda v: v.copy() if isinstance(v, np.ndarray) else v, vars(self))
        )
        return twin


def _settings(value: object) -> Hashable:
    """Return the attributes as one hashable value, with arrays by their contents."""
    if not vars(value):
        return ()
    leaves, structure = jax.tree.flatten(vars(value))
    return structure, tuple(map(_hashable, leaves))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | Array):
        return value.shape, value.dtype, np.asarray(value).tobytes()
    if not isinstance(value, Hashable):
        raise TypeError(
            "A family's attributes must be arrays or hashable values, or lists or dicts of them; "
            f"got {type(value).__name__}."
        )
    return value
