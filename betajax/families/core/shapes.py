"""Dirichlet shapes from data: by maximum likelihood from the mean logarithms, or from moments.

Parts lie on the last axis. A shape of exactly 0 marks a part that is left out.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from betajax.families.core.layouts import fitted_groups
from betajax.runtime.arrays import where_leading
from betajax.runtime.tracing import PyTree
from betajax.special.gamma import mean_logs, stirling_slope, sum_of_others

MIN_SHAPE = 1e-6
MAX_SHAPE = 1e15
_MAX_STEPS = 200
_LAST_STEP = 1e-4
"""Newton's method squares the error, so a step this small leaves about 1e-8."""


class Information(NamedTuple):
    """A Fisher information of the form diag(1/`variances`) − 11ᵀ/`total_variance`."""

    variances: Array  # (..., P), with 0 for parts that are left out.
    total_variance: Array
    slack: Array  # `total_variance` − Σ `variances`, computed without cancellation.


def least_gap(dtype: DTypeLike) -> float:
    """Return the least relative spread that mean logarithms in this dtype can resolve."""
    return max(4 * float(np.finfo(dtype).eps), 1e-11)


def information(
    shapes: Array, ridge: Array | float = 0.0, held: Array | None = None
) -> Information:
    """Return one row's information about the shapes, with `ridge`/a² added to its diagonal."""
    total = shapes.sum(axis=-1, keepdims=True)
    both = jnp.concatenate([shapes, total], axis=-1)
    a = jnp.where(both > 0, both, 1)
    # a²·ψ′(a) = a + excess. Then a − 1/ψ′(a) stays below ½, and their sums do not cancel.
    excess = 0.5 + a * (a * jax.jvp(stirling_slope, (a,), (jnp.ones_like(a),))[1])
    excess += jnp.where(np.arange(a.shape[-1]) < shapes.shape[-1], ridge, jnp.zeros_like(a))
    variances, shortfalls = a * (a / (a + excess)), a * (excess / (a + excess))
    free = shapes > 0 if held is None else (shapes > 0) & ~held
    slack = jnp.where(free, shortfalls[..., :-1], shapes).sum(axis=-1) - shortfalls[..., -1]
    return Information(
        jnp.where(free, variances[..., :-1], 0),
        variances[..., -1],
        jnp.maximum(slack, np.finfo(a.dtype).eps * shortfalls[..., -1]),
    )


def is_collapsed(shapes: Array) -> Array:
    """Tell whether the distribution is about as narrow as the solver allows."""
    # Rounding errors grow with the sum of all shapes but the largest.
    minor_mass = sum_of_others(shapes).min(axis=-1)
    return minor_mass * least_gap(shapes.dtype) > (shapes.shape[-1] - 1) / 4


def _widen(logs: Array, present: Array) -> Array:
    """Lower the mean logarithms of identical rows just enough to make the optimum finite.

    By Jensen's inequality 1 − Σ exp(logs) is positive, and about (P − 1)/2A. A common shift is the
    Lagrange term of a limit on A, so the result is the optimum within that limit.
    """
    logs = jnp.where(present, logs, -jnp.inf)
    top = jnp.arange(len(logs)) == jnp.argmax(logs)
    room = -jnp.expm1(logs.max())
    gap = room - jnp.where(top, 0, jnp.exp(logs)).sum()
    wanted = least_gap(logs.dtype) * room
    return jnp.where(present, logs - jnp.log1p(jnp.maximum(wanted - gap, 0)), 0)


def solve_shapes(shapes: Array, logs: Array, pull: Array, decay: Array) -> Array:
    """Maximise Σ (a·`logs` + `pull`·log a − `decay`·a) − log B(a) over a, (P,), from `shapes`.

    The Hessian is diagonal plus rank one, so a Newton step costs O(P). A step is cut short until no
    shape more than doubles or loses more than 40%. Shapes therefore stay positive, and the
    curvature along the step averages less than twice its first value, so the objective rises.
    """
    present = shapes > 0
    target = _widen(logs, present) - decay

    def relative_change(a: Array) -> tuple[Array, Array]:
        safe = jnp.where(present, a, 1)
        gradient = target + pull / safe - mean_logs(a)
        held = jnp.where(gradient < 0, a <= MIN_SHAPE, a >= MAX_SHAPE)
        variances, _, slack = information(a, pull, held)
        change = variances * (gradient + (variances * gradient).sum() / slack) / safe
        return change, jnp.abs(variances * target).sum() / slack

    return _newton(shapes, relative_change)


