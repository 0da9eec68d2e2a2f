"""The multivariate Beta distribution of Olkin and Liu."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import (
    at_edges,
    classify,
    edge_widths,
    half_widths,
    has_coarse_column,
    mean_log_shift,
)
from betajax.cells.repeats import merge_repeats
from betajax.data.batch import Batch, DataFlags
from betajax.data.blocks import SINGLE_BLOCK
from betajax.families.core.continuous import Natural
from betajax.families.core.continuous_encoder import Logs
from betajax.families.core.draws import log_gamma
from betajax.families.core.joint import JointEncoder, JointFamily, JointFeatures, Slopes
from betajax.families.core.layouts import Layout, against_the_rest
from betajax.families.core.shapes import MAX_SHAPE, MIN_SHAPE
from betajax.families.inflated import Inflated
from betajax.families.multivariate_beta import wide_cells
from betajax.families.multivariate_beta.covariance import shared_gamma_covariances
from betajax.runtime.tracing import AnyArray, PyTree, may_hold, namespace, possibly
from betajax.special.gamma import lgamma, log_normaliser

_FEW_COLUMNS = 4


class SharedPart(Layout):
    """One group, with a part for each column and a last one that they share."""

    def n_columns(self, shape: tuple[int, ...]) -> int | None:
        """Return one less than the number of shapes."""
        return super().n_columns(shape) and shape[1] - 1

    def sizes(self, n_columns: int) -> tuple[int, int]:
        """Return one group, with a part for each column and the shared one."""
        return 1, n_columns + 1

    def parts_in_use(self, cells: Cells) -> Array:
        """Keep the shared part always. Dropping another one integrates its column out."""
        return jnp.append(cells.varies, True)[None]

    def marginal_shapes(self, params: Array) -> Array:
        """Return (aᵢ, a₀) for each column."""
        xp = namespace(params)
        return xp.stack(xp.broadcast_arrays(params[..., :-1], params[..., -1:]), axis=-1)


class MultivariateBetaEncoder(JointEncoder):
    """Reads each row's odds as one group of parts, and sets its wide cells apart."""

    layout = SharedPart()

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Also look for ones, coarse columns, and zeros beside missing values."""
        flags = super().find_flags(x, cells)
        ones = may_hold(cells.reach[:, 1] > 0) or (
            flags.edges and possibly(lambda x, cells: at_edges(x.T, cells)[1], x, cells)
        )
        flags = dataclasses.replace(flags, wide=ones or has_coarse_column(cells))
        return self.with_missing(flags) if flags.missing else flags

    def with_missing(self, flags: DataFlags) -> DataFlags:
        """Integrate over zeros beside the missing values."""
        return dataclasses.replace(flags, missing=True, wide=flags.wide or flags.edges)

    def find_levels(self, x: AnyArray, weights: AnyArray | None, cells: Cells) -> AnyArray | None:
        """Find the inner values whose cells are wide."""
        return wide_cells.find_wide_levels(x, cells)

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """With many columns or levels, search without the integral, which then costs too much."""
        cells, flags = encoding
        if not flags.wide or (len(cells.step) <= _FEW_COLUMNS and cells.grid is None):
            return None
        return dataclasses.replace(flags, wide=False, levels=None)

    def merge_repeats(self, batch: Batch, cells: Cells) -> Batch | None:
        """Merge even a few repeats beside ones."""
        return merge_repeats(batch, cells, costly=may_hold(cells.reach[:, 1] > 0))

    def row_order(self, x: np.ndarray, encoding: Encoding) -> np.ndarray | None:
        """Put the rows nearest to 1 last, so that few blocks have wide cells."""
        if not encoding.flags.wide or len(x) <= SINGLE_BLOCK:
            return None
        return np.argsort(np.fmax.reduce(x, axis=1, where=encoding.cells.varies, initial=0))

    def features(self, x: Array, encoding: Encoding) -> tuple[PyTree, Array]:
        """Return the features of the narrow cells, and what the other terms need."""
        (cells, flags), columns = encoding, x.T
        points, offsets = super().features(x, encoding)
        if flags.is_linear:
            return points, offsets
        observed = classify(columns, encoding)[0]
        missing = _with_shared(cells.varies[:, None] & ~observed) if flags.missing else None
        if not flags.wide:
            slopes = _slopes(columns, observed, encoding) if flags.ties else None
            return JointFeatures(points, points, missing, missing, slopes), offsets
        codes = wide_cells.code_wide_cells(jax.lax.stop_gradient(columns), encoding)
        narrow = observed & (codes < 0)
        logs = _logs(columns, narrow, encoding)._replace(observed=observed)
        linear, offsets = self.stack(logs, x, encoding)
        rates = 1 + _odds(columns, narrow, encoding)[2].sum(axis=0)
        return JointFeatures(
            linear,
            points,
            missing,
            absent=_with_shared(cells.varies[:, None] & ~narrow),
            slopes=_slopes(columns, narrow, encoding) if flags.ties else None,
            wide_cells=wide_cells.WideCells(codes, rates),
        ), offsets

    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Return the logarithms of (y, 1)/(1 + Σy), where y = x/(1 − x)."""
        return _logs(columns, classify(columns, encoding)[0], encoding)

    def parts(self, logs: Array, edges: Array | None) -> Array:
        """Return (y, 1)/(1 + Σy)."""
        return jnp.exp(logs) * (1 if edges is None else 1 - _with_shared(edges)[None])

    def impute(self, parts: Array, missing: Array, means: Array) -> Array:
        """Give the missing parts their means, and shrink the others to make room."""
        room = jnp.where(missing, 0, means).sum(axis=0, keepdims=True)
        return jnp.where(missing, means, room * parts)


