"""The protocol of a family's parameters: their shape, and coordinates without constraints."""

import abc

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import Cells
from betajax.runtime.arrays import take
from betajax.runtime.tracing import PyTree


class Parametrisation(abc.ABC):
    """`params` is a pytree whose leaves all have the K components on their first axis.

    A parameter that the components share is repeated in `params`, but has only one coordinate.
    """

    @abc.abstractmethod
    def n_columns(self, params: PyTree, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are invalid."""

    def count_categories(self, params: PyTree) -> int:
        """Return how many category codes `params` provide for, or 0 if they describe none."""
        return 0

    def with_categories(self, params: PyTree, size: int) -> PyTree:
        """Return `params` with room for so many category codes."""
        return params

    def can_choose_columns(self) -> bool:
        """Tell whether the columns are independent, and their statistics show what each gains."""
        return False

    def columns_of(self, tree: PyTree) -> PyTree:
        """Index the columns that lie along the second axis of each parameter or statistic."""
        return jax.tree.map(lambda _: slice(None), tree)

    def share(self, params: PyTree, cells: Cells) -> PyTree:
        """Give all components the first one's value of what `cells` tie, short of whole columns."""
        return params

    def param_ranges(self, params: PyTree) -> PyTree:
        """Return a pair of limits in place of each array of `params`, with None for no limit."""
        return jax.tree.map(lambda _: (None, None), params)

    @abc.abstractmethod
    def to_coordinates(self, params: PyTree) -> PyTree:
        """Map the parameters to numbers that may take any real value."""

    @abc.abstractmethod
    def from_coordinates(self, coordinates: PyTree) -> PyTree:
        """Invert `to_coordinates`."""

    def free_coordinates(self, params: PyTree, cells: Cells, sums: PyTree = None) -> PyTree:
        """Tell which coordinates affect the likelihood and are not at a limit.

        Given the E-step's `sums`, also leave out those that have too few values to be fitted.
        """
        return jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), self.to_coordinates(params))


def component_coordinates(family: Parametrisation, params: PyTree) -> Array:
    """Return the coordinates that each component would have on its own, (K, p)."""
    return jax.vmap(lambda one: ravel_pytree(family.to_coordinates(take(one, None)))[0])(params)


def interpolate(family: Parametrisation, start: PyTree, end: PyTree, fraction: Array) -> PyTree:
    """Return the parameters a `fraction` of the way along the straight line of coordinates."""
    ends = family.to_coordinates(start), family.to_coordinates(end)
    return family.from_coordinates(jax.tree.map(lambda a, b: a + fraction * (b - a), *ends))
