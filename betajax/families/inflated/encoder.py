"""The features of rows in which some values lie on point masses."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import at_edges, edge_widths, on_piles
from betajax.data.batch import DataFlags
from betajax.data.validation import Rule
from betajax.families.core.continuous_encoder import ContinuousEncoder
from betajax.families.protocols import Encoder
from betajax.runtime.tracing import AnyArray, PyTree

_OFTEN = 0.1


class InflatedFeatures(NamedTuple):
    """A block of B rows, of a table with M places for piles in each column."""

    base: PyTree
    """The features of the rows with their piled values hidden. For dependent columns, those of the
    whole rows follow."""
    kinds: Array  # (d, B): each value's pile, or M for another value, or M + 1 if it is missing.
    lift: Array | None  # (B,): for dependent columns, the offset of the whole row less that hidden.


@dataclasses.dataclass(frozen=True, eq=False)
class InflatedEncoder(Encoder):
    """Hides the piled values from the `base` encoder, which takes them for missing ones."""

    base: ContinuousEncoder
    dependent: bool

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse what the base encoder does."""
        return self.base.rules(x, cells, flags)

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find those of the base encoder."""
        return self.base.find_cells(x, repeats, cells, resolution)

    def approximated_columns(self, cells: Cells) -> AnyArray:
        """Ask the base encoder."""
        return self.base.approximated_columns(cells)

    def with_grid(self, x: np.ndarray, weights: np.ndarray, cells: Cells) -> Cells:
        """Ask the base encoder."""
        return self.base.with_grid(x, weights, cells)

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Add to the flags of the base encoder."""
        return self.flags_with_piles(self.base.find_flags(x, cells))

    def flags_with_piles(self, flags: DataFlags) -> DataFlags:
        """Return the flags for rows that have these under the base encoder."""
        return self.base.with_missing(flags)

    def possible_piles(self, cells: Cells) -> AnyArray:
        """Return those of the piles in `cells` that can have a mass."""
        return cells.piles

    def further_piles(self, x: np.ndarray, weights: np.ndarray, cells: Cells) -> np.ndarray:
        """Return the piles, with one more at 0 for each part of a composition that is often 0.

        On its own such a part may pass for a Beta with a small shape. Only a fit shows that the
        other parts leave it no such Beta.
        """
        parts = self.base.may_pile(x.shape[1]) & ~self.base.free_ranges(x.shape[1])
        often = at_edges(x.T, cells)[0] @ weights >= max(_OFTEN * weights.sum(), 5)
        added, piles = parts & often & cells.varies & ~cells.has_pile[:, 0], cells.piles.copy()
        piles[added, 0, 1] = edge_widths(cells)[added, 0]
        return piles

    def find_levels(self, x: AnyArray, weights: AnyArray | None, cells: Cells) -> AnyArray | None:
        """Find those of the base encoder."""
        return self.base.find_levels(x, weights, cells)

    def find_all_levels(self, x: AnyArray, cells: Cells) -> AnyArray | None:
        """Find those of the base encoder."""
        return self.base.find_all_levels(x, cells)

    def centre_flags(self, encoding: Encoding) -> DataFlags | None:
        """Ask the base encoder."""
        return self.base.centre_flags(encoding)

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """Take the base encoder's shortcut for complete rows, since most rows may have a pile."""
        complete = encoding._replace(flags=dataclasses.replace(encoding.flags, missing=False))
        if (flags := self.base.search_flags(complete)) is None:
            return None
        return dataclasses.replace(flags, missing=True, edges=flags.edges or flags.rough)

    def features(self, x: Array, encoding: Encoding) -> tuple[InflatedFeatures, Array]:
        """Return the features of the other values, and the kind of each value."""
        # The parts of a composition look after their own masses.
        cells, alone = encoding.cells, self.base.free_ranges(x.shape[1])[:, None]
        marks = on_piles(x.T, cells) & alone[..., None]
        piled, n_piles = marks.any(axis=1), marks.shape[1]
        hidden = jnp.where(piled.T, jnp.nan, x)
        others = n_piles + (jnp.isnan(x.T) | ~cells.varies[:, None] | ~alone).astype(jnp.int32)
        kinds = jnp.where(piled, jax.lax.argmax(marks, 1, jnp.int32), others)
        log_volumes = jnp.where(piled, jnp.log(cells.span)[:, None], 0).sum(axis=0)
        rows = jnp.vstack([hidden, x]) if self.dependent else hidden
        base, offsets = self.base.features(rows, encoding)
        own = offsets[: len(x)] - log_volumes
        lift = offsets[len(x) :] - own if self.dependent else None
        return InflatedFeatures(base, kinds, lift), own

    def for_base(self, by_row: Array) -> Array:
        """Extend an array, (…, B), to the rows of the base features. Whole rows get 0."""
        return jnp.concatenate([by_row, 0 * by_row], axis=-1) if self.dependent else by_row

    def embed(self, features: InflatedFeatures, weights: Array, encoding: Encoding) -> Array:
        """Add a coordinate for each column, which sets its lower and its upper piles apart."""
        points = self.base.embed(features.base, self.for_base(weights), encoding)
        sides = jnp.where(encoding.cells.piles[..., 0] < 0.5, -1, 1).astype(points.dtype)
        sides = jnp.take_along_axis(jnp.pad(sides, ((0, 0), (0, 2))), features.kinds, axis=1)
        return jnp.vstack([points[:, : len(weights)], sides])

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Ask the base encoder."""
        return self.base.lies_on_a_line(cells)
