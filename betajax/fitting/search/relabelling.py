"""The order of components that agrees best with the rows' labels."""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.fitting.problem import Problem
from betajax.mixture import Mixture
from betajax.mixture.scorer import Block, Scorer
from betajax.runtime.arrays import choose, dot, take
from betajax.runtime.tracing import PyTree


def label_strengths(log_priors: Array) -> Array:
    """Return how far each row's prior, (K, B), favours each component. It is 0 without a label."""
    probabilities = jax.nn.softmax(log_priors, axis=0)
    return probabilities - probabilities.min(axis=0, keepdims=True)


def best_matching(agreement: Array) -> Array:
    """Return a column of `agreement`, (K, K), for each row, so that their sum is greatest."""
    from optax.assignment import hungarian_algorithm  # Slow to import, and rarely needed.

    rows, columns = hungarian_algorithm(-jnp.nan_to_num(agreement))
    return columns[jnp.argsort(rows)]


def match_labels(summary: Problem, weights: Array, params: PyTree) -> tuple[Array, PyTree]:
    """Permute the components if that raises the likelihood of the labels.

    EM cannot do this: a few labels do not pull two components past each other.
    """
    block = summary.block
    if block.log_priors is None:
        return weights, params
    unlabelled = _unlabelled(summary.scorer(summary.mixture(weights, params)), block)
    order = best_matching(_agreement(block, unlabelled))
    before, after = (
        dot(jax.nn.logsumexp(logs + block.log_priors, axis=0), block.weights)
        for logs in (unlabelled, unlabelled[order])
    )
    return choose(after > before, take((weights, params), order), (weights, params))


def contradicts_labels(problem: Problem, mixture: Mixture) -> Array:
    """Tell whether some two components would agree better with the labels if they were swapped."""
    agreement = problem.add_up(
        lambda scorer, block: _agreement(block, _unlabelled(scorer, block)), problem.scorer(mixture)
    )
    kept = jnp.diag(agreement)
    # The margin keeps rounding error from deciding a tie.
    return (agreement + agreement.T > 1.001 * (kept[:, None] + kept[None])).any()


def _unlabelled(scorer: Scorer, block: Block) -> Array:
    """Return the log responsibilities, (K, B), that the rows would have without their labels."""
    log_joint = scorer.log_joint(block._replace(log_priors=None))
    return jnp.nan_to_num(jax.nn.log_softmax(log_joint, axis=0))


def _agreement(block: Block, log_responsibilities: Array) -> Array:
    """Return how much of each class's labelled weight falls to each component, (K, K)."""
    assert block.log_priors is not None
    labelled = label_strengths(block.log_priors) * block.weights[None]
    return dot(labelled, jnp.exp(log_responsibilities).T)
