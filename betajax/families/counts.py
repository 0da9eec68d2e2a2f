"""Dirichlet-multinomial and beta-binomial distributions: one likelihood for tables of counts."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.blocks import SparseRows, padded_size
from betajax.cells import Cells, Encoding, Traits
from betajax.families.base import Family, Prior, Rule
from betajax.families.beta import Beta
from betajax.families.dirichlet import Dirichlet
from betajax.families.draws import dirichlet, multinomial
from betajax.families.grouped import Curvature, GroupedFamily, log_determinant
from betajax.families.shapes import MAX_SHAPE, MIN_SHAPE, Information
from betajax.simplex import dot, is_count
from betajax.special.gamma import log_ways
from betajax.tracing import AnyArray, is_traced, may_hold

MAX_COUNT = 1e12


class Table(NamedTuple):
    """A block of counts, (G, P, B) or sparse, and their totals, (G, B)."""

    counts: Array | SparseRows
    totals: Array

    def sum_over_counts(self, shapes: Array) -> Array:
        """Return Σ `log_ways` over each row's counts x, (K, B), for shapes (K, G, P)."""
        if not isinstance(self.counts, SparseRows):
            terms = log_ways(shapes[..., None], self.counts)
            return jax.lax.optimization_barrier(terms).sum(axis=(1, 2))
        sparse = self.counts
        terms = log_ways(shapes[:, 0].T[sparse.pair_columns], sparse.pair_values[:, None])
        return _sum_by_row(terms[sparse.pairs], sparse).T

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


class Terms(NamedTuple):
    """One value for each shape, (K, G, P), and one for each group's concentration, (K, G).

    `rows`, (K, G), is a term of 0 in each row that has trials, so its statistic counts those rows.
    """

    parts: Array
    groups: Array
    rows: Array


def _sum_by_row(entries: Array, sparse: SparseRows) -> Array:
    return jax.ops.segment_sum(entries, sparse.rows, sparse.shape[0], indices_are_sorted=True)


