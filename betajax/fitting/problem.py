"""Data prepared for many passes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells import Encoding
from betajax.em import Block, Statistics, expect, read_block, split_data
from betajax.families.base import Family, Prior
from betajax.fitting.job import Job
from betajax.mixture import Mixture
from betajax.sharding import Placement
from betajax.tracing import AnyArray, PyTree
from betajax.validation import Checked


class Problem(NamedTuple):
    """All that a climb needs besides its own state.

    Attributes
    ----------
    family, encoding
        The model, and how the rows became features.
    blocks : Block
        The rows, in blocks along the first axis, with weights in units of `unit`.
    offset : ()
        The part of the log-likelihood that has no parameter.
    unit : ()
        The sample weight that counts as one row: 1, or the mean weight if that is less. Tolerances
        therefore do not loosen when weights are scaled down.
    prior : Prior
        In units of `unit` too.
    fixed : (K,) or None
        The components whose parameters stay as they are.
    placement : Placement
        Where the blocks lie.
    """

    family: Family
    encoding: Encoding
    blocks: Block
    offset: AnyArray
    unit: AnyArray
    prior: Prior
    fixed: AnyArray | None
    placement: Placement

    @property
    def block(self) -> Block:
        """The only block of a small problem."""
        return jax.tree.map(lambda leaf: leaf[0], self.blocks)

    def with_block(self, block: Block) -> "Problem":
        """Return the same problem on one other block."""
        blocks = jax.tree.map(lambda leaf: leaf[None], block)
        return self._replace(blocks=blocks, placement=Placement())

    def log_densities(self, params: PyTree) -> Array:
        """Return the log-densities, (K, B), on the only block of a small problem."""
        natural = self.family.natural(params, self.encoding.cells)
        coefficients = self.family.coefficients(natural, self.encoding)
        return self.family.log_densities(coefficients, self.block.features)

    def expect(self, mixture: Mixture) -> Statistics:
        """Make one pass over the data. The log-likelihood lacks `offset`."""

        def one_pass(shared: tuple[Mixture, Encoding], blocks: Block) -> Statistics:
            return expect(*shared, blocks, lambda block: (block, 0))

        return self.placement.sum(one_pass, (mixture, self.encoding), self.blocks)


@jax.jit
def prepare(job: Job) -> Problem:
    """Take the features of every row, once."""
    weights = job.data.weights
    unit = jnp.minimum(weights.sum() / (weights > 0).sum(dtype=weights.dtype), 1)

    def read(encoding: Encoding, data: Checked) -> PyTree:
        return jax.lax.map(lambda rows: read_block(job.family, encoding, rows), split_data(data))

    data = job.data._replace(weights=weights / unit, valid=None)
    blocks, offsets = job.placement.map(read, job.encoding, data)
    prior = jax.tree.map(lambda value: value / unit, job.prior)
    return Problem(
        job.family, job.encoding, blocks, offsets.sum(), unit, prior, job.fixed, job.placement
    )
