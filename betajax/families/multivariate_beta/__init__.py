"""The multivariate Beta distribution of Olkin and Liu."""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import at_edges, edge_widths, half_widths, mean_log_shift
from betajax.families.core.continuous import ContinuousFamily
from betajax.families.core.continuous_encoder import ContinuousEncoder, Logs
from betajax.families.core.draws import log_gamma
from betajax.families.core.layouts import Layout, against_the_rest
from betajax.families.core.shapes import MAX_SHAPE, MIN_SHAPE
from betajax.families.multivariate_beta.covariance import shared_gamma_covariances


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
        return jnp.stack(jnp.broadcast_arrays(params[..., :-1], params[..., -1:]), axis=-1)


class MultivariateBetaEncoder(ContinuousEncoder):
    """Reads each row's odds as one group of parts."""

    layout = SharedPart()

    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Return the logarithms of (y, 1)/(1 + Σy), where y = x/(1 − x)."""
        cells, flags = encoding
        used = jnp.broadcast_to(cells.varies[:, None], columns.shape)
        zero, one = (side & used & flags.edges for side in at_edges(columns, cells))
        present = used & ~zero

        # A one is spread evenly over its cell, like a rounded value.
        half_edge = edge_widths(cells)[:, 1:] / 2
        x = jnp.where(present & ~one, columns, self.padding)
        half = jnp.where(one, half_edge, half_widths(x, cells.step) if flags.ties else 0)
        x, rest = jnp.where(one, 1 - half_edge, x), jnp.where(one, half_edge, 1 - x)
        log_x = jnp.log(x)
        log_rest = jnp.where(x < 0.5, jnp.log1p(-jnp.minimum(x, 0.5)), jnp.log(rest))
        odds = jnp.where(present, x / rest, 0)
        total = odds.sum(axis=0, keepdims=True)
        log_total = jnp.log1p(total)
        if flags.ties or flags.edges:
            rest_shift = mean_log_shift(half / rest)
            log_x, log_rest = log_x + mean_log_shift(half / x), log_rest + rest_shift
            # In one column at a time, 1 + Σy is a ratio of two linear functions.
            top_shift = mean_log_shift(half / rest * (total - odds) / (1 + total))
            log_total += jnp.where(present, top_shift - rest_shift, 0).sum(axis=0, keepdims=True)
        log_x, log_rest = jnp.where(present, log_x, 0), jnp.where(present, log_rest, 0)

        # A row of ones bounds G₀ only from above. It trades the even spread for the exact tail of
        # each margin, in equal shares, which keeps the result below the true likelihood.
        all_ones = (one | ~used).all(axis=0, keepdims=True)
        tail = jnp.where(one & all_ones, 1 / jnp.maximum(cells.varies.sum(dtype=x.dtype), 1), 0)
        own = log_x - log_rest - log_total - tail * log_x
        shared = -log_total - (tail * log_rest).sum(axis=0, keepdims=True)
        offset = ((tail - 1) * (log_x + log_rest)).sum(axis=0)
        edges = jnp.vstack([zero.astype(x.dtype), tail])
        return Logs(jnp.vstack([own, shared])[None], offset, edges)

    def parts(self, logs: Array, edges: Array | None) -> Array:
        """Return (y, 1)/(1 + Σy)."""
        if edges is None:
            return jnp.exp(logs)
        zero, tail = jnp.split(edges, 2)
        return jnp.exp(logs) * (1 - jnp.vstack([zero, tail.sum(axis=0)])[None])


class MultivariateBeta(ContinuousFamily):
    """Positively dependent columns xᵢ = Gᵢ/(Gᵢ + G₀), for independent Gᵢ ~ Gamma(aᵢ).

    `params` has shape (K, d + 1), with the shared shape a₀ last. Column i is Beta(aᵢ, a₀). Exact
    zeros and ones are censored.
    """

    encoder = MultivariateBetaEncoder("MultivariateBeta")
    layout = encoder.layout

    def cross_covariances(self, params: Array) -> Array:
        """Return the covariances that the shared Gamma variable induces."""
        return shared_gamma_covariances(params)

    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return each part against the rest for the zeros, then (a₀, aᵢ) for the ones."""
        zeros = against_the_rest(shapes[:, 0])[:, :-1]
        ones = self.marginal_shapes(shapes[:, 0])[..., ::-1]
        return jnp.concatenate([zeros, ones], axis=1), edge_widths(cells).T.ravel()

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Give a constant column the shape that puts its mean on its value."""
        odds = cells.constant[:, 0] / jnp.where(cells.varies, 1, cells.constant[:, 1])
        pinned = jnp.clip(odds[None] * params[:, -1:], MIN_SHAPE, MAX_SHAPE)
        return params.at[:, :-1].set(jnp.where(cells.varies, params[:, :-1], pinned))

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        logs = log_gamma(key, params)
        return jax.nn.sigmoid(logs[:, :-1] - logs[:, -1:])
