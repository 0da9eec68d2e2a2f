"""Split and merge: move the least useful component to where the data most needs one.

EM cannot carry a component across a valley, so a start that spends two components on one cluster
and misses another stays wrong (Ueda, Nakano, Ghahramani and Hinton, 2000). Each candidate merge,
split and insertion is fitted here by a few steps of EM against the rest of the mixture, held fixed,
and scored by its likelihood.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.em import posterior
from betajax.fitting.climb import Run
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch, pick_rows
from betajax.mixture import log_weights
from betajax.simplex import dot, normalise
from betajax.tracing import PyTree, where_leading

_SHORTLIST = 8
"""The most components that are considered for a merge, and for a split."""
_INSERTIONS = 24
"""The neighbourhoods that are tried as a new component, for the cheapest families."""
_POWER_STEPS = 5
_PARTIAL_STEPS = 3
_FEWEST_ROWS = 2.5
"""A new component of fewer rows gains by fitting noise."""


class Swap(NamedTuple):
    """A proposed start, and what the candidates say about the mixture that it changes.

    Attributes
    ----------
    weights, params
        The start.
    least_cost : ()
        The nats that the cheapest merge loses.
    most_gain : ()
        The nats that the best further component gains.
    """

    weights: Array
    params: PyTree
    least_cost: Array
    most_gain: Array


class _Geometry(NamedTuple):
    """Each component's rows in the sketch: their number, (K, 1), centre and inverse spread."""

    members: Array
    counts: Array
    centres: Array
    scales: Array


class _Refit(NamedTuple):
    """Candidate components: C mergers, C first halves, Q insertions, K old ones, C second halves.

    A *move* is a merger, a split into two halves, an insertion or the refit of an old component,
    so there are 2C + Q + K moves.
    """

    responsibilities: Array
    params: PyTree
    weights: Array
    ratios: Array
    """Each row's density after each move, over that before."""


def propose_swap(summary: Problem, sketch: Sketch, best: Run, trial: Array, noise: Array) -> Swap:
    """Merge two components and add one elsewhere. `noise`, in nats, varies the choice."""
    spot, uniforms = best.spot, sketch.roll(trial)
    joint = summary.log_densities(spot.params) + log_weights(spot.weights)[:, None]
    shares, log_probs = posterior(joint, jnp.ones_like(sketch.weights))
    geometry = _geometry(sketch, shares)

    victims, partners = _merges(sketch, best, geometry.members, joint - log_probs[None])
    homes, sides = _splits(sketch, geometry, uniforms[0])
    # A line has fewer places to look at.
    n_insertions = round(_INSERTIONS * min(len(sketch.points) / 2, 1) / summary.family.cost**0.25)
    n = len(homes)
    neighbourhoods = _neighbourhoods(sketch, geometry, uniforms[1:3, :n_insertions])

    inserted = slice(2 * n, 2 * n + n_insertions)

    def replaced(values: Array) -> Array:
        """Add up `values` over the components that each move replaces."""
        nothing = jnp.zeros((n_insertions, *values.shape[1:]), values.dtype)
        return jnp.concatenate([values[victims] + values[partners], values[homes], nothing, values])

    old = replaced(shares)
    sets = jnp.vstack(
        [old[:n], old[n : 2 * n] * sides, neighbourhoods / 2, shares, old[n : 2 * n] * (1 - sides)]
    )
    rest = jnp.maximum(1 - old, 0) / jnp.maximum(1 - replaced(spot.weights), 1e-6)[:, None]
    new = _refit(summary, spot.params, sets, rest, log_probs, n, inserted)
    changes = dot(jnp.log(new.ratios), sketch.weights)
    # A fit by moments loses something even where nothing changes, which is not the move's fault.
    changes -= replaced(jnp.minimum(changes[inserted.stop :], 0))

    total, sound = sketch.weights.sum(), sketch.active & ~best.unsound
    costs = jnp.where(sketch.active[victims] & sound[partners], -changes[:n], jnp.inf)
    costs = jnp.where(best.unsound[victims], -1e6, costs)
    halves = jnp.where(sound[homes], jnp.minimum(new.weights[n : 2 * n], new.weights[-n:]), 0)
    sizes = total * jnp.append(halves, new.weights[inserted])
    gains = jnp.where(sizes >= _FEWEST_ROWS, changes[n : inserted.stop], -1e3)
    homes = jnp.append(homes, jnp.full(n_insertions, -1, homes.dtype))

    luck = noise * (uniforms[3, :n, None] + uniforms[4, None, : len(gains)] / 4)
    scores = jnp.where(
        victims[:, None] == homes[None], -jnp.inf, gains[None] - costs[:, None] + luck
    )
    merge, growth = jnp.unravel_index(jnp.nan_to_num(scores, nan=-jnp.inf).argmax(), scores.shape)

    slots = jnp.arange(len(spot.weights), dtype=homes.dtype)
    sources = jnp.select(
        [slots == victims[merge], slots == homes[growth], slots == partners[merge]],
        [n + growth, len(changes) + growth, merge],
        -1,
    )
    weights, params = jax.tree.map(
        lambda old, candidates: where_leading(sources >= 0, candidates[sources], old),
        (spot.weights, spot.params),
        (jnp.maximum(new.weights, 1 / total), new.params),
    )
    return Swap(normalise(weights), params, costs.min(), gains.max())


def _shortlist(scores: Array) -> Array:
    if len(scores) <= _SHORTLIST:
        return jnp.arange(len(scores), dtype=jnp.int32)
    return jax.lax.top_k(scores, _SHORTLIST)[1]


