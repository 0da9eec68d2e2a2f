"""Components that are empty, collapsed, copies of another, or no better than their merger."""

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
from betajax.runtime.tracing import only_if


def mark_unsound(problem: Problem, state: EMState) -> EMState:
    """Note which components are empty, collapsed, or the same as an earlier one."""
    iterate = state.iterate
    empty = ~(iterate.statistics.counts > EM.empty_count)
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


def mark_redundant(problem: Problem, state: EMState) -> EMState:
    """Mark as unsound a component of a converged run that can be merged at no loss."""
    pair, suspect = _nearest_pair(problem, state)
    unsound = only_if(suspect, lambda: _redundant(problem, state.iterate, pair), state.unsound)
    return state._replace(unsound=unsound)


@jax.jit
def _nearest_pair(problem: Problem, state: EMState) -> tuple[Array, Array]:
    """Return the two components with the nearest means, and whether a merger is worth a pass."""
    iterate, active = state.iterate, problem.active
    means = jnp.clip(problem.family.sort_keys(iterate.mixture.params), 1e-30, 1 - 1e-7)
    distances = _distances(jnp.log(means / (1 - means))) / means.shape[1] ** 0.5
    distances = jnp.where(jnp.tril(active[:, None] & active[None], -1), distances, jnp.inf)
    # What a pair gains over its merger grows like N times the fourth power of their distance.
    near = distances.min() ** 4 * iterate.statistics.counts.sum() < 1
    pair = jnp.stack(jnp.divmod(distances.argmin(), len(distances)))
    tiny = iterate.statistics.counts[pair].min() < EM.tiny_count
    return pair, (near | tiny) & state.stop.is_due_to(StopReason.CONVERGED) & ~state.unsound.any()


@jax.jit
def _redundant(problem: Problem, iterate: Iterate, pair: Array) -> Array:
    """Return a mask, (K,), that holds the first of the `pair` if merging them loses nothing."""
    mixture = iterate.mixture
    first, second = take(mixture.params, pair[:1]), take(mixture.params, pair[1:])
    merger = interpolate(problem.family, first, second, normalise(mixture.weights[pair])[1])
    sums = jax.tree.map(lambda leaf: leaf[pair].sum(axis=0)[None], iterate.statistics.sums)
    merger = problem.family.maximise(merger, sums, mixture.cells, problem.constraints.prior)
    params = jax.tree.map(lambda leaf, one: leaf.at[pair].set(one), mixture.params, merger)

    def block_loss(scorers: list[Scorer], block: Block) -> Array:
        apart, merged = (jax.nn.logsumexp(each.log_joint(block), axis=0) for each in scorers)
        return dot(block.weights, apart - merged)

    mixtures = mixture, problem.mixture(mixture.weights, params)
    loss = problem.add_up(block_loss, [problem.scorer(each) for each in mixtures])
    slots = jnp.arange(mixture.n_components, dtype=pair.dtype)
    # A component of a row or two gains about a nat per parameter by fitting noise.
    tiny = iterate.statistics.counts[pair].min() < EM.tiny_count
    least_gain = jnp.where(tiny, iterate.coordinates.size / len(slots), EM.redundant_gain)
    return (slots == pair[0]) & (loss < least_gain)
