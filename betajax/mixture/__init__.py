"""The `Mixture` pytree. The modules of this package answer questions about it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from betajax.cells import Cells, plain_cells
from betajax.data.arguments import as_leaf
from betajax.families.inflated import inflate
from betajax.families.protocols import Family, check_family
from betajax.runtime.tracing import AnyArray, PyTree, certainly, jit_unless_on_host, to_host

_LEAVES = ("weights", "params", "cells", "masses")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Mixture:
    """A finite mixture: an immutable pytree whose family is static.

    Parameters
    ----------
    family : Family
        The kind of component, such as ``Beta()``.
    weights : array_like, shape (K,)
        The mixing weights. They are used in proportion to their sum.
    params : array_like
        The components' parameters, K on the first axis. Each family states the shape.
    cells : Cells, optional
        How the columns were recorded. `fit` fills it in; by default values are exact.
    bounds : array_like, shape (2,) or (d, 2), optional
        The range of the data, if it is not [0, 1].
    masses : array_like, shape (K, d, M), optional
        Each component's probability of a point mass on each of the `piles` in `cells`. With a
        single column, all the components have the same. For `Dirichlet`, M is 1, the pile is at
        0, and its mass is the probability that the part is absent.

    Examples
    --------
    >>> import betajax as bj
    >>> mixture = bj.Mixture(bj.Beta(), [0.3, 0.7], [[[2, 8]], [[9, 3]]])
    >>> bj.responsibilities(mixture, [0.1, 0.8]).argmax(axis=1).tolist()
    [0, 1]
    """

    family: Family
    weights: AnyArray
    params: PyTree
    cells: Cells
    masses: AnyArray = None

    def __init__(
        self,
        family: Family,
        weights: Any,
        params: Any,
        cells: Cells | None = None,
        *,
        bounds: Any = None,
        masses: Any = None,
    ) -> None:
        family, weights = check_family(family), as_leaf(weights)
        params = jax.tree.map(as_leaf, params, is_leaf=lambda node: type(node) in (list, tuple))
        first = jax.tree.leaves(params)[0]
        batch = weights.shape[:-1]
        n_columns = family.n_columns(to_host(params), len(batch))
        if weights.ndim == 0 or first.shape[: weights.ndim] != weights.shape:
            raise ValueError(
                f"weights has shape {weights.shape} and params {first.shape}; "
                "give one weight per component."
            )
        if certainly(lambda weights: weights < 0, weights):
            raise ValueError(f"weights must not be negative; got {weights}.")
        if certainly(lambda weights: ~weights.any(axis=-1), weights):
            raise ValueError("In this mixture no weight is positive.")
        if cells is None:
            cells = plain_cells((*batch, n_columns), first.dtype, bounds)
            if size := family.count_categories(params):
                cells = cells._replace(categories=np.ones((*batch, n_columns, size), first.dtype))
        elif bounds is not None:
            raise ValueError("Give either cells or bounds: the cells already hold their bounds.")
        if masses is not None:
            masses = _as_masses(masses, family, weights, cells)
        self.__dict__.update(
            zip(_LEAVES, (weights, params, cells, masses), strict=True), family=family
        )

    @property
    def n_components(self) -> int:
        """The number of components, K."""
        return self.weights.shape[-1]

    @property
    def n_columns(self) -> int:
        """The number of columns of the data, d."""
        return self.cells.step.shape[-1]

    def replace(self, **changes: Any) -> Mixture:
        """Return a copy with other `weights`, `params`, `cells` or `masses`."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        if not isinstance(self.weights, np.ndarray | Array):
            return f"Mixture({self.family}, {self.weights}, {self.params})"
        with np.printoptions(precision=4, suppress=True, threshold=24, edgeitems=2):
            weights, params = (" ".join(str(v).split()) for v in (self.weights, self.params))
            masses = "" if self.masses is None else f", masses={' '.join(str(self.masses).split())}"
        return f"Mixture({self.family}, weights={weights}, params={params}{masses})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], Family]:
        """Give JAX the leaves."""
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in _LEAVES], self.family

    @classmethod
    def tree_unflatten(cls, family: Family, children: tuple[PyTree, ...]) -> Mixture:
        """Rebuild without checks, because JAX also passes gradients and placeholders."""
        mixture = object.__new__(cls)
        mixture.__dict__.update(zip(_LEAVES, children, strict=True), family=family)
        return mixture


def _as_masses(masses: Any, family: Family, weights: AnyArray, cells: Cells) -> AnyArray:
    """Return `masses` as a leaf, or raise `ValueError` if they do not suit the other parts."""
    masses = as_leaf(masses)
    if family.inflated() is None or cells.piles is None:
        raise ValueError("masses need cells with piles, and a family of continuous values.")
    possible = inflate(family).encoder.possible_piles
    if certainly(lambda cells: not np.array_equal(possible(cells), cells.piles), cells):
        raise ValueError(f"{family} cannot have masses on these piles. Take them from find_cells.")
    if masses.shape != (expected := (*weights.shape, *cells.piles.shape[-3:-1])):
        raise ValueError(f"masses must have shape {expected}; got {masses.shape}.")
    if certainly(lambda p: (p < 0) | (p.sum(axis=-1, keepdims=True) > 1 + 1e-6), masses):
        raise ValueError("masses must not be negative, or add up to more than 1 in a column.")
    if certainly(lambda p, piles: (p > 0) & (piles[..., None, :, :, 1] == 0), masses, cells.piles):
        raise ValueError("masses must be 0 where a column has no pile.")
    return masses


def assemble(
    family: Family, weights: AnyArray, params: PyTree, cells: Cells, masses: AnyArray = None
) -> Mixture:
    """Build a `Mixture` from parts that are known to fit together."""
    return Mixture.tree_unflatten(family, (weights, params, cells, masses))


def check_mixture(mixture: Any) -> None:
    """Raise unless this is one `Mixture`."""
    if not isinstance(mixture, Mixture):
        raise TypeError(f"Expected a Mixture, such as a fit's .mixture; got {type(mixture)}.")
    if mixture.weights.ndim != 1:
        raise ValueError(
            f"This is a batch of mixtures, with weights of shape {mixture.weights.shape}. "
            "Map over it with jax.vmap."
        )


@jit_unless_on_host
def _cast(tree: PyTree, like: AnyArray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(like.dtype, copy=False), tree)


def cast(mixture: Mixture, dtype: DTypeLike) -> Mixture:
    """Return the mixture in `dtype`, with whatever is concrete on the host."""
    if all(type(leaf) is np.ndarray and leaf.dtype == dtype for leaf in jax.tree.leaves(mixture)):
        return mixture
    like = np.zeros((), dtype)
    parts = (_cast(to_host(getattr(mixture, name)), like) for name in _LEAVES)
    return assemble(mixture.family, *parts)
