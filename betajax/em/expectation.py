"""The E-step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.cells import Encoding
from betajax.data.batch import Batch, DataFlags
from betajax.data.blocks import sum_blocks
from betajax.data.precision import keeps_precision
from betajax.em import Statistics
from betajax.mixture import Mixture
from betajax.mixture.inputs import read_rows
from betajax.mixture.scorer import Block, Scorer, encode_block, encoding_of, log_weights, posterior
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree


def inner_products(sums: PyTree, natural: PyTree) -> Array:
    """Return ⟨sums, natural⟩ for each component, (K,)."""
    products = jax.tree.map(lambda s, t: (s * t).reshape(len(s), -1).sum(axis=1), sums, natural)
    return jax.tree.reduce(jnp.add, products)


def expect(
    mixture: Mixture,
    encoding: Encoding,
    blocks: PyTree,
    read: Callable[[PyTree], tuple[Block, Array | float]],
    span: Array | None = None,
) -> Statistics:
    """Pass over `blocks`, or a `span` of them, which `read` turns into a `Block` and its offset.

    By Fisher's identity, the expected statistics are the gradient of the log-likelihood with
    respect to the natural terms, so they come from pulling the responsibilities back.
    """
    family = mixture.family
    natural = family.natural(mixture.params, encoding.cells)
    coefficients, to_natural = jax.vjp(lambda terms: family.coefficients(terms, encoding), natural)
    scorer = Scorer(family, coefficients, log_weights(mixture.weights))

    def visit(stored: PyTree) -> Statistics:
        block, offset = read(stored)
        log_densities = scorer.log_densities(block)
        log_joint = scorer.add_mixing(log_densities, block)
        responsibilities, log_probs = posterior(log_joint, block.weights)
        gradient = family.pull_back(coefficients, block.features, responsibilities)
        if family.has_gate():
            expected = jnp.exp(scorer.log_mixing(block)) * block.weights[None]
            gradient = family.pull_back_mixing(gradient, block.features, responsibilities, expected)
        weighted = responsibilities * log_densities
        return Statistics(
            responsibilities.sum(axis=1),
            gradient,
            (block.weights * log_probs).sum() + offset,
            family.total_log_density(coefficients, gradient, weighted) + offset,
        )

    total = sum_blocks(visit, blocks, span)
    (sums,) = to_natural(total.sums)
    constant = total.constant - inner_products(sums, natural).sum()
    return Statistics(total.counts, sums, total.log_likelihood, constant)


@program
def expect_rows(mixture: Mixture, batch: Batch, flags: DataFlags) -> Statistics:
    """Make one pass over checked rows, encoding them block by block."""
    encoder, encoding = mixture.family.encoder, encoding_of(mixture, flags)

    def read(rows: Batch) -> tuple[Block, Array]:
        block, offsets = encode_block(encoder, encoding, rows)
        return block, (block.weights * offsets).sum()

    return expect(mixture, encoding, batch.split(encoder.padding), read)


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
    return expect_rows(*read_rows(mixture, x, sample_weight, row_prior=row_prior, clean=clean)[0])
