"""The choice between a model with point masses and one without."""

import math

import numpy as np

from betajax.cells import Encoding
from betajax.cells.piles import shortfall
from betajax.em.inputs import ModelInputs, ModelOptions
from betajax.families.protocols import Prior
from betajax.fitting.criteria import Criteria, score_fit, with_laplace_prior
from betajax.fitting.inputs import Inputs
from betajax.fitting.result import FitResult, Status
from betajax.mixture import assemble
from betajax.mixture.forms import working_form
from betajax.runtime.tracing import AnyArray, to_host

_FIRST_SHARE = 0.1
"""The masses of a start that has none share this much of each column."""


def rival_models(inputs: Inputs) -> list[Inputs]:
    """Return the inputs with point masses on any piles, and then those without.

    Masses that belong to fixed components have no rival.
    """
    family, (cells, flags), init = inputs.family, inputs.encoding, inputs.init
    bare = cells._replace(piles=None)
    plain = inputs._replace(
        encoding=Encoding(bare, flags),
        init=None if init is None else assemble(family, init.weights, init.params, bare),
    )
    if cells.piles is None or (inflated := family.inflated()) is None:
        return [plain]

    if init is not None:
        masses, shape = init.masses, (init.n_components, *cells.has_pile.shape)
        if masses is None or masses.shape != shape:
            masses = np.full(shape, _FIRST_SHARE / shape[-1], inputs.unit.dtype)
        init = working_form(assemble(family, init.weights, init.params, cells, masses))
    encoding = Encoding(cells, family.encoder.with_missing(flags))
    search_flags = inflated.encoder.search_flags(encoding)
    piled = inputs._replace(
        family=inflated, encoding=encoding, search_flags=search_flags, init=init
    )
    return [piled, plain] if inputs.constraints.fixed is None else [piled]


def leaves_no_room(piled: Inputs, plain: FitResult) -> bool:
    """Tell whether a fit matches its piled columns so well that no mass could pay for itself."""
    mixture, batch, cells = to_host((plain.mixture, piled.batch, piled.encoding.cells))
    if int(plain.status) == Status.DEGENERATE:
        return False
    shapes = mixture.family.marginal_shapes(mixture.params)
    price = math.log1p(batch.weights.sum()) * (1 + (mixture.weights > 0).sum()) / 2
    return all(
        shortfall(batch.x[:, j], batch.weights, cells.columns([j]), mixture.weights, shapes[:, j])
        < price
        for j in np.flatnonzero(cells.has_pile.any(axis=1))
    )


def shortest_message(solved: list[tuple[Inputs, FitResult]]) -> int:
    """Return the position of the sound fit whose message length is least."""
    if len(solved) == 1:
        return 0
    prior = with_laplace_prior(ModelOptions()).prior(solved[0][0].unit.dtype)
    lengths = [unless_degenerate(score_result(r, each, prior)[0].mml, r) for each, r in solved]
    return int(np.argmin(lengths))


def unless_degenerate(criterion: float, result: FitResult) -> float:
    """Return the criterion, or infinity for a fit whose likelihood means nothing."""
    usable = int(result.status) != Status.DEGENERATE and np.isfinite(criterion)
    return float(criterion) if usable else np.inf


def score_result(result: FitResult, inputs: Inputs, prior: Prior) -> tuple[Criteria, AnyArray]:
    """Return the criteria of a fit on the rows of `inputs`, and the log-likelihood."""
    constraints = inputs.constraints._replace(prior=prior)
    given = result.mixture, inputs.batch, inputs.encoding.flags, constraints, inputs.unit
    return to_host(score_fit(ModelInputs(*given)))
