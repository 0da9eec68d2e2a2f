"""The one place where mixing weights and component densities are joined."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells import Encoding
from betajax.cells.tails import log_tail_factors
from betajax.data.batch import Batch, Covaried, DataFlags
from betajax.families.protocols import Costs, Encoder, Family
from betajax.mixture import Mixture
from betajax.runtime.arrays import normalise
from betajax.runtime.tracing import PyTree


class Block(NamedTuple):
    """B encoded rows: their `features`, `weights`, (B,), and any `log_priors`, (K, B)."""

    features: PyTree
    weights: Array
    log_priors: Array | None = None


def encode_block(encoder: Encoder, encoding: Encoding, rows: Batch) -> tuple[Block, Array]:
    """Return the block, and the part of each row's log-density that has no parameter, (B,)."""
    features, offsets = encoder.features(rows.x, encoding)
    if encoding.cells.tails is not None and encoding.flags.edges:
        offsets += log_tail_factors(rows.x.T, encoding.cells)
    if rows.covariates is not None:
        features = Covaried(features, jax.tree.map(jnp.transpose, rows.covariates))
    log_priors = None if rows.log_priors is None else rows.log_priors.T
    return Block(features, rows.weights, log_priors), offsets


def encoding_of(mixture: Mixture, flags: DataFlags) -> Encoding:
    """Pair the flags with the mixture's cells, which are never differentiated."""
    return Encoding(jax.lax.stop_gradient(mixture.cells), flags)


def log_weights(weights: Array) -> Array:
    """Return the logarithms of the normalised weights, with a finite gradient at zero."""
    empty = weights == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, normalise(weights))))


class Scorer(NamedTuple):
    """A mixture that is ready to score any number of blocks."""

    family: Family
    coefficients: PyTree
    log_weights: Array

    @classmethod
    def of(cls, mixture: Mixture, encoding: Encoding) -> Scorer:
        """Do the work that depends on the parameters alone."""
        family = mixture.family
        coefficients = family.coefficients(family.natural(mixture.params, encoding.cells), encoding)
        return cls(family, coefficients, log_weights(mixture.weights))

    def log_densities(self, block: Block) -> Array:
        """Return log p(row | component) less the row's offset, (K, B)."""
        log_densities = self.family.log_densities(self.coefficients, block.features)
        chex.assert_shape(log_densities, (len(self.log_weights), len(block.weights)))
        return log_densities

    def log_mixing(self, block: Block) -> Array:
        """Return the log mixing weights, (K, 1), or (K, B) if they follow covariates."""
        shared = self.log_weights[:, None]
        if not self.family.has_gate():
            return shared
        logits = self.family.mixing_logits(self.coefficients, block.features)
        return jax.nn.log_softmax(jnp.where(shared > -jnp.inf, logits, -jnp.inf), axis=0)

    def add_mixing(self, log_densities: Array, block: Block) -> Array:
        """Add the log mixing weights, which may differ from row to row."""
        shared = self.log_mixing(block)
        return log_densities + (shared if block.log_priors is None else shared + block.log_priors)

    def log_joint(self, block: Block) -> Array:
        """Return log p(row, component) less the row's offset, (K, B)."""
        return self.add_mixing(self.log_densities(block), block)


class RowScorer(NamedTuple):
    """Scores rows that are not encoded yet. With ties, it uses the probabilities of their cells."""

    scorer: Scorer
    costs: Costs
    from_centres: bool  # Without a table of levels, each row's cell is integrated on its own.

    @classmethod
    def of(cls, mixture: Mixture, flags: DataFlags) -> RowScorer:
        """Do the work that depends on the parameters alone."""
        centred = mixture.family.encoder.centre_flags(Encoding(mixture.cells, flags))
        encoding = encoding_of(mixture, centred or flags)
        costs = mixture.family.costs(mixture.params, encoding)
        return cls(Scorer.of(mixture, encoding), costs, centred is not None)

    def score(self, rows: Batch) -> tuple[Block, Array, Array]:
        """Return the block, log p(row, component) less the offsets, (K, B), and those, (B,)."""
        block, offsets = encode_block(self.scorer.family.encoder, self.costs.encoding, rows)
        correction = self.costs.cell_correction(rows.x) if self.from_centres else 0
        return block, self.scorer.log_joint(block) + correction, offsets


def posterior(log_joint: Array, weights: Array) -> tuple[Array, Array]:
    """Return the responsibilities times the `weights`, (K, B), and the log-densities, (B,)."""
    top = jax.lax.stop_gradient(log_joint.max(axis=0))
    scaled = jnp.exp(log_joint - top[None])
    total = scaled.sum(axis=0)
    return scaled * (weights / total)[None], top + jnp.log(total)
