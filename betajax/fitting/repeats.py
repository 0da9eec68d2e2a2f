"""Rows that are all the same, merged into one with their total weight."""

import math

import numpy as np

from betajax.cells.levels import NO_LEVEL
from betajax.data.batch import Batch
from betajax.data.blocks import SINGLE_BLOCK
from betajax.fitting.inputs import Inputs
from betajax.runtime.tracing import is_on_host_cpu

_LEAST_REPEATS = 4


def merge_repeats(inputs: Inputs) -> Inputs:
    """Merge concrete rows, if their levels allow far fewer distinct ones than there are."""
    batch, levels = inputs.batch, inputs.encoding.flags.levels
    if levels is None or batch.log_priors is not None or not is_on_host_cpu(batch, levels):
        return inputs
    most, counts = len(batch.x) / _LEAST_REPEATS, (np.asarray(levels) < NO_LEVEL).sum(axis=1)
    if len(batch.x) <= SINGLE_BLOCK or not counts.all() or math.prod(map(int, counts)) > most:
        return inputs
    columns = np.asarray(batch.x).T
    distinct = [np.unique(column) for column in columns]
    shape = tuple(map(len, distinct))
    if math.prod(shape) > most:
        return inputs
    places = np.ravel_multi_index(tuple(map(np.searchsorted, distinct, columns)), shape)
    weights = np.bincount(places, np.asarray(batch.weights))
    kept = np.flatnonzero(weights)
    rows = np.column_stack(tuple(map(np.take, distinct, np.unravel_index(kept, shape))))
    merged = Batch(rows, weights[kept].astype(rows.dtype))
    return inputs._replace(batch=merged.padded(inputs.family.encoder.padding))
