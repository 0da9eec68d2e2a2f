"""Components that are empty, collapsed, copies of another, or no better than their merger."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.protocols import component_coordinates, interpolate
from betajax.fitting.em_state import EMState, Iterate
from betajax.fitting.problem import Problem
from betajax.fitting.settings import EM
from betajax.fitting.stopping import StopReason
from betajax.mixture import Mixture
from betajax.mixture.scorer import Block, Scorer
from betajax.runtime.arrays import dot, normalise, take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, only_if, to_host


def mark_unsound(problem: Problem, state: EMState) -> EMState:
    """Note which components are empty, collapsed, or the same as an earlier one."""
    iterate = state.iterate
    empty = ~(iterate.statistics.counts > EM.empty_count)
    if fewest := problem.family.fewest_rows(iterate.mixture.params):
        empty |= (iterate.statistics.counts < fewest) & (problem.active.sum() > 1)
    # EM stalls on the way to a collapse if rounding error hides the last of it.
    empty |= state.stop.is_due_to(StopReason.STALLED) & (iterate.statistics.counts < EM.tiny_count)
    faulty = empty | iterate.collapsed | copies(problem, iterate.mixture, EM.copy_distance)
    return state._replace(unsound=(faulty | ~jnp.isfinite(iterate.objective)) & problem.active)


def copies(problem: Problem, mixture: Mixture, within: float) -> Array:
    """Tell which components have about the same coordinates as an earlier one in use."""
    distances = _distances(component_coordinates(problem.family, mixture.params))
    return jnp.tril((distances < within) & problem.active[None], -1).any(axis=1)


def _distances(vectors: Array) -> Array:
    """Return rough distances, (K, K), from three projections, which spare an array (K, K, p)."""
    axes = np.random.default_rng(0).uniform(-1, 1, (vectors.shape[1], 3))
    projected = dot(vectors, axes.astype(vectors.dtype))
    return jnp.abs(projected[:, None] - projected[None]).max(axis=-1)


def mark_redundant(
    problem: Problem, state: EMState, loss: Callable[[Mixture, Mixture], AnyArray]
) -> EMState:
    """Mark as unsound a component of a converged run that can be merged at no real loss.

    `loss` returns the log-likelihood of its first mixture less that of its second.
    """
    # Labels and fixed parameters tell components apart even if their densities are the same, and
    # chosen columns have paid for their differences.
    told_apart = problem.blocks.log_priors is not None or problem.constraints.fixed is not None
    if told_apart or problem.encoding.cells.freedom is not None or len(state.unsound) == 1:
        return state
    pair, smaller, least_gain, suspect = _nearest_pair(problem, state)

    def verdict() -> AnyArray:
        lost = loss(state.iterate.mixture, _merged(problem, state.iterate, pair))
        return to_host(smaller) & (to_host(lost) < to_host(least_gain))

    return state._replace(unsound=only_if(suspect, verdict, state.unsound))


@program
def _nearest_pair(problem: Problem, state: EMState) -> tuple[Array, Array, Array, Array]:
    """Return the two components with the nearest means, and a mask of the smaller one.

    Also return what they must gain over their merger, and whether that is worth a pass to check.
    """
    iterate, active, counts = state.iterate, problem.active, state.iterate.statistics.counts
    means = jnp.clip(problem.family.sort_keys(iterate.mixture.params), 1e-30, 1 - 1e-7)
    logits = jnp.log(means / (1 - means)) / problem.encoding.cells.spread[None]
    distances = _distances(logits) / means.shape[1] ** 0.5
    distances = jnp.where(jnp.tril(active[:, None] & active[None], -1), distances, jnp.inf)
    pair = jnp.stack(jnp.divmod(distances.argmin(), len(distances)))
    # What a pair gains over its merger grows like N times the fourth power of their distance.
    near = distances.min() ** 4 * counts.sum() < 1
    # A component of a row or two gains about a nat per parameter by fitting noise.
    tiny = counts[pair].min() < EM.tiny_count
    least_gain = jnp.where(tiny, iterate.coordinates.size / len(counts), EM.redundant_gain)
    suspect = (near | tiny) & state.stop.is_due_to(StopReason.CONVERGED) & ~state.unsound.any()
    smaller = jnp.arange(len(counts)) == pair[counts[pair].argmin()]
    return pair, smaller, least_gain.astype(counts.dtype), suspect


@program
def _merged(problem: Problem, iterate: Iterate, pair: Array) -> Mixture:
    """Return the mixture in which both of the `pair` are one component, fitted to their rows."""
    mixture, family = iterate.mixture, problem.family
    first, second = take(mixture.params, pair[:1]), take(mixture.params, pair[1:])
    between = interpolate(family, first, second, normalise(mixture.weights[pair])[1])
    sums = jax.tree.map(lambda leaf: leaf[pair].sum(axis=0)[None], iterate.statistics.sums)
    merger = family.maximise(between, sums, mixture.cells, problem.constraints.prior)
    params = jax.tree.map(lambda leaf, one: leaf.at[pair].set(one), mixture.params, merger)
    return problem.mixture(mixture.weights, params)


@program
def likelihood_loss(problem: Problem, first: Mixture, second: Mixture) -> Array:
    """Return the difference in log-likelihood, row by row, so that rounding does not hide it."""

    def block_loss(scorer: Scorer, block: Block) -> Array:
        before, after = jax.nn.logsumexp(jnp.stack(jnp.split(scorer.log_joint(block), 2)), axis=1)
        return dot(block.weights, before - after)

    # As the halves of one mixture, their densities are compiled once.
    parts = ((each.weights, each.params) for each in (first, second))
    both = problem.mixture(*jax.tree.map(lambda *pair: jnp.concatenate(pair), *parts))
    return problem.add_up(block_loss, problem.scorer(both))
