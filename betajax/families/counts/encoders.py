"""Tables of counts, dense or sparse, as features."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.arguments import as_floats, as_total_count
from betajax.data.batch import DataFlags
from betajax.data.blocks import SparseRows, padded_size
from betajax.data.tables import is_sparse, with_failures
from betajax.data.validation import Rule
from betajax.families.core.layouts import Layout, Pairs
from betajax.families.protocols import Encoder
from betajax.runtime.tracing import AnyArray, certainly, may_hold, namespace
from betajax.special.gamma import log_ways

MAX_COUNT = 1e12


class Table(NamedTuple):
    """A block of counts, (G, P, B) or sparse, and their totals, (G, B)."""

    counts: AnyArray
    totals: Array

    def sum_over_counts(self, shapes: Array) -> Array:
        """Return Σ `log_ways` over each row's counts x, (K, B), for shapes (K, G, P)."""
        if not isinstance(self.counts, SparseRows):
            terms = log_ways(shapes[..., None], self.counts)
            return jax.lax.optimization_barrier(terms).sum(axis=(1, 2))
        sparse = self.counts
        terms = log_ways(shapes[:, 0].T[sparse.pair_columns], sparse.pair_values[:, None])
        # Without the barrier XLA evaluates a pair again for each of its entries.
        return _sum_by_row(jax.lax.optimization_barrier(terms)[sparse.pairs], sparse).T

    def shares(self, power: float) -> AnyArray:
        """Return a power of each count's share of its total, (G·P, B)."""
        totals = jnp.maximum(self.totals, 1)
        if not isinstance(self.counts, SparseRows):
            return ((self.counts / totals[:, None]) ** power).reshape(-1, totals.shape[1])
        from jax.experimental.sparse import BCOO  # Slow to import, and rarely needed.

        rows, pairs = self.counts.rows, self.counts.pairs
        places = jnp.stack([self.counts.pair_columns[pairs], rows], axis=1)
        values = (self.counts.pair_values[pairs] / totals[0, rows]) ** power
        return BCOO((values, places), shape=self.counts.shape[::-1])


def _sum_by_row(entries: Array, sparse: SparseRows) -> Array:
    return jax.ops.segment_sum(entries, sparse.rows, sparse.shape[0], indices_are_sorted=True)


class CountEncoder(Encoder):
    """Reads groups of whole numbers."""

    padding = 1
    layout: ClassVar[Layout]
    for_proportions: ClassVar[str]
    """The family that an error recommends for numbers that are not whole."""

    def to_unit_scale(self, x: AnyArray, cells: Cells) -> AnyArray:
        """Leave counts as they are."""
        return x

    from_unit_scale = to_unit_scale

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse whatever is not a count."""
        if certainly(lambda bounds: bounds != (0, 1), cells.bounds):
            raise ValueError(f"bounds do not apply to the counts that {self.name} models.")
        remedy = f"Use {self.for_proportions} for proportions."
        return [
            Rule(x != x, "but counts cannot be missing. Use zeros where nothing was counted."),
            Rule(x < 0, "but counts cannot be negative."),
            Rule(x > MAX_COUNT, f"which is above the largest supported count, {MAX_COUNT:g}."),
            Rule(x != x.round(), f"which is not a whole number. {remedy}"),
        ]

    def as_trials(self, total_count: Any) -> AnyArray | None:
        """Accept whole numbers of trials."""
        return as_total_count(total_count)

    def trials(self, x: Array) -> Array:
        """Return the total of each group."""
        return x.sum(axis=-1)

    def features(self, x: AnyArray, encoding: Encoding) -> tuple[Table, Array]:
        """Return the table. The multinomial coefficients stay in `log_densities`."""
        if isinstance(x, SparseRows):
            table = Table(x, _sum_by_row(x.pair_values[x.pairs], x)[None])
        else:
            # Without the barrier XLA reads the rows in place, one number at a time.
            counts = jax.lax.optimization_barrier(jnp.moveaxis(self.layout.groups(x), 0, -1))
            table = Table(counts, counts.sum(axis=1))
        return table, jnp.zeros_like(table.totals[0])

    def embed(self, features: Table, weights: Array, encoding: Encoding) -> AnyArray:
        """Return the square roots of the shares, in which distances are Hellinger's."""
        return features.shares(0.5)

    def proportions(self, x: AnyArray) -> tuple[np.ndarray, np.ndarray]:
        """Return each count over its total, or NaN where the total is 0, and the totals."""
        # Counts pair up against the rest just as shapes do.
        pairs = np.asarray(self.layout.marginal_shapes(x), np.float64)
        trials = pairs.sum(axis=-1)
        return pairs[..., 0] / np.where(trials > 0, trials, np.nan), trials


