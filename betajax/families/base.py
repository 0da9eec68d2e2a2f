"""What the rest of the package asks of a family."""

import abc
import copy
import dataclasses
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding, Traits
from betajax.simplex import dot
from betajax.tracing import AnyArray, PyTree


class Rule(NamedTuple):
    """One way in which data can be invalid.

    Attributes
    ----------
    broken : (N,) or shaped like the data
        The rows, or the values, at fault.
    complaint : str
        What is wrong and what to do about it. It follows "… holds 3.5, " or "… sums to 3.5, ".
    """

    broken: AnyArray
    complaint: str


class Prior(NamedTuple):
    """A log prior: `extra_count`·Σ log w, plus `shape`·log a − `rate`·a for every shape a."""

    extra_count: AnyArray = 0.0
    shape: AnyArray = 0.0
    rate: AnyArray = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Family(abc.ABC):
    """A kind of component distribution: a small, frozen, hashable value.

    `params` hold K components on their first axis. A block of B rows becomes `features` once. Each
    pass then runs `params → natural → coefficients → log_densities`, and the E-step's statistics
    are the gradient of the log-likelihood with respect to the `natural` terms.
    """

    row_rank: ClassVar[int] = 1
    """The number of axes of one row."""
    takes_sparse: ClassVar[bool] = False
    """Whether `pack` takes a SciPy sparse table."""
    counts_trials: ClassVar[bool] = False
    """Whether a row counts the outcomes of trials, whose chances `means` describes."""
    is_composition: ClassVar[bool] = False
    """Whether a row's columns are parts of one whole."""
    takes_gaps: ClassVar[bool] = False
    """Whether NaN entries are left out rather than refused."""
    takes_shape_prior: ClassVar[bool] = True
    """Whether `maximise` and `log_prior` apply the prior on the shapes."""
    exact_m_step: ClassVar[bool] = True
    """Whether `maximise` can never lower the likelihood."""
    shakes: ClassVar[int] = 0
    """Fruitless refits to a part of the rows after which a search on a wide table ends."""
    cost: ClassVar[float] = 1
    """The work for one feature and component, in multiplications. It sizes searches."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    # Equal families share compiled programs, so equality covers every attribute.

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and _settings(self) == _settings(other)

    def __hash__(self) -> int:
        return hash((type(self), _settings(self)))

    def snapshot(self) -> Self:
        """Return a copy that later changes to this instance or to its arrays do not reach."""
        if not vars(self):
            return self
        twin = copy.copy(self)
        vars(twin).update(
            jax.tree.map(lambda v: v.copy() if isinstance(v, np.ndarray) else v, vars(self))
        )
        return twin

    def check(self, dtype: Any) -> None:  # noqa: B027
        """Raise `ValueError` if the family's own settings cannot lead to a fit."""

    # Data

    @abc.abstractmethod
    def n_columns(self, params: PyTree, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are misshapen."""

    def check_shape(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Raise `ValueError` if the family cannot model data of this shape."""

    @abc.abstractmethod
    def rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """List the ways in which `x`, on the unit scale, can be invalid."""

    def pack(self, x: Any) -> Any:
        """Return the quickest form of a valid NumPy or SciPy table."""
        return x

    def fitting_order(self, x: Any, encoding: Encoding) -> AnyArray | None:
        """Return an order of the concrete rows that makes passes quicker, if there is one."""
        return None

    def find_cells(
        self, x: AnyArray, weights: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Return `cells`, completed from the training data."""
        return cells

    def find_traits(self, x: AnyArray, cells: Cells) -> Traits:
        """Return what `x` may hold."""
        return Traits()

    def unclean_rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """List the ways in which `x` can break a promise to hold no edge values and no gaps."""
        return []

    @abc.abstractmethod
    def features(self, x: AnyArray, encoding: Encoding) -> tuple[PyTree, Array]:
        """Return a block's features, and the part of each log-density that has no parameter."""

    # Likelihood

    @abc.abstractmethod
    def natural(self, params: PyTree, cells: Cells) -> PyTree:
        """Return the terms in which the expected log-likelihood is linear."""

    def coefficients(self, natural: PyTree, encoding: Encoding) -> PyTree:
        """Do the work that `log_densities` would otherwise repeat for every block."""
        return natural

    @abc.abstractmethod
    def log_densities(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return the log-density of each row under each component, (K, B), less the offset."""

    def exact_log_densities(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return `log_densities` without any approximation that only serves to speed up a fit."""
        return self.log_densities(coefficients, features)

    def pull_back(self, coefficients: PyTree, features: PyTree, members: Array) -> PyTree:
        """Return the gradient of ⟨`members`, `log_densities`⟩ with respect to the coefficients."""
        return jax.vjp(lambda c: self.log_densities(c, features), coefficients)[1](members)[0]

    def cell_correction(self, params: PyTree, x: AnyArray, encoding: Encoding) -> Array | float:
        """Return the log of the mean density over each row's cell, less that at its centre."""
        return 0.0

    # Fitting

    @abc.abstractmethod
    def maximise(self, params: PyTree, sums: PyTree, cells: Cells, prior: Prior) -> PyTree:
        """Return parameters that raise ⟨`sums`, `natural`⟩ plus the log prior."""

    def hasten(self, params: PyTree, updated: PyTree, sums: PyTree, counts: Array) -> PyTree:
        """Lengthen an M-step that is known to fall short. The climb checks the result."""
        return updated

    @abc.abstractmethod
    def start(self, features: PyTree, members: Array, weights: Array, encoding: Encoding) -> PyTree:
        """Return rough parameters for K sets of rows, given as weights `members`, (K, B)."""

    @abc.abstractmethod
    def embed(self, features: PyTree, weights: Array, encoding: Encoding) -> AnyArray:
        """Return coordinates, (D, B), in which similar rows are near each other."""

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Tell whether rows of nearly one `position` may be replaced by their mean features."""
        return False

    def position(self, features: PyTree, encoding: Encoding) -> Array:
        """Return each row's place in [0, 1], (B,), if the family `lies_on_a_line`.

        Places below 0.015 and above 0.985 are kept for edges and missing values.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def unconstrain(self, params: PyTree) -> PyTree:
        """Map one component's parameters to coordinates that may take any real value."""

    @abc.abstractmethod
    def constrain(self, free: PyTree) -> PyTree:
        """Invert `unconstrain`."""

    def log_prior(self, params: PyTree, cells: Cells, prior: Prior) -> Array:
        """Return each component's log prior, (K,), up to a constant."""
        return jnp.zeros_like(flatten_components(params)[:, 0])

    def collapsed(self, params: PyTree, cells: Cells) -> Array:
        """Tell which components, (K,), have shrunk to a point."""
        return jnp.zeros(len(flatten_components(params)), bool)

    def movable(self, params: PyTree, cells: Cells) -> PyTree:
        """Tell which unconstrained coordinates affect the likelihood and are not at a limit."""
        return jax.tree.map(
            lambda leaf: jnp.ones(leaf.shape, bool), jax.vmap(self.unconstrain)(params)
        )

    def borrowed(self, params: PyTree, sums: PyTree) -> PyTree:
        """Tell which unconstrained coordinates have too few values to be fitted on their own."""
        return jax.tree.map(
            lambda leaf: jnp.zeros(leaf.shape, bool), jax.vmap(self.unconstrain)(params)
        )

    def pool(self, params: PyTree, sums: PyTree, cells: Cells, prior: Prior) -> PyTree:
        """Give the `borrowed` parameters the values that all components show together."""
        return params

    def sort_keys(self, params: PyTree) -> Array:
        """Return what the components are ordered by, (K, d)."""
        return self.means(params)

    def advice(self, params: PyTree, cells: Cells) -> str:
        """Return a warning if a fit shows that another family suits the data."""
        return ""

    def describe_constants(self, params: PyTree, cells: Cells) -> PyTree:
        """Give the columns that were left out parameters that reproduce their value."""
        return params

    # Model selection

    @abc.abstractmethod
    def n_parameters(self, params: PyTree, cells: Cells) -> AnyArray:
        """Return the number of free parameters of one component."""

    def curvature(
        self, params: PyTree, features: PyTree, members: Array, encoding: Encoding
    ) -> PyTree:
        """Return whatever `n_identified` and `parameter_costs` need from a block. Blocks add up."""
        return ()

    def n_identified(self, params: PyTree, curvature: PyTree, cells: Cells) -> AnyArray:
        """Return how many parameters of each component the data can determine, (K,) or ()."""
        return self.n_parameters(params, cells)

    def parameter_costs(
        self, params: PyTree, counts: Array, curvature: PyTree, cells: Cells, prior: Prior
    ) -> tuple[Array, Array]:
        """Return what each component's parameters add to the message length and to Laplace's."""
        n_free = jnp.asarray(self.n_identified(params, curvature, cells), counts.dtype)
        cost = n_free * jnp.log1p(counts / 12) / 2
        return cost, cost

    # Questions

    def chance_family(self) -> "Family":
        """Return the family of the chances behind counts, with the same `params`, or this one."""
        return self

    def means(self, params: PyTree) -> Array:
        """Return each component's mean on the unit scale, (K, d)."""
        raise NotImplementedError(f"{self} does not define means().")

    def covariances(self, params: PyTree) -> Array:
        """Return each component's covariance matrix on the unit scale, (K, d, d)."""
        raise NotImplementedError(f"{self} does not define covariances().")

    def marginal_shapes(self, params: PyTree) -> Array:
        """Return the shapes of each column's Beta marginal, (K, d, 2)."""
        raise NotImplementedError(
            f"Tails, quantiles and thresholds need Beta margins, but {self} does not define "
            "marginal_shapes()."
        )

    def sample(self, key: Array, params: PyTree, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`, on the unit scale."""
        raise NotImplementedError(f"{self} does not define sample().")

    def sample_from(
        self, key: Array, params: PyTree, labels: Array, total_count: Array | None
    ) -> Array:
        """Draw one row from each of the components that `labels`, (B,), name."""
        return self.sample(key, jax.tree.map(lambda leaf: leaf[labels], params), total_count)


def _settings(family: object) -> Hashable:
    """Return a family's attributes as one value, with arrays by their contents."""
    if not vars(family):
        return ()
    leaves, structure = jax.tree.flatten(vars(family))
    return structure, tuple(map(_hashable, leaves))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | Array):
        return value.shape, value.dtype, np.asarray(value).tobytes()
    if not isinstance(value, Hashable):
        raise TypeError(
            "A family's attributes must be arrays or hashable values, or lists or dicts of them; "
            f"got {type(value).__name__}."
        )
    return value


def flatten_components(tree: PyTree) -> Array:
    """Join the leaves into one matrix, keeping their first axis."""
    return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)])


def standardise(points: Array, weights: Array, seen: Array | None = None) -> Array:
    """Give each coordinate of `points`, (D, B), mean 0 and variance 1. Unseen entries get 0."""
    seen = jnp.ones_like(points) if seen is None else seen
    n = jnp.maximum(dot(seen, weights), jnp.finfo(points.dtype).tiny)[:, None]
    centred = seen * (points - dot(seen * points, weights[:, None]) / n)
    return centred * jax.lax.rsqrt(dot(centred**2, weights[:, None]) / n + 1e-14)
