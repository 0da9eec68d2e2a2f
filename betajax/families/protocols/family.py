"""The protocol of a family's likelihood and M-step."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.batch import DataFlags
from betajax.families.protocols.costs import Costs, Prior
from betajax.families.protocols.encoder import Encoder
from betajax.families.protocols.moments import Moments
from betajax.families.protocols.parameters import Parametrisation
from betajax.families.protocols.steps import ExactStep
from betajax.runtime.static import Static
from betajax.runtime.tracing import AnyArray, PyTree


class SearchHints(NamedTuple):
    """What the search for the best maximum should expect of a family."""

    cost: float = 1
    """The work for one feature and component, in multiplications. Costly families search less."""
    annealing_effort: int = 0
    """The fruitless restarts after which the search of a very wide table ends. 0 is none."""


class Family(Static, Parametrisation, Moments):
    """A kind of component distribution: a small, frozen, hashable value.

    The `encoder` turns a block of B rows into features, once. Each pass over the data then runs
    ``params → natural → coefficients → log_densities``. The E-step's statistics, `sums`, are the
    gradient of the log-likelihood with respect to the `natural` terms.

    A subclass gives an `encoder` and eight methods: `n_columns`, `to_coordinates`,
    `from_coordinates`, `natural`, `log_densities`, `maximise`, `start`, and `means`, by which a fit
    orders the components. The others have defaults.
    """

    hints: ClassVar[SearchHints] = SearchHints()
    step_rule: ClassVar[ExactStep] = ExactStep()
    weak_shape_prior: ClassVar[tuple[float, float] | None] = None
    """A `shape_prior` for when maximum likelihood will not do. None if the family has no shapes."""

    @property
    @abc.abstractmethod
    def encoder(self) -> Encoder:
        """What reads the family's rows. A class attribute will do."""

    def check(self, dtype: Any, shape_prior: Any) -> None:
        """Raise `ValueError` if a fit cannot work with the family's settings or with this prior."""
        if shape_prior is not None and self.weak_shape_prior is None:
            raise ValueError(f"{self} has no shapes for shape_prior to act on.")

    def pass_cost(self, flags: DataFlags) -> float:
        """Return the `cost` of the `hints` for rows with these flags, if they add to it."""
        return self.hints.cost

    def couples_components(self) -> bool:
        """Tell whether components share parameters, so that a move of two is hard to judge."""
        return False

    # The E-step

    @abc.abstractmethod
    def natural(self, params: PyTree, cells: Cells) -> PyTree:
        """Return the terms in which the expected log-likelihood is linear."""

    def coefficients(self, natural: PyTree, encoding: Encoding) -> PyTree:
        """Do the work that `log_densities` would otherwise repeat for every block."""
        return natural

    @abc.abstractmethod
    def log_densities(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return the log-density of each row under each component, (K, B), less the offset."""

    def pull_back(self, coefficients: PyTree, features: PyTree, responsibilities: Array) -> PyTree:
        """Return the gradient of ⟨`responsibilities`, `log_densities`⟩ in the coefficients."""
        return jax.vjp(lambda c: self.log_densities(c, features), coefficients)[1](
            responsibilities
        )[0]

    def has_gate(self) -> bool:
        """Tell whether the mixing weights follow covariates. The next two methods then say how."""
        return False

    def mixing_logits(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return each row's log mixing weights up to a constant, (K, B)."""
        raise NotImplementedError

    def pull_back_mixing(
        self, gradient: PyTree, features: PyTree, responsibilities: Array, expected: Array
    ) -> PyTree:
        """Complete `pull_back`'s `gradient`, given the responsibilities `expected` beforehand."""
        raise NotImplementedError

    def total_log_density(
        self, coefficients: PyTree, gradient: PyTree, weighted_log_densities: Array
    ) -> Array:
        """Sum the last argument. A linear family can spare that, given `pull_back`'s `gradient`."""
        return weighted_log_densities.sum()

    def unresolved_columns(self, params: PyTree, cells: Cells) -> AnyArray:
        """Tell in which columns, (d,), a prediction must use the probabilities of the cells."""
        return False

    def variances_within_rows(self, params: PyTree) -> AnyArray | None:
        """Return about how much each column varies given the others, (K, d).

        A family has them if it approximates the cells of a fine grid unless `Cells.grid` is set.
        A shape below 1 counts as 1, since it narrows only what lies in an edge cell.
        """
        return None

    def averaged(self) -> Family:
        """Return the form of this family that takes the mean log-density over every cell."""
        return self

    def inflated(self) -> Family | None:
        """Return the form of this family that has point masses, if there is one."""
        return None

    def over_intervals(self) -> Family:
        """Return the form of this family that reads `Intervals`, or raise `ValueError`."""
        raise ValueError(f"{self} does not take Intervals; Beta() and CopulaBeta() do.")

    def as_shown(self, params: PyTree, cells: Cells) -> tuple[Family, PyTree, AnyArray]:
        """Return the family behind either of those two forms, its parameters and any masses."""
        return self, params, None

    # The M-step

    @abc.abstractmethod
    def maximise(self, params: PyTree, sums: PyTree, cells: Cells, prior: Prior) -> PyTree:
        """Return parameters that raise ⟨`sums`, `natural`⟩ plus the log prior."""

    def step_rule_for(self, flags: DataFlags) -> ExactStep:
        """Return the `step_rule` by which `em_step` treats rows with these flags."""
        return self.step_rule

    def over_relax(self, params: PyTree, updated: PyTree, sums: PyTree, counts: Array) -> PyTree:
        """Lengthen an M-step that is known to fall short. Accelerated EM checks the result."""
        return updated

    @abc.abstractmethod
    def start(
        self, features: PyTree, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> PyTree:
        """Return rough parameters for K sets of rows, given by weighted `responsibilities`."""

    def log_prior(self, params: PyTree, cells: Cells, prior: Prior) -> Array | float:
        """Return each component's log prior, (K,), up to a constant."""
        return 0.0

    # Parameters that the data does not determine

    def collapsed(self, params: PyTree, cells: Cells) -> Array:
        """Tell which components, (K,), have shrunk to a point."""
        return jnp.zeros(len(jax.tree.leaves(params)[0]), bool)

    def fewest_rows(self, params: PyTree) -> float:
        """Return the rows that a component needs, if it is to be more than a fit to noise."""
        return 0

    def pool(self, params: PyTree, sums: PyTree, cells: Cells, prior: Prior) -> PyTree:
        """Give parameters with too few values those that all the components show together."""
        return params

    def pools_columns(self) -> bool:
        """Tell whether `pool` supplies a column's parameters where a component has no values."""
        return True

    def describe_constants(self, params: PyTree, cells: Cells) -> PyTree:
        """Give the columns that were left out parameters that reproduce their value."""
        return params

    # Reports

    def costs(self, params: PyTree, encoding: Encoding) -> Costs:
        """Return what the criteria charge for `params`."""
        return Costs(self, params, encoding)


def check_family(family: Any) -> Family:
    """Return a snapshot of `family`, or raise `TypeError` if it is not one."""
    if not isinstance(family, Family):
        raise TypeError(f"family must be an instance such as betajax.Beta(); got {family!r}.")
    return family.snapshot()
