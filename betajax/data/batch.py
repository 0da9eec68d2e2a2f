"""Rows that have passed the input check, and flags for what they may hold."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.data.blocks import pad_rows, padded_size, split_rows
from betajax.runtime.arrays import aligned_empty
from betajax.runtime.tracing import AnyArray, PyTree


class Covariates(NamedTuple):
    """A regression's three designs and its two offsets. Each is a matrix with N rows, or None.

    In a fit, each design has been turned so that its columns are orthonormal on average.
    """

    mean: AnyArray = None
    precision: AnyArray = None
    mixing: AnyArray = None
    offset: AnyArray = None
    precision_offset: AnyArray = None


class Covaried(NamedTuple):
    """The features of a block's response, and its covariates with the rows on the last axis."""

    response: PyTree
    covariates: Covariates


class Batch(NamedTuple):
    """N rows that are safe to compute with.

    `x` is on the unit scale. It is an array, or a pytree of arrays that has a `shape` and a
    `dtype`. Rows that do not count hold the encoder's padding.
    """

    x: PyTree
    weights: AnyArray = None  # (N,): the sample weights.
    valid: AnyArray = None  # (N,): whether each row is valid or has no weight. None if certain.
    log_priors: AnyArray = None  # (N, K): the logs of each row's factors on the mixing weights.
    covariates: Any = None  # The `Covariates` of a regression.

    def row_weights(self) -> Array:
        """Return each row's weight, and NaN for an invalid row, so that it shows in every sum."""
        weights = jnp.ones(self.x.shape[0], self.x.dtype) if self.weights is None else self.weights
        return weights if self.valid is None else jnp.where(self.valid, weights, jnp.nan)

    def padded(self, padding: PyTree, multiple: int = 1, least: int = 0) -> Batch:
        """Add rows of weight zero to concrete data, up to one of a few sizes from `least` on."""
        n = self.x.shape[0]
        size = multiple * padded_size(-(-max(n, least) // multiple))
        weights = aligned_empty((size,), self.x.dtype)
        weights[:n], weights[n:] = 1 if self.weights is None else self.weights, 0
        x, *others = pad_rows((self.x, self.log_priors, self.covariates), size, (padding, 0, 0))
        return Batch(x, weights, None, *others)

    def split(self, padding: PyTree) -> Batch:
        """Cut the rows into blocks along a new first axis."""
        rows = self._replace(weights=self.row_weights(), valid=None)
        return split_rows(rows, Batch(padding, 0, 0, 0, 0))


def _switch() -> Any:
    return dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DataFlags:
    """What the data may hold. Whatever is off is left out of the compiled program."""

    edges: bool = _switch()
    missing: bool = _switch()
    ties: bool = _switch()
    few_levels: bool = _switch()
    """All values are small multiples of their step, so a family may treat them as levels."""
    exact: bool = _switch()
    """The result goes to the user, so a family must not trade digits for speed."""
    constants: bool = _switch()  # A column that was constant in training may hold another value.
    edges_in_cells: bool = _switch()
    """Whether there are edge values is not known yet, but the cells' `reach` will show it."""
    ties_in_cells: bool = _switch()  # The same for ties, and the cells' `step`.
    wide: bool = _switch()
    """Some cells may be too wide for an approximation, so a family integrates over them."""
    coarse: bool = _switch()  # A whole column's cells may be that wide.
    closed: bool = _switch()  # Coarse compositions may have been rounded so as to keep their sums.
    rough: bool = _switch()
    """A lower bound on the likelihood will do, as in the search for the best maximum."""
    closed_form: bool = _switch()  # So will approximate normal scores.
    piled: bool = _switch()  # In a part of a product, point masses may hide some values.
    parts: dict[str, DataFlags] | None = None
    """The flags of each part of a product."""
    levels: AnyArray = None
    """The rounded values, (d, L), whose cells a family tabulates."""

    @property
    def is_linear(self) -> bool:
        """Whether every value is a point or lies in a narrow edge cell."""
        return not (self.ties or self.missing or self.wide)

    @property
    def untied(self) -> DataFlags:
        """The flags for reading each inner value as a point, not as a cell."""
        wide = self.wide and (self.edges or self.missing)
        parts = self.parts and {name: flags.untied for name, flags in self.parts.items()}
        kept: Any = {"constants": self.constants, "rough": self.rough, "parts": parts}
        return DataFlags(self.edges, self.missing, wide=wide, **kept)

    def with_levels(self, levels: AnyArray | None) -> DataFlags:
        """Return the same flags with other `levels`."""
        return dataclasses.replace(self, levels=levels)
