"""A family that adds something to another, and leaves the rest to it."""

import dataclasses
from typing import Any

from jax import Array

from betajax.cells import Cells
from betajax.data.batch import DataFlags
from betajax.families.protocols import Family, Prior
from betajax.runtime.tracing import AnyArray, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper(Family):
    """Its parameters and statistics are named tuples, whose field `base` is the `base` family's."""

    base: Any

    hints = property(lambda self: self.base.hints)  # type: ignore[assignment]

    def n_columns(self, params: PyTree, batch_rank: int = 0) -> int:
        """Return the width of the data."""
        return self.base.n_columns(params.base, batch_rank)

    def pass_cost(self, flags: DataFlags) -> float:
        """Ask the base family."""
        return self.base.pass_cost(flags)

    def couples_components(self) -> bool:
        """Ask the base family."""
        return self.base.couples_components()

    def unresolved_columns(self, params: PyTree, cells: Cells) -> AnyArray:
        """Ask the base family."""
        return self.base.unresolved_columns(params.base, cells)

    def fewest_rows(self, params: PyTree) -> float:
        """Ask the base family."""
        return self.base.fewest_rows(params.base)

    def collapsed(self, params: PyTree, cells: Cells) -> Array:
        """Ask the base family."""
        return self.base.collapsed(params.base, cells)

    def pool(self, params: PyTree, sums: PyTree, cells: Cells, prior: Prior) -> PyTree:
        """Pool the base family's parameters."""
        return params._replace(base=self.base.pool(params.base, sums.base, cells, prior))

    def describe_constants(self, params: PyTree, cells: Cells) -> PyTree:
        """Describe them in the base family's parameters."""
        return params._replace(base=self.base.describe_constants(params.base, cells))

    def sort_keys(self, params: PyTree) -> Array:
        """Return those of the base family."""
        return self.base.sort_keys(params.base)
