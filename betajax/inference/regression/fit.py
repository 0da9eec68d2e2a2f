"""`regress`, which fits mixtures of regressions with the EM and the search of `fit`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.cells import Cells
from betajax.cells.geometry import at_edges, edge_widths
from betajax.data.arguments import as_floats, as_number, check_count, check_key
from betajax.data.batch import Covariates
from betajax.data.precision import in_double_if, needs_double
from betajax.data.validation import as_rows
from betajax.data.weights import weigh
from betajax.families import Beta, BetaBinomial, Dirichlet, Family
from betajax.families.regression.links import check_link
from betajax.fitting.criteria import LAPLACE_PRIOR, Criteria
from betajax.fitting.inputs import Inputs, validate
from betajax.fitting.options import MAX_ITER, N_INIT, FitOptions
from betajax.fitting.point_masses import score, unless_degenerate, with_masses
from betajax.fitting.refinement import mark_unrefined, mark_unscreened, refine
from betajax.fitting.solve import solve_as_given
from betajax.inference.regression import model
from betajax.inference.regression.inputs import (
    as_covariates,
    find_penalties,
    is_concrete,
    orthonormal_basis,
)
from betajax.inference.regression.model import Solution
from betajax.inference.regression.result import Regression
from betajax.runtime.tracing import AnyArray, certainly, namespace, to_host

TOL = 1e-6
"""A regression's coefficients are read to more digits than a mixture's shapes."""
MAX_COEFFICIENTS = 1_000
_MOST_PILES = 8
_PATIENCE = 2
_RESPONSES = [Beta(), BetaBinomial(), Dirichlet()]


class Design(NamedTuple):
    """What a regression has besides the options of `fit`."""

    covariates: Covariates
    link: str = "logit"
    ridge: Any = 0.0
    precision_prior: Any = None


def regress(
    key: Array,
    y: ArrayLike,
    X: ArrayLike | None,
    n_components: int = 1,
    family: Family = Beta(),  # noqa: B008
    *,
    precision: ArrayLike | None = None,
    mixing: ArrayLike | None = None,
    link: str = "logit",
    offset: ArrayLike | None = None,
    precision_offset: ArrayLike | None = None,
    ridge: float = 0.0,
    precision_prior: tuple[float, float] | None = None,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    bounds: Any = None,
    resolution: ArrayLike | None = None,
    cells: Cells | None = None,
    point_masses: bool = True,
    clean: bool = False,
    n_init: int = N_INIT,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    criteria: bool = False,
    standard_errors: bool = False,
) -> Regression:
    """Fit a regression for a proportion, or a mixture of them, by maximum likelihood.

    It works under `jit` and `vmap`, and is differentiable in the response, the designs, the offsets
    and the sample weights. No intercept is added: a design needs its own column of ones.

    Parameters
    ----------
    key : PRNG key
    y : array_like
        Proportions, (N,), for `Beta`; successes and failures, (N, 2), for `BetaBinomial`; or
        compositions, (N, d), for `Dirichlet`.
    X : array_like, shape (N, p), or None
        The design for the mean, and for any point masses. With None, only the mixing weights follow
        covariates, and `family` may be any family: that is latent class regression.
    n_components : int, default 1
    family : Family, default ``Beta()``
    precision : array_like, shape (N, q), optional
        The design for the logarithm of the precision, a + b. By default it is constant.
    mixing : array_like, shape (N, r), optional
        The design for the multinomial logit of the mixing weights. By default they are constant.
    link : {"logit", "probit", "cloglog", "loglog"}, default "logit"
    offset, precision_offset : array_like, shape (N,), optional
        Known terms of the two linear predictors. A composition's `offset` may be (N, d − 1).
    ridge : float, default 0
        The penalty is half of it times the sum of the squared coefficients of the mean, each scaled
        by its column's standard deviation. So it spares the intercept.
    precision_prior : (float, float), optional
        The mean and the standard deviation of a normal prior on the logarithm of the precision.
    sample_weight, weight_kind, bounds, resolution, cells, clean, n_init, max_iter : optional
        As for `fit`.
    point_masses : bool, default True
        Give piles probabilities that follow `X`, if that shortens the message length. A traced
        call cannot choose: it has masses on all the piles of `cells` or of a concrete `y`.
    tol : float, default 1e-6
    criteria, standard_errors : bool, default False
        Whether to work these out too.

    Returns
    -------
    Regression
        Its components are ordered by their mean at the average covariates.

    Raises
    ------
    ValueError
        If concrete data is invalid, or a design is collinear, is not finite or has more columns
        than rows. Under a trace the status is then `Status.INVALID_INPUT`.

    Examples
    --------
    >>> import jax, numpy as np, betajax as bj
    >>> X = np.c_[np.ones(6), [0, 1, 2, 3, 4, 5]]
    >>> result = bj.regress(jax.random.key(0), [0.11, 0.24, 0.32, 0.55, 0.63, 0.82], X)
    >>> np.asarray(result.coefficients.mean, float).round(1).tolist()
    [[-2.0, 0.7]]
    """
    options = FitOptions.among(locals())
    covariates = Covariates(X, precision, mixing, offset, precision_offset)
    design, k = (
        Design(covariates, link, ridge, precision_prior),
        check_count("n_components", n_components, 1),
    )
    check_key(key)

    def compute() -> Regression:
        solution = Regressor(y, k, design, options, key).solve(key, k, k)
        return dataclasses.replace(
            model.conclude(solution),
            criteria=score_solution(solution) if criteria else None,
            standard_errors=model.standard_errors(solution) if standard_errors else None,
        )

    return in_double_if(needs_double(y, options.data_bounds, key, design, vars(options)), compute)


class Regressor:
    """A checked response with its designs, ready to be fitted with any number of components."""

    def __init__(
        self, y: Any, n_components: int, design: Design, options: FitOptions, key: Any = None
    ) -> None:
        family, self.link = options.fitted_family, design.link
        y = as_rows(family.encoder, y)
        weights, _, repeats = weigh(options.sample_weight, y, options.weight_kind)
        counted = None if weights is None else weights > 0
        # On the host, a covariate such as a year keeps its digits until it has been centred.
        dtype = np.float64 if is_concrete(weights, design) else y.dtype
        given = as_covariates(design.covariates, y.shape[0], dtype, counted)
        if given.mean is not None:
            _check_response(family, y, design.link, given)
        _check_size(y, n_components, given, repeats)
        weights = np.ones(y.shape[0], dtype) if weights is None else weights.astype(dtype)
        shares = weights / weights.sum()
        names = "mean", "precision", "mixing"
        bases = Covariates(
            *(
                None if x is None else orthonormal_basis(name, x, shares)
                for name, x in zip(names, given, strict=False)
            )
        )
        turned = (x if basis is None else x @ basis for x, basis in zip(given, bases, strict=True))
        self.bases, covariates = _cast((bases, Covariates(*turned)), y.dtype)
        # As in a sweep, a pile is considered whatever the number of components is.
        inputs = validate(
            y,
            n_components,
            options,
            (key, design[0], design[2:]),
            sweep=True,
            covariates=covariates,
        )
        prior = inputs.constraints.prior
        if given.mean is not None:
            ridge = as_number(
                design.ridge, y.dtype, lambda r: 0 <= r < np.inf, "ridge must be a number ≥ 0"
            )
            penalties = find_penalties(
                given, bases, shares, ridge, _as_prior(design.precision_prior, y.dtype)
            )
            prior = prior._replace(penalties=_cast(penalties, y.dtype))
        self.inputs = inputs._replace(constraints=inputs.constraints._replace(prior=prior))
        self._eager = is_concrete(key, self.inputs)
        self._chooses = self._eager and options.point_masses and not options.clean

    def solve(self, key: Array, n_components: int, n_slots: int) -> Solution:
        """Fit so many components, in `n_slots`, with the point masses that the message prefers."""
        solution = self._with_best_piles(key, n_components, n_slots)
        solution = solution._replace(result=mark_unscreened(self.inputs, solution.result))
        # One column has its cells integrated from the start.
        if not self.inputs.encoding.flags.ties or self.inputs.batch.x.shape[1] == 1:
            return solution
        average = model.average_mixture(solution)
        if not self._eager:
            return solution._replace(result=mark_unrefined(self.inputs, solution.result, average))
        if (finer := refine(self.inputs, average)) is None:
            return solution
        self.inputs = finer
        return self._with_best_piles(key, n_components, n_slots)

    def _with_best_piles(self, key: Array, n_components: int, n_slots: int) -> Solution:
        constraints = self.inputs.constraints._replace(active=np.arange(n_slots) < n_components)
        solutions = []
        for piles in (
            _sets_of_piles(self.inputs) if self._chooses else [self.inputs.encoding.cells.piles]
        ):
            inputs = with_masses(self.inputs._replace(constraints=constraints), piles)
            inputs = model.with_covariates(inputs, self.link)
            solutions.append(Solution(inputs, solve_as_given(key, inputs), self.bases))
        if len(solutions) == 1:
            return solutions[0]
        return min(solutions, key=lambda each: _unless_degenerate(score_solution(each).mml, each))

    def select(self, key: Array, most: int, criterion: str) -> tuple[Solution, int]:
        """Return the fit that the criterion prefers, and its number of components."""
        tried: list[tuple[float, int, Solution]] = []
        inputs = self.inputs
        for k in range(1, most + 1):
            solution = self.solve(key, k, min(most, 4 * -(-k // 4)))
            if self.inputs is not inputs:  # All the fits must have one likelihood.
                return self.select(key, most, criterion)
            value = getattr(score_solution(solution), criterion)
            tried.append((float(_unless_degenerate(value, solution)), k, solution))
            if k - min(tried)[1] >= _PATIENCE:
                break
        _, k, solution = min(tried)
        return solution, k


def _cast[T](tree: T, dtype: Any) -> T:
    return jax.tree.map(lambda leaf: as_floats(leaf, dtype), tree)


def _unless_degenerate(criterion: AnyArray, solution: Solution) -> AnyArray:
    status = model.conclude(solution).status
    return unless_degenerate(criterion, solution.result._replace(status=status))


def score_solution(solution: Solution) -> Criteria:
    """Return the criteria of a fit."""
    prior = solution.inputs.constraints.prior
    shape, rate = np.array(LAPLACE_PRIOR, solution.inputs.unit.dtype)
    return score(solution.inputs, solution.result, prior._replace(shape=shape, rate=rate))[0]


def _sets_of_piles(inputs: Inputs) -> Iterator[np.ndarray | None]:
    """Yield no piles, those that were found, and for a proportion those at its bounds alone.

    A bound counts even if one Beta for all the rows explains it, since a regression may not.
    """
    yield None
    (cells, flags), batch = to_host(inputs.encoding), to_host(inputs.batch)
    if batch.covariates.mean is None or batch.x.shape[1:] != (1,):
        if cells.piles is not None:
            yield cells.piles
        return
    found = np.zeros((0, 2)) if cells.piles is None else cells.piles[0]
    inner = found[(found[:, 1] > 0) & (found[:, 0] % 1 > 0)][: _MOST_PILES - 2]
    held = [flags.edges and (side[0] @ batch.weights) > 2 for side in at_edges(batch.x.T, cells)]
    piles = np.zeros((1, _MOST_PILES if len(inner) else 2, 2), batch.x.dtype)
    piles[0, :2] = np.c_[[0, 1], edge_widths(cells)[0] * held]
    if any(held):
        yield piles.copy()
    if len(inner):
        piles[0, 2 : 2 + len(inner)] = inner
        yield piles


def _check_response(family: Family, y: AnyArray, link: str, given: Covariates) -> None:
    if family not in _RESPONSES:
        raise ValueError(f"A design for the mean needs one of {_RESPONSES}; got {family}.")
    if y.shape[1] > 1 and family.encoder.dimension(y.shape[1]) == y.shape[1]:
        raise ValueError(f"A regression with {family} takes one response; y has {y.shape[1]}.")
    check_link(link, y.shape[1])
    for name, offset, width in (
        ("offset", given.offset, y.shape[1] - 1),
        ("precision_offset", given.precision_offset, 1),
    ):
        if offset is not None and offset.shape[1] not in (1, width):
            raise ValueError(f"{name} has {offset.shape[1]} columns, but its predictor has fewer.")


def _check_size(y: AnyArray, n_components: int, given: Covariates, repeats: AnyArray) -> None:
    p, q, r = (0 if x is None else x.shape[1] for x in given[:3])
    if (size := n_components * (p * max(y.shape[1] - 1, 1) + q + r)) > MAX_COEFFICIENTS:
        raise ValueError(f"The model has {size:,} coefficients; the limit is {MAX_COEFFICIENTS:,}.")
    n_rows = y.shape[0] if repeats is None or namespace(repeats) is not np else repeats.sum()
    if (needed := max(n_components * (p + q), r)) > n_rows:
        raise ValueError(
            f"The model has more coefficients than rows: {needed} for {n_rows:.0f}. "
            "Use fewer covariates or components."
        )


def _as_prior(prior: Any, dtype: Any) -> AnyArray:
    if prior is None:
        return None
    pair = as_floats(prior, dtype)
    if pair.shape != (2,) or certainly(lambda pair: ~np.isfinite(pair) | (pair[1] <= 0), pair):
        raise ValueError(f"precision_prior must be a mean and a positive deviation; got {prior!r}.")
    return pair
