"""One run of accelerated EM, from a start to the nearest maximum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import GOLDEN
from betajax.em import expect, expected_log_likelihood, inner_products, maximise
from betajax.families.base import Family
from betajax.fitting import quasi_newton
from betajax.fitting.problem import Problem
from betajax.mixture import assemble
from betajax.tracing import AnyArray, PyTree, is_traced, repeat

CALM_STEPS = 3
"""Steps in a row on which the estimated remaining gain must be below the tolerance."""
_STEPS_AFTER_COLLAPSE = 20
_EMPTY = 0.05
"""A component with less than this many rows is empty."""
_SHORTEN = 0.3
_WORK_PER_STRETCH = 2e8


class Spot(NamedTuple):
    """A mixture, and all that one pass over the data tells about it."""

    weights: Array
    params: PyTree
    point: Array
    """The unconstrained coordinates, as one vector."""
    slopes: Array
    """The objective's gradient and the EM step, (2, n)."""
    objective: Array
    """The log-likelihood without its offset, plus the log prior."""
    log_likelihood: Array
    counts: Array
    collapsed: Array


class Run(NamedTuple):
    """The state of a climb."""

    spot: Spot
    memory: Array
    direction: Array
    stride: Array
    """The share of `direction` to try next; 0 asks for the plain EM step."""
    n_iter: Array
    calm: Array
    """Progress towards a stop, which comes at `CALM_STEPS`."""
    stopped: Array
    history: Array
    unsound: Array
    """Which components are empty, collapsed or copies of another, (K,)."""


class Rules(NamedTuple):
    """When a climb stops, and how it steps. All are dynamic, so that none causes a compilation."""

    tol: AnyArray
    max_iter: AnyArray
    accelerate: AnyArray
    bar: AnyArray
    """Give up once this objective looks out of reach."""


def _coordinates(family: Family, weights: Array, params: PyTree) -> PyTree:
    return jnp.log(jnp.maximum(weights, np.finfo(weights.dtype).tiny ** 0.5)), family.unconstrain(
        params
    )


def begin(family: Family, weights: Array, params: PyTree, history_size: int) -> Run:
    """Return a run that will look at this start first. Components of weight 0 stay out of it."""
    point = ravel_pytree(_coordinates(family, weights, params))[0]
    nothing = jnp.full((), -jnp.inf, point.dtype)
    no, none = jnp.zeros((), bool), jnp.zeros(len(weights), bool)
    spot = Spot(
        weights,
        params,
        point,
        jnp.zeros((2, len(point)), point.dtype),
        nothing,
        nothing,
        weights,
        none,
    )
    zero = jnp.zeros((), point.dtype)
    history = jnp.full(history_size, jnp.nan, point.dtype)
    memory = quasi_newton.empty_memory(point)
    return Run(spot, memory, jnp.zeros_like(point), zero, jnp.int32(-1), zero, no, history, none)


def _survey(problem: Problem, free: PyTree, active: Array) -> tuple[Spot, Array, Array]:
    """Make one pass. Also return the rounding noise of the objective and of the remaining gain."""
    family, cells, prior = problem.family, problem.encoding.cells, problem.prior

    def decode(free: PyTree) -> PyTree:
        logits = jnp.where(active, jnp.maximum(free[0], free[0].max() - 60), -jnp.inf)
        return assemble(family, jax.nn.softmax(logits), family.constrain(free[1]), cells)

    def log_prior(mixture: PyTree) -> Array:
        mixing = prior.extra_count * jnp.log(jnp.where(active, mixture.weights, 1))
        return jnp.where(active, mixing + family.log_prior(mixture.params, cells, prior), 0).sum()

    mixture, to_free = jax.vjp(decode, free)
    stats = expect(
        mixture, problem.encoding, (problem.features, problem.weights), lambda b: (*b, 0)
    )
    ascent = jax.grad(lambda m: expected_log_likelihood(m, stats) + log_prior(m))(mixture)
    updated = maximise(mixture, stats, prior)
    point = ravel_pytree(_coordinates(family, mixture.weights, mixture.params))[0]
    em_step = ravel_pytree(_coordinates(family, updated.weights, updated.params))[0] - point
    # A coordinate that the M-step leaves alone is held at a limit.
    gradient = jnp.where(em_step == 0, 0, ravel_pytree(to_free(ascent)[0])[0])

    eps = np.finfo(point.dtype).eps
    magnitudes = jax.tree.map(jnp.abs, (stats.sums, family.natural(mixture.params, cells)))
    errors = eps * inner_products(*magnitudes)
    noise = 4 * (errors.sum() + eps * jnp.abs(stats.log_likelihood))
    floor = (errors**2 / jnp.maximum(stats.counts, 1) + 100 * eps**2 * stats.counts).sum() / 2
    spot = Spot(
        mixture.weights,
        mixture.params,
        point,
        jnp.stack([gradient, em_step]),
        stats.log_likelihood + log_prior(mixture),
        (stats.log_likelihood + problem.offset) * problem.unit,
        stats.counts,
        family.collapsed(mixture.params, cells) & active,
    )
    return spot, noise, floor


