"""The features of a response that goes with covariates."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.batch import Covaried, DataFlags
from betajax.data.validation import Rule
from betajax.families.protocols import Encoder
from betajax.runtime.arrays import dot, normalise, standardise
from betajax.runtime.tracing import AnyArray, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class CovariedEncoder(Encoder):
    """Reads the response as `base` does. Its features reach the family as a `Covaried`."""

    base: Encoder

    padding = property(lambda self: self.base.padding)  # type: ignore[assignment]

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse what the base encoder does."""
        return self.base.rules(x, cells, flags)

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Ask the base encoder."""
        return self.base.find_flags(x, cells)

    def features(self, x: Array, encoding: Encoding) -> tuple[PyTree, Array]:
        """Return those of the base encoder."""
        return self.base.features(x, encoding)

    def embed(self, features: Covaried, weights: Array, encoding: Encoding) -> Array:
        """Return the points of the base encoder."""
        return self.base.embed(features.response, weights, encoding)


class Response(NamedTuple):
    """A block of B responses of P parts."""

    shares: Array  # (P, B): rough proportions, for starts.
    seen: Array  # (B,): 1 for a row that says anything.
    trials: Array | None  # (B,), for counts.
    values: Array | None  # (P, B): counts, or the logarithms of exact proportions.
    recorded: tuple[Array, Encoding] | None  # Other rows, as they were given.


@dataclasses.dataclass(frozen=True, eq=False)
class ResponseEncoder(CovariedEncoder):
    """Reads a response whose distribution differs from row to row."""

    def features(self, x: Array, encoding: Encoding) -> tuple[Response, Array]:
        """Return the parts of each row."""
        cells, flags = encoding
        nothing = jnp.zeros(len(x), x.dtype)
        if x.ndim == 3:
            counts, trials = x[:, 0].T, x[:, 0].sum(axis=1)
            shares = (counts + 0.5) / (trials + 1)[None]
            return Response(shares, jnp.sign(trials), trials, counts, None), nothing
        parts = jnp.vstack([x.T, 1 - x.T]) if x.shape[1] == 1 else x.T
        known = ~jnp.isnan(parts)
        shares = normalise(jnp.where(known, parts.clip(0), 1 / len(parts)).T + 1e-3).T
        seen = known.any(axis=0).astype(x.dtype)
        if flags.edges or not flags.is_linear or flags.constants:
            return Response(shares, seen, None, None, (x, encoding)), nothing
        logs = jnp.vstack([jnp.log(x.T), jnp.log1p(-x.T)]) if x.shape[1] == 1 else jnp.log(parts)
        base: Any = self.base
        return Response(shares, seen, None, logs, None), -logs.sum(axis=0) - base.log_volume(
            cells, None
        )

    def embed(self, features: Covaried, weights: Array, encoding: Encoding) -> Array:
        """Return the residuals from one regression, times each column of the design.

        Lines that cross have residuals of both signs, but differ in those products.
        """
        response, design = features.response, features.covariates.mean
        roots = jnp.sqrt(response.shares)
        roots, weights = roots[1:] - roots[:1], weights * response.seen
        fitted = least_squares(design, weights[None], roots)[0]
        residuals = standardise(roots - dot(fitted.T, design), weights)
        return (residuals[:, None] * design[None]).reshape(-1, len(weights))


def least_squares(design: Array, sets: Array, targets: Array) -> Array:
    """Fit `targets`, (R, B) or (K, R, B), to a `design`, (p, B), in K weighted `sets`, (K, p, R).

    Each set has a hundredth of a row of all the others, so that it needs no rows of its own.
    """
    sets = sets + 0.01 * normalise(sets.sum(axis=0) + 1e-30)[None]
    weighted = sets[:, None] * design[None]
    gram = dot(weighted, design.T[None]) + 1e-8 * np.eye(len(design), dtype=design.dtype)[None]
    return solve_symmetric(gram, dot(weighted, targets.reshape(-1, *targets.shape[-2:]).mT))


def solve_symmetric(matrices: Array, right: Array) -> Array:
    """Solve positive definite systems, (K, p, p), for `right`, (K, p, R), by elimination.

    Under `vmap` a call to LAPACK for each small system would cost more than the whole fit.
    """
    size = matrices.shape[1]
    places = jnp.arange(size)[None, :, None]

    def eliminate(j: Array, rows: Array) -> Array:
        pivot = rows[:, j, None] / rows[:, j, j, None, None]
        return jnp.where(places == j, pivot, rows - rows[:, :, j, None] * pivot)

    return jax.lax.fori_loop(0, size, eliminate, jnp.concatenate([matrices, right], 2))[..., size:]
