"""The features of the margins, with the place of each value in the tables of normal scores."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import at_edges, classify
from betajax.data.batch import DataFlags
from betajax.data.blocks import SINGLE_BLOCK
from betajax.families.beta import AveragedBetaEncoder
from betajax.families.copula import score_tables
from betajax.runtime.tracing import AnyArray, PyTree, certainly


class CopulaFeatures(NamedTuple):
    """The features of the margins, and the values, (d, B), whose scores the copula needs."""

    margins: Array
    values: Array
    places: score_tables.Places | None
    """None for so few rows that their scores are computed without a table."""
    sides: Array | None  # −1 in the lower edge cell, 1 in the upper one and 0 elsewhere.


class CopulaEncoder(AveragedBetaEncoder):
    """Reads complete rows as `Beta` does, and prepares their scores."""

    takes_missing = False

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Look for edge values, steps and levels."""
        few_levels = certainly(score_tables.has_few_levels, x, cells)
        return dataclasses.replace(super().find_flags(x, cells), few_levels=few_levels)

    def row_order(self, x: np.ndarray, encoding: Encoding) -> np.ndarray | None:
        """Put the rows with edge values last, so that few blocks have any."""
        if not encoding.flags.edges or len(x) <= SINGLE_BLOCK:
            return None
        censored = np.logical_or(*at_edges(x.T, encoding.cells)) & encoding.cells.varies[:, None]
        return np.argsort(functools.reduce(np.logical_or, censored), kind="stable")

    def features(self, x: Array, encoding: Encoding) -> tuple[CopulaFeatures, Array]:
        """Return the features of the margins, and each value's place in the table of scores."""
        margins, offset = super().features(x, encoding)
        _, edges, inside = classify(x.T, encoding)
        values = jnp.where(inside, x.T, self.padding)
        sides = jnp.diff(edges.astype(x.dtype), axis=1)[:, 0] if encoding.flags.edges else None
        direct = encoding.flags.exact and len(x) <= score_tables.EXACT_NODES // 2
        places = None if direct else score_tables.locate(values, inside, encoding)
        return CopulaFeatures(margins, values, places, sides), offset

    def embed(self, features: PyTree, weights: Array, encoding: Encoding) -> Array:
        """Return the points that independent columns would have."""
        return super().embed(features.margins, weights, encoding)

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Deny it, since the log-density is not linear in the features."""
        return False
