"""One run of accelerated EM, from a start to the nearest maximum.

Each iteration evaluates one candidate by one pass over the data, and `update` then accepts or
rejects it. The candidate is an L-BFGS step where that leads uphill, and otherwise the EM step.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.em import Statistics
from betajax.em.expectation import inner_products
from betajax.em.information import gradient_from_statistics
from betajax.em.maximisation import log_prior, maximise
from betajax.fitting import quasi_newton
from betajax.fitting.degeneracy import mark_unsound
from betajax.fitting.em_state import EMState, Iterate, Step
from betajax.fitting.problem import Problem
from betajax.fitting.settings import EM
from betajax.fitting.stopping import StepReport, StoppingRule, check_stop
from betajax.mixture import Mixture
from betajax.mixture.coordinates import Unconstrained, constrain_active, flat_coordinates
from betajax.runtime.arrays import choose, dot
from betajax.runtime.compiled import program


@program
def advance(problem: Problem, rule: StoppingRule, state: EMState, max_passes: Array) -> EMState:
    """Iterate until the stop rule holds, or for `max_passes`."""
    first = state.n_iter

    def iterate(state: EMState) -> EMState:
        return update(problem, rule, state, problem.expect(candidate(problem, state)[0]))

    def goes_on(state: EMState) -> Array:
        return ~state.stop.stopped & (state.n_iter - first < max_passes)

    return mark_unsound(problem, jax.lax.while_loop(goes_on, iterate, state))


def candidate(problem: Problem, state: EMState) -> tuple[Mixture, Unconstrained]:
    """Return the mixture that the next pass must evaluate, and its coordinates."""
    iterate, step = state.iterate, state.step
    free = flat_coordinates(iterate.mixture)[1](iterate.coordinates + step.length * step.direction)
    return constrain_active(iterate.mixture, free, problem.active), free


def update(problem: Problem, rule: StoppingRule, state: EMState, stats: Statistics) -> EMState:
    """Finish an iteration, given the E-step's statistics at the `candidate`."""
    tried = _evaluate(problem, *candidate(problem, state), stats, rule.accelerate)
    objective_noise, gain_noise = _rounding_errors(tried)
    accepted, gain = _accept(state, tried, objective_noise)
    iterate = choose(accepted, tried, state.iterate)
    secants = _learn_curvature(state, tried, accepted)
    step, slope = _next_step(state.step, iterate, secants, accepted, rule.accelerate)

    by_slope, by_em = _remaining_gains(state.iterate, iterate, slope, gain, gain_noise)
    report = StepReport(
        objective=iterate.objective,
        remaining=jnp.where(rule.accelerate, by_slope, by_em),
        remaining_by_em=by_em,
        accepted=accepted,
        stalled=_has_stalled(state.step, iterate),
        collapsed=iterate.collapsed.any(),
    )
    n_iter, reached = state.n_iter + 1, problem.log_likelihood(iterate.statistics)
    history = state.history.at[jnp.maximum(n_iter - 1, 0)].set(reached, mode="drop")
    stop = check_stop(state.stop, report, n_iter, rule)
    return EMState(iterate, step, secants, n_iter, stop, history, state.unsound)


def _evaluate(
    problem: Problem, mixture: Mixture, free: Unconstrained, stats: Statistics, accelerate: Array
) -> Iterate:
    """Take the objective, its gradient and the EM step from the statistics of one pass."""
    family, constraints = problem.family, problem.constraints
    updated = maximise(mixture, stats, constraints)
    longer = family.over_relax(mixture.params, updated.params, stats.sums, stats.counts)
    longer = constraints.keep_fixed(mixture.params, longer)
    updated = problem.mixture(updated.weights, choose(accelerate, longer, updated.params))
    coordinates = flat_coordinates(mixture)[0]
    em_step = flat_coordinates(updated)[0] - coordinates
    gradient = gradient_from_statistics(mixture, free, stats, constraints)
    return Iterate(
        mixture=mixture,
        coordinates=coordinates,
        # A coordinate that the M-step leaves alone is fixed, or held at a limit.
        gradient=jnp.where(em_step == 0, 0, gradient),
        em_step=em_step,
        objective=stats.log_likelihood + log_prior(mixture, constraints),
        statistics=stats,
        collapsed=family.collapsed(mixture.params, mixture.cells) & problem.active,
    )


