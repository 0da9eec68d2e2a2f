"""Inference under a prior that is a mixture of Dirichlet or Beta distributions."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import plain_cells
from betajax.conjugate.arguments import as_alpha, as_counts, as_share, match_shapes
from betajax.conjugate.dirichlet import log_marginal
from betajax.families.core.shapes import MIN_SHAPE
from betajax.families.counts import predictive_family
from betajax.mixture import Mixture, assemble
from betajax.mixture.prediction import mixture_in
from betajax.mixture.scorer import log_weights
from betajax.runtime.arrays import normalise
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, certainly, may_hold
from betajax.special.arguments import Numbers, common_dtype
from betajax.special.elementwise import same_rank

_MOST_ABSENT = 12
_SPIKE = 1e9
"""The concentration of a component that stands for a point mass."""

type Model = Any
"""A `Mixture`, or a `FitResult`, a `Selection` or a fitted estimator that holds one."""


def update_mixture(
    mixture: Model,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Mixture:
    """Return the posterior of a mixture prior.

    Each component is updated, and its weight is multiplied by its evidence.

    Parameters
    ----------
    mixture : Mixture, FitResult, Selection or fitted estimator
        A `Dirichlet` or one-column `Beta` mixture, or a batch of them, with bounds (0, 1) or
        (0, 100). A mixture of counts stands for that of the probabilities behind them.
    counts, successes, trials
        As for `update`.

    Returns
    -------
    Mixture
        With the components in the same order, and the leading axes of the prior and the counts.
        Each place in the prior's `masses` becomes one more, very narrow, component at the end.
        For `Dirichlet`, each component becomes one for each pattern of absent parts.
    """
    mixture = as_prior(mixture)
    return _update_mixture(mixture, _counts_for(mixture, counts, successes, trials))


def log_predictive(
    mixture: Model,
    counts: Numbers | None = None,
    *,
    successes: Numbers | None = None,
    trials: Numbers | None = None,
) -> Array:
    """Return the log-probability of the counts, (...), under a mixture prior: its evidence.

    The arguments are those of `update_mixture`, but the counts are whole numbers.
    """
    mixture = as_prior(mixture)
    return _log_predictive(mixture, _counts_for(mixture, counts, successes, trials, whole=True))


def predictive(mixture: Model) -> Mixture:
    """Return the distribution of future counts, for `cdf`, `ppf`, `sample` and the rest.

    Parameters
    ----------
    mixture : Mixture, FitResult, Selection or fitted estimator
        A prior or a posterior, as for `update_mixture`.

    Returns
    -------
    Mixture
        Of `BetaBinomial` or `DirichletMultinomial`, with the same weights and shapes.
    """
    mixture = as_prior(mixture)
    counted = predictive_family(mixture.family, mixture.params, mixture.weights.ndim - 1)
    cells = plain_cells(mixture.cells.step.shape, mixture.params.dtype)
    return assemble(counted, mixture.weights, mixture.params, cells)


def add_vague_component(mixture: Model, *, weight: float = 0.2, alpha: Numbers = 1) -> Mixture:
    """Make a prior robust: give it a wide component that takes over if the data contradict it.

    Parameters
    ----------
    mixture : Mixture, FitResult, Selection or fitted estimator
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
    mixture = as_prior(mixture)
    shape, dtype = _counts_shape(mixture), common_dtype(mixture.params)
    alpha = as_alpha(alpha, dtype)
    match_shapes("alpha", alpha.shape or shape, shape, other="the mixture")
    return _add_component(mixture, *as_share("weight", weight, dtype), alpha)


