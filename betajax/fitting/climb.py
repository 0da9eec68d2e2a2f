"""One run of accelerated EM, from a start to the nearest maximum."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import GOLDEN
from betajax.coordinates import Unconstrained, constrain, unconstrain
from betajax.em import Statistics, inner_products, log_prior, maximise
from betajax.families.base import flatten_components
from betajax.fitting import quasi_newton
from betajax.fitting.problem import Problem
from betajax.fitting.stopping import Outlook, Rules, Verdict, judge, reopen
from betajax.information import ascent
from betajax.mixture import Mixture, assemble
from betajax.simplex import dot
from betajax.tracing import AnyArray, PyTree, choose, is_traced, to_host, where_leading

Callback: TypeAlias = Callable[[int, float], Any]

_EMPTY = 0.05
"""A component with less than this many rows is empty."""
_SHORTEN = 0.3
_SHORTEST_STRIDE = 1e-3
_WORK_PER_STRETCH = 2e8


class Spot(NamedTuple):
    """A mixture, and all that one pass over the data tells about it."""

    weights: Array
    params: PyTree
    point: Array
    """The unconstrained coordinates, as one vector."""
    slopes: AnyArray
    """The objective's gradient and the EM step, (2, n)."""
    objective: AnyArray
    """The log-likelihood without its offset, plus the log prior; −inf before the first pass."""
    statistics: Statistics
    """Those of the pass, without the problem's offset."""
    collapsed: Array


class Run(NamedTuple):
    """The state of a climb."""

    spot: Spot
    memory: Array
    step: AnyArray
    """The move to try next."""
    stride: AnyArray
    """The share of `step` to try."""
    leaping: AnyArray
    """Whether `step` is accelerated, rather than EM's own."""
    n_iter: AnyArray
    verdict: Verdict
    history: AnyArray
    unsound: AnyArray
    """Which components are empty, collapsed or copies of another, (K,)."""


def _mixture(problem: Problem, weights: Array, params: PyTree) -> Mixture:
    return assemble(problem.family, weights, params, problem.encoding.cells)


def _flatten(mixture: Mixture) -> Array:
    return ravel_pytree(unconstrain(mixture))[0]


def begin(problem: Problem, weights: Array, params: PyTree, history: Array) -> Run:
    """Return a run that will look at this start first. Components of weight 0 stay out of it."""
    point = _flatten(_mixture(problem, weights, params))
    zero, still = jnp.zeros((), point.dtype), jnp.zeros_like(point)
    none, unknown = jnp.zeros(len(weights), bool), zero - jnp.inf
    shapes = jax.eval_shape(problem.family.natural, params, problem.encoding.cells)
    statistics = Statistics(weights, jax.tree.map(jnp.zeros_like, shapes), unknown, zero)
    return Run(
        spot=Spot(weights, params, point, jnp.stack([still, still]), unknown, statistics, none),
        memory=quasi_newton.empty_memory(point),
        step=still,
        stride=zero + 1,
        leaping=jnp.zeros((), bool),
        n_iter=jnp.int32(-1),
        verdict=jax.tree.map(jnp.asarray, Verdict()),
        history=jnp.zeros_like(history),
        unsound=none,
    )


def hand_over(run: Run, growth: AnyArray = 1) -> Run:
    """Move a run to other data, of `growth` times the weight, with the curvature it has learnt."""
    dtype = run.stride.dtype
    return run._replace(
        spot=run.spot._replace(objective=np.array(-np.inf, dtype)),
        memory=quasi_newton.rescale(to_host(run.memory), growth),
        step=np.zeros(run.step.shape, dtype),
        stride=np.ones((), dtype),
        leaping=np.False_,
        n_iter=np.int32(0),
        verdict=reopen(to_host(run.verdict)),
    )


def next_mixture(problem: Problem, run: Run) -> tuple[Mixture, Unconstrained]:
    """Return the mixture that the run wants a pass for, and its coordinates."""
    here = _mixture(problem, run.spot.weights, run.spot.params)
    free = ravel_pytree(unconstrain(here))[1](run.spot.point + run.stride * run.step)
    return constrain(here, free), free