def _rounding_errors(iterate: Iterate) -> tuple[Array, Array]:
    """Return bounds on the rounding errors in the objective and in the remaining gain."""
    mixture, stats = iterate.mixture, iterate.statistics
    eps = float(np.finfo(iterate.objective.dtype).eps)
    natural = mixture.family.natural(mixture.params, mixture.cells)
    errors = eps * inner_products(*jax.tree.map(jnp.abs, (stats.sums, natural)))
    in_objective = 4 * (errors.sum() + eps * jnp.abs(stats.log_likelihood))
    # An error e in a gradient from n rows looks like a gain of e²/2n.
    in_gain = (errors**2 / jnp.maximum(stats.counts, 1) + 100 * eps**2 * stats.counts).sum() / 2
    return in_objective, in_gain


def _accept(state: EMState, tried: Iterate, noise: Array) -> tuple[Array, Array]:
    """Tell whether to move to `tried`, and how much that gains."""
    old = state.iterate
    change = tried.objective - old.objective
    # Where rounding hides the change in the objective, the gradients at both ends still show it.
    by_gradients = dot(old.gradient + tried.gradient, tried.coordinates - old.coordinates) / 2
    gain = jnp.where(jnp.abs(change) > noise, change, by_gradients)
    # Only an EM step may collapse a component: a longer one could gain without bound.
    accelerated_gains = (gain >= 0) & ~tried.collapsed.any()
    better = jnp.where(state.step.accelerated, accelerated_gains, change >= -noise)
    accepted = better & jnp.isfinite(tried.objective + (tried.gradient + tried.em_step).sum())
    return accepted, jnp.where(accepted & jnp.isfinite(old.objective), gain, 0)


def _learn_curvature(state: EMState, tried: Iterate, accepted: Array) -> Array:
    """Add the secant of an accepted step, or forget all if an accelerated one has failed twice."""
    old, step = state.iterate, state.step
    before, after = (jnp.stack([each.gradient, each.em_step]) for each in (old, tried))
    learnt = quasi_newton.remember(
        state.secants, tried.coordinates - old.coordinates, before - after, step.length * before
    )
    failed_twice = ~accepted & step.accelerated & (step.length < 1)
    kept = jnp.where(failed_twice, 0, state.secants)
    return jnp.where(accepted & jnp.isfinite(old.objective), learnt, kept)


def _next_step(
    last: Step, iterate: Iterate, secants: Array, accepted: Array, accelerate: Array
) -> tuple[Step, Array]:
    """Return the step to try, and the objective's slope along the L-BFGS direction.

    A rejected step is tried again, shorter. Once the secants are forgotten, the EM step takes over.
    """
    direction = quasi_newton.direction(secants, iterate.gradient, iterate.em_step)
    direction = jnp.where(iterate.em_step == 0, 0, direction)
    slope = dot(iterate.gradient, direction)
    usable = (slope > 0) & ~quasi_newton.is_empty(secants) & ~iterate.collapsed.any()
    accelerated = accelerate & usable & (accepted | last.accelerated)
    retried = ~accepted & (accelerated == last.accelerated)
    length = jnp.where(retried, EM.backtrack * last.length, 1)
    return Step(jnp.where(accelerated, direction, iterate.em_step), length, accelerated), slope


def _has_stalled(last: Step, iterate: Iterate) -> Array:
    """Tell whether the EM step has been shortened to nothing, or points downhill."""
    too_short = ~last.accelerated & (last.length < EM.min_step_length)
    return too_short | (dot(iterate.gradient, iterate.em_step) < 0)


def _remaining_gains(
    old: Iterate, new: Iterate, slope: Array, last_gain: Array, noise: Array
) -> tuple[Array, Array]:
    """Estimate the gain that is left beyond the rounding `noise`, in two ways.

    At the top of a quadratic, a Newton step has gained half its `slope`. The gains of plain EM
    shrink geometrically, so their sum follows from the last two (Aitken's estimate).
    """
    em_slope = jnp.abs(dot(new.gradient, new.em_step))
    rate = jnp.clip(em_slope / dot(old.gradient, old.em_step), 0, EM.max_rate)
    rate = jnp.where(jnp.isfinite(old.objective) & (em_slope > 0), rate, 0)

    def beyond_noise(gain: Array) -> Array:
        left = jnp.maximum(gain, EM.last_gain_share * last_gain) - noise
        return jnp.where(em_slope <= noise / 4, 0, jnp.maximum(left, 0))

    return beyond_noise(jnp.maximum(slope, em_slope) / 2), beyond_noise(em_slope / (1 - rate))
