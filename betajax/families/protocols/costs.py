"""The protocol of what a family's parameters cost in the criteria."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells import Encoding
from betajax.families.protocols.parameters import component_coordinates
from betajax.runtime.tracing import AnyArray, PyTree


class Prior(NamedTuple):
    """A log prior: `extra_count`·Σ log w, plus `shape`·log a − `rate`·a for every shape a."""

    extra_count: AnyArray = 0.0
    shape: AnyArray = 0.0
    rate: AnyArray = 0.0
    penalties: Any = None  # Those of a regression's coefficients.

    def scaled(self, factor: AnyArray) -> Prior:
        """Return the prior to the power of `factor`."""
        scaled = jax.tree.map(lambda value: factor * value, self)
        if self.penalties is None:
            return scaled
        return scaled._replace(penalties=scaled.penalties._replace(centre=self.penalties.centre))


class Charges(NamedTuple):
    """What each component's parameters add to the criteria. All fields are (K,) or ()."""

    n_parameters: AnyArray  # The number that the data can determine.
    message_length: Array
    laplace: Array


@dataclasses.dataclass
class Costs:
    """The costs of `params`. By default each coordinate costs ½·log(1 + n/12), for n rows."""

    family: Any
    params: PyTree
    encoding: Encoding

    def cell_correction(self, x: AnyArray) -> Array | float:
        """Return the log of the mean density over each row's cell, less that at its centre."""
        return 0.0

    def curvature(self, features: PyTree, responsibilities: Array) -> PyTree:
        """Return whatever `charges` needs from a block. The results of all blocks are added up."""
        return ()

    def charges(self, counts: Array, curvature: PyTree, prior: Prior) -> Charges:
        """Return the charges for components that have `counts` rows, (K,)."""
        n_parameters = component_coordinates(self.family, self.params).shape[1]
        cost = n_parameters * jnp.log1p(counts / 12) / 2
        return Charges(n_parameters, cost, cost)

    def by_column(self, counts: Array, curvature: PyTree, prior: Prior) -> Charges:
        """Return the charges as arrays, (K, d), if the family can choose its columns."""
        raise NotImplementedError


class ColumnCosts(Costs):
    """Costs that are the sum of those `by_column`."""

    def charges(self, counts: Array, curvature: PyTree, prior: Prior) -> Charges:
        """Add up the charges of each component's columns."""
        return Charges(*(each.sum(axis=-1) for each in self.by_column(counts, curvature, prior)))
