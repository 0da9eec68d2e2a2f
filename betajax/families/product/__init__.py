"""Groups of columns that follow different families, and are independent within a component."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.batch import DataFlags
from betajax.families.core.continuous import Natural
from betajax.families.inflated import Inflated
from betajax.families.product.absent import AbsentGroups
from betajax.families.product.encoder import ProductEncoder
from betajax.families.product.parts import Part, join, join_rows, table_order
from betajax.families.protocols import (
    Charges,
    Costs,
    ExactStep,
    Family,
    GradientStep,
    Prior,
    SearchHints,
    check_family,
)
from betajax.runtime.tracing import AnyArray, PyTree

type ByPart = dict[str, PyTree]


@dataclasses.dataclass
class ProductCosts(Costs):
    """The sum of the `parts`' costs."""

    parts: dict[str, Costs]

    def cell_correction(self, x: Array) -> Array | float:
        """Add up those of the parts that have no table of levels."""
        each = ((self.parts[part.name], part.rows(x)) for part in self.family.parts)
        return sum(
            (own.cell_correction(rows) for own, rows in each if own.encoding.flags.levels is None),
            start=0.0,
        )

    def curvature(self, features: ByPart, responsibilities: Array) -> ByPart:
        """Gather what each part needs."""
        return {k: own.curvature(features[k], responsibilities) for k, own in self.parts.items()}

    def charges(self, counts: Array, curvature: ByPart, prior: Prior) -> Charges:
        """Add up the charges."""
        each = (own.charges(counts, curvature[k], prior) for k, own in self.parts.items())
        return jax.tree.map(lambda *costs: sum(jnp.asarray(c, counts.dtype) for c in costs), *each)

    def by_column(self, counts: Array, curvature: ByPart, prior: Prior) -> Charges:
        """Put each part's charges in its columns."""
        total = [jnp.zeros((len(counts), len(self.encoding.cells.step)), counts.dtype)] * 3
        for part in self.family.parts:
            own = self.parts[part.name].by_column(counts, curvature[part.name], prior)
            total = [sums.at[:, part.own].add(new) for sums, new in zip(total, own, strict=True)]
        return Charges(*total)


