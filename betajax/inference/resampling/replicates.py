"""Other data that might have been seen: resampled rows, or draws recorded as the rows were."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.cells.fractions import coarsen
from betajax.data.arguments import refuse_traced
from betajax.data.batch import Batch, DataFlags
from betajax.data.blocks import padded_size
from betajax.data.devices import Placement
from betajax.data.intervals import Intervals
from betajax.data.tables import is_sparse
from betajax.data.validation import as_rows, check_rows
from betajax.data.weights import are_frequencies, as_weights
from betajax.families.core.draws import share_out
from betajax.fitting.inputs import Inputs, find_flags, validate
from betajax.fitting.options import FitOptions
from betajax.mixture import Mixture
from betajax.mixture.masses import sample_with_masses
from betajax.runtime.arrays import is_count
from betajax.runtime.compiled import needs_jit, program
from betajax.runtime.tracing import namespace, to_host

MAX_DRAWN_VALUES = 10**8
"""The limit on the values of one replicate, where frequencies stand for the rows."""
_PILOT_ROWS, _MOST_PILOTS = 20_000, 64


def validate_like(mixture: Mixture, x: Any, n_components: int, options: FitOptions) -> Inputs:
    """Check the arguments of a fit to `x` that has the family, cells and piles of `mixture`."""
    model = {"family": mixture.family, "cells": mixture.cells, "bounds": None, "resolution": None}
    options = options.replace(**model, point_masses=mixture.masses is not None)
    inputs = validate(x, n_components, options, sweep=True)
    return inputs._replace(blank_history=inputs.blank_history[:1])


def inputs_for_draws(
    key: Array, mixture: Mixture, x: Any, n_components: int, options: FitOptions
) -> Inputs:
    """Return inputs with one row per observation, and flags that suit the draws too."""
    encoder, rows = mixture.family.encoder, _one_row_each(mixture, x, options)
    options = options.replace(sample_weight=None)
    inputs = validate_like(mixture, rows, n_components, options)
    cells, n = inputs.encoding.cells, len(rows)
    checked = check_rows(encoder, rows, None, cells)
    # The rows that fill up a standard size are copies, so that there is something to draw for them.
    places = np.arange(padded_size(n))
    weights = (places < n).astype(rows.dtype)
    valid = None if checked.valid is None else checked.valid[places % n]
    batch = Batch(coarsen(checked.x, cells)[places % n], weights, valid)

    n_pilots = 1 if needs_jit() else min(-(-_PILOT_ROWS // n), _MOST_PILOTS)
    pilots = [batch.x, *(to_host(_pilot(key, i, mixture, batch.x)) for i in range(n_pilots))]
    pooled = Batch(namespace(pilots).concatenate(pilots))
    encoding = Encoding(cells, find_flags(encoder, pooled, cells, FitOptions(cells=cells)))
    search_flags, unmerged = encoder.search_flags(encoding), np.float32(0)
    return inputs._replace(
        batch=batch,
        encoding=encoding,
        search_flags=search_flags,
        merged_rows=unmerged,
        placement=Placement(),
    )


def _one_row_each(mixture: Mixture, x: Any, options: FitOptions) -> Any:
    """Return dense rows, each as often as it was seen, or say why none can be drawn like them."""
    if isinstance(x, Intervals) or options.labels is not None or options.row_prior is not None:
        raise ValueError(
            "The mixture does not say how Intervals, labels or row priors arise, so no data can be "
            "drawn like this. Only a bootstrap by resampling takes them."
        )
    rows = as_rows(mixture.family.encoder, x, mixture.n_columns)
    refuse_traced("Drawn data needs frequencies that are not traced.", options.sample_weight)
    weights = as_weights(options.sample_weight, rows, need_some=True, exact=True)
    if weights is not None and not (
        are_frequencies(weights, options.weight_kind) and is_count(weights).all()
    ):
        raise ValueError(
            "Drawn data needs a sample_weight that counts whole rows. Only a bootstrap by "
            "resampling takes other weights."
        )
    n_rows = rows.shape[0] if weights is None else weights.sum()
    if (size := n_rows * np.prod(rows.shape[1:], dtype=float)) > MAX_DRAWN_VALUES:
        raise ValueError(f"A replicate has {size:,.0f} values; the limit is {MAX_DRAWN_VALUES:,}.")
    rows = rows.toarray() if is_sparse(rows) else rows
    return rows if weights is None else rows[np.arange(len(rows)).repeat(weights.astype(int))]


def draw_like(key: Array, mixture: Mixture, x: Array, flags: DataFlags | None) -> Array:
    """Draw a row for each of `x`, on the unit scale, with its trials, grid and missing values."""
    mixture = jax.tree.map(lambda leaf: leaf.astype(x.dtype), mixture)
    encoder, (label_key, row_key) = mixture.family.encoder, jax.random.split(key)
    labels = jax.random.choice(label_key, mixture.n_components, x.shape[:1], p=mixture.weights)
    draws = sample_with_masses(row_key, mixture, labels, encoder.trials(x)).astype(x.dtype)
    return jnp.where(jnp.isnan(x), x, encoder.record(draws, x, mixture.cells, flags))


@program
def _pilot(key: Array, index: Array, mixture: Mixture, x: Array) -> Array:
    return draw_like(jax.random.fold_in(key, index), mixture, x, None)


def resample(key: Array, weights: Array, frequencies: Array | None) -> Array:
    """Return the `weights` of rows drawn with replacement. None says that none counts twice."""
    flat = weights.ravel()
    if frequencies is None:
        rows, n = jnp.nonzero(flat, size=flat.size)[0], jnp.count_nonzero(flat)
        picks = rows[jax.random.randint(key, flat.shape, 0, n)]
        counts = jnp.zeros_like(flat).at[picks].add((jnp.arange(flat.size) < n).astype(flat.dtype))
        return weights * counts.reshape(weights.shape)
    repeats = jnp.where(frequencies, flat, jnp.sign(flat))
    counts = share_out(key, repeats.sum().round(), repeats)
    return counts.reshape(weights.shape) * jnp.where(frequencies, 1, weights)
