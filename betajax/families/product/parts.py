"""The groups of columns of a `Product`: taking a table apart, and putting it together again."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from betajax.cells import Cells, Encoding, plain_cells
from betajax.data.batch import DataFlags
from betajax.families.categorical import CategoricalEncoder
from betajax.families.counts.encoders import CountEncoder, PairEncoder
from betajax.families.dirichlet import DirichletEncoder
from betajax.families.protocols import Encoder, Family
from betajax.runtime.static import Static
from betajax.runtime.tracing import AnyArray, namespace


@dataclasses.dataclass(frozen=True, eq=False)
class Part(Static):
    """A family, and the `columns` of the table that follow it."""

    name: str
    family: Family
    columns: tuple[int, ...]

    @property
    def encoder(self) -> Encoder:
        """The family's encoder."""
        return self.family.encoder

    @property
    def stride(self) -> int:
        """The table's columns for each of the family's: 2 for successes and failures."""
        return 2 if isinstance(self.encoder, PairEncoder) else 1

    @property
    def has_trials(self) -> bool:
        """Whether the columns hold counts."""
        return isinstance(self.encoder, CountEncoder)

    @property
    def is_composition(self) -> bool:
        """Whether the columns are the parts of a whole."""
        return isinstance(self.encoder, DirichletEncoder)

    @property
    def own(self) -> np.ndarray:
        """A column of the table for each of the family's."""
        return np.array(self.columns[:: self.stride])

    def rows(self, x: AnyArray) -> AnyArray:
        """Return the family's rows in the table `x`."""
        first, size = self.columns[0], len(self.columns)
        adjacent = self.columns == tuple(range(first, first + size))
        rows = x[:, slice(first, first + size) if adjacent else np.array(self.columns)]
        return rows.reshape(len(x), -1, 2) if self.stride == 2 else rows

    def cells(self, cells: Cells) -> Cells:
        """Return the family's cells among those of the table."""
        own = cells.columns(self.own)._replace(grid=(cells.grid or {}).get(self.name))
        if not isinstance(self.encoder, CountEncoder | CategoricalEncoder):
            return own
        plain = plain_cells(own.step.shape, own.step.dtype)
        return own._replace(bounds=plain.bounds)

    def flags(self, flags: DataFlags) -> DataFlags:
        """Return the family's flags, with what the caller has asked of the whole table."""
        own = DataFlags() if flags.parts is None else flags.parts[self.name]
        return dataclasses.replace(
            own,
            exact=flags.exact,
            constants=flags.constants,
            edges_in_cells=flags.edges_in_cells and own.edges,
            levels=(flags.levels or {}).get(self.name),
        )

    def encoding(self, encoding: Encoding) -> Encoding:
        """Return the family's cells and flags."""
        return Encoding(self.cells(encoding.cells), self.flags(encoding.flags))


def table_order(parts: Sequence[Part]) -> np.ndarray:
    """Return where each column of the table lies among the parts' columns, taken in turn."""
    return np.argsort([*itertools.chain.from_iterable(part.columns for part in parts)])


def join(parts: Sequence[Part], pieces: Sequence[AnyArray], axis: int = 1) -> AnyArray:
    """Put together arrays whose `axis` runs over each part's columns of the table."""
    xp = namespace(pieces)
    return xp.take(xp.concatenate(pieces, axis=axis), table_order(parts), axis=axis)


def in_compositions(parts: Sequence[Part]) -> np.ndarray:
    """Tell which columns of the table are the parts of a whole."""
    return join(parts, [np.full(len(part.columns), part.is_composition) for part in parts], axis=0)


def join_rows(parts: Sequence[Part], pieces: Sequence[AnyArray]) -> AnyArray:
    """Invert `Part.rows`."""
    return join(parts, [piece.reshape(len(piece), -1) for piece in pieces])


def join_cells(parts: Sequence[Part], pieces: Sequence[Cells]) -> Cells:
    """Invert `Part.cells`. Where only some parts have a field, the others get zeros."""
    xp = namespace(pieces)

    def join_field(*arrays: AnyArray) -> AnyArray:
        given = [array for array in arrays if array is not None]
        if not given:
            return None
        shape, filled = max(array.shape[1:] for array in given), []
        for part, array in zip(parts, arrays, strict=True):
            array = xp.zeros((len(part.own), *shape), given[0].dtype) if array is None else array
            room = [(0, n - m) for n, m in zip(shape, array.shape[1:], strict=True)]
            filled.append(xp.pad(array, [(0, 0), *room]).repeat(part.stride, axis=0))
        return join(parts, filled, axis=0)

    grids = {part.name: cells.grid for part, cells in zip(parts, pieces, strict=True)}
    joined = Cells(*map(join_field, *(cells._replace(grid=None) for cells in pieces), strict=True))
    return joined._replace(grid={k: grid for k, grid in grids.items() if grid is not None} or None)