def _with_shared(by_column: Array) -> Array:
    """Add a row of zeros for the shared part."""
    return jnp.pad(by_column, ((0, 1), (0, 0)))


def _odds(columns: Array, taken: Array, encoding: Encoding) -> tuple[Array, Array, Array]:
    """Return the values that are `taken`, their half widths and their odds, which are 0 at zero."""
    cells, flags = encoding
    zero, one = jnp.unstack(classify(columns, encoding)[1], axis=1)
    # A one that is not integrated is spread evenly over its cell, like a rounded value.
    half_edge = edge_widths(cells)[:, 1:] / 2
    x = jnp.where(taken & ~zero, jnp.where(one, 1 - half_edge, columns), 0.5)
    half = jnp.where(one, 1 - x, half_widths(x, cells.step) if flags.ties else 0)
    return x, jnp.where(taken & ~zero, half, 0), jnp.where(taken & ~zero, x / (1 - x), 0)


def _logs(columns: Array, taken: Array, encoding: Encoding) -> Logs:
    """Return the logarithms of the margin of the values that are `taken`."""
    x, half, odds = _odds(columns, taken, encoding)
    present, total = odds > 0, odds.sum(axis=0, keepdims=True)
    log_x, log_rest, log_total = jnp.log(x), jnp.log1p(-x), jnp.log1p(total)
    if encoding.flags.ties or encoding.flags.edges:
        rest_shift = mean_log_shift(half / (1 - x))
        log_x, log_rest = log_x + mean_log_shift(half / x), log_rest + rest_shift
        # In one column at a time, 1 + Σy is a ratio of two linear functions.
        top_shift = mean_log_shift(half / (1 - x) * (total - odds) / (1 + total))
        log_total += (top_shift - rest_shift).sum(axis=0, keepdims=True)
    own = jnp.where(present, log_x - log_rest, 0) - jnp.where(taken, log_total, 0)
    offset = -jnp.where(present, log_x + log_rest, 0).sum(axis=0)
    return Logs(jnp.vstack([own, -log_total])[None], offset, taken & ~present, taken)


def _slopes(columns: Array, taken: Array, encoding: Encoding) -> Slopes:
    x, half, odds = _odds(columns, taken, encoding)
    own = half / (3**0.5 * x * (1 - x))
    shares = odds / (1 + odds.sum(axis=0, keepdims=True))
    own, common, constant = map(_with_shared, (own, own * shares, own * (1 - 2 * x)))
    return Slopes(own, common, 1 - _with_shared((~taken).astype(x.dtype)), constant)


class MultivariateBeta(JointFamily):
    """Positively dependent columns xᵢ = Gᵢ/(Gᵢ + G₀), for independent Gᵢ ~ Gamma(aᵢ).

    `params` has shape (K, d + 1), with the shared shape a₀ last. Column i is Beta(aᵢ, a₀). Exact
    zeros and ones are censored, and NaN entries are left out.
    """

    encoder = MultivariateBetaEncoder("MultivariateBeta")
    layout = encoder.layout

    def cross_covariances(self, params: Array) -> Array:
        """Return the covariances that the shared Gamma variable induces."""
        return shared_gamma_covariances(params)

    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return each part against the rest, for the zeros in narrow cells."""
        return against_the_rest(shapes[:, 0])[:, :-1], edge_widths(cells)[:, 0]

    def pass_cost(self, flags: DataFlags) -> float:
        """Allow for the nodes of the integral over wide cells."""
        return 30 if flags.wide else 1

    def inflated(self) -> Inflated:
        """Return the form with point masses."""
        return Inflated(self, dependent=True)

    def margin_terms(self, natural: Natural) -> Natural:
        """Return the shapes and −log B of each column's margin, from the natural terms."""
        pairs = self.layout.marginal_shapes(natural.parts[:, 0])
        return Natural(pairs, -log_normaliser(pairs))

    def log_pooling(self, absent: Array, present: Array) -> Array:
        """Leave the absent parts out of the sum of the shapes."""
        return lgamma(present) - lgamma(absent + present)

    def tabulate(self, shapes: Array, encoding: Encoding) -> wide_cells.CellTable | None:
        """Tabulate the wide cells."""
        if not encoding.flags.wide:
            return None
        return wide_cells.tabulate_wide_cells(shapes, jax.lax.stop_gradient(encoding))

    def corrections(
        self, shapes: Array, table: PyTree, features: JointFeatures, like: Array
    ) -> Array:
        """Add the probability of the wide cells."""
        total, wide = super().corrections(shapes, table, features, like), features.wide_cells
        if wide is None or features.absent is None:
            return total
        return total + wide_cells.integrate_wide_cells(shapes, table, features.absent, wide, like)

    def variances_within_rows(self, params: AnyArray) -> AnyArray:
        """Allow for what the other columns show of G₀."""
        shapes = params.clip(1)
        own, total = shapes[:, :-1], shapes.sum(axis=1, keepdims=True)
        means = own / (own + shapes[:, -1:])
        return (means * (1 - means)) ** 2 * (1 / own + 1 / (total - own))

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Give a constant column the shape that puts its mean on its value."""
        odds = cells.constant[:, 0] / jnp.where(cells.varies, 1, cells.constant[:, 1])
        pinned = jnp.clip(odds[None] * params[:, -1:], MIN_SHAPE, MAX_SHAPE)
        return params.at[:, :-1].set(jnp.where(cells.varies, params[:, :-1], pinned))

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        logs = log_gamma(key, params)
        return jax.nn.sigmoid(logs[:, :-1] - logs[:, -1:])
