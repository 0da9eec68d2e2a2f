"""Inference under a single Dirichlet prior."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells.geometry import scaling_error
from betajax.conjugate.arguments import (
    as_alpha,
    as_counts,
    as_given,
    as_share,
    match_shapes,
    require,
    with_classes,
)
from betajax.data.arguments import as_floats, check_count
from betajax.data.by_row import draw_blocks, draw_rows
from betajax.families import Dirichlet
from betajax.families.core.layouts import against_the_rest
from betajax.mixture import Mixture
from betajax.mixture.prediction import mixture_in
from betajax.runtime.arrays import normalise, totals
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree
from betajax.special.arguments import Numbers, common_dtype
from betajax.special.elementwise import same_rank
from betajax.special.gamma import HALF_LOG_TWO_PI, log_ways, stirling_remainder
from betajax.special.inverse import quantile
from betajax.special.precision import Place, Precise, log_share, split


def multinomial_log_prob(
    p: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the log-probability of the counts given the probabilities, with its coefficient.

    Parameters
    ----------
    p : array_like, shape (..., k)
        The probabilities, which sum to 1.
    counts, successes, trials
        As for `update`, but whole numbers.

    Returns
    -------
    Array, shape (...)
    """
    p = with_classes("p", as_given(p))
    p = require(p, (p >= 0) & (p <= 1), "p must lie in [0, 1]")
    total = p.sum(axis=-1, keepdims=True)
    # The tolerance is float32's in any dtype, since probabilities are often computed or stored in
    # it.
    p = require(p, abs(total - 1) <= scaling_error(np.float32), "p must sum to 1", shown=total)
    dtype = common_dtype(p)
    counts = as_counts(counts, successes, trials, dtype, whole=True)
    match_shapes("p", p.shape, counts.shape)
    return _multinomial_log_prob(split(p, dtype), counts)


