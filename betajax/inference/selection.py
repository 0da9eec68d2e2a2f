"""A sweep over the number of components."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import check_count, check_key, check_size, refuse_traced
from betajax.data.blocks import SINGLE_BLOCK
from betajax.data.chunks import Chunks
from betajax.data.precision import in_double_if, needs_double
from betajax.data.weights import are_frequencies
from betajax.families import Beta
from betajax.families.protocols import Family, Prior, check_family
from betajax.fitting.columns.search import ColumnSearch
from betajax.fitting.criteria import Criteria, with_laplace_prior
from betajax.fitting.inputs import Inputs, validate
from betajax.fitting.options import Callback, FitOptions
from betajax.fitting.pile_evidence import Evidence
from betajax.fitting.point_masses import score, solve_rivals, unless_degenerate, with_masses
from betajax.fitting.problem import encode
from betajax.fitting.refinement import refine
from betajax.fitting.result import FitResult, publish, trim
from betajax.fitting.solve import solve, solve_best
from betajax.mixture.forms import working_form
from betajax.mixture.slots import in_slots, loose_slots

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
        Each field has one entry per candidate.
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

    On more than 4,096 rows or a few hundred costly ones, and with `select_columns`, once a
    candidate has lost to a smaller one, those larger still get a short search and a tolerance of
    0.3 nats. One that wins even so is fitted again in full.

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
    check_criterion(criterion)
    if not isinstance(candidates, Iterable):
        raise TypeError(f"candidates must be a sequence such as range(1, 9); got {candidates!r}.")
    sizes = tuple(check_count("Each candidate", k, 1) for k in candidates)
    if not sizes:
        raise ValueError("candidates is empty.")
    if isinstance(x, Chunks):
        raise TypeError(
            "select needs the data in memory. Choose K on a sample, then fit the chunks."
        )
    refuse_traced(
        "select cannot be traced. Use fit and criteria for each candidate.", key, x, options
    )
    if {"init", "fixed", "labels", "row_prior"} & options.keys():
        raise TypeError("init, fixed, labels and row_prior need one number of components; use fit.")
    options["shape_prior"] = fitting_shape_prior(family, criterion, options.get("shape_prior"))
    settings = FitOptions(family=family, callback=callback, **options)
    return in_double_if(
        needs_double(x, settings.data_bounds),
        lambda: _sweep(key, x, sizes, criterion, patience, settings),
    )


def fit_and_score(
    key: Array, x: ArrayLike, n_components: int, options: FitOptions
) -> tuple[FitResult, Criteria]:
    """Fit one number of components, and score it with the likelihood that the fit used."""
    inputs = validate(x, check_count("n_components", n_components, 1), options)
    model, result = solve_best(key, inputs, options.callback)
    prior = with_laplace_prior(options).prior(inputs.unit.dtype)
    return result, score(model, result._replace(mixture=working_form(result.mixture)), prior)[0]


def check_criterion(criterion: str) -> str:
    """Return the name of a criterion, or raise `ValueError`."""
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {_CRITERIA}; got {criterion!r}.")
    return criterion


def fitting_shape_prior(family: Family, criterion: str, shape_prior: Any) -> Any:
    """Return the prior under which `select` fits. Laplace's criterion needs a posterior mode."""
    needs_one = shape_prior is None and criterion == "laplace"
    return check_family(family).weak_shape_prior if needs_one else shape_prior


def _sweep(
    key: Array,
    x: ArrayLike,
    sizes: tuple[int, ...],
    criterion: str,
    patience: int | None,
    options: FitOptions,
) -> Selection:
    # A sweep that may stop early pays for large shapes only if it reaches them.
    slots = [max(sizes) if patience is None else min(max(sizes), loose_slots(k)) for k in sizes]
    inputs = validate(x, slots[0], options, sweep=True)
    compare = functools.partial(_compare, key, sizes, slots, criterion, patience, options)
    selection = compare(inputs)
    return compare(finer) if (finer := refine(inputs, selection.best.mixture)) else selection


