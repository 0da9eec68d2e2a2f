"""The M-step."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from betajax.em import Constraints, Statistics
from betajax.em.expectation import inner_products
from betajax.em.inputs import ModelOptions
from betajax.mixture import Mixture, assemble, cast, check_mixture
from betajax.mixture.forms import public_form, working_form
from betajax.mixture.scorer import log_weights
from betajax.mixture.ties import counted_once, pool_sums, tie
from betajax.runtime.arrays import normalise
from betajax.runtime.compiled import program


def log_prior(mixture: Mixture, constraints: Constraints) -> Array:
    """Return the log prior of the components in use, up to a constant."""
    prior, active, _ = constraints
    mixing = prior.extra_count * jnp.log(jnp.where(active, normalise(mixture.weights), 1))
    family, cells = mixture.family, mixture.cells
    shapes = family.log_prior(counted_once(family, mixture.params, cells), cells, prior)
    return jnp.where(active, mixing + shapes, 0).sum()


def mixing_weights(counts: Array, constraints: Constraints) -> Array:
    """Return the M-step's weights."""
    return normalise(counts + jnp.where(constraints.active, constraints.prior.extra_count, 0))


@program
def maximise(mixture: Mixture, stats: Statistics, constraints: Constraints) -> Mixture:
    """Return the mixture that maximises the expected log-likelihood plus the log prior."""
    chex.assert_equal_shape([mixture.weights, stats.counts])
    family, params, cells = mixture.family, mixture.params, mixture.cells
    sums = pool_sums(family, stats.sums, cells)
    fitted = tie(family, family.maximise(params, sums, cells, constraints.prior), cells)
    weights = mixing_weights(stats.counts, constraints)
    return assemble(family, weights, constraints.keep_fixed(params, fitted), cells)


def m_step(
    mixture: Mixture,
    stats: Statistics,
    *,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
) -> Mixture:
    """Return the mixture that maximises `expected_log_likelihood`.

    The weights are nⱼ/n. The family finds the other parameters, starting from those of `mixture`.

    Parameters
    ----------
    mixture : Mixture
    stats : Statistics
    weight_concentration_prior, shape_prior : optional
        As for `fit`.

    Returns
    -------
    Mixture
        With the components in the same order.
    """
    options, dtype = ModelOptions.among(locals()), stats.counts.dtype
    check_mixture(mixture)
    mixture = working_form(cast(mixture, dtype))
    return public_form(maximise(mixture, stats, options.constraints(mixture.weights != 0, dtype)))


@jax.jit
def expected_log_likelihood(mixture: Mixture, stats: Statistics) -> Array:
    """Return the complete-data log-likelihood, averaged over the E-step's responsibilities.

    For the continuous families it is the closed form

        Σⱼ [ nⱼ·log wⱼ + Σₚ aⱼₚ·Sⱼₚ − nⱼ·log B(aⱼ) ] + constant,

    where Sⱼₚ sums log uₚ over component j. For counts it is Minka's lower bound, which touches the
    expectation at the mixture that gave `stats`.

    Parameters
    ----------
    mixture : Mixture
        The parameters to evaluate. They need not be those that gave `stats`.
    stats : Statistics

    Returns
    -------
    Array, shape ()
    """
    mixture = working_form(cast(mixture, stats.counts.dtype))
    natural = mixture.family.natural(mixture.params, mixture.cells)
    mixing = stats.counts * jnp.where(stats.counts == 0, 0, log_weights(mixture.weights))
    mixing = 0 * mixing if mixture.family.has_gate() else mixing  # It is among the terms then.
    return (mixing + inner_products(stats.sums, natural)).sum() + stats.constant
