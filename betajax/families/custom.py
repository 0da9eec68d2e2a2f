"""A family from nothing but its log-density, a start and a map to unconstrained parameters."""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import Cells, Encoding
from betajax.families.base import Family, Prior, Rule, flatten_components, standardise
from betajax.tracing import AnyArray, PyTree

_FAR = 30
"""A component whose unconstrained parameters pass this has collapsed."""


class Scores(NamedTuple):
    """The sum of the rows' gradients, and of their outer products, (K, p, p)."""

    gradient: PyTree
    outer: Array


class CustomFamily(Family):
    """The base class for your own family on the open unit cube, or inside `bounds`.

    Define `log_density`, `guess`, `unconstrain` and `constrain`, each for one component. The M-step
    is a natural-gradient step, passed through `optimizer`; a step that lowers the likelihood is
    shortened. The first leaf of a component's `params` must have the d columns on its first axis,
    or else override `n_columns`. Define `means` and `sample` too if you want them.
    """

    exact_m_step = False
    takes_shape_prior = False
    cost: ClassVar[float] = 30

    @abc.abstractmethod
    def log_density(self, params: PyTree, x: Array) -> Array:
        """Return the log-density of one row, (d,), under one component."""

    @abc.abstractmethod
    def guess(self, x: Array, weights: Array) -> PyTree:
        """Return rough parameters of one component for rows, (N, d), whose weights sum to 1."""

    def optimizer(self) -> PyTree:
        """Return the optax transformation for a step. It starts from a fresh state each time."""
        import optax  # Slow to import, and the built-in families do not need it.

        return optax.clip_by_global_norm(1.0)

    def n_columns(self, params: PyTree, batch_rank: int = 0) -> int:
        """Return the width of the data."""
        return jax.tree.leaves(params)[0].shape[batch_rank + 1]

    def rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse whatever is not strictly inside the bounds."""
        return [Rule(~((x > 0) & (x < 1)), f"but {self} needs values strictly inside its bounds.")]

    def features(self, x: Array, encoding: Encoding) -> tuple[Array, Array]:
        """Return the rows as they are."""
        return x, jnp.full(len(x), -jnp.log(encoding.cells.span).sum())

    def natural(self, params: PyTree, cells: Cells) -> Scores:
        """Return the unconstrained parameters, in which the tangent is linear."""
        free = jax.vmap(self.unconstrain)(params)
        flat = flatten_components(free)
        return Scores(free, jnp.zeros((*flat.shape, flat.shape[1]), flat.dtype))

    def _free_log_density(self, free: PyTree, row: Array) -> Array:
        return self.log_density(self.constrain(free), row)

    def log_densities(self, coefficients: Scores, features: Array) -> Array:
        """Return the log-density of each row under each component, (K, B)."""
        densities = _each_with_each(self._free_log_density)(coefficients.gradient, features)
        return jnp.maximum(densities, -(np.finfo(densities.dtype).max ** 0.5))

    def pull_back(self, coefficients: Scores, features: Array, members: Array) -> Scores:
        """Sum the rows' gradients, and their outer products, which estimate the information."""
        rows = _each_with_each(jax.grad(self._free_log_density))(coefficients.gradient, features)
        # Far from a component, the gradient may overflow where the responsibility has underflowed.
        rows = jax.tree.map(lambda leaf: jnp.where(members.T == 0, 0, leaf.T).T, rows)
        flat = jax.vmap(flatten_components)(rows)
        return Scores(
            jax.tree.map(
                lambda leaf: jnp.einsum("kb,kb...->k...", members, leaf, precision="highest"), rows
            ),
            jnp.einsum("kb,kbp,kbq->kpq", members, flat, flat, precision="highest"),
        )

    def maximise(self, params: PyTree, sums: Scores, cells: Cells, prior: Prior) -> PyTree:
        """Take one natural-gradient step for each component."""
        optimizer = self.optimizer()

        def improve(params: PyTree, sums: Scores) -> PyTree:
            free, unravel = ravel_pytree(self.unconstrain(params))
            ridge = np.finfo(free.dtype).eps ** 0.75 * jnp.diag(sums.outer) + 1e-12
            step = jnp.linalg.solve(sums.outer + jnp.diag(ridge), ravel_pytree(sums.gradient)[0])
            return self.constrain(
                unravel(free + optimizer.update(step, optimizer.init(free), free)[0])
            )

        return jax.vmap(improve)(params, sums)

    def start(self, features: Array, members: Array, weights: Array, encoding: Encoding) -> PyTree:
        """Guess each set's parameters. A little of all the data steadies the small sets."""
        sets = members + weights / weights.sum() / (1 + members.sum(axis=1, keepdims=True))
        return jax.vmap(self.guess, (None, 0))(features, sets / sets.sum(axis=1, keepdims=True))

    def embed(self, features: Array, weights: Array, encoding: Encoding) -> Array:
        """Return the standardised columns."""
        return standardise(features.T, weights)

    def collapsed(self, params: PyTree, cells: Cells) -> Array:
        """Tell which components have run off towards infinity."""
        return (jnp.abs(flatten_components(jax.vmap(self.unconstrain)(params))) > _FAR).any(axis=1)

    def n_parameters(self, params: PyTree, cells: Cells) -> Array:
        """Return the number of unconstrained parameters of one component."""
        return jnp.asarray(flatten_components(jax.vmap(self.unconstrain)(params)).shape[1])

    def sort_keys(self, params: PyTree) -> Array:
        """Return rough means, from the density at evenly scattered points."""
        d, dtype = self.n_columns(params), jax.tree.leaves(params)[0].dtype
        strides = np.sqrt(np.arange(d) ** 2 * 4 + 8 * np.arange(d) + 5)
        points = (np.arange(1, 2049)[:, None] * strides % 1).clip(1e-4, 1 - 1e-4).astype(dtype)
        return jax.nn.softmax(_each_with_each(self.log_density)(params, points), axis=1) @ points


def _each_with_each(function: PyTree) -> PyTree:
    """Map a function of one component and one row over K components and B rows."""
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))
