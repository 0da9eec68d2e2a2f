"""The E-step, the M-step, and the steps of batch and online EM that they make up."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.families.protocols import Prior
from betajax.runtime.arrays import where_leading
from betajax.runtime.tracing import AnyArray, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistics:
    """What an E-step hands to the M-step. Those of two batches add with ``+``.

    Attributes
    ----------
    counts : (K,)
        The expected number of rows in each component.
    sums : pytree
        The family's statistics, with K on the first axis of each leaf.
    log_likelihood : ()
        The log-likelihood at the mixture that was used. A rounded value counts with its cell.
    constant : ()
        The part of the expected log-likelihood that no parameter affects.
    """

    counts: Array
    sums: PyTree
    log_likelihood: Array
    constant: Array

    def scaled(self, factor: Array) -> Statistics:
        """Return the statistics of the same rows with `factor` times the weight."""
        return jax.tree.map(lambda leaf: factor * leaf, self)

    def __add__(self, other: Statistics) -> Statistics:
        return jax.tree.map(jnp.add, self, other)

    def __radd__(self, other: int) -> Statistics:
        # The built-in `sum` starts from 0.
        return self if other == 0 else NotImplemented


class Constraints(NamedTuple):
    """What an M-step must respect besides the statistics."""

    prior: Prior
    active: AnyArray  # (K,): the components in use. A sweep over K masks the spare ones.
    fixed: AnyArray = None  # (K,): the components whose parameters stay as they are.

    def keep_fixed(self, old: PyTree, new: PyTree) -> PyTree:
        """Return the `new` parameters, except for the fixed components."""
        if self.fixed is None:
            return new
        # A coordinate that all the components share goes with the first.
        return jax.tree.map(lambda a, b: where_leading(self.fixed[: len(a)], a, b), old, new)
