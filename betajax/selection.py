"""A sweep over the number of components."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.blocks import SINGLE_BLOCK
from betajax.chunks import Chunks
from betajax.double_precision import in_double_if, needs_double
from betajax.families import Beta
from betajax.families.base import Family, Prior
from betajax.fitting.climb import Callback
from betajax.fitting.engine import carry_out, reach_optimum
from betajax.fitting.job import Job, plan
from betajax.fitting.problem import prepare
from betajax.fitting.result import FitResult, Status, conclude
from betajax.mixture import assemble
from betajax.options import as_prior, check_count, check_key, check_size
from betajax.scoring import LAPLACE_PRIOR, Criteria, score_fit
from betajax.tracing import is_traced, to_host
from betajax.validation import Checked
from betajax.weighting import are_frequencies

_CRITERIA = (*Criteria._fields, "cv")
_FOLDS = 5
_ROUGH_TOL = 0.3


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
    cv : ndarray or None
        With that criterion, each candidate's negative held-out log-likelihood, over five folds.
    """

    best: FitResult
    n_components: int
    candidates: tuple[int, ...]
    fits: tuple[FitResult, ...]
    criteria: Criteria
    cv: np.ndarray | None = None


class _Candidate(NamedTuple):
    rank: tuple[float, int]
    fit: FitResult
    criteria: Criteria
    value: float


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

    On more than 4,096 rows, once a candidate has lost to a smaller one, those larger still get a
    short search and a tolerance of 0.3 nats. One that wins even so is fitted again in full.

    Parameters
    ----------
    key : PRNG key
    x : array_like, shape (N, d) or (N,)
    candidates : iterable of int
        The numbers of components to try, such as ``range(1, 9)``.
    family : Family, default ``Beta()``
    criterion : {"mml", "bic", "aic", "icl", "laplace", "cv"}, default "mml"
        "cv" is the held-out likelihood over five random folds, at six times the cost. With
        "laplace", `shape_prior` defaults to (0.1, 0.1) for the fits too, in a family with shapes.
    patience : int, optional
        Stop once this many candidates in a row have failed to improve the criterion.
    callback, **options
        As for `fit`, except those that name components: `init`, `fixed`, `labels` and `row_prior`.

    Returns
    -------
    Selection
    """
    check_key(key)
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {_CRITERIA}; got {criterion!r}.")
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
    options["shape_prior"] = fitting_shape_prior(family, criterion, options.get("shape_prior"))
    if {"init", "fixed", "labels", "row_prior", "n_columns"} & options.keys():
        raise TypeError("init, fixed, labels and row_prior need one number of components; use fit.")
    bounds = getattr(options.get("cells"), "bounds", options.get("bounds"))
    return in_double_if(
        needs_double(x, bounds),
        lambda: _sweep(key, x, sizes, family, criterion, patience, callback, options),
    )


def fitting_shape_prior(family: Family, criterion: str, shape_prior: Any) -> Any:
    """Return the prior under which `select` fits. Laplace's criterion needs a posterior mode."""
    needs_one = shape_prior is None and criterion == "laplace" and family.takes_shape_prior
    return LAPLACE_PRIOR if needs_one else shape_prior


def _sweep(
    key: Array,
    x: ArrayLike,
    sizes: tuple[int, ...],
    family: Family,
    criterion: str,
    patience: int | None,
    callback: Callback | None,
    options: dict[str, Any],
) -> Selection:
    # A sweep that may stop early pays for large shapes only if it reaches them.
    slots = [max(sizes) if patience is None else min(max(sizes), _round_up(k)) for k in sizes]
    job = plan(x, slots[0], family=family, **options)
    shape_prior = LAPLACE_PRIOR if options["shape_prior"] is None else options["shape_prior"]
    prior = as_prior(options.get("weight_concentration_prior"), shape_prior, job.data.x.dtype)

    problem = prepare(job)
    rough = job._replace(
        thorough=np.False_,
        rules=job.rules._replace(tol=np.maximum(job.rules.tol, _ROUGH_TOL)),
    )

    def assess(job: Job, size: int, n_slots: int) -> _Candidate:
        check_size(n_slots, job.data.x)
        active = np.arange(n_slots) < size
        result = conclude(
            job, *reach_optimum(key, job, problem, active, None, callback), problem.offset
        )
        scores = to_host(score_fit(result.mixture, job.data, job.encoding.traits, prior)[0])
        cv = criterion == "cv"
        value = (
            _held_out_loss(key, job, active, prior, callback) if cv else getattr(scores, criterion)
        )
        # Among degenerate fits the smallest is the least misleading.
        usable = int(result.status) != Status.DEGENERATE and np.isfinite(value)
        return _Candidate((value if usable else np.inf, size), _trim(result, size), scores, value)

    tried: list[_Candidate] = []
    best = 0
    for size, n_slots in zip(sizes, slots, strict=True):
        beaten = any(sizes[best] < other < size for other in sizes[: len(tried)])
        outsider = beaten and job.data.x.shape[0] > SINGLE_BLOCK
        candidate = assess(rough if outsider else job, size, n_slots)
        if outsider and candidate.rank < tried[best].rank:
            candidate = min(assess(job, size, n_slots), candidate, key=lambda c: c.rank)
        tried.append(candidate)
        best = min(range(len(tried)), key=lambda index: tried[index].rank)
        if patience is not None and len(tried) - 1 - best >= patience:
            break
    _, fits, scores, values = zip(*tried, strict=True)
    table, losses = Criteria(*np.array(scores).T), np.array(values) if criterion == "cv" else None
    return Selection(fits[best], sizes[best], sizes[: len(fits)], fits, table, losses)


def _held_out_loss(
    key: Array, job: Job, active: np.ndarray, prior: Prior, callback: Callback | None
) -> float:
    """Return the negative log-likelihood of each fold under a fit to the others, in total."""
    weights = np.asarray(job.data.weights)

    def part(shares: np.ndarray) -> Checked:
        return job.data._replace(
            weights=job.placement.put((weights * shares).astype(weights.dtype))
        )

    loss = 0.0
    for held_out in _draw_folds(key, weights):
        fitted = carry_out(key, job._replace(data=part(1 - held_out)), active, callback=callback)
        loss -= float(score_fit(fitted.mixture, part(held_out), job.encoding.traits, prior)[1])
    return loss


def _draw_folds(key: Array, weights: np.ndarray) -> np.ndarray:
    """Return the share of each row that each fold holds out, (folds, N).

    The copies of a repeated row are dealt out like any other rows.
    """
    # Salted, so that the folds are independent of data that was simulated from the same seed.
    generator = np.random.default_rng([0xF01D, *np.ravel(jax.random.key_data(key))])
    copies = (weights if are_frequencies(weights, "auto") else weights > 0).astype(np.int64)
    return generator.multinomial(copies, [1 / _FOLDS] * _FOLDS).T / np.maximum(copies, 1)


def _round_up(size: int) -> int:
    return max(8, 2 ** (size - 1).bit_length())


def _trim(result: FitResult, size: int) -> FitResult:
    """Drop the components that were masked."""
    mixture, stats = result.mixture, result.statistics
    assert stats is not None
    padded = to_host((mixture.weights, mixture.params, result.unsound, stats.counts, stats.sums))
    weights, params, unsound, counts, sums = jax.device_put(
        jax.tree.map(lambda leaf: leaf[:size], padded)
    )
    return result._replace(
        mixture=assemble(mixture.family, weights, params, mixture.cells),
        unsound=unsound,
        statistics=dataclasses.replace(stats, counts=counts, sums=sums),
    )