def _compare(
    key: Array,
    sizes: tuple[int, ...],
    slots: list[int],
    criterion: str,
    patience: int | None,
    options: FitOptions,
    inputs: Inputs,
) -> Selection:
    """Fit the `sizes`, each in its number of `slots`, with any masses that may pay."""
    prior = with_laplace_prior(options).prior(inputs.unit.dtype)
    plain_problem = functools.cache(lambda: encode(with_masses(inputs, None)))
    plain_fits: dict[tuple[int, bool], FitResult] = {}
    columns = ColumnSearch.if_wanted(inputs)

    def solve_model(model: Inputs) -> FitResult:
        if model.encoding.cells.piles is not None:
            return solve(key, model, encode(model), options.callback, columns)
        if (name := (model.constraints.active.sum(), bool(model.thorough))) not in plain_fits:
            problem = plain_problem()._replace(constraints=model.constraints)
            plain_fits[name] = solve(key, model, problem, options.callback, columns)
        return plain_fits[name]

    def assess(model: Inputs, size: int, n_slots: int, rough: bool) -> _Candidate:
        check_size(n_slots, inputs.batch.x)
        constraints = inputs.constraints._replace(active=np.arange(n_slots) < size)
        sized = model._replace(constraints=constraints)
        if options.searched:
            sized = sized._replace(init=in_slots(options.searched[sizes.index(size)], n_slots))
        if rough:
            rule = sized.rule._replace(tol=np.maximum(sized.rule.tol, _ROUGH_TOL))
            sized = sized._replace(rule=rule, thorough=np.False_)
        return min((judge(*rival, size) for rival in solve_rivals(sized, solve_model)), key=_rank)

    def judge(sized: Inputs, result: FitResult, size: int) -> _Candidate:
        scores = score(sized, result, prior)[0]
        if criterion == "cv":
            value = _held_out_loss(key, sized, prior, options.callback)
        else:
            value = getattr(scores, criterion)
        # Among degenerate fits the smallest is the least misleading.
        rank = float(unless_degenerate(value, result)), size
        return _Candidate(rank, publish(trim(result, size)), scores, value)

    def sweep(model: Inputs, gives_up: Callable[[list[_Candidate]], bool]) -> list[_Candidate]:
        tried: list[_Candidate] = []
        best, work = 0, inputs.batch.x.shape[0] * inputs.family.pass_cost(inputs.encoding.flags)
        for size, n_slots in zip(sizes, slots, strict=True):
            beaten = any(sizes[best] < other < size for other in sizes[: len(tried)])
            rough = beaten and (work > SINGLE_BLOCK or columns is not None)
            candidate = assess(model, size, n_slots, rough)
            if rough and candidate.rank < tried[best].rank:
                candidate = min(assess(model, size, n_slots, rough=False), candidate, key=_rank)
            tried.append(candidate)
            best = _best(tried)
            if (patience is not None and len(tried) - 1 - best >= patience) or gives_up(tried):
                break
        return tried

    settled = inputs.encoding.cells.piles is None or inputs.sure_piles
    if columns is not None and jax.tree.leaves(inputs.encoding.flags):
        # Only the best fit is worth the exact likelihood of so many rounded columns.
        tried = sweep(inputs._replace(scouting=np.True_), lambda _: False)
        plain_fits.clear()
        best = _best(tried)
        tried[best] = assess(inputs, sizes[best], slots[best], rough=False)
        return _selection(tried, sizes, criterion)
    if settled or (evidence := Evidence(inputs)).has_certain_pile():
        return _selection(sweep(inputs, lambda _: False), sizes, criterion)

    # Too few components fall short wherever a cluster peaks, so the best plain fit must decide.
    def needs_masses_already(tried: list[_Candidate]) -> bool:
        grows = len(set(slots[len(tried) - 1 : len(tried) + 1])) > 1
        spent = evidence.spends_a_component(tried[_best(tried)].fit)
        return spent or (grows and _masses_may_win(evidence, tried))

    tried = sweep(with_masses(inputs, None), needs_masses_already)
    if _masses_may_win(evidence, tried):
        tried = sweep(inputs, lambda _: False)
    return _selection(tried, sizes, criterion)


def _masses_may_win(evidence: Evidence, plain: list[_Candidate]) -> bool:
    """Tell whether masses might improve the best of these fits, or let a smaller one beat it."""
    best = plain[_best(plain)]
    return evidence.leaves_room(best.fit) or any(
        evidence.most_gain(each.fit) > max(float(each.criteria.mml - best.criteria.mml), 0)
        for each in plain
        if each.fit.mixture.n_components < best.fit.mixture.n_components
    )


def _selection(tried: list[_Candidate], sizes: tuple[int, ...], criterion: str) -> Selection:
    best, (_, fits, scores, values) = _best(tried), zip(*tried, strict=True)
    table, losses = Criteria(*np.array(scores).T), np.array(values) if criterion == "cv" else None
    return Selection(fits[best], sizes[best], sizes[: len(fits)], fits, table, losses)


def _best(tried: list[_Candidate]) -> int:
    return min(range(len(tried)), key=lambda index: tried[index].rank)


def _rank(candidate: _Candidate) -> tuple[float, int]:
    return candidate.rank


def _held_out_loss(key: Array, inputs: Inputs, prior: Prior, callback: Callback | None) -> float:
    """Return the negative log-likelihood of each fold under a fit to the others, in total."""
    weights = np.asarray(inputs.batch.weights)

    def part(fractions: np.ndarray) -> Inputs:
        kept = inputs.placement.put((weights * fractions).astype(weights.dtype))
        return inputs._replace(batch=inputs.batch._replace(weights=kept), init=None)

    loss = 0.0
    for held_out in _draw_folds(key, weights):
        training = part(1 - held_out)
        result = solve(key, training, encode(training), callback, ColumnSearch.if_wanted(inputs))
        loss -= float(score(part(held_out), result, prior)[1])
    return loss


def _draw_folds(key: Array, weights: np.ndarray) -> np.ndarray:
    """Return the share of each row that each fold holds out, (folds, N).

    The copies of a repeated row are dealt out like any other rows.
    """
    # Salted, so that the folds are independent of data that was simulated from the same seed.
    generator = np.random.default_rng([0xF01D, *np.ravel(jax.random.key_data(key))])
    copies = (weights if are_frequencies(weights, "auto") else weights > 0).astype(np.int64)
    return generator.multinomial(copies, [1 / _FOLDS] * _FOLDS).T / np.maximum(copies, 1)
