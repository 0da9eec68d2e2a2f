"""The E-step and the M-step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.blocks import split_rows, sum_blocks
from betajax.cells import Encoding, Traits
from betajax.double_precision import keeps_precision
from betajax.families.base import Family, Prior
from betajax.mixture import (
    Mixture,
    assemble,
    cast,
    check_mixture,
    encoding_of,
    log_weights,
    row_weights,
    take_in,
)
from betajax.options import as_prior
from betajax.simplex import normalise
from betajax.tracing import PyTree, where_leading
from betajax.validation import Checked
from betajax.weighting import weigh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistics:
    """What an E-step hands to the M-step. Those of two batches add with ``+``.

    Attributes
    ----------
    counts : (K,)
        The expected number of rows in each component.
    sums : pytree
        The family's statistics, with K on the first axis of each leaf.
    log_likelihood : ()
        The log-likelihood at the mixture that was used. With ties it is the bound that EM raises.
    constant : ()
        The part of the expected log-likelihood that no parameter affects.
    """

    counts: Array
    sums: PyTree
    log_likelihood: Array
    constant: Array

    def scaled(self, factor: Array) -> "Statistics":
        """Return the statistics of the same rows with `factor` times the weight."""
        return jax.tree.map(lambda leaf: factor * leaf, self)

    def __add__(self, other: "Statistics") -> "Statistics":
        return jax.tree.map(jnp.add, self, other)

    def __radd__(self, other: int) -> "Statistics":
        # The built-in `sum` starts from 0.
        return self if other == 0 else NotImplemented


class StepInfo(NamedTuple):
    """What `em_step` saw before it moved: the `log_likelihood`, (), and the `counts`, (K,)."""

    log_likelihood: Array
    counts: Array


class Block(NamedTuple):
    """B rows, ready for a pass: their `features`, `weights`, (B,), and any `log_priors`, (K, B)."""

    features: PyTree
    weights: Array
    log_priors: Array | None = None


def split_data(data: Checked) -> Checked:
    """Cut checked rows into blocks along a new first axis."""
    x, weights, log_priors = split_rows(data.x, row_weights(data), data.log_priors)
    return Checked(x, weights, None, log_priors)


def read_block(family: Family, encoding: Encoding, rows: Checked) -> tuple[Block, Array]:
    """Return a block's features, and the part of its log-likelihood that has no parameter."""
    features, offsets = family.features(rows.x, encoding)
    log_priors = None if rows.log_priors is None else rows.log_priors.T
    return Block(features, rows.weights, log_priors), (rows.weights * offsets).sum()


