"""A step of EM whose M-step also chooses the freedom of each column, by the message length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells.detection import FEW_VALUES
from betajax.em import Statistics
from betajax.em.maximisation import maximise, mixing_weights
from betajax.fitting.columns.charges import charge_columns, naming_cost
from betajax.fitting.problem import Problem
from betajax.fitting.settings import EM
from betajax.mixture import Mixture, assemble
from betajax.mixture.scorer import Block, Scorer, log_weights, posterior
from betajax.mixture.ties import map_with_columns
from betajax.runtime.arrays import normalise, take, where_leading
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree

_FREEDOMS = np.arange(3)
_ROUNDS = 24


class Choice(NamedTuple):
    """A run between two steps."""

    mixture: Mixture
    rivals: PyTree  # The parameters that each freedom gave every column, on a new first axis.
    length: Array  # A bound on the mixture's message length, less what all runs have in common.


@program
def begin(problem: Problem) -> Choice:
    """Return equal components, for a problem of one block whose `log_priors` propose groups.

    Equal components expect the same of a censored value, which thus favours no column.
    """
    block = problem.block
    assert block.log_priors is not None
    weights = normalise(problem.active.astype(block.weights.dtype))
    sets = posterior(log_weights(weights)[:, None] + block.log_priors, block.weights)[0]
    starts = problem.start(jnp.vstack([sets, block.weights]))
    own, alike = np.arange(len(weights)), np.full(len(weights), -1)
    mixture = problem.mixture(weights, take(starts, alike))
    return Choice(mixture, take(starts, np.stack([alike, own, own])), jnp.inf * weights[0])


@program
def step(problem: Problem, choice: Choice) -> Choice:
    """Take an E-step, fit every column with each freedom, and keep the shortest message."""
    family, constraints, mixture = problem.family, problem.constraints, choice.mixture
    stats, cells = problem.expect(mixture), mixture.cells
    costs = family.costs(mixture.params, problem.encoding)

    def curve(scorer: Scorer, block: Block) -> PyTree:
        return costs.curvature(block.features, posterior(scorer.log_joint(block), block.weights)[0])

    curvature = problem.add_up(curve, problem.scorer(mixture))

    def fit(freedom: Array, start: PyTree) -> tuple[PyTree, Array]:
        own = cells._replace(freedom=jnp.full_like(cells.freedom, freedom))
        params = maximise(assemble(family, mixture.weights, start, own), stats, constraints).params
        costs = family.costs(params, problem.encoding._replace(cells=own))
        counts = stats.counts + 1e-9
        charges = charge_columns(costs, counts, curvature, constraints.prior, problem.active)
        message = charges.message_length + charges.n_parameters / 2
        return params, message - _column_gains(mixture, params, stats)

    def skip(_: Array, start: PyTree) -> tuple[PyTree, Array]:
        return start, jnp.full_like(cells.freedom, jnp.inf)

    smallest = jnp.where(problem.active, stats.counts, jnp.inf).min()
    # Only a component of some size can show a concentration of its own.
    several = problem.active.sum() > 1
    allowed = jnp.stack([True, several, several & (smallest >= FEW_VALUES)])
    rivals, lengths = jax.lax.map(
        lambda rival: jax.lax.cond(rival[0], fit, skip, *rival[1:]),
        (allowed, _FREEDOMS.astype(cells.freedom.dtype), choice.rivals),
    )
    freedom, length = _choose(jnp.where(jnp.isnan(lengths), jnp.inf, lengths))

    def pick(chosen: Array, leaf: Array) -> Array:
        informative = where_leading(chosen[None] == 1, leaf[1], leaf[2])
        return where_leading(chosen[None] == 0, leaf[0], informative)

    params = map_with_columns(family, pick, freedom, rivals)
    weights = mixing_weights(stats.counts + problem.active.astype(length.dtype) * 1e-9, constraints)
    shift = jnp.where(problem.active, log_weights(weights) - log_weights(mixture.weights), 0)
    length -= stats.log_likelihood + (stats.counts * shift).sum()
    updated = assemble(family, weights, params, cells._replace(freedom=freedom))
    return Choice(updated, rivals, jnp.where(smallest > EM.empty_count, length, jnp.inf))


def _column_gains(mixture: Mixture, params: PyTree, stats: Statistics) -> Array:
    """Return what each column adds to the expected log-likelihood by taking `params`, (d,)."""
    family, cells = mixture.family, mixture.cells
    terms = stats.sums, family.natural(params, cells), family.natural(mixture.params, cells)
    gains = jnp.zeros_like(cells.step)
    for columns, sums, new, old in zip(
        *map(jax.tree.leaves, (family.columns_of(stats.sums), *terms)), strict=True
    ):
        products = (sums * (new - old)).sum(axis=0)
        gains = gains.at[columns].add(products.reshape(len(products), -1).sum(axis=1))
    return gains


def _choose(lengths: Array) -> tuple[Array, Array]:
    """Return each column's freedom, given its message `lengths`, (3, d), and their named total.

    Naming a column costs minus the logarithm of the share of the columns that have its freedom.
    """
    # A column without parameters, such as a constant one, is never informative.
    others = (_FREEDOMS[:, None] > 0) & (lengths == lengths[:1])
    lengths = jnp.where(others, jnp.inf, lengths)

    def revise(_: int, chosen: Array) -> Array:
        counts = (chosen[None] == _FREEDOMS[:, None]).sum(axis=1, dtype=lengths.dtype)
        return (lengths - jnp.log(counts + 1)[:, None]).argmin(axis=0)

    chosen = jax.lax.fori_loop(0, _ROUNDS, revise, lengths.argmin(axis=0))
    freedom = chosen.astype(lengths.dtype)
    return freedom, jnp.take_along_axis(lengths, chosen[None], 0).sum() + naming_cost(freedom)