def _geometry(sketch: Sketch, shares: Array) -> _Geometry:
    members = shares * sketch.weights[None]
    counts = members.sum(axis=1, keepdims=True) + 1e-6
    centres = dot(members, sketch.points.T) / counts
    variances = dot(members, sketch.points.T**2) / counts - centres**2
    return _Geometry(members, counts, centres, jax.lax.rsqrt(jnp.maximum(variances, 1e-5)))


def _distances(sketch: Sketch, origins: Array, scales: Array) -> Array:
    """Return the squared distances of the rows from `origins`, (C, M), each in its own metric."""
    slopes = jnp.hstack([scales**2, -2 * origins * scales**2])
    powers = jnp.vstack([sketch.points**2, sketch.points])
    return dot(slopes, powers) + ((origins * scales) ** 2).sum(axis=1, keepdims=True)


def _merges(sketch: Sketch, best: Run, members: Array, log_shares: Array) -> tuple[Array, Array]:
    """Return components to give up, (C,), and for each the one that explains its rows best."""
    affinity = dot(members, jnp.maximum(log_shares, -1e4).T)
    others = (sketch.active & ~best.unsound)[None] & ~np.eye(len(affinity), dtype=bool)
    affinity = jnp.where(others, affinity, -jnp.inf)
    closeness = jnp.where(sketch.active, affinity.max(axis=1), -jnp.inf)
    victims = _shortlist(jnp.where(best.unsound, jnp.inf, closeness))
    return victims, affinity.argmax(axis=1).astype(jnp.int32)[victims]


def _splits(sketch: Sketch, geometry: _Geometry, uniforms: Array) -> tuple[Array, Array]:
    """Return components to split, (C,), and each row's share in the first half, (C, M).

    The cut crosses the axis along which a component's rows are most correlated.
    """
    members, counts, centres, scales = geometry
    n_slots, n_axes = centres.shape

    def project(axes: Array) -> Array:
        directions = axes * scales * jax.lax.rsqrt((axes**2).sum(axis=1, keepdims=True) + 1e-12)
        return dot(directions, sketch.points) - (directions * centres).sum(axis=1, keepdims=True)

    def power_step(_: int, axes: Array) -> Array:
        return dot(members * project(axes), sketch.points.T) * scales / counts

    seeds = sketch.points.T[jax.vmap(pick_rows)(members, uniforms[:n_slots, None])[:, 0]]
    axes = jax.lax.fori_loop(0, _POWER_STEPS, power_step, (seeds - centres) * scales)
    # The excess of the leading eigenvalue over what noise would give, in its standard errors.
    excess = (axes**2).sum(axis=1) ** 0.5 - (1 + (n_axes / counts[:, 0]) ** 0.5) ** 2
    merit = counts[:, 0] ** 0.5 * excess + 4 * uniforms[-n_slots:]
    homes = _shortlist(jnp.where(sketch.active, merit, -jnp.inf))
    return homes, jax.nn.sigmoid(3 * project(axes)[homes])


def _neighbourhoods(sketch: Sketch, geometry: _Geometry, uniforms: Array) -> Array:
    """Return soft sets around random rows, (Q, M). Half of those rows are outliers."""
    members, _, centres, scales = geometry
    (places, sizes), n_axes = uniforms, len(sketch.points)
    outlying = jnp.maximum(_distances(sketch, centres, scales) - n_axes, 0) ** 3 + 1e-3
    chances = normalise(sketch.weights) + normalise((members * outlying).sum(axis=0))
    rows = pick_rows(chances, places)
    distances = _distances(sketch, sketch.points.T[rows], scales[members[:, rows].argmax(axis=0)])
    widths = n_axes / 4 * 2 ** (7 * sizes[:, None] - 5)
    # In many dimensions the row itself would dwarf even its nearest neighbours, hence the cap.
    return jnp.exp(jnp.minimum((n_axes - 1) * sizes[:, None] - distances, 0) / widths)


def _refit(
    summary: Problem,
    like: PyTree,
    sets: Array,
    rest: Array,
    log_probs: Array,
    n: int,
    inserted: slice,
) -> _Refit:
    """Fit the candidates by partial EM. `rest` is the density that each move leaves alone.

    All densities are relative to the mixture's, whose logarithm is `log_probs`.
    """
    weights = summary.block.weights

    def by_move(values: Array) -> Array:
        return values[:-n].at[n : 2 * n].add(values[-n:])

    def step(_: int, state: _Refit) -> _Refit:
        members = state.responsibilities * weights[None]
        params = summary.family.start(summary.block.features, members, weights, summary.encoding)
        densities = jnp.exp(jnp.clip(summary.log_densities(params) - log_probs[None], -60, 60))
        shares = members.sum(axis=1) / weights.sum()
        shares = shares.at[inserted].set(
            _best_shares(densities[inserted], weights, shares[inserted])
        )
        own = densities * shares[:, None]
        mixed = by_move(own) + rest * jnp.maximum(1 - by_move(shares), 0)[:, None]
        mixed += np.finfo(mixed.dtype).tiny
        responsibilities = own / jnp.vstack([mixed, mixed[n : 2 * n]])
        return _Refit(responsibilities, params, shares, mixed)

    room = jax.tree.map(lambda leaf: jnp.zeros((len(sets), *leaf.shape[1:]), leaf.dtype), like)
    return jax.lax.fori_loop(0, _PARTIAL_STEPS, step, _Refit(sets, room, sets[:, 0], rest))


def _best_shares(densities: Array, weights: Array, shares: Array) -> Array:
    """Improve the weights of inserted components by a Newton step, where EM would crawl."""
    slopes = (densities - 1) / (1 + shares[:, None] * (densities - 1))
    newton = shares + dot(slopes, weights) / (dot(slopes**2, weights) + 1e-12)
    return jnp.clip(newton, shares / 8, 0.5) + 1e-12
