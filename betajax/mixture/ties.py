"""Columns whose parameters the components share, as `Cells.freedom` says.

Every component holds a copy of a shared parameter, and the first component's coordinate moves them
all.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.families.protocols import Family
from betajax.mixture import Mixture
from betajax.runtime.arrays import where_leading
from betajax.runtime.tracing import AnyArray, PyTree, to_host


def informative_columns(mixture: Mixture) -> np.ndarray:
    """Tell in which columns, (d,), the components of a concrete mixture are free to differ."""
    cells = to_host(mixture.cells)
    if cells.freedom is not None:
        return cells.freedom > 0
    return cells.varies & (mixture.n_components > 1)


def tie(family: Family, params: PyTree, cells: Cells) -> PyTree:
    """Give every component the first one's value of each shared parameter."""
    params = family.share(params, cells)
    if cells.freedom is None:
        return params
    return _in_shared_columns(family, cells, lambda leaf: leaf[:1], params)


def pool_sums(family: Family, sums: PyTree, cells: Cells) -> PyTree:
    """Give every component the statistics of all the rows in the shared columns."""
    if cells.freedom is None:
        return sums
    return _in_shared_columns(family, cells, lambda leaf: leaf.sum(axis=0, keepdims=True), sums)


def without_copies(family: Family, coordinates: PyTree, cells: Cells) -> PyTree:
    """Put zeros in the shared columns of all components but the first."""
    if cells.freedom is None:
        return coordinates

    def first_only(leaf: Array) -> Array:
        return where_leading(np.arange(len(leaf)) == 0, leaf, jnp.zeros_like(leaf))

    return _in_shared_columns(family, cells, first_only, coordinates)


def counted_once(family: Family, params: PyTree, cells: Cells) -> PyTree:
    """Return parameters in which the copies are constants, so that a prior counts them once."""
    if cells.freedom is None:
        return params
    return family.from_coordinates(without_copies(family, family.to_coordinates(params), cells))


def map_with_columns(
    family: Family, function: Callable[[Array, Array], Array], values: Array, tree: PyTree
) -> PyTree:
    """Call ``function(values, leaf)`` with the `values`, (d,), of the columns of each leaf."""
    return jax.tree.map(
        lambda leaf, own: function(values[own], leaf), tree, family.columns_of(tree)
    )


def _in_shared_columns(
    family: Family, cells: Cells, change: Callable[[Array], Array], tree: PyTree
) -> PyTree:
    def apply(shared: AnyArray, leaf: Array) -> Array:
        return where_leading(shared[None], change(leaf), leaf)

    return map_with_columns(family, apply, cells.freedom == 0, tree)
