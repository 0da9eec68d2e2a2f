"""The second stage of a fit: encode the rows once, for all the passes that follow."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from betajax.cells import Encoding
from betajax.data.batch import Batch
from betajax.data.blocks import sum_blocks
from betajax.data.devices import Placement
from betajax.em import Constraints, Statistics
from betajax.em.expectation import expect
from betajax.families.protocols import Family
from betajax.fitting.inputs import Inputs
from betajax.mixture import Mixture, assemble
from betajax.mixture.scorer import Block, Scorer, encode_block
from betajax.runtime.arrays import take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree, to_host


class Problem(NamedTuple):
    """All that a run of EM needs besides its own state. The first fields are those of `Inputs`."""

    family: Family
    encoding: Encoding
    constraints: Constraints
    unit: AnyArray
    placement: Placement
    blocks: Block  # The encoded rows, in blocks along the first axis.
    offset: AnyArray  # The part of the log-likelihood that has no parameter.

    @property
    def block(self) -> Block:
        """The only block of a small problem."""
        return take(self.blocks, 0)

    @property
    def active(self) -> AnyArray:
        """The components in use, (K,)."""
        return self.constraints.active

    @property
    def lies_on_a_line(self) -> bool:
        """Whether near rows may be replaced by their mean features."""
        return self.family.encoder.lies_on_a_line(self.encoding.cells)

    def with_block(self, block: Block) -> Problem:
        """Return the same problem on one other block."""
        return self._replace(blocks=take(block, None), placement=Placement())

    def mixture(self, weights: Array, params: PyTree) -> Mixture:
        """Return the mixture of this problem that has these parameters."""
        return assemble(self.family, weights, params, self.encoding.cells)

    def scorer(self, mixture: Mixture) -> Scorer:
        """Prepare a mixture to score this problem's blocks."""
        return Scorer.of(mixture, self.encoding)

    def start(self, responsibilities: Array) -> PyTree:
        """Return rough parameters for weighted sets of a small problem's rows, (K, B)."""
        features, weights, _ = self.block
        return self.family.start(features, responsibilities, weights, self.encoding)

    def add_up(self, function: Callable[[PyTree, Block], PyTree], shared: PyTree) -> PyTree:
        """Return the sum of ``function(shared, block)`` over all the blocks, on all the devices."""

        def on_device(shared: PyTree, blocks: Block) -> PyTree:
            return sum_blocks(functools.partial(function, shared), blocks)

        return self.placement.sum(on_device, shared, self.blocks)

    def expect(self, mixture: Mixture, span: Array | None = None) -> Statistics:
        """Pass over the data, or a `span` of its blocks. The log-likelihood lacks `offset`."""

        def on_device(shared: tuple[Mixture, Encoding], blocks: Block) -> Statistics:
            return expect(*shared, blocks, lambda block: (block, 0), span)

        return self.placement.sum(on_device, (mixture, self.encoding), self.blocks)

    def log_likelihood(self, statistics: Statistics) -> AnyArray:
        """Return the whole log-likelihood of a pass, in the caller's sample weights."""
        reached, offset, unit = to_host((statistics.log_likelihood, self.offset, self.unit))
        return (reached + offset) * unit


@program
def encode(inputs: Inputs) -> Problem:
    """Take the features of every row."""
    encoder = inputs.family.encoder

    def on_device(encoding: Encoding, batch: Batch) -> tuple[Block, Array]:
        def encode_one(rows: Batch) -> tuple[Block, Array]:
            block, offsets = encode_block(encoder, encoding, rows)
            return block, (block.weights * offsets).sum()

        return jax.lax.map(encode_one, batch.split(encoder.padding))

    batch = inputs.batch._replace(valid=None)
    blocks, offsets = inputs.placement.map(on_device, inputs.encoding, batch)
    model = inputs.family, inputs.encoding, inputs.constraints, inputs.unit, inputs.placement
    return Problem(*model, blocks, offsets.sum())