class CountFamily(GroupedFamily):
    """Multinomial counts whose probabilities are drawn from Dirichlet groups, afresh for each row.

    The log-likelihood is convex in log a and in the concentration A taken apart, so its tangent in
    those terms is a lower bound (Minka's), and the M-step maximises that bound in closed form.
    """

    counts_trials = True
    shakes = 16
    cost: ClassVar[float] = 30

    def rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse whatever is not a count."""
        if not is_traced(cells) and ((cells.low != 0) | (cells.span != 1)).any():
            raise ValueError(f"bounds do not apply to the counts that {self} models.")
        other = type(self.chance_family()).__name__
        return [
            Rule(x != x, "but counts cannot be missing. Use zeros where nothing was counted."),
            Rule(x < 0, "but counts cannot be negative."),
            Rule(x > MAX_COUNT, f"which is above the largest supported count, {MAX_COUNT:g}."),
            Rule(x != x.round(), f"which is not a whole number. Use {other} for proportions."),
        ]

    def features(self, x: AnyArray, encoding: Encoding) -> tuple[Table, Array]:
        """Return the table. The multinomial coefficients stay in `log_densities`."""
        if isinstance(x, SparseRows):
            table = Table(x, _sum_by_row(x.pair_values[x.pairs], x)[None])
        else:
            # Without the barrier XLA reads the rows in place, one number at a time.
            counts = jax.lax.optimization_barrier(jnp.moveaxis(self.groups(x), 0, -1))
            table = Table(counts, counts.sum(axis=1))
        return table, jnp.zeros_like(table.totals[0])

    def natural(self, params: Array, cells: Cells) -> Terms:
        """Return log a and −A."""
        shapes = self.groups(params)
        return Terms(jnp.log(shapes), -shapes.sum(axis=-1), jnp.zeros_like(shapes[..., 0]))

    def coefficients(self, natural: Terms, encoding: Encoding) -> Terms:
        """Return a and A."""
        return Terms(jnp.exp(natural.parts), -natural.groups, natural.rows)

    def log_densities(self, coefficients: Terms, features: Table) -> Array:
        """Return the log-probabilities, (K, B)."""
        over_totals = log_ways(coefficients.groups[..., None], features.totals).sum(axis=1)
        with_trials = dot(coefficients.rows, jnp.sign(features.totals))
        return features.sum_over_counts(coefficients.parts) - over_totals + with_trials

    def rows_behind(self, sums: Terms) -> Array:
        """Return the rows that have trials in each group, (K, G)."""
        return sums.rows

    def maximise(self, params: Array, sums: Terms, cells: Cells, prior: Prior) -> Array:
        """Maximise Σ (`sums.parts` + shape)·log a − (`sums.groups` + rate)·A."""
        rate = sums.groups[..., None] + prior.rate
        has_rows = rate > np.finfo(params.dtype).tiny ** 0.75
        has_rows &= self.own_groups(sums.rows)[..., None]
        shapes = (sums.parts + prior.shape) / jnp.where(has_rows, rate, 1)
        shapes = jnp.where(has_rows, jnp.clip(shapes, MIN_SHAPE, MAX_SHAPE), self.groups(params))
        return self.ungroup(shapes)

    def pool(self, params: Array, sums: Terms, cells: Cells, prior: Prior) -> Array:
        """Give the groups that are not fitted the mean and the variance of their whole column."""
        shapes, own = self.groups(params), self.own_groups(sums.rows)[..., None]
        rows = jnp.where(own | ~own.any(axis=0, keepdims=True), sums.rows[..., None], 0)
        shares = (rows + 1e-30) / (rows + 1e-30).sum(axis=0, keepdims=True)
        total = shapes.sum(axis=-1, keepdims=True)
        means = shapes / total
        mean = (shares * means).sum(axis=0, keepdims=True)
        spreads = means * (1 - means) / (total + 1) + (means - mean) ** 2
        variance = (shares * spreads).sum(axis=(0, 2), keepdims=True) + 1e-30
        concentration = (mean * (1 - mean)).sum(axis=2, keepdims=True) / variance - 1
        pooled = jnp.clip(mean * concentration, MIN_SHAPE, MAX_SHAPE)
        return self.ungroup(jnp.where(own, shapes, pooled))

    def hasten(self, params: Array, updated: Array, sums: Terms, counts: Array) -> Array:
        """Stretch the change in each concentration.

        Along log A the bound's curvature grows with the totals, while the true one stays below
        P − 1 a row. With large totals the plain step is so short that it looks like convergence.
        """
        old, new = self.groups(params), self.groups(updated)
        total = old.sum(axis=-1)
        excess = sums.groups * total / (jnp.maximum(counts, 1)[:, None] * (old.shape[-1] - 1)) - 1
        extra = jnp.clip((new - old).sum(axis=-1) / total * jnp.maximum(excess, 0), -1, 1)
        stretched = jnp.clip(new * jnp.exp(extra)[..., None], MIN_SHAPE, MAX_SHAPE)
        return self.ungroup(jnp.where(new > MIN_SHAPE, stretched, new))

    def start(self, features: Table, members: Array, weights: Array, encoding: Encoding) -> Array:
        """Match the means and the variances of the shares."""
        sets = jnp.vstack([members, weights])
        counts = dot(sets, (features.totals > 0).T.astype(sets.dtype))
        with jax.default_matmul_precision("highest"):  # `dot` takes no sparse table.
            first, second = (
                (features.shares(power) @ sets.T).T.reshape(*counts.shape, -1) for power in (1, 2)
            )
        if self.paired:
            counts, first, second = self.borrow_moments(counts, first, second)
        shapes = self.groups(self.match_moments(counts, first, second))
        # A class that a set has not seen yet must stay possible, or EM could never move its rows.
        overall = first[-1:] / jnp.maximum(counts[-1:], 1)[..., None]
        floor = overall * (shapes.sum(axis=-1) / (1 + counts[:-1]))[..., None]
        return self.ungroup(jnp.maximum(shapes, floor))

    def embed(self, features: Table, weights: Array, encoding: Encoding) -> AnyArray:
        """Return the square roots of the shares, in which distances are Hellinger's."""
        return features.shares(0.5)

    def curvature(
        self, params: Array, features: Table, members: Array, encoding: Encoding
    ) -> Curvature:
        """Count the rows, and take the second derivatives in each a and in each A, apart."""
        shapes = self.groups(params)
        terms = Terms(shapes, shapes.sum(axis=-1), jnp.zeros_like(shapes[..., 0]))
        gradient = jax.grad(lambda terms: (members * self.log_densities(terms, features)).sum())
        observed, dispersed = (
            dot(members, (features.totals > least).T.astype(members.dtype)) for least in (0, 1)
        )
        second = jax.jvp(gradient, (terms,), (jax.tree.map(jnp.ones_like, terms),))[1]
        return Curvature(observed, dispersed, second)

    def parts_shown(self, curvature: Curvature, cells: Cells) -> Array:
        """Leave out classes that were never counted, and a class that takes all the counts."""
        counted = (curvature.terms.parts != 0).any(axis=0)
        return counted & (counted.sum(axis=-1, keepdims=True) > 1)

    def information(self, shapes: Array, curvature: Curvature, ridge: Array) -> Information:
        """Return the observed information."""
        info = np.finfo(shapes.dtype)
        diagonal = jnp.maximum(-curvature.terms.parts, 0) + ridge
        variances = jnp.where(shapes > 0, 1 / diagonal, 0)
        total = jnp.minimum(
            1 / jnp.maximum(curvature.terms.groups, info.tiny), variances.sum(-1) / info.eps
        )
        # Away from a maximum the information need not be positive; the ridge's share of it is.
        least = (variances**2 * ridge).sum(axis=-1) / 2
        return Information(variances, total, jnp.maximum(total - variances.sum(axis=-1), least))

    def statement_cost(self, shapes: Array, curvature: Curvature, log_lattice: Array) -> Array:
        """Return ½·log |I + F/λ| with λ^P = h²·12^P.

        An unseen class makes |F| zero. With the "1 +" outside the determinant, the whole group
        would then be stated for free. With fewer counts than classes even this is too little for
        maximum-likelihood shapes, so each pays at least what any family's parameter does.
        """
        n_parts = jnp.maximum((shapes > 0).sum(axis=-1, dtype=shapes.dtype), 1)
        ridge = jnp.exp(log_lattice / n_parts)[..., None] * jnp.ones_like(shapes)
        log_ratio = log_determinant(self.information(shapes, curvature, ridge)) - log_lattice
        return jnp.maximum(log_ratio, n_parts * jnp.log1p(curvature.observed / 12)) / 2

    def chance_family(self) -> Family:
        """Return the family whose draws are the chances of a row."""
        return Beta() if self.paired else Dirichlet()

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row of counts from each of the components in `params`."""
        if total_count is None:
            raise ValueError(f"Sampling from {self} needs total_count, the number of trials.")
        parts_key, counts_key = jax.random.split(key)
        chances = dirichlet(parts_key, params)
        totals = jnp.asarray(total_count, params.dtype)
        if self.paired and totals.ndim == 1:
            totals = totals[:, None]
        totals = jnp.broadcast_to(totals, params.shape[:-1])
        counts = multinomial(counts_key, totals, chances)
        return jnp.where(is_count(totals)[..., None], counts, jnp.nan)


class DirichletMultinomial(CountFamily):
    """Rows of d ≥ 2 counts with any totals, such as taxa in samples or words in documents.

    `params` has shape (K, d). The data may be a SciPy sparse table.
    """

    takes_sparse = True
    is_composition = True

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse a single column."""
        if shape[1] < 2:
            raise ValueError("DirichletMultinomial needs at least 2 columns; got 1 feature(s).")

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


class BetaBinomial(CountFamily):
    """Successes and failures in d independent columns, such as variant and reference reads.

    `x` has shape (N, d, 2), or (N, 2) for one column, and `params` has shape (K, d, 2).
    """

    paired = True
    row_rank = 2

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse data that is not in pairs."""
        if shape[-1] != 2:
            raise ValueError(
                f"BetaBinomial needs (successes, failures) on the last axis; got shape {shape}."
            )

    def find_traits(self, x: AnyArray, cells: Cells) -> Traits:
        """Look for entries without trials, which are missing values."""
        return Traits(gaps=x.shape[1] > 1 and may_hold(x[..., 0] + x[..., 1] == 0))


def count_family(prior: Family) -> Family | None:
    """Return the family of the counts for which `prior` is conjugate, if there is one."""
    families = BetaBinomial(), DirichletMultinomial()
    return next((family for family in families if family.chance_family() == prior), None)