class Product(Family):
    """A family whose groups of columns follow different families, independently in a component.

    `x` is one table, (N, d). `params` is a dict that holds each group's own under its name.

    Parameters
    ----------
    **groups : (Family, sequence of int)
        For each name that you choose, a family and its columns. Every column belongs to one group.
        For `BetaBinomial` and `Binomial` the columns are successes and failures in turn.

    Examples
    --------
    >>> import betajax as bj
    >>> family = bj.Product(shares=(bj.Beta(), [0, 2]), kinds=(bj.Categorical(), [1]))
    >>> params = {"shares": [[[1, 1], [1, 1]]], "kinds": [[[0.25, 0.75]]]}
    >>> mixture = bj.Mixture(family, [1], params)
    >>> round(float(bj.log_prob(mixture, [[0.3, 1, 0.9]])[0]), 3)
    -0.288
    """

    parts: tuple[Part, ...]

    def __init__(self, **groups: tuple[Family, Iterable[int]]) -> None:
        parts = tuple(_as_part(name, groups[name]) for name in sorted(groups))
        columns = sorted(j for part in parts for j in part.columns)
        if not parts or columns != list(range(len(columns))):
            raise ValueError(
                "The groups of a Product must hold each of the columns 0, 1, 2, … exactly once; "
                f"got {columns}."
            )
        object.__setattr__(self, "parts", parts)

    def __repr__(self) -> str:
        groups = (f"{part.name}=({part.family}, {list(part.columns)})" for part in self.parts)
        return f"Product({', '.join(groups)})"

    def _each(self, call: Callable[..., PyTree], *by_part: ByPart) -> ByPart:
        """Return ``call(part, *values)`` by name, given each part's values."""
        return {p.name: call(p, *(values[p.name] for values in by_part)) for p in self.parts}

    def _join(self, call: Callable[..., Array], *by_part: ByPart) -> Array:
        """Join arrays, (K, d, …), over the columns. A failure mirrors its success."""

        def over_table(part: Part, *values: PyTree) -> Array:
            own = call(part, *values)
            if part.stride == 1:
                return own
            mirrored = 1 - own if own.ndim == 2 else own[..., ::-1]
            return jax.lax.collapse(jnp.stack([own, mirrored], axis=2), 1, 3)

        return join(self.parts, [*self._each(over_table, *by_part).values()])

    @property
    def encoder(self) -> ProductEncoder:
        """What reads the table."""
        return ProductEncoder("Product", self.parts)

    @property
    def hints(self) -> SearchHints:  # type: ignore[override]
        """The mean cost of a column."""
        return SearchHints(self.pass_cost(DataFlags()))

    @property
    def step_rule(self) -> ExactStep:  # type: ignore[override]
        """The rule for plain rows."""
        return self.step_rule_for(DataFlags())

    @property
    def weak_shape_prior(self) -> tuple[float, float] | None:  # type: ignore[override]
        """That of the first part that has shapes."""
        return next(filter(None, (part.family.weak_shape_prior for part in self.parts)), None)

    def check(self, dtype: Any, shape_prior: Any) -> None:
        """Ask each part."""
        for part in self.parts:
            part.family.check(dtype, shape_prior)

    def pass_cost(self, flags: DataFlags) -> float:
        """Return the mean over the columns."""
        costs = [part.family.pass_cost(part.flags(flags)) for part in self.parts]
        return float(np.average(costs, weights=[len(part.columns) for part in self.parts]))

    def couples_components(self) -> bool:
        """Tell whether any part does."""
        return any(part.family.couples_components() for part in self.parts)

    # Parameters

    def n_columns(self, params: ByPart, batch_rank: int = 0) -> int:
        """Return the width of the table, or raise `ValueError` if `params` are invalid."""
        names = [part.name for part in self.parts]
        if not isinstance(params, dict) or sorted(params) != names:
            raise ValueError(f"params of this Product must be a dict with the keys {names}.")
        for part in self.parts:
            if (found := part.family.n_columns(params[part.name], batch_rank)) != len(part.own):
                raise ValueError(
                    f"params[{part.name!r}] describe {found} column(s), not {len(part.own)}."
                )
        if len({leaf.shape[: batch_rank + 1] for leaf in jax.tree.leaves(params)}) > 1:
            raise ValueError("The groups of a Product must have the same number of components.")
        return sum(len(part.columns) for part in self.parts)

    def count_categories(self, params: ByPart) -> int:
        """Return the most that a part has."""
        return max(self._each(lambda p, own: p.family.count_categories(own), params).values())

    def with_categories(self, params: ByPart, size: int) -> ByPart:
        """Ask each part."""
        return self._each(lambda p, own: p.family.with_categories(own, size), params)

    def can_choose_columns(self) -> bool:
        """Tell whether all the parts can."""
        return all(part.family.can_choose_columns() for part in self.parts)

    def columns_of(self, tree: ByPart) -> ByPart:
        """Return the columns of each part."""
        return self._each(lambda p, own: jax.tree.map(lambda _: p.own, own), tree)

    def share(self, params: ByPart, cells: Cells) -> ByPart:
        """Ask each part."""
        return self._each(lambda p, own: p.family.share(own, p.cells(cells)), params)

    def param_ranges(self, params: ByPart) -> ByPart:
        """Ask each part."""
        return self._each(lambda p, own: p.family.param_ranges(own), params)

    def to_coordinates(self, params: ByPart) -> ByPart:
        """Return each part's coordinates."""
        return self._each(lambda p, own: p.family.to_coordinates(own), params)

    def from_coordinates(self, coordinates: ByPart) -> ByPart:
        """Invert `to_coordinates`."""
        return self._each(lambda p, own: p.family.from_coordinates(own), coordinates)

    def free_coordinates(self, params: ByPart, cells: Cells, sums: PyTree = None) -> ByPart:
        """Ask each part."""
        return self._each(
            lambda p, own, sums: p.family.free_coordinates(own, p.cells(cells), sums),
            params,
            sums or dict.fromkeys(params),
        )

    # The E-step

    def natural(self, params: ByPart, cells: Cells) -> ByPart:
        """Return each part's terms."""
        return self._each(lambda p, own: p.family.natural(own, p.cells(cells)), params)

    def coefficients(self, natural: ByPart, encoding: Encoding) -> ByPart:
        """Return each part's coefficients."""
        return self._each(lambda p, own: p.family.coefficients(own, p.encoding(encoding)), natural)

    def log_densities(self, coefficients: ByPart, features: ByPart) -> Array:
        """Add up the parts' log-densities."""
        each = self._each(lambda p, *own: p.family.log_densities(*own), coefficients, features)
        return functools.reduce(jnp.add, each.values())

    def pull_back(self, coefficients: ByPart, features: ByPart, responsibilities: Array) -> ByPart:
        """Return each part's gradient."""
        return self._each(
            lambda p, *own: p.family.pull_back(*own, responsibilities), coefficients, features
        )

    def unresolved_columns(self, params: ByPart, cells: Cells) -> AnyArray:
        """Ask each part."""

        def ask(part: Part, own: PyTree) -> AnyArray:
            found = part.family.unresolved_columns(own, part.cells(cells))
            return found | np.zeros(len(part.columns), bool)

        return join(self.parts, [*self._each(ask, params).values()], axis=0)

    def variances_within_rows(self, params: ByPart) -> AnyArray | None:
        """Gather those of the parts. A part that needs none has infinite ones."""
        found = self._each(lambda p, own: p.family.variances_within_rows(own), params)
        if all(variances is None for variances in found.values()):
            return None
        like = jax.tree.leaves(params)[0]
        unneeded = {
            p.name: np.full((len(like), len(p.columns)), np.inf, like.dtype) for p in self.parts
        }
        return join(self.parts, [unneeded[k] if v is None else v for k, v in found.items()])

    def inflated(self) -> Inflated | None:
        """Return the form with point masses, in which a piled value says nothing about others."""
        if any(part.is_composition for part in self.parts):
            return AbsentGroups(self, dependent=False)
        width = sum(len(part.columns) for part in self.parts)
        return Inflated(self, dependent=False) if self.encoder.may_pile(width).any() else None

    def margin_terms(self, natural: ByPart) -> Natural:
        """Return the shapes and −log B of the margins that may have piles, and 0 for others."""

        def find(part: Part, own: PyTree) -> Natural:
            if part.encoder.free_ranges(len(part.own)).any():
                return part.family.margin_terms(own)  # type: ignore[attr-defined]
            like = jax.tree.leaves(own)[0]
            zeros = jnp.zeros((len(like), len(part.columns), 2), like.dtype)
            return Natural(zeros, zeros[..., 0])

        each = self._each(find, natural).values()
        return jax.tree.map(lambda *pieces: join(self.parts, pieces), *each)

    # The M-step

    def maximise(self, params: ByPart, sums: ByPart, cells: Cells, prior: Prior) -> ByPart:
        """Take each part's step."""
        return self._each(
            lambda p, *own: p.family.maximise(*own, p.cells(cells), prior), params, sums
        )

    def step_rule_for(self, flags: DataFlags) -> ExactStep:
        """Check the step if any part needs that."""
        rules = (part.family.step_rule_for(part.flags(flags)) for part in self.parts)
        return next((rule for rule in rules if isinstance(rule, GradientStep)), ExactStep())

    def over_relax(self, params: ByPart, updated: ByPart, sums: ByPart, counts: Array) -> ByPart:
        """Ask each part."""
        return self._each(lambda p, *own: p.family.over_relax(*own, counts), params, updated, sums)

    def start(
        self, features: ByPart, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> ByPart:
        """Start each part from the same sets of rows."""
        return self._each(
            lambda p, own: p.family.start(own, responsibilities, weights, p.encoding(encoding)),
            features,
        )

    def log_prior(self, params: ByPart, cells: Cells, prior: Prior) -> Array | float:
        """Add up the parts' priors."""
        each = self._each(lambda p, own: p.family.log_prior(own, p.cells(cells), prior), params)
        return sum(each.values())

    def collapsed(self, params: ByPart, cells: Cells) -> Array:
        """Tell which components have collapsed in a part that has something to fit."""

        def ask(part: Part, own: PyTree) -> Array:
            return part.family.collapsed(own, part.cells(cells)) & part.cells(cells).varies.any()

        return functools.reduce(jnp.logical_or, self._each(ask, params).values())

    def pool(self, params: ByPart, sums: ByPart, cells: Cells, prior: Prior) -> ByPart:
        """Ask each part."""
        return self._each(lambda p, *own: p.family.pool(*own, p.cells(cells), prior), params, sums)

    def pools_columns(self) -> bool:
        """Tell whether all the parts do."""
        return all(part.family.pools_columns() for part in self.parts)

    def describe_constants(self, params: ByPart, cells: Cells) -> ByPart:
        """Ask each part."""
        return self._each(lambda p, own: p.family.describe_constants(own, p.cells(cells)), params)

    # Reports

    def costs(self, params: ByPart, encoding: Encoding) -> Costs:
        """Charge for every part."""
        each = self._each(lambda p, own: p.family.costs(own, p.encoding(encoding)), params)
        return ProductCosts(self, params, encoding, each)

    def means(self, params: ByPart) -> Array:
        """Return the means, (K, d)."""
        return self._join(lambda p, own: p.family.means(own), params)

    def sort_keys(self, params: ByPart) -> Array:
        """Return those of the parts."""
        return self._join(lambda p, own: p.family.sort_keys(own), params)

    def marginal_shapes(self, params: ByPart) -> Array:
        """Return the shapes of each column's Beta marginal, or NaN where it has none."""

        def find(part: Part, own: PyTree) -> Array:
            try:
                return part.family.marginal_shapes(own)
            except NotImplementedError:
                like = jax.tree.leaves(own)[0]
                return np.full((len(like), len(part.own), 2), np.nan, like.dtype)  # type: ignore[return-value]

        return self._join(find, params)

    def concentrations(self, params: ByPart) -> Array:
        """Return those of the parts, or NaN where a part has none."""

        def find(part: Part, own: PyTree) -> Array:
            try:
                return part.family.concentrations(own).repeat(part.stride, axis=1)
            except NotImplementedError:
                return jnp.full_like(part.family.means(own), jnp.nan)

        return join(self.parts, [*self._each(find, params).values()])

    def category_probabilities(self, params: ByPart) -> dict[int, AnyArray]:
        """Gather those of the parts."""
        return {
            part.columns[j]: probabilities
            for part in self.parts
            for j, probabilities in part.family.category_probabilities(params[part.name]).items()
        }

    def covariances(self, params: ByPart) -> Array:
        """Return the covariance matrices, which are 0 between the parts."""

        def block(part: Part, own: PyTree) -> Array:
            covariances = part.family.covariances(own)
            signs = np.array([[[1, -1], [-1, 1]]], covariances.dtype)
            return covariances if part.stride == 1 else jnp.kron(covariances, signs)

        order = table_order(self.parts)
        blocks = jax.vmap(jax.scipy.linalg.block_diag)(*self._each(block, params).values())
        return blocks[:, order][:, :, order]

    def sample(self, key: Array, params: ByPart, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        labels = jnp.arange(len(jax.tree.leaves(params)[0]))
        return self.sample_from(key, params, labels, total_count)

    def sample_from(
        self, key: Array, params: ByPart, labels: Array, total_count: Array | None
    ) -> Array:
        """Draw each part's columns with a key of its own. The totals may be a dict by part."""
        dtype, keys = jax.tree.leaves(params)[0].dtype, jax.random.split(key, len(self.parts))
        totals: Any = total_count
        if not isinstance(totals, dict):
            totals = {p.name: total_count if p.has_trials else None for p in self.parts}
        draws = (
            p.family.sample_from(own, params[p.name], labels, totals[p.name])
            for p, own in zip(self.parts, keys, strict=True)
        )
        return join_rows(self.parts, [rows.astype(dtype) for rows in draws])


def _as_part(name: str, group: Any) -> Part:
    """Return one argument of `Product`, or raise an error that names it."""
    if not isinstance(group, tuple | list) or len(group) != 2 or not np.iterable(group[1]):
        raise TypeError(f"{name} must be a family and its columns, such as (Beta(), [0, 1]).")
    family, columns = check_family(group[0]), tuple(group[1])
    if isinstance(family, Product):
        raise ValueError(f"{name} is a Product itself. Give its groups directly.")
    if not columns or not all(isinstance(j, numbers.Integral) for j in columns):
        raise ValueError(f"The columns of {name} must be one or more positions; got {columns}.")
    part = Part(name, family, tuple(map(int, columns)))
    if len(columns) % part.stride:
        raise ValueError(f"The columns of {name} must be successes and failures in turn.")
    return part