def posterior(joint: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted responsibilities, (K, B), and the rows' log-densities, (B,)."""
    top = jax.lax.stop_gradient(joint.max(axis=0))
    scaled = jnp.exp(joint - top[None])
    total = scaled.sum(axis=0)
    return scaled * (weights / total)[None], top + jnp.log(total)


def inner_products(sums: PyTree, natural: PyTree) -> Array:
    """Return ⟨sums, natural⟩ for each component, (K,)."""
    products = jax.tree.map(lambda s, t: (s * t).reshape(len(s), -1).sum(axis=1), sums, natural)
    return jax.tree.reduce(jnp.add, products)


def expect(
    mixture: Mixture,
    encoding: Encoding,
    blocks: PyTree,
    read: Callable[[PyTree], tuple[Block, Array | float]],
) -> Statistics:
    """Make one pass over `blocks`, which `read` turns into a `Block` and its offset.

    By Fisher's identity, the expected statistics are the gradient of the log-likelihood with
    respect to the natural terms, so they come from pulling the responsibilities back.
    """
    family = mixture.family
    natural = family.natural(mixture.params, encoding.cells)
    coefficients, to_natural = jax.vjp(lambda terms: family.coefficients(terms, encoding), natural)
    priors = log_weights(mixture.weights)[:, None]

    def visit(block: PyTree) -> Statistics:
        (features, weights, log_priors), offset = read(block)
        densities = family.log_densities(coefficients, features)
        chex.assert_shape(densities, (mixture.n_components, len(weights)))
        joint = densities + (priors if log_priors is None else priors + log_priors)
        members, log_probs = posterior(joint, weights)
        return Statistics(
            members.sum(axis=1),
            family.pull_back(coefficients, features, members),
            (weights * log_probs).sum() + offset,
            (members * densities).sum() + offset,
        )

    total = sum_blocks(visit, blocks)
    (sums,) = to_natural(total.sums)
    constant = total.constant - inner_products(sums, natural).sum()
    return Statistics(total.counts, sums, total.log_likelihood, constant)


def log_prior(mixture: Mixture, prior: Prior) -> Array:
    """Return the log prior of the components in use, up to a constant."""
    absent = mixture.weights == 0
    mixing = prior.extra_count * jnp.log(jnp.where(absent, 1, normalise(mixture.weights)))
    shapes = mixture.family.log_prior(mixture.params, mixture.cells, prior)
    return jnp.where(absent, 0, mixing + shapes).sum()


def mixing_weights(mixture: Mixture, counts: Array, prior: Prior) -> Array:
    """Return the M-step's weights. Components of weight zero stay out."""
    return normalise(counts + jnp.where(mixture.weights > 0, prior.extra_count, 0))


@jax.jit
def maximise(
    mixture: Mixture, stats: Statistics, prior: Prior, fixed: Array | None = None
) -> Mixture:
    """Return the mixture that maximises the expected log-likelihood plus the log prior."""
    chex.assert_equal_shape([mixture.weights, stats.counts])
    weights = mixing_weights(mixture, stats.counts, prior)
    params = mixture.family.maximise(mixture.params, stats.sums, mixture.cells, prior)
    if fixed is not None:
        params = jax.tree.map(functools.partial(where_leading, fixed), mixture.params, params)
    return assemble(mixture.family, weights, params, mixture.cells)


@jax.jit
def expect_rows(mixture: Mixture, data: Checked, traits: Traits) -> Statistics:
    """Make one pass over checked rows, taking their features block by block."""
    encoding = encoding_of(mixture, traits)
    return expect(
        mixture, encoding, split_data(data), functools.partial(read_block, mixture.family, encoding)
    )


def part_way(old: Mixture, new: Mixture, share: Array) -> Mixture:
    """Return the weights of `new`, with parameters `share` of the way there from `old`."""
    start, end = (jax.vmap(mixture.family.unconstrain)(mixture.params) for mixture in (old, new))
    free = jax.tree.map(lambda a, b: a + share * (b - a), start, end)
    return assemble(new.family, new.weights, jax.vmap(new.family.constrain)(free), new.cells)


@jax.jit
def _em_step(
    mixture: Mixture, data: Checked, traits: Traits, prior: Prior, unit: Array
) -> tuple[Mixture, StepInfo]:
    stats = expect_rows(mixture, data, traits)
    updated = maximise(mixture, stats, prior)
    info = StepInfo(unit * stats.log_likelihood, unit * stats.counts)
    if mixture.family.exact_m_step:
        return updated, info

    # An inexact M-step is halved until the objective does not fall.
    level = stats.log_likelihood + log_prior(mixture, prior)

    def falls(share: Array) -> Array:
        moved = part_way(mixture, updated, share)
        reached = expect_rows(moved, data, traits).log_likelihood + log_prior(moved, prior)
        return (share > 0) & ~(reached >= level)

    share = jax.lax.while_loop(falls, lambda s: jnp.where(s > 1e-3, s / 2, 0), jnp.ones_like(level))
    return part_way(mixture, updated, share), info


@keeps_precision
def e_step(
    mixture: Mixture,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    clean: bool = False,
) -> Statistics:
    """Return the expected statistics of `x` under `mixture`.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
    sample_weight : array_like, shape (N,), optional
    row_prior : array_like, shape (N, K), optional
        Factors ≥ 0 on the mixing weights, row by row.
    clean : bool, default False
        As for `log_prob`.

    Returns
    -------
    Statistics
        Their size does not depend on N, and they add across batches.
    """
    return expect_rows(
        *take_in(mixture, x, sample_weight, row_prior=row_prior, clean=clean, ties=True)
    )


def m_step(
    mixture: Mixture,
    stats: Statistics,
    *,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
) -> Mixture:
    """Return the mixture that maximises `expected_log_likelihood`.

    The weights are nⱼ/n, and the shapes come from Newton's method, started at those of `mixture`.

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
    check_mixture(mixture)
    dtype = stats.counts.dtype
    prior = as_prior(weight_concentration_prior, shape_prior, dtype)
    return maximise(cast(mixture, dtype), stats, prior)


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
    mixture, data, traits = take_in(
        mixture,
        x,
        sample_weight,
        weight_kind=weight_kind,
        row_prior=row_prior,
        clean=clean,
        ties=True,
    )
    prior = as_prior(weight_concentration_prior, shape_prior, data.x.dtype)
    unit = weigh(sample_weight, data.x, weight_kind, need_some=False).unit
    return _em_step(mixture, data, traits, prior, unit)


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
    mixture = cast(mixture, stats.counts.dtype)
    natural = mixture.family.natural(mixture.params, mixture.cells)
    mixing = stats.counts * jnp.where(stats.counts == 0, 0, log_weights(mixture.weights))
    return (mixing + inner_products(stats.sums, natural)).sum() + stats.constant
