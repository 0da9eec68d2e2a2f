"""Criteria for the number of components, and a sweep that applies them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from betajax.blocks import split_rows, sum_blocks
from betajax.cells import Traits
from betajax.chunks import Chunks
from betajax.em import posterior
from betajax.families import Beta
from betajax.families.base import Family, Prior
from betajax.fitting.climb import Callback
from betajax.fitting.engine import carry_out
from betajax.fitting.job import plan
from betajax.fitting.result import FitResult, Status
from betajax.mixture import Mixture, assemble, encoding_of, log_weights, row_weights, take_in
from betajax.tracing import PyTree, is_traced, to_host
from betajax.validation import Checked, as_prior, check_count, check_size

LAPLACE_PRIOR = (0.1, 0.1)
"""The Gamma prior on the shapes in R's DirichletMultinomial."""


class Criteria(NamedTuple):
    """Scores of a mixture on data. Lower is better.

    Attributes
    ----------
    mml : ()
        The message length of Wallace and Freeman, in nats.
    bic, aic : ()
        −2·log L + p·log N and −2·log L + 2p, for p free parameters.
    icl : ()
        `bic` plus twice the entropy of the responsibilities, so it favours separate clusters.
    laplace : ()
        Laplace's approximation to the negative log evidence, in nats. It assumes a mixture at the
        posterior mode under the same `shape_prior`.
    """

    mml: Array
    bic: Array
    aic: Array
    icl: Array
    laplace: Array


class Selection(NamedTuple):
    """What `select` returns.

    Attributes
    ----------
    best : FitResult
        The chosen fit.
    n_components : int
        Its number of components.
    candidates : tuple of int
        The numbers that were tried, in the order of the next two fields.
    fits : tuple of FitResult
    criteria : Criteria
        Each field has one entry a candidate.
    """

    best: FitResult
    n_components: int
    candidates: tuple[int, ...]
    fits: tuple[FitResult, ...]
    criteria: Criteria


def criteria(
    mixture: Mixture,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
) -> Criteria:
    """Score a mixture by message length, BIC, AIC, ICL and Laplace's approximation.

    For a rounded `Beta` column the likelihood uses each cell's probability, divided by its width.
    Components of weight zero, and constant columns, are not counted.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
    sample_weight : array_like, shape (N,), optional
        Frequencies; their sum is the N of the criteria.
    shape_prior : (float, float), optional
        The Gamma prior behind `laplace`; by default (0.1, 0.1).
    clean : bool, default False
        As for `log_prob`.

    Returns
    -------
    Criteria
    """
    mixture, data, traits = take_in(mixture, x, sample_weight, clean=clean, ties=True, pad=True)
    prior = as_prior(None, LAPLACE_PRIOR if shape_prior is None else shape_prior, data.x.dtype)
    return _criteria(mixture, data, traits, prior)


@jax.jit
def _criteria(mixture: Mixture, data: Checked, traits: Traits, prior: Prior) -> Criteria:
    family, params = mixture.family, mixture.params
    encoding = encoding_of(mixture, Traits(traits.edges, traits.gaps))
    coefficients = family.coefficients(family.natural(params, encoding.cells), encoding)
    priors = log_weights(mixture.weights)

    def visit(block: PyTree) -> PyTree:
        x, weights = block
        features, offset = family.features(x, encoding)
        joint = family.log_densities(coefficients, features) + priors[:, None]
        if traits.ties:
            joint += family.cell_correction(params, x, encoding)
        members, log_probs = posterior(joint, weights)
        entropy = jnp.where(members > 0, members * (log_probs - joint), 0).sum()
        log_likelihood = (weights * (log_probs + offset)).sum()
        return log_likelihood, entropy, weights.sum(), family.curvature(params, features, members)

    log_likelihood, entropy, n, curvature = sum_blocks(visit, split_rows(data.x, row_weights(data)))
    present = mixture.weights != 0
    k = present.sum(dtype=n.dtype)
    log_shares = jnp.where(present, priors, 0)
    n_free = k * family.n_parameters(params, encoding.cells).astype(n.dtype) + k - 1
    costs = family.parameter_costs(
        params, n * jnp.exp(log_shares), curvature, encoding.cells, prior
    )
    message, laplace = (jnp.where(present, cost, 0).sum() for cost in costs)

    message += ((k - 1) * jnp.log(n / 12) - log_shares.sum() + n_free) / 2
    message -= jax.lax.lgamma(k) + jax.lax.lgamma(k + 1)
    # The Hessian over K − 1 weights is taken as diagonal, N/wⱼ, as in R; the largest is left out.
    laplace += ((k - 1) * jnp.log(n / (2 * math.pi)) - log_shares.sum() + priors.max()) / 2
    bic = n_free * jnp.log(n) - 2 * log_likelihood
    return Criteria(
        mml=message - log_likelihood,
        bic=bic,
        aic=2 * n_free - 2 * log_likelihood,
        icl=bic + 2 * entropy,
        laplace=laplace - log_likelihood,
    )