def solve_shared(shapes: Array, logs: Array, rows: Array, pull: Array, decay: Array) -> Array:
    """Solve for K sets of shapes, (K, P), whose sums are equal and stay so.

    The objective is the sum of those of `solve_shapes`, weighted by the `rows`, (K,). Each set's
    own Newton step is corrected by a Lagrange term. A set without rows keeps its proportions.
    """
    target = jax.vmap(_widen)(logs, shapes > 0) - decay[:, None]

    def relative_change(a: Array) -> tuple[Array, Array]:
        variances, total_variance, slack = information(a, pull[:, None])
        gradient = target + pull[:, None] / a - mean_logs(a)
        along = variances / variances.sum(axis=1, keepdims=True)
        # The slope and the curvature in the sum, with the proportions at their best for it.
        slopes, firmness = (along * gradient).sum(axis=1), slack / total_variance / variances.sum(1)
        growth = (rows * slopes).sum() / ((rows * firmness).sum() + np.finfo(a.dtype).tiny)
        change = (variances * (gradient - slopes[:, None]) + along * growth) / a
        errors = jnp.where(rows > 0, jnp.abs(variances * target).sum(axis=1) / slack, 0)
        return jnp.where(
            rows[:, None] > 0, change, growth / a.sum(axis=1, keepdims=True)
        ), errors.max()

    return _newton(shapes, relative_change)


def _newton(shapes: Array, relative_change: Callable[[Array], tuple[Array, Array]]) -> Array:
    """Take the steps of `relative_change`, which also gives their error in units of rounding."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, _, count = state
        change, error = relative_change(a)
        excess = jnp.maximum(change, -change / 0.4).max()
        stepped = jnp.clip(a * (1 + change / jnp.maximum(excess, 1)), MIN_SHAPE, MAX_SHAPE)
        stepped = jnp.where((shapes > 0) & jnp.isfinite(excess), stepped, a)
        # Below the rounding error of the mean logarithms, further steps are noise.
        noise = 4 * np.finfo(a.dtype).eps * error
        return stepped, excess > _LAST_STEP + jnp.minimum(noise, 0.9), count + 1

    initial = (shapes, jnp.array(True), jnp.array(0))
    return jax.lax.while_loop(lambda s: s[1] & (s[2] < _MAX_STEPS), step, initial)[0]


def borrow_moments(counts: Array, *sums: Array) -> PyTree:
    """Give the groups that are not fitted the `match_moments` arguments of all the rows."""
    own = fitted_groups(counts)
    return jax.tree.map(lambda part: where_leading(own, part, part[-1:]), (counts, *sums))


def match_moments(counts: Array, first: Array, second: Array) -> Array:
    """Return shapes, (K, G, P), from the weighted sums of the parts and of their squares.

    `counts` is (K + 1, G or 1), and the sums are (K + 1, G, P). The last entry covers all the
    rows; it steadies the sets that have only a few.
    """
    info = np.finfo(first.dtype)
    n = jnp.maximum(counts, info.eps)[..., None]
    mean = first / n
    variance = jnp.maximum(second / n - mean**2, 16 * info.eps * mean**2)
    shrinkage = 1 / (1 + n[:-1])
    variance = variance[:-1] + shrinkage**3 * variance[-1:]
    mean = mean[:-1] + shrinkage**2 * (mean[-1:] - mean[:-1])
    # A part near 1 has lost its variance to rounding; the other parts hold it.
    minor = mean < 0.75
    spread = jnp.where(minor, variance, 0).sum(axis=-1, keepdims=True)
    bernoulli = jnp.where(minor, mean * (1 - mean), 0).sum(axis=-1, keepdims=True)
    concentration = jnp.maximum(bernoulli / jnp.maximum(spread, info.tiny) - 1, 0.1)
    return jnp.clip(mean * concentration, 1e-3, MAX_SHAPE)
