"""One step of EM, for users who drive the loop themselves."""

from typing import NamedTuple

import jax
from jax import Array
from numpy.typing import ArrayLike

from betajax.em.expectation import expect_rows
from betajax.em.inputs import ModelInputs, ModelOptions, validate_model
from betajax.em.maximisation import log_prior, maximise
from betajax.mixture import Mixture, assemble
from betajax.mixture.precision import keeps_precision
from betajax.runtime.tracing import PyTree


class StepInfo(NamedTuple):
    """What `em_step` saw before it moved: the `log_likelihood`, (), and the `counts`, (K,)."""

    log_likelihood: Array
    counts: Array


@keeps_precision
def em_step(
    mixture: Mixture,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    row_prior: ArrayLike | None = None,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
) -> tuple[Mixture, StepInfo]:
    """Apply `e_step`, then `m_step`. The objective that `fit` maximises never falls.

    That is the log-likelihood plus any priors and the copula's shrinkage. The step uses
    the mixture's cells. For rounded data, or data with exact zeros and ones, build the mixture with
    ``cells=find_cells(x)``.

    Parameters
    ----------
    mixture, x, sample_weight, row_prior, clean
        As for `e_step`.
    weight_kind, weight_concentration_prior, shape_prior : optional
        As for `fit`.

    Returns
    -------
    mixture : Mixture
    info : StepInfo
        `log_likelihood` and `counts` at the mixture that was passed in.
    """
    return _em_step(validate_model(mixture, x, ModelOptions.among(locals())))


@jax.jit
def _em_step(inputs: ModelInputs) -> tuple[Mixture, StepInfo]:
    mixture, batch, flags, constraints, unit = inputs
    family, stats = mixture.family, expect_rows(mixture, batch, flags)
    updated = maximise(mixture, stats, constraints)

    def improves(params: PyTree) -> Array:
        moved = assemble(family, updated.weights, params, mixture.cells)
        reached = expect_rows(moved, batch, flags).log_likelihood + log_prior(moved, constraints)
        return reached >= stats.log_likelihood + log_prior(mixture, constraints)

    params = family.step_rule.safeguard(family, mixture.params, updated.params, improves)
    info = StepInfo(unit * stats.log_likelihood, unit * stats.counts)
    return assemble(family, updated.weights, params, mixture.cells), info
