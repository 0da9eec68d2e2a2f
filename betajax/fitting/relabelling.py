"""The order of components that agrees best with the rows' labels."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from betajax.blocks import sum_blocks
from betajax.em import Block
from betajax.families.base import Family
from betajax.fitting.problem import Problem
from betajax.fitting.summary import leanings
from betajax.mixture import log_weights
from betajax.simplex import dot
from betajax.tracing import PyTree


def match_labels(summary: Problem, weights: Array, params: PyTree) -> tuple[Array, PyTree]:
    """Permute the components if that raises the likelihood of the labels.

    EM cannot do this: a few labels do not pull two components past each other.
    """
    block = summary.block
    if block.log_priors is None:
        return weights, params
    from optax.assignment import hungarian_algorithm  # Slow to import, and rarely needed.

    log_shares = _log_shares(summary.family, weights, summary.coefficients(params), block)
    agreement = _agreement(block, log_shares)
    classes, components = hungarian_algorithm(-agreement)
    order = components[jnp.argsort(classes)]

    def fit_of(log_shares: Array) -> Array:
        log_probs = jax.nn.logsumexp(log_shares + jnp.asarray(block.log_priors), axis=0)
        return dot(log_probs, block.weights)

    better = fit_of(log_shares[order]) > fit_of(log_shares)
    return jax.tree.map(lambda leaf: jnp.where(better, leaf[order], leaf), (weights, params))


def contradicts_labels(problem: Problem, weights: Array, params: PyTree) -> Array:
    """Tell whether some two components would agree better with the labels if they were swapped."""

    def total(shared: PyTree, blocks: Block) -> Array:
        shares, coefficients = shared
        log_shares = functools.partial(_log_shares, problem.family, shares, coefficients)
        return sum_blocks(lambda block: _agreement(block, log_shares(block)), blocks)

    shared = weights, problem.coefficients(params)
    agreement = problem.placement.sum(total, shared, problem.blocks)
    kept = jnp.diag(agreement)
    return (agreement + agreement.T > 1.001 * (kept[:, None] + kept[None])).any()


def _log_shares(family: Family, weights: Array, coefficients: PyTree, block: Block) -> Array:
    """Return the log responsibilities, (K, B), that the rows would have without their labels."""
    joint = family.log_densities(coefficients, block.features) + log_weights(weights)[:, None]
    return jnp.nan_to_num(jax.nn.log_softmax(joint, axis=0))


def _agreement(block: Block, log_shares: Array) -> Array:
    """Return how much of each class's labelled weight falls to each component, (K, K)."""
    assert block.log_priors is not None
    return dot(leanings(block.log_priors) * block.weights[None], jnp.exp(log_shares).T)
