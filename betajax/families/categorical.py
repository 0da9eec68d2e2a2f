"""Independent categorical distributions, one per column: the latent class model."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.repeats import merge_equal_rows
from betajax.data.batch import Batch, DataFlags
from betajax.data.validation import Rule
from betajax.families.protocols import Charges, ColumnCosts, Costs, Encoder, Family, Prior
from betajax.runtime.arrays import dot, is_count, normalise
from betajax.runtime.tracing import AnyArray, PyTree, certainly, may_hold, namespace

MAX_CATEGORIES = 1_000
TRACED_CATEGORIES = 16
"""The categories of each column when neither the data nor any cells can be looked at."""

_FLOOR = 1e-10
"""No category counts as less likely, so a new one is scored alike by all the components."""


class CategoricalEncoder(Encoder):
    """Reads category codes as integers, with −1 for a missing value."""

    padding = 0

    def to_unit_scale(self, x: AnyArray, cells: Cells) -> AnyArray:
        """Leave codes as they are."""
        return x

    from_unit_scale = to_unit_scale

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse whatever is not a code."""
        if certainly(lambda bounds: bounds != (0, 1), cells.bounds):
            raise ValueError("bounds do not apply to the codes that Categorical models.")
        limit = MAX_CATEGORIES if namespace(x) is np else TRACED_CATEGORIES
        complaint = "but a category's code is a whole number ≥ 0. TableMixture takes any values."
        rules = [Rule(~is_count(x) & (x == x), complaint)]
        if cells.categories is None:
            rules.append(Rule(x >= limit, f"but codes must be below {limit:,}."))
        return rules

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Mark the codes that occur."""
        xp = namespace(x, repeats)
        x = x if repeats is None else xp.where(repeats[:, None] > 0, x, np.nan)
        if xp is not np:
            codes = np.arange(TRACED_CATEGORIES, dtype=x.dtype)[None, None]
            return cells._replace(categories=(x[..., None] == codes).any(axis=0).astype(x.dtype))
        codes = np.fmax(x, -1).astype(np.intp)
        marks = np.zeros((x.shape[1], max(codes.max(), 0) + 2), x.dtype)  # The last is for NaN.
        marks[np.arange(x.shape[1]), codes] = 1
        return cells._replace(categories=marks[:, :-1])

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Look for missing values."""
        return DataFlags(missing=may_hold(x != x))

    def merge_repeats(self, batch: Batch, cells: Cells) -> Batch | None:
        """Merge the rows with the same codes."""
        return merge_equal_rows(batch)

    def features(self, x: Array, encoding: Encoding) -> tuple[Array, Array]:
        """Return the codes, (d, B)."""
        codes = jnp.where(x == x, jnp.minimum(x, MAX_CATEGORIES), -1).T.astype(jnp.int32)
        return codes, jnp.zeros(len(x), x.dtype)

    def embed(self, features: Array, weights: Array, encoding: Encoding) -> Array:
        """Return centred indicators, scaled so that two equal categories have a variance of 1."""
        size = encoding.cells.categories.shape[1]
        marks = jax.nn.one_hot(features, size, dtype=weights.dtype, axis=1)
        shares = normalise(dot(marks, weights) + _FLOOR)[..., None]
        centred = jnp.where(features[:, None] >= 0, marks - shares, 0)
        return math.sqrt(2) * centred.reshape(-1, len(weights))

    def special_values(self, x: np.ndarray, cells: Cells) -> dict[str, np.ndarray]:
        """Return the missing values."""
        return {"missing": np.isnan(x)}


class CategoricalCosts(ColumnCosts):
    """Costs under Jeffreys's prior, for the categories that occur."""

    def curvature(self, features: Array, responsibilities: Array) -> Array:
        """Count each component's rows in each category, (K, d, L)."""
        return _count(features, responsibilities, self.params.shape[-1])

    def by_column(self, counts: Array, curvature: Array, prior: Prior) -> Charges:
        """Charge each probability for an equal share of the volume of the Fisher information."""
        sizes = (curvature.sum(axis=0) > 0).sum(axis=1, dtype=counts.dtype).clip(1)[None]
        log_volumes = sizes * math.log(math.pi) - 2 * jax.lax.lgamma(sizes / 2)
        fisher = curvature.sum(axis=2) * jnp.exp(log_volumes / jnp.maximum(sizes - 1, 1))
        message, laplace = (
            (sizes - 1) * jnp.log1p(fisher / scale) / 2 for scale in (12, 2 * math.pi)
        )
        return Charges(sizes - 1, message, laplace)


