"""The choice of the piles that get a point mass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import betainc, rel_entr

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import pile_cells
from betajax.cells.piles import shortfall
from betajax.em.inputs import ModelInputs, ModelOptions
from betajax.families.protocols import Prior
from betajax.fitting.criteria import Criteria, score_fit, with_laplace_prior
from betajax.fitting.inputs import Inputs
from betajax.fitting.result import FitResult, Status
from betajax.mixture import Mixture, assemble
from betajax.mixture.forms import public_form, working_form
from betajax.mixture.masses import unpiled_shares
from betajax.runtime.arrays import take
from betajax.runtime.tracing import AnyArray, namespace, to_host

_FIRST_SHARE = 0.1
"""The masses of a start that has none share this much of each column."""

type Solved = tuple[Inputs, FitResult]


def with_masses(inputs: Inputs, piles: AnyArray | None) -> Inputs:
    """Return the inputs of the model that has a point mass on each of the `piles`, if any."""
    family, flags, init = inputs.family, inputs.encoding.flags, inputs.init
    cells, inflated = inputs.encoding.cells._replace(piles=piles), family.inflated()
    if piles is None or inflated is None:
        init = None if init is None else assemble(family, init.weights, init.params, cells)
        return inputs._replace(encoding=Encoding(cells, flags), init=init)
    if init is not None:
        masses, shape = init.masses, (init.n_components, *piles.shape[:2])
        if masses is None or masses.shape != shape:
            masses = np.full(shape, _FIRST_SHARE / shape[-1], piles.dtype)
        init = working_form(assemble(family, init.weights, init.params, cells, masses))
    encoding = Encoding(cells, family.encoder.with_missing(flags))
    search_flags = inflated.encoder.search_flags(encoding)
    return inputs._replace(family=inflated, encoding=encoding, search_flags=search_flags, init=init)


def solve_rivals(inputs: Inputs, solve: Callable[[Inputs], FitResult]) -> list[Solved]:
    """Fit the model with the masses that pay for themselves, if any may, and the one without."""

    def solved(piles: AnyArray | None) -> Solved:
        model = with_masses(inputs, piles)
        return model, solve(model)

    piles = inputs.encoding.cells.piles
    if piles is None or inputs.constraints.fixed is not None:
        return [solved(piles)]
    plain = solved(None)
    if _leaves_no_room(inputs, plain[1]):
        return [plain]
    piled = solved(piles)
    paying = _paying_piles(public_form(piled[1].mixture), to_host(inputs.batch.weights).sum())
    if not paying.any():
        return [plain]
    if (paying != inputs.encoding.cells.has_pile).any():
        piled = solved(piles * paying[..., None])
    return [piled, plain]


def solve_traced(inputs: Inputs, solve: Callable[[Inputs], FitResult]) -> FitResult:
    """Choose under a trace, where the model without masses has piles of no width instead."""
    cells, flags = inputs.encoding
    if cells.piles is None or inputs.init is not None:
        return solve(inputs)

    def attempt(piles: Array) -> tuple[FitResult, Array]:
        model = inputs._replace(encoding=Encoding(cells._replace(piles=piles), flags))
        result = solve(model)
        return result, _message_length((model, result))

    results, lengths = jax.lax.map(attempt, jnp.stack([cells.piles, 0 * cells.piles]))
    return take(results, lengths.argmin())


def _price(counts: np.ndarray) -> float:
    """Return about what a mass adds to the message, in components of so many rows."""
    return float(np.log1p(counts).sum() / 2)


def _smooth_shares(mixture: Mixture, cells: Cells) -> np.ndarray:
    """Return the probability that each component's Beta gives each pile's cell, (K, d, M)."""
    shapes = np.asarray(mixture.family.marginal_shapes(mixture.params), float)
    ends = np.array(pile_cells(cells), float)[:, None]
    return np.diff(betainc(shapes[..., :1], shapes[..., 1:], ends), axis=0)[0]


def _leaves_no_room(inputs: Inputs, plain: FitResult) -> bool:
    """Tell whether a fit matches the piled columns so well that no mass could pay for itself."""
    mixture, batch, cells = to_host((plain.mixture, inputs.batch, inputs.encoding.cells))
    weights, shapes = mixture.weights, np.asarray(mixture.family.marginal_shapes(mixture.params))
    price = _price(batch.weights.sum() * np.r_[weights, 1])
    # A component that stands for a pile matches it, but may be needed for a cluster.
    spent = (_smooth_shares(mixture, cells)[weights > 0] > 0.9) & cells.has_pile
    if spent.any() or int(plain.status) == Status.DEGENERATE:
        return False
    return all(
        shortfall(batch.x[:, j], batch.weights, cells.columns([j]), weights, shapes[:, j]) < price
        for j in np.flatnonzero(cells.has_pile.any(axis=1))
    )


def _paying_piles(mixture: Mixture, n_rows: float) -> np.ndarray:
    """Tell which masses, (d, M), gain more than they cost, with all the shapes held as they are."""
    mixture = to_host(mixture)
    smooth = _smooth_shares(mixture, mixture.cells)
    rest, counts = unpiled_shares(mixture)[..., None], n_rows * mixture.weights
    shares = np.array([mixture.masses + rest * smooth, (mixture.masses + rest) * smooth], float)
    if mixture.cells.shares_masses:
        shares, counts = np.einsum("k,ikdm->idm", mixture.weights, shares)[:, None], np.r_[n_rows]
    shares = shares.clip(1e-300, 1 - 1e-15)
    gains = np.einsum("k,kdm->dm", counts, rel_entr(*shares) + rel_entr(*(1 - shares)))
    return mixture.cells.has_pile & (gains > _price(counts))


def shortest_message(rivals: list[Solved]) -> Solved:
    """Return the sound fit whose message length is least."""
    return rivals[0] if len(rivals) == 1 else min(rivals, key=_message_length)


def _message_length(solved: Solved) -> AnyArray:
    inputs, result = solved
    prior = with_laplace_prior(ModelOptions()).prior(inputs.unit.dtype)
    return unless_degenerate(score(inputs, result, prior)[0].mml, result)


def unless_degenerate(criterion: AnyArray, result: FitResult) -> AnyArray:
    """Return the criterion, or infinity for a fit whose likelihood means nothing."""
    xp, status = namespace(criterion), to_host(result.status)
    return xp.where((status != int(Status.DEGENERATE)) & xp.isfinite(criterion), criterion, np.inf)


def score(inputs: Inputs, result: FitResult, prior: Prior) -> tuple[Criteria, AnyArray]:
    """Return the criteria of a fit on the rows of `inputs`, and the log-likelihood."""
    constraints = inputs.constraints._replace(prior=prior)
    given = result.mixture, inputs.batch, inputs.encoding.flags, constraints, inputs.unit
    return to_host(score_fit(ModelInputs(*given)))
