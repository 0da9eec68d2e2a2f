"""Two components that describe the data no better than one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.blocks import sum_blocks
from betajax.em import Block
from betajax.fitting.climb import Run, project
from betajax.fitting.problem import Problem
from betajax.fitting.stopping import Reason
from betajax.mixture import log_weights
from betajax.tracing import PyTree, only_if, to_host, where_leading

_LEAST_GAIN = 0.002
"""A pair that gains fewer nats than this over its merger is one component."""


def mark_redundant(problem: Problem, run: Run) -> Run:
    """Mark as unsound a component of a converged run that can be merged at no loss."""
    pair, suspect = _nearest_pair(problem, run)
    unsound = only_if(to_host(suspect), lambda: _mark_if_no_loss(problem, run, pair), run.unsound)
    return run._replace(unsound=unsound)


@jax.jit
def _nearest_pair(problem: Problem, run: Run) -> tuple[Array, Array]:
    """Return the two components with the nearest means, and whether a merger is worth a pass."""
    spot = run.spot
    means = jnp.clip(problem.family.sort_keys(spot.params), 1e-30, 1 - 1e-7)
    marks = project(jnp.log(means / (1 - means))) / means.shape[1] ** 0.5
    present = spot.weights > 0
    pairs = jnp.tril(present[:, None] & present[None], -1)
    distances = jnp.where(pairs, jnp.abs(marks[:, None] - marks[None]).max(axis=-1), jnp.inf)
    # What a pair gains over its merger grows like N times the fourth power of their distance.
    near = distances.min() ** 4 * spot.statistics.counts.sum() < 1
    converged = run.verdict.reason == int(Reason.CONVERGED)
    pair = jnp.stack(jnp.divmod(distances.argmin(), len(distances)))
    return pair, near & converged & ~run.unsound.any()


@jax.jit
def _mark_if_no_loss(problem: Problem, run: Run, pair: Array) -> Array:
    family, weights, params = problem.family, run.spot.weights, run.spot.params
    slots = jnp.arange(len(weights), dtype=pair.dtype)
    in_pair = (slots == pair[0]) | (slots == pair[1])
    shares = jnp.where(in_pair, weights / weights[pair].sum(), 0)

    def average(free: Array) -> Array:
        mean = jnp.tensordot(shares, free, 1, precision="highest")
        return where_leading(in_pair, mean[None], free)

    merged = jax.vmap(family.constrain)(jax.tree.map(average, jax.vmap(family.unconstrain)(params)))

    def total_loss(shared: PyTree, blocks: Block) -> Array:
        priors, *coefficients = shared

        def loss(block: Block) -> Array:
            apart, together = (
                jax.nn.logsumexp(family.log_densities(c, block.features) + priors, axis=0)
                for c in coefficients
            )
            return (block.weights * (apart - together)).sum()

        return sum_blocks(loss, blocks)

    shared = (log_weights(weights)[:, None], *map(problem.coefficients, (params, merged)))
    loss = problem.placement.sum(total_loss, shared, problem.blocks)
    return (slots == pair[0]) & (loss < np.array(_LEAST_GAIN, loss.dtype))
