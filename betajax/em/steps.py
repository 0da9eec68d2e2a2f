"""Single steps of batch EM and of online EM, for users who drive the loop themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import as_number
from betajax.data.precision import keeps_precision
from betajax.data.weights import check_weight_range
from betajax.em import Statistics
from betajax.em.expectation import expect_rows
from betajax.em.inputs import ModelInputs, ModelOptions, refuse_new_variation, validate_model
from betajax.em.maximisation import log_prior, maximise, mixing_weights
from betajax.mixture import Mixture, assemble
from betajax.mixture.forms import public_form
from betajax.runtime.arrays import choose
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree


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


@program
def _em_step(inputs: ModelInputs) -> tuple[Mixture, StepInfo]:
    mixture, batch, flags, constraints, unit = inputs
    family, stats = mixture.family, expect_rows(mixture, batch, flags)
    updated = maximise(mixture, stats, constraints)

    def improves(params: PyTree) -> Array:
        moved = assemble(family, updated.weights, params, mixture.cells)
        reached = expect_rows(moved, batch, flags).log_likelihood + log_prior(moved, constraints)
        return reached >= stats.log_likelihood + log_prior(mixture, constraints)

    params = family.step_rule_for(flags).safeguard(family, mixture.params, updated.params, improves)
    info = StepInfo(unit * stats.log_likelihood, unit * stats.counts)
    return public_form(assemble(family, updated.weights, params, mixture.cells)), info


@keeps_precision
def online_step(
    mixture: Mixture,
    running: Statistics | None,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    fixed: Any = None,
    decay: float = 0.6,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
) -> tuple[Mixture, Statistics]:
    """Blend a batch into the running statistics, and take an M-step on them.

    The batch gets the share (its weight / all weight so far)^`decay`. Under a trace, an invalid
    batch or `decay` changes nothing. A column that was left out as constant stays out; an eager
    call refuses a batch in which it varies.

    Parameters
    ----------
    mixture : Mixture
        At first, usually a fit to an earlier batch.
    running : Statistics or None
        What the previous step returned. At first, the fit's `statistics`, or None.
    x : array_like, shape (N, d) or (N,)
    sample_weight : array_like, shape (N,), optional
    decay : float in (0.5, 1], default 0.6
        1 weighs all rows alike. Less forgets the statistics of early, poor parameters sooner.
    weight_kind, fixed, weight_concentration_prior, shape_prior : optional
        As for `fit`.

    Returns
    -------
    mixture : Mixture
    running : Statistics
    """
    inputs = validate_model(mixture, x, ModelOptions.among(locals()), pad=True)
    check_weight_range(sample_weight, inputs.unit.dtype)
    refuse_new_variation(inputs.mixture, inputs.batch)
    demand = "decay must be one number in (0.5, 1], or online EM does not converge"
    return _online_step(inputs, running, as_number(decay, inputs.unit.dtype, _converges, demand))


def _converges(decay: AnyArray) -> AnyArray:
    return (decay > 0.5) & (decay <= 1)


@program
def _online_step(
    inputs: ModelInputs, running: Statistics | None, decay: Array
) -> tuple[Mixture, Statistics]:
    mixture, batch, flags, constraints, unit = inputs
    # The running statistics keep the caller's scale, in which one batch can outweigh another.
    latest = expect_rows(mixture, batch, flags).scaled(unit)
    running = jax.tree.map(jnp.zeros_like, latest) if running is None else running
    running = jax.tree.map(lambda leaf: leaf.astype(unit.dtype), running)
    old, new = running.counts.sum(), latest.counts.sum()
    fraction = (new / (old + new)) ** decay
    # Both are rescaled to all the weight so far, against which the priors count.
    latest = latest.scaled((old + new) / new)
    old_scale = jnp.where(old > 0, (1 - fraction) * (old + new) / old, 0)
    blended = running.scaled(old_scale) + latest.scaled(fraction)

    def m_step_on(stats: Statistics) -> Callable[[], PyTree]:
        return lambda: maximise(mixture, stats.scaled(1 / unit), constraints).params

    family, weights = mixture.family, mixing_weights(blended.counts / unit, constraints)
    params = family.step_rule.blend(
        family, mixture.params, m_step_on(latest), m_step_on(blended), fraction
    )
    updated = assemble(family, weights, params, mixture.cells)
    mixture, running = choose((new > 0) & _converges(decay), (updated, blended), (mixture, running))
    return public_form(mixture), running