def as_prior(model: Model) -> Mixture:
    """Return the model's mixture, or raise unless it is a conjugate prior."""
    mixture = mixture_in(model)
    if not isinstance(mixture, Mixture):
        raise TypeError(
            f"Expected a Mixture, FitResult, Selection or fitted estimator; got {type(model)}."
        )
    family, params = mixture.family.latent(mixture.params)
    mixture = assemble(family, mixture.weights, params, mixture.cells, mixture.masses)
    predictive_family(family, params, mixture.weights.ndim - 1)
    bounds = mixture.cells.bounds
    if certainly(lambda ends: (ends[..., 0] != 0) | ~np.isin(ends[..., 1], [1, 100]), bounds):
        raise ValueError(
            "A conjugate prior describes probabilities, so its bounds must be (0, 1) or (0, 100); "
            f"got {np.asarray(bounds).tolist()}."
        )
    if mixture.masses is None:
        return mixture
    if mixture.n_columns == 1:
        return _masses_as_components(mixture)
    piled = [j for j in range(mixture.n_columns) if may_hold(mixture.cells.has_pile[..., j, :])]
    if len(piled) > _MOST_ABSENT:
        raise ValueError(
            f"A conjugate prior can have point masses in at most {_MOST_ABSENT} parts; got "
            f"{len(piled)}. Fit it with point_masses=False."
        )
    absent = np.zeros((2 ** len(piled), mixture.n_columns), bool)
    absent[:, piled] = list(itertools.product([False, True], repeat=len(piled)))
    return _patterns_as_components(mixture, absent[~absent.all(axis=1)])


@program
def _patterns_as_components(mixture: Mixture, absent: Array) -> Mixture:
    """Return compositions with a component for each of their own and each row of `absent`."""
    masses, batch = mixture.masses[..., None, :, 0], mixture.weights.shape[:-1]
    absent = jax.lax.broadcast_to_rank(absent, masses.ndim)
    shares = normalise(jnp.where(absent, masses, 1 - masses).prod(axis=-1))
    weights = (mixture.weights[..., None] * shares).reshape(*batch, -1)
    return _rebuild(mixture, weights, jnp.where(absent, MIN_SHAPE, mixture.params[..., None, :]))


@program
def _masses_as_components(mixture: Mixture) -> Mixture:
    """Return a one-column mixture with a very narrow component after its own for each pile."""
    weights, masses = mixture.weights, mixture.masses[..., 0, :]
    piled = (weights[..., None] * masses).sum(axis=-2)
    weights = jnp.concatenate([weights * (1 - masses.sum(axis=-1)).clip(0), piled], axis=-1)
    values = mixture.cells.piles[..., 0, :, :1].astype(mixture.params.dtype)
    spikes = jnp.maximum(_SPIKE * jnp.concatenate([values, 1 - values], axis=-1), MIN_SHAPE)
    return _rebuild(mixture, weights, jnp.concatenate([shapes_of(mixture), spikes], axis=-2))


def _counts_shape(mixture: Mixture) -> tuple[int, ...]:
    """Return the shape of the counts that a prior describes, (..., k)."""
    return (*mixture.weights.shape[:-1], mixture.params.shape[-1])


def _counts_for(
    mixture: Mixture, counts: Any, successes: Any, trials: Any, whole: bool = False
) -> AnyArray:
    counts = as_counts(counts, successes, trials, common_dtype(mixture.params), whole)
    match_shapes("the mixture", _counts_shape(mixture), counts.shape)
    return counts


def shapes_of(mixture: Mixture) -> Array:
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
    shapes = shapes_of(mixture)
    evidence = log_marginal(shapes, counts[..., None, :])
    return jnp.add(*same_rank(log_weights(mixture.weights.astype(shapes.dtype)), evidence))


@program
def _update_mixture(mixture: Mixture, counts: Array) -> Mixture:
    weights = jax.nn.softmax(_log_joint(mixture, counts))
    return _rebuild(mixture, weights, jnp.add(*same_rank(shapes_of(mixture), counts[..., None, :])))


@program
def _log_predictive(mixture: Mixture, counts: Array) -> Array:
    return jax.nn.logsumexp(_log_joint(mixture, counts), axis=-1)


@program
def _add_component(mixture: Mixture, weight: Array, rest: Array, alpha: Array) -> Mixture:
    shapes = shapes_of(mixture)
    is_new = np.arange(mixture.n_components + 1) == mixture.n_components
    padding = [(0, 0)] * (shapes.ndim - 2) + [(0, 1), (0, 0)]
    dtype = common_dtype(mixture.weights, shapes)
    weight, others = weight.astype(dtype), normalise(mixture.weights.astype(dtype))
    weights = jnp.where(is_new, weight, jnp.pad(others * rest.astype(dtype), padding[:-1]))
    vague = jnp.atleast_1d(alpha)[..., None, :]
    shapes = jnp.where(is_new[:, None], vague, jnp.pad(shapes, padding))
    return _rebuild(mixture, jnp.broadcast_to(weights, shapes.shape[:-1]), shapes)