def _survey(
    problem: Problem, mixture: Mixture, free: Unconstrained, stats: Statistics, accelerate: Array
) -> tuple[Spot, Array, Array]:
    """Digest one pass. Also return the rounding noise in the objective and in the gain left."""
    family, cells = problem.family, problem.encoding.cells
    point = _flatten(mixture)
    updated = maximise(mixture, stats, problem.prior, problem.fixed)
    hasty = family.hasten(mixture.params, updated.params, stats.sums, stats.counts)
    params = choose(accelerate, hasty, updated.params)
    em_step = _flatten(_mixture(problem, updated.weights, params)) - point
    # A coordinate that the M-step leaves alone is fixed, or held at a limit.
    gradient = jnp.where(em_step == 0, 0, ascent(mixture, free, stats, problem.prior))
    spot = Spot(
        mixture.weights,
        mixture.params,
        point,
        jnp.stack([gradient, em_step]),
        stats.log_likelihood + log_prior(mixture, problem.prior),
        stats,
        family.collapsed(mixture.params, cells) & (mixture.weights > 0),
    )

    eps = float(np.finfo(point.dtype).eps)
    errors = eps * inner_products(
        *jax.tree.map(jnp.abs, (stats.sums, family.natural(mixture.params, cells)))
    )
    noise = 4 * (errors.sum() + eps * jnp.abs(stats.log_likelihood))
    floor = (errors**2 / jnp.maximum(stats.counts, 1) + 100 * eps**2 * stats.counts).sum() / 2
    return spot, noise, floor


def absorb(problem: Problem, run: Run, rules: Rules, stats: Statistics) -> Run:
    """Judge the move to `next_mixture`, given the statistics there, and plan the next one."""
    old = run.spot
    new, noise, floor = _survey(problem, *next_mixture(problem, run), stats, rules.accelerate)
    accepted, rise = _accept(run, new, noise)
    spot = choose(accepted, new, old)
    memory = _learn(run, new, accepted)

    gradient, em_step = spot.slopes
    leap = jnp.where(em_step == 0, 0, quasi_newton.direction(memory, gradient, em_step))
    slope = dot(gradient, leap)
    # A leap that fails is shortened once, and then dropped for the EM step.
    leaping = rules.accelerate & (slope > 0) & ~spot.collapsed.any() & (accepted | run.leaping)
    leaping &= memory[-1, 0].any()
    stride = jnp.where(accepted | (leaping != run.leaping), 1, _SHORTEN * run.stride)

    by_leap, by_em = _remaining_gains(old, spot, slope, rise, floor)
    outlook = Outlook(
        objective=spot.objective,
        remaining=jnp.where(rules.accelerate, by_leap, by_em),
        remaining_by_em=by_em,
        accepted=accepted,
        stalled=(~run.leaping & (run.stride < _SHORTEST_STRIDE)) | (dot(gradient, em_step) < 0),
        collapsed=spot.collapsed.any(),
    )
    n_iter, reached = run.n_iter + 1, problem.log_likelihood(spot.statistics)
    return run._replace(
        spot=spot,
        memory=memory,
        step=jnp.where(leaping, leap, em_step),
        stride=stride,
        leaping=leaping,
        n_iter=n_iter,
        verdict=judge(run.verdict, outlook, n_iter, rules),
        history=run.history.at[jnp.maximum(n_iter - 1, 0)].set(reached, mode="drop"),
    )


def _accept(run: Run, new: Spot, noise: Array) -> tuple[Array, Array]:
    """Tell whether to move to `new`, and how far that raises the objective."""
    old = run.spot
    change = new.objective - old.objective
    # Where rounding hides the change in the objective, the slopes at both ends still show it.
    by_slopes = dot(old.slopes[0] + new.slopes[0], new.point - old.point) / 2
    rise = jnp.where(jnp.abs(change) > noise, change, by_slopes)
    # Only EM may collapse a component: a leap past the limit would gain without bound.
    better = jnp.where(run.leaping, (rise >= 0) & ~new.collapsed.any(), change >= -noise)
    accepted = better & jnp.isfinite(new.objective + new.slopes.sum())
    return accepted, jnp.where(accepted & jnp.isfinite(old.objective), rise, 0)


def _learn(run: Run, new: Spot, accepted: Array) -> Array:
    """Return the memory with the secant to `new`, or empty if it has misled the run twice."""
    old = run.spot
    learnt = quasi_newton.remember(
        run.memory, new.point - old.point, old.slopes - new.slopes, run.stride * old.slopes
    )
    misled = ~accepted & run.leaping & (run.stride < 1)
    kept = jnp.where(misled, 0, run.memory)
    return jnp.where(accepted & jnp.isfinite(old.objective), learnt, kept)