def select(
    key: Array,
    x: ArrayLike,
    candidates: Iterable[int],
    *,
    family: Family = Beta(),  # noqa: B008
    criterion: str = "mml",
    patience: int | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Selection:
    """Fit each candidate number of components, and choose one.

    A degenerate fit, whose likelihood means nothing, is chosen only if all of them are. The sweep
    is compiled once, for the largest candidate. It does not work under `jit` or `vmap`.

    Parameters
    ----------
    key : PRNG key
    x : array_like, shape (N, d) or (N,)
    candidates : iterable of int
        The numbers of components to try, such as ``range(1, 9)``.
    family : Family, default ``Beta()``
    criterion : {"mml", "bic", "aic", "icl", "laplace"}, default "mml"
        With "laplace", `shape_prior` defaults to (0.1, 0.1) for the fits as well.
    patience : int, optional
        Stop once this many candidates in a row have failed to improve the criterion.
    callback, **options
        As for `fit`, except those that name components: `init`, `fixed`, `labels` and `row_prior`.

    Returns
    -------
    Selection
    """
    if criterion not in Criteria._fields:
        raise ValueError(f"criterion must be one of {Criteria._fields}; got {criterion!r}.")
    if not isinstance(candidates, Iterable):
        raise TypeError(f"candidates must be a sequence such as range(1, 9); got {candidates!r}.")
    sizes = tuple(check_count("Each candidate", k, 1) for k in candidates)
    if not sizes:
        raise ValueError("candidates is empty.")
    if isinstance(x, Chunks):
        raise TypeError(
            "select needs the data in memory. Choose K on a sample, then fit the chunks."
        )
    if is_traced(key, x, options):
        raise TypeError("select cannot be traced. Use fit and criteria for each candidate.")
    shape_prior = LAPLACE_PRIOR if options.get("shape_prior") is None else options["shape_prior"]
    if criterion == "laplace":
        options["shape_prior"] = shape_prior
    if {"init", "fixed", "labels", "row_prior", "n_columns"} & options.keys():
        raise TypeError("init, fixed, labels and row_prior need one number of components; use fit.")
    # A sweep that may stop early pays for large shapes only if it reaches them.
    slots = [max(sizes) if patience is None else min(max(sizes), _round_up(k)) for k in sizes]
    job = plan(x, slots[0], family=family, **options)
    prior = as_prior(None, shape_prior, job.data.x.dtype)

    fits: list[FitResult] = []
    scores, ranks = [], []
    for size, n_slots in zip(sizes, slots, strict=True):
        check_size(n_slots, job.data.x)
        result = carry_out(key, job, np.arange(n_slots) < size, callback=callback)
        scores.append(to_host(_criteria(result.mixture, job.data, job.encoding.traits, prior)))
        fits.append(_trim(result, size))
        # Among degenerate fits the smallest is the least misleading.
        sound = int(result.status) != Status.DEGENERATE
        ranks.append(
            (np.nan_to_num(getattr(scores[-1], criterion), nan=np.inf) if sound else np.inf, size)
        )
        best = ranks.index(min(ranks))
        if patience is not None and len(ranks) - 1 - best >= patience:
            break
    table = Criteria(*np.array(scores).T)
    return Selection(fits[best], sizes[best], sizes[: len(fits)], tuple(fits), table)


def _round_up(size: int) -> int:
    return max(8, 2 ** (size - 1).bit_length())


def _trim(result: FitResult, size: int) -> FitResult:
    """Drop the components that were masked."""
    mixture = result.mixture
    padded = to_host((mixture.weights, mixture.params, result.unsound))
    weights, params, unsound = jax.device_put(jax.tree.map(lambda leaf: leaf[:size], padded))
    return result._replace(
        mixture=assemble(mixture.family, weights, params, mixture.cells), unsound=unsound
    )
