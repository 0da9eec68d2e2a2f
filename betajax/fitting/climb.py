"""One run of accelerated EM, from a start to the nearest maximum."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import GOLDEN
from betajax.coordinates import Unconstrained, constrain, unconstrain
from betajax.em import Statistics, inner_products, maximise
from betajax.families.base import flatten_components
from betajax.fitting import quasi_newton
from betajax.fitting.job import Rules
from betajax.fitting.problem import Problem
from betajax.information import ascent, log_prior
from betajax.mixture import Mixture, assemble
from betajax.tracing import AnyArray, PyTree, choose, is_traced, to_host

Callback: TypeAlias = Callable[[int, float], Any]

CALM_STEPS = 3
"""Steps in a row on which the estimated remaining gain must be below the tolerance."""
_STEPS_AFTER_COLLAPSE = 20
_EMPTY = 0.05
"""A component with less than this many rows is empty."""
_SHORTEN = 0.3
_OPTIMISM = 100
"""A trial is hopeless if this many times its estimated remaining gain would not catch up."""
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
    log_likelihood: Array
    counts: Array
    sums: PyTree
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
    calm: AnyArray
    """Progress towards a stop, which comes at `CALM_STEPS`."""
    stopped: AnyArray
    history: AnyArray
    unsound: AnyArray
    """Which components are empty, collapsed or copies of another, (K,)."""


def _mixture(problem: Problem, weights: Array, params: PyTree) -> Mixture:
    return assemble(problem.family, weights, params, problem.encoding.cells)


def _flatten(mixture: Mixture) -> Array:
    return ravel_pytree(unconstrain(mixture))[0]


def begin(problem: Problem, weights: Array, params: PyTree, history_size: int) -> Run:
    """Return a run that will look at this start first. Components of weight 0 stay out of it."""
    point = _flatten(_mixture(problem, weights, params))
    zero, still = jnp.zeros((), point.dtype), jnp.zeros_like(point)
    no, none, unknown = jnp.zeros((), bool), jnp.zeros(len(weights), bool), zero - jnp.inf
    shapes = jax.eval_shape(problem.family.natural, params, problem.encoding.cells)
    sums = jax.tree.map(jnp.zeros_like, shapes)
    return Run(
        spot=Spot(
            weights, params, point, jnp.stack([still, still]), unknown, unknown, weights, sums, none
        ),
        memory=quasi_newton.empty_memory(point),
        step=still,
        stride=zero + 1,
        leaping=no,
        n_iter=jnp.int32(-1),
        calm=zero,
        stopped=no,
        history=jnp.full(history_size, jnp.nan, point.dtype),
        unsound=none,
    )


def hand_over(run: Run, growth: float = 1) -> Run:
    """Move a run to more data, of `growth` times the weight, with the curvature it has learnt."""
    dtype = run.stride.dtype
    calm = to_host(run.calm)
    unseen = run.spot._replace(objective=np.array(-np.inf, dtype))
    return run._replace(
        spot=unseen,
        memory=run.memory if growth == 1 else quasi_newton.rescale(run.memory, growth),
        step=np.zeros(run.step.shape, dtype),
        stride=np.ones((), dtype),
        leaping=np.False_,
        n_iter=np.int32(0),
        calm=calm.clip(max=CALM_STEPS - 1),
        stopped=np.False_,
        history=np.full(run.history.shape, np.nan, dtype),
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
        (stats.log_likelihood + problem.offset) * problem.unit,
        stats.counts,
        stats.sums,
        family.collapsed(mixture.params, cells) & (mixture.weights > 0),
    )

    eps = np.finfo(point.dtype).eps
    errors = eps * inner_products(
        *jax.tree.map(jnp.abs, (stats.sums, family.natural(mixture.params, cells)))
    )
    noise = 4 * (errors.sum() + eps * jnp.abs(stats.log_likelihood))
    floor = (errors**2 / jnp.maximum(stats.counts, 1) + 100 * eps**2 * stats.counts).sum() / 2
    return spot, noise, floor


def absorb(problem: Problem, run: Run, rules: Rules, stats: Statistics) -> Run:
    """Judge the move to `next_mixture`, given the statistics there, and plan the next one.

    A leap that fails is shortened once and then dropped for the EM step, with the memory that
    misled it. The EM step itself fails only for a family whose M-step is inexact.
    """
    old = run.spot
    new, noise, floor = _survey(problem, *next_mixture(problem, run), stats, rules.accelerate)
    first, move = jnp.isneginf(old.objective), new.point - old.point
    change = new.objective - old.objective
    # Where rounding hides the change in the objective, the slopes at both ends still show it.
    rise = jnp.where(jnp.abs(change) > noise, change, (old.slopes[0] + new.slopes[0]) @ move / 2)
    # Only EM may collapse a component: a leap past the limit would gain without bound.
    better = jnp.where(run.leaping, (rise >= 0) & ~new.collapsed.any(), change >= -noise)
    accepted = better & jnp.isfinite(new.objective + new.slopes.sum())
    spot = choose(accepted, new, old)

    learnt = quasi_newton.remember(
        run.memory, move, old.slopes - new.slopes, run.stride * old.slopes
    )
    misled = ~accepted & run.leaping & (run.stride < 1)
    memory = jnp.where(accepted & ~first, learnt, jnp.where(misled, 0, run.memory))
    gradient, em_step = spot.slopes
    leap = jnp.where(em_step == 0, 0, quasi_newton.direction(memory, gradient, em_step))
    slope, em_slope = gradient @ leap, gradient @ em_step
    leaping = rules.accelerate & (slope > 0) & ~spot.collapsed.any() & (accepted | run.leaping)
    leaping &= memory[-1, 0].any()
    stride = jnp.where(accepted | (leaping != run.leaping), 1, _SHORTEN * run.stride)

    # Plain EM's gains shrink geometrically, so their sum follows from the last two.
    rate = jnp.clip(em_slope / (old.slopes[0] @ old.slopes[1]), 0, 0.9999)
    geometric = em_slope / (1 - jnp.where(first | ~(em_slope > 0), 0, rate))
    remaining = jnp.where(rules.accelerate, jnp.maximum(slope, em_slope) / 2, geometric)
    remaining = jnp.where(first, remaining, jnp.maximum(remaining, rise / 4))
    settled = (remaining <= rules.tol + floor) | (em_slope <= floor / 4)
    hopeless = spot.objective + _OPTIMISM * remaining < rules.bar
    stuck = ~run.leaping & (run.stride < 1e-3)
    calm = jnp.where(accepted, jnp.where(settled | hopeless, run.calm + 1, 0), run.calm + stuck)
    # After a collapse the other components get a few more steps, unless a sound run is at hand.
    fading = jnp.where(jnp.isfinite(rules.bar), CALM_STEPS, CALM_STEPS / _STEPS_AFTER_COLLAPSE)
    calm = jnp.where(spot.collapsed.any(), run.calm + fading, calm)

    n_iter = run.n_iter + 1
    return run._replace(
        spot=spot,
        memory=memory,
        step=jnp.where(leaping, leap, em_step),
        stride=stride,
        leaping=leaping,
        n_iter=n_iter,
        calm=calm,
        stopped=(calm >= CALM_STEPS) | (n_iter >= rules.max_iter) | (first & ~accepted),
        history=run.history.at[jnp.maximum(n_iter - 1, 0)].set(spot.log_likelihood, mode="drop"),
    )


def copies(problem: Problem, spot: Spot, within: float) -> Array:
    """Tell which components have about the same coordinates as an earlier one."""
    free = flatten_components(unconstrain(_mixture(problem, spot.weights, spot.params)).params)
    # Three fixed projections tell components apart without an array of K × K × parameters.
    probes = np.sin(np.arange(1, 4) * np.arange(1, free.shape[1] + 1)[:, None] / GOLDEN)
    marks = jnp.matmul(free, probes.astype(free.dtype), precision="highest")
    return jnp.tril((jnp.abs(marks[:, None] - marks) < within).all(axis=-1), -1).any(axis=1)


def mark_unsound(problem: Problem, run: Run) -> Run:
    """Note which components are empty, collapsed, or the same as an earlier one."""
    spot = run.spot
    faulty = spot.collapsed | copies(problem, spot, 1e-4) | ~(spot.counts > _EMPTY)
    return run._replace(unsound=(faulty | ~jnp.isfinite(spot.objective)) & (spot.weights != 0))


@jax.jit
def advance(problem: Problem, run: Run, rules: Rules, most: Array) -> Run:
    """Climb until the run stops, or for `most` iterations."""
    start = run.n_iter

    def iterate(run: Run) -> Run:
        return absorb(problem, run, rules, problem.expect(next_mixture(problem, run)[0]))

    run = jax.lax.while_loop(lambda run: ~run.stopped & (run.n_iter - start < most), iterate, run)
    return mark_unsound(problem, run)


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
    while not np.asarray(run.stopped):
        before, run = run.n_iter, advance(problem, run, rules, stretch)
        if callback is not None:
            callback(int(run.n_iter) - int(before), float(run.spot.log_likelihood))
    return run
