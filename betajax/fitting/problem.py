"""Data prepared for many passes."""

from typing import NamedTuple

import jax
from jax import Array

from betajax.cells import Encoding
from betajax.em import Block, Statistics, expect, read_block, split_data
from betajax.families.base import Family, Prior
from betajax.fitting.job import Job
from betajax.mixture import Mixture
from betajax.sharding import Placement
from betajax.tracing import AnyArray, PyTree, to_host
from betajax.validation import Checked


class Problem(NamedTuple):
    """All that a climb needs besides its own state.

    Attributes
    ----------
    family, encoding
        The model, and how the rows became features.
    blocks : Block
        The rows, in blocks along the first axis.
    offset : ()
        The part of the log-likelihood that has no parameter.
    unit : ()
        The caller's sample weight that counts as one row here.
    prior : Prior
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

    def log_likelihood(self, statistics: Statistics) -> AnyArray:
        """Return the whole log-likelihood of a pass, in the caller's sample weights."""
        reached, offset, unit = to_host((statistics.log_likelihood, self.offset, self.unit))
        return (reached + offset) * unit

    def coefficients(self, params: PyTree) -> PyTree:
        """Return what the family's `log_densities` needs of these parameters."""
        natural = self.family.natural(params, self.encoding.cells)
        return self.family.coefficients(natural, self.encoding)

    def log_densities(self, params: PyTree) -> Array:
        """Return the log-densities, (K, B), on the only block of a small problem."""
        return self.family.log_densities(self.coefficients(params), self.block.features)

    def expect(self, mixture: Mixture) -> Statistics:
        """Make one pass over the data. The log-likelihood lacks `offset`."""

        def one_pass(shared: tuple[Mixture, Encoding], blocks: Block) -> Statistics:
            return expect(*shared, blocks, lambda block: (block, 0))

        return self.placement.sum(one_pass, (mixture, self.encoding), self.blocks)


@jax.jit
def prepare(job: Job) -> Problem:
    """Take the features of every row, once."""

    def read(encoding: Encoding, data: Checked) -> PyTree:
        return jax.lax.map(lambda rows: read_block(job.family, encoding, rows), split_data(data))

    blocks, offsets = job.placement.map(read, job.encoding, job.data._replace(valid=None))
    return Problem(
        job.family,
        job.encoding,
        blocks,
        offsets.sum(),
        job.unit,
        job.prior,
        job.fixed,
        job.placement,
    )