class MultinomialEncoder(CountEncoder):
    """Reads each row as one group of counts. The table may be sparse."""

    layout = Layout()
    for_proportions = "Dirichlet"

    def arrange(self, x: Any) -> Any:
        """Accept a sparse table, and refuse a single column."""
        x = x if is_sparse(x) and x.ndim == 2 else super().arrange(x)
        if x.shape[1] < 2:
            raise ValueError(f"{self.name} needs at least 2 columns; got 1 feature(s).")
        return x

    def dimension(self, n_columns: int) -> int:
        """Leave out the proportion that the others settle."""
        return n_columns - 1

    def pack(self, x: Any) -> Any:
        """Keep only the non-zero counts of a table that is mostly zeros."""
        if isinstance(x, np.ndarray) and np.count_nonzero(x) > x.size / 2:
            return x
        if isinstance(x, np.ndarray):
            rows, columns = np.nonzero(x)
            values = x[rows, columns]
        else:
            rows, columns, values = x.row, x.col, x.data
        levels, codes = np.unique(values, return_inverse=True)
        keys, pairs = np.unique(codes * x.shape[1] + columns, return_inverse=True)

        def pad(array: np.ndarray, size: int, fill: int) -> np.ndarray:
            return np.pad(array, (0, size - len(array)), constant_values=fill)

        # Padding entries point to a padding pair, whose count is 0.
        n_entries, n_pairs = padded_size(len(rows) + 1), padded_size(len(keys) + 1)
        return SparseRows(
            pad(rows.astype(np.int32), n_entries, x.shape[0] - 1),
            pad(pairs.astype(np.int32), n_entries, n_pairs - 1),
            pad((keys % x.shape[1]).astype(np.int32), n_pairs, 0),
            pad(levels[keys // x.shape[1]], n_pairs, 0),
            x.shape,
        )


class PairEncoder(CountEncoder):
    """Reads each column as a pair of successes and failures."""

    layout = Pairs()
    for_proportions = "Beta"

    def arrange(self, x: Any) -> Any:
        """Refuse data that is not in pairs."""
        if is_sparse(x):
            return super().arrange(x)
        if x.ndim not in (2, 3) or x.shape[-1] != 2:
            raise ValueError(
                f"{self.name} needs data of shape (N, d, 2), with (successes, failures) on the "
                f"last axis; got shape {x.shape}."
            )
        return x[:, None] if x.ndim == 2 else x

    def to_unit_scale(self, x: AnyArray, cells: Cells) -> AnyArray:
        """Read a pair that holds NaN as one without trials."""
        missing = x != x
        if not may_hold(missing):
            return x
        return namespace(x).where(missing.any(axis=-1, keepdims=True), 0, x)

    def special_values(self, x: np.ndarray, cells: Cells) -> dict[str, np.ndarray]:
        """Return the entries without trials."""
        return {"missing": x.sum(axis=-1) == 0}

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Look for entries without trials, which are missing values."""
        return DataFlags(missing=x.shape[1] > 1 and may_hold(~(x[..., 0] + x[..., 1] > 0)))

    def from_table(self, x: Any, n_columns: int, trials: Any) -> Any:
        """Pair successes with their `trials`, or else each column with the next."""
        table = as_floats(x.toarray() if is_sparse(x) else x, np.float64)
        if trials is not None:
            return with_failures(table[:, None] if table.ndim == 1 else table, trials)
        if table.ndim == 2 and table.shape[1] != 2 * n_columns:
            raise ValueError(
                f"x has {table.shape[1]} column(s), but the mixture needs {2 * n_columns}: "
                "successes and failures in turn. If x holds only successes, pass trials=."
            )
        return table.reshape(len(table), n_columns, 2) if table.ndim == 2 else table


class Terms(NamedTuple):
    """One value for each shape, (K, G, P), and one for each group's concentration, (K, G).

    `rows`, (K, G), is a term of 0 in each row that has trials, so its statistic counts those rows.
    """

    parts: Array
    groups: Array
    rows: Array
