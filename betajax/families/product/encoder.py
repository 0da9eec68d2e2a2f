"""The features of a table whose groups of columns are read by different encoders."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.arguments import as_total_count
from betajax.data.batch import DataFlags
from betajax.data.validation import Rule
from betajax.families.product.parts import Part, in_compositions, join, join_cells, join_rows
from betajax.families.protocols import Encoder
from betajax.runtime.tracing import AnyArray, PyTree, may_hold


@dataclasses.dataclass(frozen=True, eq=False)
class ProductEncoder(Encoder):
    """Asks the encoder of each part. Features, flags and levels are dicts by the parts' names."""

    parts: tuple[Part, ...]

    def arrange(self, x: Any) -> Any:
        """Refuse a table of another width, or a group of columns that its family cannot take."""
        x, width = super().arrange(x), sum(len(part.columns) for part in self.parts)
        if x.shape[1] != width:
            raise ValueError(f"x has {x.shape[1]} column(s), but the Product describes {width}.")
        for part in self.parts:
            part.encoder.arrange(np.empty((1, len(part.own), *[2] * (part.stride - 1))))
        return x

    def to_unit_scale(self, x: AnyArray, cells: Cells) -> AnyArray:
        """Scale the columns that have bounds."""
        pieces = [p.encoder.to_unit_scale(p.rows(x), p.cells(cells)) for p in self.parts]
        return join_rows(self.parts, pieces)

    def from_unit_scale(self, x: Array, cells: Cells) -> Array:
        """Invert `to_unit_scale`."""
        pieces = [p.encoder.from_unit_scale(p.rows(x), p.cells(cells)) for p in self.parts]
        return join_rows(self.parts, pieces)

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Gather the parts' rules, with each value at its place in the table."""
        rules = []
        for part in self.parts:
            inside = np.isin(np.arange(x.shape[1]), part.columns)
            places = np.zeros(x.shape[1], int)
            places[inside] = np.argsort(part.columns)
            for rule in part.encoder.rules(rows := part.rows(x), part.cells(cells), flags):
                if rule.broken.ndim == 1:
                    rules.append(rule._replace(values=rows))
                elif may_hold(rule.broken):
                    broken = rule.broken.reshape(len(x), -1)[:, places] & inside[None]
                    rules.append(rule._replace(broken=broken))
        return rules

    def as_trials(self, total_count: Any) -> AnyArray | None:
        """Refuse them, since they would apply to only some of the columns."""
        if total_count is not None:
            raise ValueError("With a Product, only sample takes total_count.")
        return None

    def as_trials_to_draw(self, total_count: Any) -> AnyArray | None:
        """Accept one number, or one per row, if some part holds counts."""
        if not any(part.has_trials for part in self.parts):
            return super().as_trials(total_count)
        if np.ndim(total_count) > 1:
            raise ValueError("With a Product, total_count is one number, or one per row.")
        return as_total_count(total_count)

    def free_ranges(self, n_columns: int) -> np.ndarray:
        """Ask each part."""
        pieces = [p.encoder.free_ranges(len(p.own)).repeat(p.stride) for p in self.parts]
        return join(self.parts, pieces, axis=0)

    def may_pile(self, n_columns: int) -> np.ndarray:
        """Allow piles in the columns of measurements and of compositions."""
        return self.free_ranges(n_columns) | in_compositions(self.parts)

    def approximated_columns(self, cells: Cells) -> AnyArray:
        """Ask each part."""
        pieces = [
            p.encoder.approximated_columns(p.cells(cells)).repeat(p.stride) for p in self.parts
        ]
        return join(self.parts, pieces, axis=0)

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Join the cells that the parts find."""

        def find(part: Part) -> Cells:
            steps = None if resolution is None else resolution[part.own]
            return part.encoder.find_cells(part.rows(x), repeats, part.cells(cells), steps)

        return join_cells(self.parts, [*map(find, self.parts)])

    def with_fractions(self, x: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> Cells:
        """Ask each part."""
        pieces = [p.encoder.with_fractions(p.rows(x), repeats, p.cells(cells)) for p in self.parts]
        return join_cells(self.parts, pieces)

    def with_grid(self, x: np.ndarray, weights: np.ndarray, cells: Cells) -> Cells:
        """Ask each part."""
        pieces = [p.encoder.with_grid(p.rows(x), weights, p.cells(cells)) for p in self.parts]
        return cells._replace(grid=join_cells(self.parts, pieces).grid)

    def fill_implied(self, x: AnyArray, cells: Cells) -> AnyArray | None:
        """Ask each part."""
        filled = [p.encoder.fill_implied(p.rows(x), p.cells(cells)) for p in self.parts]
        if all(rows is None for rows in filled):
            return None
        pairs = zip(self.parts, filled, strict=True)
        return join_rows(self.parts, [p.rows(x) if rows is None else rows for p, rows in pairs])

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Find each part's flags, and note the parts that have piles."""

        def find(part: Part) -> DataFlags:
            own = part.cells(cells)
            free = part.encoder.free_ranges(len(part.own)).any()
            piled = bool(free) and own.piles is not None and may_hold(own.has_pile)
            return dataclasses.replace(part.encoder.find_flags(part.rows(x), own), piled=piled)

        return _of_whole({part.name: find(part) for part in self.parts})

    def with_missing(self, flags: DataFlags) -> DataFlags:
        """Expect missing values in the parts that have piles, which hide theirs."""
        own = {part.name: part.flags(flags) for part in self.parts}
        own |= {
            p.name: p.encoder.with_missing(own[p.name]) for p in self.parts if own[p.name].piled
        }
        return replace_parts(dataclasses.replace(flags, missing=True), own)

    def find_levels(self, x: AnyArray, weights: AnyArray | None, cells: Cells) -> PyTree:
        """Find those of each part."""
        return {
            p.name: p.encoder.find_levels(p.rows(x), weights, p.cells(cells)) for p in self.parts
        }

    def find_all_levels(self, x: AnyArray, cells: Cells) -> PyTree:
        """Find those of each part."""
        return {p.name: p.encoder.find_all_levels(p.rows(x), p.cells(cells)) for p in self.parts}

    def centre_flags(self, encoding: Encoding) -> DataFlags | None:
        """Change those of the parts that have no table."""
        return self._with_changes(encoding, lambda encoder, own: encoder.centre_flags(own))

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """Take the shortcuts that the parts offer."""
        return self._with_changes(encoding, lambda encoder, own: encoder.search_flags(own))

    def _with_changes(
        self, encoding: Encoding, change: Callable[[Encoder, Encoding], DataFlags | None]
    ) -> DataFlags | None:
        """Return the flags after each part's `change`, or None if no part makes one."""
        found = {p.name: change(p.encoder, p.encoding(encoding)) for p in self.parts}
        if all(flags is None for flags in found.values()):
            return None
        own = {p.name: found[p.name] or p.flags(encoding.flags) for p in self.parts}
        return replace_parts(encoding.flags, own)

    def features(self, x: Array, encoding: Encoding) -> tuple[PyTree, Array]:
        """Return the parts' features, and the sum of their offsets."""
        found = {p.name: p.encoder.features(p.rows(x), p.encoding(encoding)) for p in self.parts}
        offsets = sum((offset for _, offset in found.values()), jnp.zeros(len(x), x.dtype))
        return {name: features for name, (features, _) in found.items()}, offsets

    def embed(self, features: PyTree, weights: Array, encoding: Encoding) -> Array:
        """Stack the parts' coordinates."""
        return jnp.vstack(
            [p.encoder.embed(features[p.name], weights, p.encoding(encoding)) for p in self.parts]
        )

    def trials(self, x: Array) -> PyTree:
        """Return those of each part."""
        return {part.name: part.encoder.trials(part.rows(x)) for part in self.parts}

    def record(self, draws: Array, x: Array, cells: Cells, flags: DataFlags | None) -> Array:
        """Ask each part."""
        pieces = [
            p.encoder.record(p.rows(draws), p.rows(x), p.cells(cells), flags and p.flags(flags))
            for p in self.parts
        ]
        return join_rows(self.parts, pieces)

    def special_values(self, x: np.ndarray, cells: Cells) -> dict[str, np.ndarray]:
        """Gather the parts' masks."""
        masks: dict[str, np.ndarray] = {}
        for part in self.parts:
            for kind, mask in part.encoder.special_values(part.rows(x), part.cells(cells)).items():
                masks.setdefault(kind, np.zeros(x.shape, bool))[:, part.own] = mask
        return masks


def _of_whole(parts: dict[str, DataFlags]) -> DataFlags:
    """Return the flags of a table whose parts have these.

    It is always `wide`, so that a search with any shortcut is finished on the full likelihood.
    """
    edges, missing, ties = (
        any(getattr(flags, name) for flags in parts.values())
        for name in ("edges", "missing", "ties")
    )
    return DataFlags(edges, missing, ties, wide=True, parts=parts)


def replace_parts(flags: DataFlags, parts: dict[str, DataFlags]) -> DataFlags:
    """Return the `flags` of a table, with new ones for its `parts`."""
    levels = {name: own.levels for name, own in parts.items()}
    parts = {name: own.with_levels(None) for name, own in parts.items()}
    return dataclasses.replace(flags, parts=parts, levels=levels)