def _remaining_gains(
    old: Spot, spot: Spot, leap_slope: Array, rise: Array, floor: Array
) -> tuple[Array, Array]:
    """Estimate the gain that is left above `floor`: from the leap, and from the rate of EM."""
    em_slope = jnp.abs(dot(*spot.slopes))
    # Plain EM's gains shrink geometrically, so their sum follows from the last two.
    rate = jnp.clip(em_slope / dot(*old.slopes), 0, 0.9999)
    rate = jnp.where(jnp.isfinite(old.objective) & (em_slope > 0), rate, 0)

    def above_floor(gain: Array) -> Array:
        left = jnp.maximum(gain, rise / 4) - floor
        return jnp.where(em_slope <= floor / 4, 0, jnp.maximum(left, 0))

    return above_floor(jnp.maximum(leap_slope, em_slope) / 2), above_floor(em_slope / (1 - rate))


def project(vectors: Array) -> Array:
    """Return three fixed projections, which tell K vectors apart without K × K of their size."""
    probes = np.sin(np.arange(1, 4) * np.arange(1, vectors.shape[1] + 1)[:, None] / GOLDEN)
    return dot(vectors, probes.astype(vectors.dtype))


def copies(problem: Problem, spot: Spot, within: float) -> Array:
    """Tell which components have about the same coordinates as an earlier one in use."""
    free = unconstrain(_mixture(problem, spot.weights, spot.params)).params
    marks = project(flatten_components(free))
    alike = (jnp.abs(marks[:, None] - marks[None]) < within).all(axis=-1)
    return jnp.tril(alike & (spot.weights > 0)[None], -1).any(axis=1)


@jax.jit
def pool_scarce_groups(problem: Problem, run: Run) -> tuple[Run, Array]:
    """Begin again with the borrowed parameters set from whole columns, and tell if any moved."""
    spot = run.spot
    params = problem.family.pool(
        spot.params, spot.statistics.sums, problem.encoding.cells, problem.prior
    )
    if problem.fixed is not None:
        params = jax.tree.map(functools.partial(where_leading, problem.fixed), spot.params, params)
    pooled = begin(problem, spot.weights, params, run.history)
    return pooled, (jnp.abs(pooled.spot.point - spot.point) > 1e-3).any()


def mark_unsound(problem: Problem, run: Run) -> Run:
    """Note which components are empty, collapsed, or the same as an earlier one."""
    spot = run.spot
    faulty = spot.collapsed | copies(problem, spot, 1e-4) | ~(spot.statistics.counts > _EMPTY)
    return run._replace(unsound=(faulty | ~jnp.isfinite(spot.objective)) & (spot.weights != 0))


@jax.jit
def advance(problem: Problem, run: Run, rules: Rules, most: Array) -> Run:
    """Climb until the run stops, or for `most` iterations."""
    start = run.n_iter

    def iterate(run: Run) -> Run:
        return absorb(problem, run, rules, problem.expect(next_mixture(problem, run)[0]))

    def goes_on(run: Run) -> Array:
        return ~run.verdict.final & (run.n_iter - start < most)

    return mark_unsound(problem, jax.lax.while_loop(goes_on, iterate, run))


def climb(problem: Problem, run: Run, rules: Rules, callback: Callback | None) -> Run:
    """Climb to the end. On the host it goes in stretches, to report and to answer Ctrl-C."""
    if is_traced(problem, run, rules):
        return advance(problem, run, rules, np.int32(np.iinfo(np.int32).max))
    size = (
        sum(leaf.size for leaf in jax.tree.leaves(problem.blocks))
        + 10 * problem.blocks.weights.size
    )
    work = problem.family.cost * size * len(run.unsound) + 500 * run.step.size
    stretch = np.int32(min(_WORK_PER_STRETCH / work + 1, 1000))
    while not np.asarray(run.verdict.final):
        before, run = run.n_iter, advance(problem, run, rules, stretch)
        if callback is not None:
            reached = problem.log_likelihood(run.spot.statistics)
            callback(int(run.n_iter) - int(before), float(reached))
    return run
