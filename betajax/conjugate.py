"""Bayesian inference for the chances of k classes, under a Dirichlet prior or a mixture of them.

Classes lie on the last axis, and leading axes broadcast. For two classes, `successes=` and
`trials=` may replace `counts`. Results have the dtype of the prior. Invalid concrete input raises
`ValueError`; under a trace it gives NaN for that member of the batch.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from betajax import marginals
from betajax.blocks import draw_rows
from betajax.cells import plain_cells, scaling_error
from betajax.families import Beta, BetaBinomial, Dirichlet, DirichletMultinomial, Family
from betajax.families.counts import Table, Terms
from betajax.families.grouped import against_the_rest
from betajax.mixture import Mixture, assemble, log_weights
from betajax.simplex import normalise
from betajax.special import betaincinv
from betajax.special.arguments import Numbers
from betajax.special.gamma import log_rising
from betajax.tracing import AnyArray, is_traced, namespace
from betajax.validation import as_floats, check_count

COUNT_FAMILIES: dict[Family, Family] = {Beta(): BetaBinomial(), Dirichlet(): DirichletMultinomial()}
"""The conjugate priors, and the family of the counts that each predicts."""

__all__ = [
    "add_vague_component",
    "credible_interval",
    "effective_sample_size",
    "jeffreys",
    "log_evidence",
    "log_predictive",
    "mle",
    "multinomial_log_prob",
    "posterior_covariance",
    "posterior_mean",
    "posterior_mode",
    "predictive",
    "sample_posterior",
    "update",
    "update_mixture",
]


def multinomial_log_prob(
    p: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the log-probability of the counts given the chances, with its coefficient.

    Parameters
    ----------
    p : array_like, shape (..., k)
        The chances, which sum to 1.
    counts, successes, trials
        As for `update`, but whole numbers.

    Returns
    -------
    Array, shape (...)
    """
    p = _with_classes("p", as_floats(p))
    p = _require(p, (p >= 0) & (p <= 1), "p must lie in [0, 1]")
    total = p.sum(axis=-1, keepdims=True)
    # The tolerance is float32's in any dtype, since chances are often computed or stored in it.
    p = _require(p, abs(total - 1) <= scaling_error(np.float32), "p must sum to 1", shown=total)
    counts = _as_counts(counts, successes, trials, p.dtype, whole=True)
    _match("p", p.shape, counts.shape)
    return _multinomial_log_prob(p, counts)


