"""The choice of the piles that get a point mass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.em.inputs import ModelInputs, ModelOptions
from betajax.families.inflated import inflate
from betajax.families.protocols import Prior
from betajax.fitting.criteria import Criteria, score_fit, with_laplace_prior
from betajax.fitting.inputs import Inputs
from betajax.fitting.pile_evidence import Evidence
from betajax.fitting.result import FitResult, Status
from betajax.mixture import assemble
from betajax.mixture.forms import working_form
from betajax.runtime.arrays import take
from betajax.runtime.tracing import AnyArray, namespace, to_host

_FIRST_SHARE = 0.1
"""The masses of a start that has none share this much of each column."""

type Solved = tuple[Inputs, FitResult]


def with_masses(inputs: Inputs, piles: AnyArray | None) -> Inputs:
    """Return the inputs of the model that has a point mass on each of the `piles`, if any."""
    family, flags, init = inputs.family, inputs.encoding.flags, inputs.init
    cells = inputs.encoding.cells._replace(piles=piles)
    if piles is None:
        init = None if init is None else assemble(family, init.weights, init.params, cells)
        return inputs._replace(encoding=Encoding(cells, flags), init=init)
    if init is not None:
        masses, shape = init.masses, (init.n_components, *piles.shape[:2])
        if masses is None or masses.shape != shape:
            masses = np.full(shape, _FIRST_SHARE / shape[-1], piles.dtype)
        init = working_form(assemble(family, init.weights, init.params, cells, masses))
    inflated = inflate(family)
    encoding = Encoding(cells, inflated.encoder.flags_with_piles(flags))
    search_flags = inflated.encoder.search_flags(encoding)
    return inputs._replace(family=inflated, encoding=encoding, search_flags=search_flags, init=init)


def solve_rivals(inputs: Inputs, solve: Callable[[Inputs], FitResult]) -> list[Solved]:
    """Fit the model with the masses that pay for themselves and the plain one, if each may win."""

    def solved(piles: AnyArray | None) -> Solved:
        model = with_masses(inputs, piles)
        return model, solve(model)

    piles = inputs.encoding.cells.piles
    if piles is None or inputs.constraints.fixed is not None or inputs.sure_piles:
        return [solved(piles)]
    evidence = Evidence(inputs)
    plain = None if evidence.has_certain_pile() else solved(None)
    if plain and not evidence.leaves_room(plain[1]):
        return [plain]

    def paying(evidence: Evidence, beyond: AnyArray = np.False_) -> list[Solved]:
        """Return the fit with the masses that pay, if any does `beyond` some known ones."""
        piled = solved(evidence.cells.piles)
        kept = evidence.paying_piles(piled[1])
        if not (kept & ~beyond).any():
            return []
        if (kept == evidence.cells.has_pile).all():
            return [piled]
        return [solved(evidence.cells.piles * kept[..., None])]

    if not (rivals := paying(evidence)):
        return [plain or solved(None)]
    if plain or int(rivals[0][1].status) == Status.DEGENERATE:
        rivals.append(plain or solved(None))
    x, weights, cells = to_host((inputs.batch.x, inputs.batch.weights, evidence.cells))
    further = inflate(inputs.family).encoder.further_piles(x, weights, cells)
    if (further != piles).any():
        encoding = inputs.encoding._replace(cells=cells._replace(piles=further))
        rivals += paying(Evidence(inputs._replace(encoding=encoding)), cells.has_pile)
    return rivals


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