def _step(problem: Problem, run: Run, rules: Rules) -> Run:
    """Try one move. Keep it if the objective rose; otherwise shorten it, or fall back on EM."""
    old, plain = run.spot, run.stride == 0
    unravel = ravel_pytree(_coordinates(problem.family, old.weights, old.params))[1]
    attempt = old.point + jnp.where(plain, old.slopes[1], run.stride * run.direction)
    new, noise, floor = _survey(problem, unravel(attempt), old.weights > 0)

    move, rise = new.point - old.point, new.objective - old.objective
    # Where rounding hides the change in the objective, the slopes at both ends still show it.
    rise = jnp.where(jnp.abs(rise) > noise, rise, (old.slopes[0] + new.slopes[0]) @ move / 2)
    finite = jnp.isfinite(new.objective + new.slopes.sum())
    # Only EM itself may collapse a component: a leap past the limit would gain without bound.
    accepted = finite & (plain | ((rise >= 0) & ~new.collapsed.any()))
    spot = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, old)
    first = jnp.isneginf(old.objective)

    expected_fall = jnp.where(plain, 1, run.stride) * old.slopes
    learnt = quasi_newton.remember(run.memory, move, old.slopes - new.slopes, expected_fall)
    give_up_leap = ~accepted & (run.stride < 1)
    memory = jnp.where(accepted & ~first, learnt, jnp.where(give_up_leap, 0, run.memory))
    gradient, em_step = spot.slopes
    direction = jnp.where(em_step == 0, 0, quasi_newton.direction(memory, gradient, em_step))
    slope, em_slope = gradient @ direction, gradient @ em_step

    may_leap = rules.accelerate & (slope > 0) & ~spot.collapsed.any() & ~give_up_leap
    may_leap &= memory[-1, 0].any()
    stride = jnp.where(may_leap, jnp.where(accepted, 1, _SHORTEN * run.stride), 0)

    # With plain EM the gains shrink geometrically, so their sum follows from the last two.
    rate = jnp.clip(em_slope / (old.slopes[0] @ old.slopes[1]), 0, 0.9999)
    geometric = em_slope / (1 - jnp.where(first | ~(em_slope > 0), 0, rate))
    remaining = jnp.where(rules.accelerate, jnp.maximum(slope, em_slope) / 2, geometric)
    remaining = jnp.where(first, remaining, jnp.maximum(remaining, rise / 4))
    settled = (remaining <= rules.tol + floor) | (em_slope <= floor / 4)
    calm = jnp.where(accepted, jnp.where(settled, run.calm + 1, 0), run.calm)
    calm = jnp.where(spot.collapsed.any(), run.calm + CALM_STEPS / _STEPS_AFTER_COLLAPSE, calm)

    n_iter = run.n_iter + 1
    hopeless = accepted & (n_iter >= HOPE[0]) & (spot.objective + HOPE[1] * remaining < rules.bar)
    hopeless |= spot.collapsed.any() & jnp.isfinite(rules.bar)
    stopped = (calm >= CALM_STEPS) | (n_iter >= rules.max_iter) | hopeless | (plain & ~finite)
    history = run.history.at[jnp.maximum(n_iter - 1, 0)].set(spot.log_likelihood, mode="drop")
    return Run(
        spot,
        memory,
        direction,
        stride.astype(rise.dtype),
        n_iter,
        calm,
        stopped,
        history,
        run.unsound,
    )


HOPE = [4, 30]


def _unsound(family: Family, spot: Spot) -> Array:
    """Tell which components are empty, collapsed, or the same as an earlier one."""
    leaves = jax.tree.leaves(family.unconstrain(spot.params))
    free = jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])
    # Three fixed projections tell components apart without an array of K × K × parameters.
    probes = np.sin(np.arange(1, 4) * np.arange(1, free.shape[1] + 1)[:, None] / GOLDEN)
    marks = jnp.matmul(free, probes.astype(free.dtype), precision="highest")
    copies = jnp.tril((jnp.abs(marks[:, None] - marks) < 1e-4).all(axis=-1), -1).any(axis=1)
    faulty = spot.collapsed | copies | ~(spot.counts > _EMPTY) | ~jnp.isfinite(spot.objective)
    return faulty & (spot.weights != 0)


@jax.jit
def advance(problem: Problem, run: Run, rules: Rules, until: Array) -> Run:
    """Climb until the run stops or reaches iteration `until`."""
    run = jax.lax.while_loop(
        lambda run: ~run.stopped & (run.n_iter < until), lambda run: _step(problem, run, rules), run
    )
    return run._replace(unsound=_unsound(problem.family, run.spot))


def climb(problem: Problem, run: Run, rules: Rules, report: Callable[[Run], None] | None) -> Run:
    """Climb to the end. On the host it goes in stretches, to report and to answer Ctrl-C."""
    if is_traced(problem, run, rules):
        return advance(problem, run, rules, np.int32(np.iinfo(np.int32).max))
    size = sum(leaf.size for leaf in jax.tree.leaves(problem.features)) + 10 * problem.weights.size
    work = size * len(run.unsound) + 500 * run.direction.size
    stretch = int(min(_WORK_PER_STRETCH / work + 1, 1000))

    def go(run: Run) -> Run:
        run = advance(problem, run, rules, np.int32(int(run.n_iter) + stretch))
        if report is not None:
            report(run)
        return run

    return repeat(lambda run: not run.stopped, go, run)