def mle(
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the maximum-likelihood probabilities, nᵢ/n. An unseen class gets 0.

    Parameters
    ----------
    counts, successes, trials
        As for `update`, with a positive total.

    Returns
    -------
    Array, shape (..., k)
    """
    counts = as_counts(counts, successes, trials)
    total = totals(counts)[..., None]
    return _normalise(require(counts, total > 0, "mle needs a positive total count", shown=total))


def jeffreys(k: int) -> Array:
    """Return the Jeffreys prior for `k` classes: a shape of ½ for each, (k,)."""
    return jnp.asarray(as_floats(np.full(check_count("k", k, 2), 0.5)))


def update(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the shapes of the Dirichlet posterior, α + n.

    Parameters
    ----------
    alpha : array_like, shape (..., k) or ()
        The positive shapes of the prior. A number stands for every class.
    counts : array_like, shape (..., k)
        How often each class was seen. Fractions are allowed, for discounted or weighted data.
    successes, trials : array_like, shape (...)
        Instead of `counts`, for two classes: they stand for (successes, trials − successes).

    Returns
    -------
    Array, shape (..., k)
    """
    return _add(*_prior_and_counts(alpha, counts, successes, trials))


def posterior_mean(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return (αᵢ + nᵢ)/Σ(α + n), (..., k), which is positive even for an unseen class.

    The arguments are those of `update`.
    """
    return _normalise(update(alpha, counts, successes=successes, trials=trials))


def posterior_mode(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the most probable probabilities, (..., k), in proportion to αᵢ + nᵢ − 1.

    A class with αᵢ + nᵢ ≤ 1 gets 0, where its density is highest. If that holds for every class
    the density has no peak, and the result is NaN. The arguments are those of `update`.
    """
    return _mode(update(alpha, counts, successes=successes, trials=trials))


def posterior_covariance(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the probabilities' covariance matrix, (..., k, k), for the arguments of `update`."""
    return _covariance(update(alpha, counts, successes=successes, trials=trials))


def credible_interval(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    level: float = 0.95,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> tuple[Array, Array]:
    """Return each probability's equal-tailed posterior interval.

    Parameters
    ----------
    alpha, counts, successes, trials
        As for `update`.
    level : float, default 0.95
        The posterior probability of each interval.

    Returns
    -------
    low, high : Array, shape (..., k)
    """
    shapes = update(alpha, counts, successes=successes, trials=trials)
    return _interval(shapes, as_share("level", level, shapes.dtype)[1])


def sample_posterior(
    key: Array,
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    n: int,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Draw probabilities from the posterior. The draws are differentiable in `alpha`.

    Parameters
    ----------
    key : PRNG key
    alpha, counts, successes, trials
        As for `update`.
    n : int
        The number of draws. Static under `jit`.

    Returns
    -------
    Array, shape (n, ..., k)
    """
    shapes = update(alpha, counts, successes=successes, trials=trials)
    return draw_rows(_draw, key, check_count("n", n, 0), shapes)


def log_evidence(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the log-probability of the counts, (...), with the probabilities integrated out.

    It includes the multinomial coefficient. The arguments are those of `update`, but the counts
    are whole numbers.
    """
    return log_marginal(*_prior_and_counts(alpha, counts, successes, trials, whole=True))


def _prior_and_counts(
    alpha: Any, counts: Any, successes: Any, trials: Any, whole: bool = False
) -> tuple[AnyArray, AnyArray]:
    if isinstance(mixture_in(alpha), Mixture):
        raise TypeError("For a Mixture prior, use update_mixture or log_predictive.")
    alpha = as_alpha(alpha)
    counts = as_counts(counts, successes, trials, alpha.dtype, whole)
    match_shapes("alpha", alpha.shape or counts.shape, counts.shape)
    return alpha, counts


_normalise = program(normalise)


@program
def _add(alpha: Array, counts: Array) -> Array:
    return jnp.add(*same_rank(alpha, counts))


@program
def _mode(shapes: Array) -> Array:
    return normalise(jnp.maximum(shapes - 1, 0))


@program
def _covariance(shapes: Array) -> Array:
    k = shapes.shape[-1]
    return Dirichlet().covariances(shapes.reshape(-1, k)).reshape(*shapes.shape, k)


@program
def _interval(shapes: Array, outside: Array) -> tuple[Array, Array]:
    pairs = against_the_rest(shapes)
    probabilities = jnp.stack([outside / 2, 1 - outside / 2])
    ends = quantile(pairs[..., :1], pairs[..., 1:], Place(probabilities, probabilities[::-1]))
    return ends[..., 0], ends[..., 1]


@program
def _draw(key: Array, shapes: Array, blocks: PyTree) -> Array:
    def draw(key: Array, size: int, _: None) -> Array:
        return Dirichlet().sample(key, jnp.broadcast_to(shapes, (size, *shapes.shape)), None)

    return draw_blocks(draw, key, blocks)


@program
def log_marginal(alpha: Array, counts: Array) -> Array:
    """Return the log-probability of the counts under a Dirichlet prior."""
    alpha = jnp.broadcast_to(alpha, (*alpha.shape[:-1], counts.shape[-1]))
    alpha, counts = _reverse_axes(alpha, counts)
    over_classes = _class_sum(log_ways(alpha, counts))
    return (over_classes - log_ways(alpha.sum(axis=0), _class_sum(counts))).T


def _reverse_axes(*arrays: Array) -> list[Array]:
    """Put the classes first and the batch last: along a short last axis XLA does not vectorise."""
    return jax.lax.optimization_barrier([array.T for array in same_rank(*arrays)])


def _class_sum(terms: Array) -> Array:
    # Nor does it vectorise terms that it computes inside a sum.
    return jax.lax.optimization_barrier(terms).sum(axis=0)


def _stirling_excess(n: Array) -> Array:
    """Return log n! − (n·log n − n), which is 0 at n = 0."""
    safe = jnp.where(n == 0, 1, n)
    return jnp.where(n == 0, 0, HALF_LOG_TWO_PI + jnp.log(safe) / 2 + stirling_remainder(safe))


@program
def _multinomial_log_prob(p: Precise, counts: Array) -> Array:
    """Use Loader's saddle-point form, in which the terms of size N·log N cancel on paper."""
    shares, log_p, counts = _reverse_axes(p.head, log_share(p.head, p.depth), counts)
    total, seen = _class_sum(counts), counts != 0
    expected = total[None] * shares
    surplus = counts - expected
    close = abs(surplus) < expected / 2
    log_ratio = jnp.where(
        close,
        jnp.log1p(jnp.where(close, surplus, 0) / jnp.where(close, expected, 1)),
        jnp.log(jnp.where(seen, counts, 1) / jnp.maximum(total, 1)[None])
        - jnp.where(seen, log_p, 0),
    )
    losses = counts * log_ratio - surplus + _stirling_excess(counts)
    # That form takes Σp for 1. This zero gives back the derivative of Σp.
    slack = total * (shares - jax.lax.stop_gradient(shares)).sum(axis=0)
    return (_stirling_excess(total) - _class_sum(losses) + slack).T
