"""The state of one run of EM."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.em import Statistics
from betajax.fitting import quasi_newton
from betajax.fitting.problem import Problem
from betajax.fitting.stopping import StopState
from betajax.mixture import Mixture
from betajax.mixture.coordinates import flat_coordinates
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree


class Iterate(NamedTuple):
    """A mixture, and all that one pass over the data tells about it."""

    mixture: Mixture
    coordinates: Array
    """Its unconstrained coordinates, as one vector. The next two fields are in them."""
    gradient: Array
    em_step: Array
    objective: Array
    """The log-likelihood without its offset, plus the log prior. It is −inf before a pass."""
    statistics: Statistics
    collapsed: Array  # Which components have shrunk to a point, (K,).


class Step(NamedTuple):
    """The move to try next: `length` times `direction`, which is `accelerated` or EM's own."""

    direction: Array
    length: Array
    accelerated: Array


class EMState(NamedTuple):
    """A run between two passes over the data."""

    iterate: Iterate
    step: Step
    secants: Array  # The memory of `quasi_newton`.
    n_iter: Array  # The passes so far, without the one that evaluated the start.
    stop: StopState
    history: Array
    unsound: Array  # Which components are empty, collapsed or copies of another, (K,).


def initial_state(problem: Problem, weights: Array, params: PyTree, history: Array) -> EMState:
    """Return a run whose first pass evaluates this start. `history` gives only its size."""
    mixture = problem.mixture(weights, params)
    coordinates = flat_coordinates(mixture)[0]
    zeros, none = jnp.zeros_like(coordinates), jnp.zeros(len(weights), bool)
    unknown = jnp.full((), -jnp.inf, zeros.dtype)
    shapes = jax.eval_shape(problem.family.natural, params, mixture.cells)
    sums = jax.tree.map(jnp.zeros_like, shapes)
    statistics = Statistics(weights, sums, unknown, jnp.zeros_like(unknown))
    return EMState(
        iterate=Iterate(mixture, coordinates, zeros, zeros, unknown, statistics, none),
        step=_stand_still(coordinates),
        secants=quasi_newton.empty_memory(coordinates),
        n_iter=jnp.int32(-1),
        stop=jax.tree.map(jnp.asarray, StopState()),
        history=jnp.zeros_like(history),
        unsound=none,
    )


@program
def transfer(state: EMState, growth: Array) -> EMState:
    """Move a run to other data, of `growth` times the weight, with the curvature it has learnt."""
    iterate = state.iterate
    return state._replace(
        iterate=iterate._replace(objective=jnp.full_like(iterate.objective, -jnp.inf)),
        step=_stand_still(iterate.coordinates),
        secants=quasi_newton.rescale(state.secants, growth),
        n_iter=jnp.int32(0),  # The first pass over the new data counts as an iteration.
        stop=state.stop.reopened(),
    )


def _stand_still(coordinates: Array) -> Step:
    return Step(jnp.zeros_like(coordinates), jnp.ones((), coordinates.dtype), jnp.zeros((), bool))


def outranks(state: EMState, other: EMState, margin: Array | float) -> Array:
    """Tell whether a run has fewer unsound components, or as many and `margin` more objective."""
    own, rival = state.iterate.objective, other.iterate.objective
    fewer_faults = other.unsound.sum() - state.unsound.sum()
    higher = (fewer_faults == 0) & (own - margin > rival)
    return (own > -jnp.inf) & ((fewer_faults > 0) | higher | ~(rival > -jnp.inf))
