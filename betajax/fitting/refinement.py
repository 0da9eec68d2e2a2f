"""A second fit for components that are too narrow for the approximation on a fine grid."""

import dataclasses

import numpy as np

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import COARSE_STEP
from betajax.families.inflated import inflate
from betajax.fitting.inputs import Inputs
from betajax.mixture import Mixture
from betajax.runtime.tracing import to_host

_TOLERATED_BIAS = 0.01


def refine(inputs: Inputs, mixture: Mixture) -> Inputs | None:
    """Return inputs whose cells are all integrated, if that would change the fitted `mixture`."""
    encoder, (cells, flags) = inputs.family.encoder, inputs.encoding
    if (
        inputs.scouting
        or not flags.ties
        or cells.grid is not None
        or not _is_biased(inputs, to_host(mixture))
    ):
        return None
    x, weights, cells = to_host((inputs.batch.x, inputs.batch.weights, cells))
    x, weights = x[weights > 0], weights[weights > 0]
    cells = encoder.with_grid(x, weights, cells)
    if cells.grid is None or _loses_masses(mixture, cells):
        return None
    # The old flags may know of rows that are not here, as in a fit over chunks.
    found, levels = encoder.find_flags(x, cells), encoder.find_levels(x, weights, cells)
    renewed = {name: getattr(found, name) for name in ("wide", "coarse", "closed", "parts")}
    flags = dataclasses.replace(flags, **renewed)
    encoding = Encoding(cells, flags.with_levels(levels))
    return inputs._replace(encoding=encoding, search_flags=encoder.search_flags(encoding))


def _loses_masses(mixture: Mixture, cells: Cells) -> bool:
    """Tell whether a grid leaves no room for some of the piles, which matter more."""
    if cells.piles is None:
        return False
    return not np.array_equal(inflate(mixture.family).encoder.possible_piles(cells), cells.piles)


def _is_biased(inputs: Inputs, mixture: Mixture) -> bool:
    """Tell whether the approximation may move some shape by more than its sampling error."""
    if (variances := mixture.family.variances_within_rows(mixture.params)) is None:
        return False
    step = mixture.cells.step * mixture.cells.varies
    # Rounding adds these shares to the variances. The mean log-density would count each twice, and
    # the term for the slope takes that back only while their sum is small.
    added = np.where(step > COARSE_STEP, 0, step**2 / 12) / variances
    widening = 2 * added.max(axis=1) * np.minimum(2 * added.sum(axis=1), 1)
    bias, counts = widening / (1 + widening), to_host(inputs.batch.weights).sum() * mixture.weights
    return bool(((bias > _TOLERATED_BIAS) & (bias * np.sqrt(counts) > 2)).any())