def mle(
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the maximum-likelihood chances, nᵢ/n. An unseen class gets 0.

    Parameters
    ----------
    counts, successes, trials
        As for `update`, with a positive total.

    Returns
    -------
    Array, shape (..., k)
    """
    counts = _as_counts(counts, successes, trials)
    total = counts.sum(axis=-1, keepdims=True)
    return _normalise(_require(counts, total > 0, "mle needs a positive total count", shown=total))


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
    """Return the most probable chances, (..., k), in proportion to αᵢ + nᵢ − 1.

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
    """Return the covariance matrix of the chances, (..., k, k), for the arguments of `update`."""
    return _covariance(update(alpha, counts, successes=successes, trials=trials))


def credible_interval(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    level: float = 0.95,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> tuple[Array, Array]:
    """Return each chance's equal-tailed posterior interval.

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
    return _interval(shapes, _as_share("level", level, shapes.dtype))


def sample_posterior(
    key: Array,
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    n: int,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Draw chances from the posterior. The draws are differentiable in `alpha`.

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
    return _draw(key, shapes, check_count("n", n, 0))


def log_evidence(
    alpha: Numbers,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the log-probability of the counts, (...), with the chances integrated out.

    It includes the multinomial coefficient. The arguments are those of `update`, but the counts
    are whole numbers.
    """
    return _log_evidence(*_prior_and_counts(alpha, counts, successes, trials, whole=True))


def update_mixture(
    mixture: Mixture,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Mixture:
    """Return the posterior of a mixture prior.

    Each component is updated, and its weight is multiplied by its evidence.

    Parameters
    ----------
    mixture : Mixture
        A `Dirichlet` or one-column `Beta` mixture, or a batch of them, with bounds (0, 1) or
        (0, 100).
    counts, successes, trials
        As for `update`.

    Returns
    -------
    Mixture
        With the components in the same order, and the leading axes of the prior and the counts.
    """
    return _update_mixture(mixture, _counts_for(mixture, counts, successes, trials))


def log_predictive(
    mixture: Mixture,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the log-probability of the counts, (...), under a mixture prior: its evidence.

    The arguments are those of `update_mixture`, but the counts are whole numbers.
    """
    return _log_predictive(mixture, _counts_for(mixture, counts, successes, trials, whole=True))


def predictive(mixture: Mixture) -> Mixture:
    """Return the distribution of future counts, for `cdf`, `ppf`, `sample` and the rest.

    Parameters
    ----------
    mixture : Mixture
        A prior or a posterior, as for `update_mixture`.

    Returns
    -------
    Mixture
        Of `BetaBinomial` or `DirichletMultinomial`, with the same weights and shapes.
    """
    _check_conjugate(mixture)
    cells = plain_cells(mixture.cells.step.shape, mixture.params.dtype)
    return assemble(COUNT_FAMILIES[mixture.family], mixture.weights, mixture.params, cells)


def effective_sample_size(mixture: Mixture) -> Array:
    """Return the number of observations that a mixture prior is worth, by matching moments.

    It is Σα of the single Dirichlet with the same mean m and the same total variance:
    Σ mᵢ(1 − mᵢ)/Σ Var pᵢ − 1.

    Parameters
    ----------
    mixture : Mixture
        As for `update_mixture`.

    Returns
    -------
    Array, shape (...)
    """
    _check_conjugate(mixture)
    return _effective_sample_size(mixture)


def add_vague_component(mixture: Mixture, *, weight: float = 0.2, alpha: Numbers = 1) -> Mixture:
    """Make a prior robust: give it a wide component that takes over if the data contradict it.

    Parameters
    ----------
    mixture : Mixture
        As for `update_mixture`.
    weight : float, default 0.2
        The new component's weight. The others shrink in proportion.
    alpha : array_like, shape (..., k) or (), default 1
        Its shapes. The default is the uniform distribution.

    Returns
    -------
    Mixture
        With the new component last.
    """
    shape, dtype = _check_conjugate(mixture), mixture.params.dtype
    alpha = _as_alpha(alpha, dtype)
    _match("alpha", alpha.shape or shape, shape, other="the mixture")
    return _add_component(mixture, _as_share("weight", weight, dtype), alpha)


def _require(values: AnyArray, sound: AnyArray, demand: str, shown: AnyArray = None) -> AnyArray:
    """Raise unless `sound` holds everywhere. Under a trace, put NaN in the members that fail."""
    if is_traced(sound):
        return jnp.where(sound.all(axis=-1, keepdims=True) if sound.ndim else sound, values, np.nan)
    if not sound.all():
        place = tuple(np.argwhere(~sound)[0].tolist())
        value = (values if shown is None else shown)[place]
        index = place if shown is None else place[:-1]
        raise ValueError(f"{demand}; got {value:g}{f' at index {list(index)}' if index else ''}.")
    return values


def _with_classes(name: str, values: AnyArray) -> AnyArray:
    if values.ndim == 0 or values.shape[-1] < 2:
        raise ValueError(
            f"{name} needs at least 2 classes on its last axis; got shape {values.shape}."
        )
    return values


def _match(name: str, shape: tuple[int, ...], to: tuple[int, ...], other: str = "counts") -> None:
    if shape[-1] != to[-1]:
        raise ValueError(f"{name} has {shape[-1]} classes, but {other} has {to[-1]}.")
    if any(m != n and 1 not in (m, n) for m, n in zip(shape[::-1], to[::-1], strict=False)):
        raise ValueError(
            f"The leading axes of {name}, {shape[:-1]}, and {other}, {to[:-1]}, do not broadcast."
        )


def _as_counts(
    counts: Any, successes: Any, trials: Any, dtype: Any = None, whole: bool = False
) -> AnyArray:
    if (counts is None) == (successes is None) or (successes is None) != (trials is None):
        raise TypeError("Give either counts, or both successes= and trials=.")
    name = "counts"
    if counts is None:
        successes = as_floats(successes, dtype)
        trials = as_floats(trials, successes.dtype)
        xp, name = namespace(successes, trials), "successes and trials − successes"
        _match("successes", (*successes.shape, 2), (*trials.shape, 2), other="trials")
        with np.errstate(invalid="ignore"):
            counts = xp.stack(xp.broadcast_arrays(successes, trials - successes), axis=-1)
    counts = _with_classes(name, as_floats(counts, dtype))
    counts = _require(counts, (counts >= 0) & (counts < np.inf), f"{name} must be finite and ≥ 0")
    if whole:
        counts = _require(counts, counts == counts.round(), f"{name} must be whole numbers")
    return counts


def _as_alpha(alpha: Any, dtype: Any = None) -> AnyArray:
    alpha = as_floats(alpha, dtype)
    return _require(alpha, (alpha > 0) & (alpha < np.inf), "alpha must be positive and finite")


def _as_share(name: str, value: Any, dtype: Any) -> AnyArray:
    share = as_floats(value, dtype)
    if share.ndim:
        raise ValueError(f"{name} must be one number; got shape {share.shape}.")
    return _require(share, (share >= 0) & (share <= 1), f"{name} must lie in [0, 1]")


def _prior_and_counts(
    alpha: Any, counts: Any, successes: Any, trials: Any, whole: bool = False
) -> tuple[AnyArray, AnyArray]:
    if isinstance(alpha, Mixture):
        raise TypeError("For a Mixture prior, use update_mixture or log_predictive.")
    alpha = _as_alpha(alpha)
    counts = _as_counts(counts, successes, trials, alpha.dtype, whole)
    _match("alpha", alpha.shape or counts.shape, counts.shape)
    return alpha, counts


def _check_conjugate(mixture: Any) -> tuple[int, ...]:
    """Raise unless this is a conjugate prior, and return the shape of its counts, (..., k)."""
    if not isinstance(mixture, Mixture):
        raise TypeError(f"Expected a Mixture as the prior; got {type(mixture)}.")
    rank = mixture.weights.ndim
    if mixture.family not in COUNT_FAMILIES or mixture.params.shape[rank:-1] not in [(), (1,)]:
        raise ValueError(
            "A conjugate prior is a Dirichlet or one-column Beta mixture; got "
            f"{mixture.family} with {mixture.n_columns} column(s)."
        )
    bounds = mixture.cells.bounds
    if not is_traced(bounds):
        low, high = np.moveaxis(np.asarray(bounds), -1, 0)
        if low.any() or not np.isin(high, [1, 100]).all():
            raise ValueError(
                "A conjugate prior describes chances, so its bounds must be (0, 1) or (0, 100); "
                f"got {np.asarray(bounds).tolist()}."
            )
    return (*mixture.weights.shape[:-1], mixture.params.shape[-1])


def _counts_for(
    mixture: Mixture, counts: Any, successes: Any, trials: Any, whole: bool = False
) -> AnyArray:
    shape = _check_conjugate(mixture)
    dtype = jax.dtypes.canonicalize_dtype(mixture.params.dtype)
    counts = _as_counts(counts, successes, trials, dtype, whole)
    _match("the mixture", shape, counts.shape)
    return counts


_add = jax.jit(jnp.add)
_normalise = jax.jit(normalise)


@jax.jit
def _mode(shapes: Array) -> Array:
    return normalise(jnp.maximum(shapes - 1, 0))


@jax.jit
def _covariance(shapes: Array) -> Array:
    k = shapes.shape[-1]
    return Dirichlet().covariances(shapes.reshape(-1, k)).reshape(*shapes.shape, k)


@jax.jit
def _interval(shapes: Array, level: Array) -> tuple[Array, Array]:
    pairs = against_the_rest(shapes)
    ends = betaincinv(pairs[..., :1], pairs[..., 1:], jnp.stack([1 - level, 1 + level]) / 2)
    return ends[..., 0], ends[..., 1]


@functools.partial(jax.jit, static_argnames="n")
def _draw(key: Array, shapes: Array, n: int) -> Array:
    def draw(key: Array, size: int) -> Array:
        return Dirichlet().sample(key, jnp.broadcast_to(shapes, (size, *shapes.shape)), None)

    return draw_rows(draw, key, n)


@functools.partial(jnp.vectorize, signature="(k),(),(k)->()")
def _log_marginal(alpha: Array, total: Array, counts: Array) -> Array:
    """Return the log-probability of the counts under a Dirichlet prior, if total = Σα."""
    table = Table(counts[None, :, None], counts.sum()[None, None])
    terms = Terms(alpha[None, None], total[None, None])
    return DirichletMultinomial().log_densities(terms, table)[0, 0]


def _log_coefficient(counts: Array) -> Array:
    one = jnp.ones((), counts.dtype)
    return log_rising(one, counts.sum(axis=-1)) - log_rising(one, counts).sum(axis=-1)


@jax.jit
def _multinomial_log_prob(p: Array, counts: Array) -> Array:
    # An unseen class of chance 0 must not give the gradient 0/0.
    return _log_coefficient(counts) + xlogy(counts, jnp.where(counts + p == 0, 1, p)).sum(axis=-1)


@jax.jit
def _log_evidence(alpha: Array, counts: Array) -> Array:
    alpha = alpha * jnp.ones(counts.shape[-1], alpha.dtype)
    return _log_marginal(alpha, alpha.sum(axis=-1), counts)


def _shapes(mixture: Mixture) -> Array:
    """Return the shapes as (..., K, k)."""
    return mixture.params.reshape(*mixture.weights.shape, mixture.params.shape[-1])


def _rebuild(mixture: Mixture, weights: Array, shapes: Array) -> Mixture:
    """Return a mixture of the same family and bounds, without the cells of the prior's draws."""
    params = shapes.reshape(*weights.shape, *mixture.params.shape[mixture.weights.ndim :])
    columns = (*weights.shape[:-1], mixture.n_columns)
    cells = plain_cells(columns, shapes.dtype, mixture.cells.bounds)
    return assemble(mixture.family, weights, params, cells)


def _log_joint(mixture: Mixture, counts: Array) -> Array:
    """Return the log of each weight times its evidence, (..., K)."""
    shapes = _shapes(mixture)
    evidence = _log_marginal(shapes, shapes.sum(axis=-1), counts[..., None, :])
    return log_weights(mixture.weights.astype(shapes.dtype)) + evidence


@jax.jit
def _update_mixture(mixture: Mixture, counts: Array) -> Mixture:
    weights = jax.nn.softmax(_log_joint(mixture, counts))
    return _rebuild(mixture, weights, _shapes(mixture) + counts[..., None, :])


@jax.jit
def _log_predictive(mixture: Mixture, counts: Array) -> Array:
    return jax.nn.logsumexp(_log_joint(mixture, counts), axis=-1)


@jax.jit
def _effective_sample_size(mixture: Mixture) -> Array:
    @functools.partial(jnp.vectorize, signature="(m),(m,k)->()")
    def size(weights: Array, shapes: Array) -> Array:
        prior = Mixture(Dirichlet(), weights, shapes)
        bernoulli = against_the_rest(marginals.mean(prior)).prod(axis=-1).sum()
        return (bernoulli / jnp.trace(marginals.covariance(prior)) - 1).astype(shapes.dtype)

    return size(mixture.weights, _shapes(mixture))


@jax.jit
def _add_component(mixture: Mixture, weight: Array, alpha: Array) -> Mixture:
    shapes = _shapes(mixture)
    is_new = np.arange(mixture.n_components + 1) == mixture.n_components
    padding = [(0, 0)] * (shapes.ndim - 2) + [(0, 1), (0, 0)]
    weights = jnp.pad(normalise(mixture.weights) * (1 - weight), padding[:-1]) + is_new * weight
    vague = jnp.atleast_1d(alpha)[..., None, :]
    shapes = jnp.where(is_new[:, None], vague, jnp.pad(shapes, padding))
    return _rebuild(mixture, jnp.broadcast_to(weights, shapes.shape[:-1]), shapes)
