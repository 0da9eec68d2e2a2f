"""How a component's shapes form G Dirichlet groups of P parts."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from betajax.cells import Cells
from betajax.cells.detection import FEW_VALUES
from betajax.runtime.tracing import AnyArray, namespace
from betajax.special.gamma import sum_of_others


class Layout:
    """One group, with a part for each column. `params` has shape (K, d)."""

    paired: ClassVar[bool] = False

    def n_columns(self, shape: tuple[int, ...]) -> int | None:
        """Return the width of the data for `params` of this shape, or None if it is wrong."""
        return shape[1] if len(shape) == 2 and shape[1] > 1 else None

    def sizes(self, n_columns: int) -> tuple[int, int]:
        """Return G and P."""
        return 1, n_columns

    def groups(self, params: Array) -> Array:
        """View `params` as (K, G, P)."""
        return params if self.paired else params[:, None, :]

    def ungroup(self, groups: Array) -> Array:
        """Invert `groups`."""
        return groups if self.paired else groups[:, 0, :]

    def parts_in_use(self, cells: Cells) -> Array:
        """Tell which parts, (G, P), belong to columns that vary."""
        varies = cells.varies[:, None] if self.paired else cells.varies
        return jnp.broadcast_to(varies, self.sizes(len(cells.step)))

    def used_shapes(self, params: Array, cells: Cells) -> Array:
        """Return the shapes as (K, G, P), with 0 for the parts that are left out."""
        return jnp.where(self.parts_in_use(cells)[None], self.groups(params), 0)

    def marginal_shapes(self, params: Array) -> Array:
        """Return the shapes of each column's Beta marginal, (K, d, 2)."""
        return params if self.paired else against_the_rest(params)


class Pairs(Layout):
    """A group of two parts for each column. `params` has shape (K, d, 2)."""

    paired = True

    def n_columns(self, shape: tuple[int, ...]) -> int | None:
        """Return the number of pairs."""
        return shape[1] if len(shape) == 3 and shape[2] == 2 else None

    def sizes(self, n_columns: int) -> tuple[int, int]:
        """Return d and 2."""
        return n_columns, 2


def against_the_rest(shapes: AnyArray) -> AnyArray:
    """Pair each shape with the sum of the others on the last axis, (..., P, 2)."""
    return namespace(shapes).stack([shapes, sum_of_others(shapes)], axis=-1)


def fitted_groups(observed: Array) -> Array:
    """Tell which groups are fitted: all but those with a few values among many missing ones.

    `observed`, (K, G), counts their rows. Maximum likelihood would shrink the component onto
    those values, and rule other rows out.
    """
    enough = observed >= jnp.minimum(FEW_VALUES, 0.6 * observed.max(axis=1, keepdims=True))
    return enough | (observed >= 0.999 * observed.sum(axis=0, keepdims=True))