@dataclasses.dataclass(frozen=True)
class Categorical(Family):
    """Columns of category codes 0, 1, 2, …, that are independent within a component.

    `params` holds the probabilities, (K, d, L), where L is one more than the largest code. NaN
    entries are left out. A code that a component has never seen counts with probability 10⁻¹⁰.

    Parameters
    ----------
    prior_rows : float, default 0
        A fit gives each component so many more rows, spread evenly over each column's categories.
        0 gives maximum likelihood. ``shape_prior=(s, r)`` adds s rows to every category.

    Examples
    --------
    >>> import jax, betajax as bj
    >>> fit = bj.fit(jax.random.key(0), [0, 1, 1, 2], 1, family=bj.Categorical())
    >>> fit.mixture.params.round(2).tolist()
    [[[0.25, 0.5, 0.25]]]
    """

    prior_rows: float = 0.0

    encoder = CategoricalEncoder("Categorical")
    weak_shape_prior = (0.1, 0.1)

    def __post_init__(self) -> None:
        if not 0 <= self.prior_rows < math.inf:
            raise ValueError(f"prior_rows must be a finite number ≥ 0; got {self.prior_rows!r}.")

    def n_columns(self, params: AnyArray, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are invalid."""
        if params.ndim != batch_rank + 3 or certainly(
            lambda p: (p < 0) | (abs(p.sum(axis=-1, keepdims=True) - 1) > 1e-3), params
        ):
            raise ValueError(
                "params of Categorical must be probabilities, (K, d, L), that sum to 1 over the "
                f"last axis; got {params}."
            )
        return params.shape[-2]

    def can_choose_columns(self) -> bool:
        """Confirm it."""
        return True

    def count_categories(self, params: AnyArray) -> int:
        """Return L."""
        return params.shape[-1]

    def with_categories(self, params: AnyArray, size: int) -> AnyArray:
        """Add categories of probability 0."""
        return namespace(params).pad(params, ((0, 0), (0, 0), (0, size - params.shape[-1])))

    def param_ranges(self, params: Array) -> PyTree:
        """Return the limits of a probability."""
        return 0, 1

    def to_coordinates(self, params: Array) -> Array:
        """Return the logarithms."""
        return _logs(params)

    def from_coordinates(self, coordinates: Array) -> Array:
        """Return the probabilities whose logarithms are these, up to a constant."""
        return jax.nn.softmax(coordinates)

    def free_coordinates(self, params: Array, cells: Cells, sums: PyTree = None) -> Array:
        """Hold the probabilities that are as good as 0, and the largest, which the others fix."""
        largest = jax.nn.one_hot(params.argmax(axis=-1), params.shape[-1], dtype=bool)
        free = (params > _FLOOR**0.5) & ~largest
        return free if sums is None else free & _has_rows(sums)

    def natural(self, params: Array, cells: Cells) -> Array:
        """Return the logarithms, whose statistics are the rows in each category."""
        return _logs(params)

    def coefficients(self, natural: Array, encoding: Encoding) -> Array:
        """Return a table, (d, L + 2, K), from the missing code to any new one."""
        blank = jnp.zeros_like(natural[..., :1])
        return jnp.moveaxis(jnp.concatenate([blank, natural, blank + math.log(_FLOOR)], 2), 0, -1)

    def log_densities(self, coefficients: Array, features: Array) -> Array:
        """Return the log-probabilities, (K, B)."""
        return _look_up(coefficients, features)

    def _prior_counts(self, cells: Cells, prior: Prior, like: Array) -> Array:
        size = like.shape[-1]
        seen = jnp.pad(cells.categories, ((0, 0), (0, size)))[None, :, :size]
        return seen * (prior.shape + self.prior_rows / seen.sum(axis=2, keepdims=True).clip(1))

    def maximise(self, params: Array, sums: Array, cells: Cells, prior: Prior) -> Array:
        """Return the categories' shares. A column without values keeps its probabilities."""
        counts = sums + self._prior_counts(cells, prior, sums)
        return jnp.where(
            _has_rows(counts), normalise(jnp.where(_has_rows(counts), counts, 1)), params
        )

    def pool(self, params: Array, sums: Array, cells: Cells, prior: Prior) -> Array:
        """Give a component without values in a column the shares of that whole column."""
        counts = sums + self._prior_counts(cells, prior, sums)
        whole = self.maximise(params, sums.sum(axis=0, keepdims=True), cells, prior)
        return jnp.where(_has_rows(counts), params, whole)

    def start(
        self, features: Array, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> Array:
        """Spread one more row over the categories, since EM never leaves a probability of 0."""
        seen = jnp.asarray(encoding.cells.categories)
        counts = _count(features, responsibilities, seen.shape[1])
        return normalise(counts + normalise(seen.at[:, 0].add(_FLOOR**2))[None])

    def log_prior(self, params: Array, cells: Cells, prior: Prior) -> Array:
        """Return the log-likelihood of the prior's rows."""
        return (self._prior_counts(cells, prior, params) * _logs(params)).sum(axis=(1, 2))

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Round the probabilities at the floor to 0."""
        return normalise(jnp.where(params > 10 * _FLOOR, params, 0))

    def costs(self, params: Array, encoding: Encoding) -> Costs:
        """Charge for the categories that occur."""
        return CategoricalCosts(self, params, encoding)

    def category_probabilities(self, params: AnyArray) -> dict[int, AnyArray]:
        """Return the probabilities of every column."""
        return {j: params[:, j] for j in range(params.shape[1])}

    def means(self, params: Array) -> Array:
        """Return the mean codes, (K, d)."""
        return dot(params, np.arange(params.shape[-1], dtype=params.dtype))

    def covariances(self, params: Array) -> Array:
        """Return the variances of the codes, on the diagonals."""
        codes = np.arange(params.shape[-1], dtype=params.dtype)[None, None]
        variances = (params * (codes - self.means(params)[..., None]) ** 2).sum(axis=2)
        return jax.vmap(jnp.diag)(variances)

    def sort_keys(self, params: Array) -> Array:
        """Return the mean codes, scaled into (0, 1)."""
        return (self.means(params) + 0.5) / params.shape[-1]

    def sample(self, key: Array, params: Array, total_count: Any) -> Array:
        """Draw one row of codes from each of the components in `params`."""
        totals = params.cumsum(axis=-1)
        uniforms = jax.random.uniform(key, (*params.shape[:-1], 1), params.dtype)
        return (totals <= uniforms * totals[..., -1:])[..., :-1].sum(axis=-1, dtype=params.dtype)


def _logs(probabilities: Array) -> Array:
    return jnp.log(jnp.maximum(probabilities, _FLOOR))


def _has_rows(counts: Array) -> Array:
    """Tell where a component has half a row, or is so small that no column has many more."""
    rows = counts.sum(axis=-1, keepdims=True)
    return rows > jnp.clip(0.6 * rows.max(axis=1, keepdims=True), _FLOOR, 0.5)


def _look_up(table: Array, codes: Array) -> Array:
    d, size, k = table.shape
    places = jnp.minimum(codes + 1, size - 1) + size * np.arange(d, dtype=np.int32)[:, None]
    return table.reshape(-1, k).at[places].get(mode="promise_in_bounds").sum(axis=0).T


def _count(codes: Array, responsibilities: Array, size: int) -> Array:
    """Return each component's rows in each of so many categories, (K, d, L)."""
    blank = jnp.zeros((len(codes), size + 2, len(responsibilities)), responsibilities.dtype)
    (counts,) = jax.vjp(lambda table: _look_up(table, codes), blank)[1](responsibilities)
    return jnp.moveaxis(counts[:, 1:-1], -1, 0)
