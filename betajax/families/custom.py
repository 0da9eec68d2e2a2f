"""A family from nothing but its log-density, a start and a map to unconstrained parameters."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import Cells, Encoding
from betajax.data.batch import DataFlags
from betajax.data.validation import Rule
from betajax.families.protocols import Encoder, Family, GradientStep, Prior, SearchHints
from betajax.runtime.arrays import dot, standardise, where_leading
from betajax.runtime.tracing import AnyArray, PyTree

_LONGEST_STEP = 1.0
_FAR = 30
"""A component whose unconstrained parameters pass this has collapsed."""


class Scores(NamedTuple):
    """The sum of the rows' gradients, and of their outer products, (K, p, p)."""

    gradient: PyTree
    outer: Array


class CubeEncoder(Encoder):
    """Reads rows that lie strictly inside their bounds, and leaves them as they are."""

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse whatever is not strictly inside the bounds."""
        complaint = f"but {self.name} needs values strictly inside its bounds."
        return [Rule(~((x > 0) & (x < 1)), complaint)]

    def features(self, x: Array, encoding: Encoding) -> tuple[Array, Array]:
        """Return the rows as they are."""
        return x, jnp.full(len(x), -jnp.log(encoding.cells.span).sum())

    def embed(self, features: Array, weights: Array, encoding: Encoding) -> Array:
        """Return the standardised columns."""
        return standardise(features.T, weights)


class CustomFamily(Family):
    """The base class for your own family on the open unit cube, or inside `bounds`.

    Define `log_density`, `guess`, `unconstrain` and `constrain`, each for one component. The M-step
    is a natural-gradient step, passed through `optimizer`; a step that lowers the likelihood is
    shortened. The first leaf of a component's `params` must have the d columns on its first axis,
    or else override `n_columns`. Define `means` and `sample` too if you want them.
    """

    hints = SearchHints(cost=30)
    step_rule = GradientStep()

    @property
    def encoder(self) -> Encoder:
        """What reads the family's rows."""
        return CubeEncoder(type(self).__name__)

    @abc.abstractmethod
    def log_density(self, params: PyTree, x: Array) -> Array:
        """Return the log-density of one row, (d,), under one component."""

    @abc.abstractmethod
    def guess(self, x: Array, weights: Array) -> PyTree:
        """Return rough parameters of one component for rows, (N, d), whose weights sum to 1."""

    @abc.abstractmethod
    def unconstrain(self, params: PyTree) -> PyTree:
        """Map one component's parameters to coordinates that may take any real value."""

    @abc.abstractmethod
    def constrain(self, free: PyTree) -> PyTree:
        """Invert `unconstrain`."""

    def optimizer(self) -> PyTree:
        """Return the optax transformation for a step. It starts from a fresh state each time.

        As in optax, it is given the gradient of a loss and returns the update, so
        ``optax.sgd(1.0)`` takes the natural-gradient step as it is.
        """
        import optax  # Slow to import, and the built-in families do not need it.

        return optax.chain(optax.clip_by_global_norm(_LONGEST_STEP), optax.sgd(1.0))

    def check(self, dtype: Any, shape_prior: Any) -> None:
        """Refuse an optimizer that does not move against the gradient of the loss."""
        super().check(dtype, shape_prior)
        if type(self).optimizer is CustomFamily.optimizer:
            return
        with jax.ensure_compile_time_eval():
            update = float(self._update(jnp.ones(1, dtype), jnp.zeros(1, dtype))[0])
        if not update < 0:
            fault = "points downhill" if update > 0 else "does not move"
            raise ValueError(
                f"The optimizer() of {self} {fault}: it must step against the gradient of the "
                "loss, by optax's sign convention. End it with optax.sgd(1.0), as in "
                "optax.chain(optax.clip(1.0), optax.sgd(1.0))."
            )

    def _update(self, gradient: Array, free: Array) -> Array:
        """Return the optimizer's first update for this gradient of the loss."""
        optimizer = self.optimizer()
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its step counts with floats.
            return optimizer.update(gradient, optimizer.init(free), free)[0]

    def n_columns(self, params: PyTree, batch_rank: int = 0) -> int:
        """Return the width of the data."""
        return jax.tree.leaves(params)[0].shape[batch_rank + 1]

    def to_coordinates(self, params: PyTree) -> PyTree:
        """Apply `unconstrain` to each component."""
        return jax.vmap(self.unconstrain)(params)

    def from_coordinates(self, coordinates: PyTree) -> PyTree:
        """Apply `constrain` to each component."""
        return jax.vmap(self.constrain)(coordinates)

    def natural(self, params: PyTree, cells: Cells) -> Scores:
        """Return the unconstrained parameters, in which the tangent is linear."""
        free = self.to_coordinates(params)
        flat = _flatten(free)
        return Scores(free, jnp.zeros((*flat.shape, flat.shape[1]), flat.dtype))

    def _free_log_density(self, free: PyTree, row: Array) -> Array:
        return self.log_density(self.constrain(free), row)

    def log_densities(self, coefficients: Scores, features: Array) -> Array:
        """Return the log-density of each row under each component, (K, B)."""
        densities = _each_with_each(self._free_log_density)(coefficients.gradient, features)
        return jnp.maximum(densities, -(float(np.finfo(densities.dtype).max) ** 0.5))

    def pull_back(self, coefficients: Scores, features: Array, responsibilities: Array) -> Scores:
        """Sum the rows' gradients, and their outer products, which estimate the information."""
        rows = _each_with_each(jax.grad(self._free_log_density))(coefficients.gradient, features)
        # Far from a component, the gradient may overflow where the responsibility has underflowed.
        rows = jax.tree.map(lambda leaf: where_leading(responsibilities == 0, 0, leaf), rows)
        flat = jax.vmap(_flatten)(rows)
        return Scores(
            jax.tree.map(
                lambda leaf: jnp.einsum(
                    "kb,kb...->k...", responsibilities, leaf, precision="highest"
                ),
                rows,
            ),
            jnp.einsum("kb,kbp,kbq->kpq", responsibilities, flat, flat, precision="highest"),
        )

    def maximise(self, params: PyTree, sums: Scores, cells: Cells, prior: Prior) -> PyTree:
        """Take one natural-gradient step for each component, through the optimizer."""

        def transform(step: Array, free: Array, information: Array) -> Array:
            update = self._update(-step, free)
            # A step of fixed length, as Adam's first is, overshoots near the optimum.
            gains = dot(dot(update, information), step - update / 2) > 0
            return jnp.where(gains, update, _shorten(step, jnp.linalg.norm(update)))

        return self._step(params, sums, transform)

    def over_relax(self, params: PyTree, updated: PyTree, sums: Scores, counts: Array) -> PyTree:
        """Go the whole natural gradient. The stop rule would take a short step for convergence."""
        return self._step(params, sums, lambda step, *_: _shorten(step, _LONGEST_STEP))

    def _step(self, params: PyTree, sums: Scores, transform: Callable[..., Array]) -> PyTree:
        """Move each component by ``transform(natural gradient, coordinates, information)``."""

        def improve(params: PyTree, sums: Scores) -> PyTree:
            free, unravel = ravel_pytree(self.unconstrain(params))
            ridge = float(np.finfo(free.dtype).eps) ** 0.75 * jnp.diag(sums.outer) + 1e-12
            step = jnp.linalg.solve(sums.outer + jnp.diag(ridge), ravel_pytree(sums.gradient)[0])
            return self.constrain(unravel(free + transform(step, free, sums.outer)))

        return jax.vmap(improve)(params, sums)

    def start(
        self, features: Array, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> PyTree:
        """Guess each set's parameters. A little of all the data steadies the small sets."""
        counts = responsibilities.sum(axis=1, keepdims=True)
        sets = responsibilities + weights[None] / weights.sum() / (1 + counts)
        return jax.vmap(self.guess, (None, 0))(features, sets / sets.sum(axis=1, keepdims=True))

    def collapsed(self, params: PyTree, cells: Cells) -> Array:
        """Tell which components have run off towards infinity."""
        return (jnp.abs(_flatten(self.to_coordinates(params))) > _FAR).any(axis=1)

    def sort_keys(self, params: PyTree) -> Array:
        """Return rough means, from the density at fixed, uniformly scattered points."""
        d, dtype = self.n_columns(params), jax.tree.leaves(params)[0].dtype
        points = np.random.default_rng(0).uniform(1e-4, 1 - 1e-4, (4096, d)).astype(dtype)
        densities = _each_with_each(self.log_density)(params, points)
        return dot(jax.nn.softmax(densities, axis=1), points)


def _flatten(tree: PyTree) -> Array:
    """Join the leaves into one matrix, keeping their first axis."""
    return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)])


def _shorten(step: Array, longest: Array | float) -> Array:
    length = jnp.linalg.norm(step)
    return jnp.where(length > longest, step * (longest / length), step)


def _each_with_each(function: PyTree) -> PyTree:
    """Map a function of one component and one row over K components and B rows."""
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))
