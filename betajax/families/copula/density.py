"""The log-density of `CopulaBeta`, from tables of normal scores that each pass makes once."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.cells.geometry import edge_widths
from betajax.data.batch import DataFlags
from betajax.families.beta import AveragedBeta
from betajax.families.copula import gaussian, normal_scores, score_tables
from betajax.families.copula.encoder import CopulaFeatures
from betajax.families.core.continuous import Natural

_MARGINS = AveragedBeta()


class CopulaTables(NamedTuple):
    """What K components contribute to the log-densities of any block."""

    margins: tuple[Array, Array]
    shapes: Array
    dependence: gaussian.Dependence
    table: Array
    edges: gaussian.Edges


def tabulate_copula(
    margins: Natural, dependence: gaussian.Dependence, encoding: Encoding
) -> CopulaTables:
    """Tabulate the scores at the nodes of the grid and at the ends of the edge cells."""
    shapes = jnp.where(margins.parts > 0, margins.parts, 1)
    widths = edge_widths(encoding.cells)
    lower = np.array([True, False])
    ends = jnp.where(lower, widths, 1 - widths), jnp.where(lower, 1 - widths, widths)
    nodes = [
        jnp.tile(grid, (len(widths), 1))
        for grid in score_tables.nodes(shapes.dtype, encoding.flags)
    ]
    score = functools.partial(normal_scores.exact_scores, shapes[:, :, None])
    if encoding.flags.exact:
        # Apart, so that a few rows, which need no table, do not pay for it.
        at_ends, at_nodes = score(*ends), score(*nodes)
    else:
        # Together, so that the scores are compiled once.
        at_ends, at_nodes = jnp.split(
            score(*map(jnp.hstack, zip(ends, nodes, strict=True))), [2], axis=-1
        )
    table = score_tables.tabulate(at_nodes)
    if encoding.flags.few_levels:
        table = _tabulate_levels(table, margins.parts, dependence, encoding)
    return CopulaTables(
        _MARGINS.coefficients(margins, Encoding(encoding.cells, DataFlags())),
        shapes,
        dependence,
        table,
        # A censored value gives back its margin's normaliser, and is spread over its cell.
        gaussian.Edges(
            jnp.where(lower, at_ends, -at_ends),
            -margins.groups[..., None] - jnp.log(widths)[None],
        ),
    )


def copula_log_densities(coefficients: CopulaTables, features: CopulaFeatures) -> Array:
    """Return the log-densities less the offset, (K, B)."""
    if features.places is None:
        x = features.values
        scores = normal_scores.exact_scores(coefficients.shapes[:, :, None], x, 1 - x)
        margins = _log_margins(coefficients, features)
    elif features.places.fraction is None:
        scores, terms = score_tables.look_up(coefficients.table, features.places)
        margins = terms + coefficients.margins[1][:, None]
    else:
        scores, variances = score_tables.interpolate(coefficients.table, features.places)
        margins = _log_margins(coefficients, features)
        if variances is not None:
            margins -= _rounding_losses(coefficients.dependence, variances).sum(axis=1)
    return margins + _log_copula(coefficients, features, scores)


def _log_margins(coefficients: CopulaTables, features: CopulaFeatures) -> Array:
    logs = features.margins[: 2 * len(features.values)]
    return _MARGINS.log_densities(coefficients.margins, logs)


def _log_copula(coefficients: CopulaTables, features: CopulaFeatures, scores: Array) -> Array:
    """Return the copula's log-density, (K, B), given the scores of the inner values."""
    if features.sides is None:
        return gaussian.log_copula(coefficients.dependence, scores)
    return gaussian.censored_log_copula(
        coefficients.dependence, coefficients.edges, scores, features.sides
    )


def _rounding_losses(dependence: gaussian.Dependence, variances: Array) -> Array:
    """Return what the mean over each cell, (K, d, B), is below the log copula at its centre.

    Like the margins' mean logarithms, it keeps equal columns from gaining freely.
    """
    return dependence.excess[..., None] * variances / 2


def _tabulate_levels(
    table: Array, shapes: Array, dependence: gaussian.Dependence, encoding: Encoding
) -> Array:
    """Work out, for each level, all of the log-density that involves one column only."""
    x, places = score_tables.levels(encoding)
    scores, variances = score_tables.interpolate(table, places)
    assert variances is not None
    logs = _MARGINS.encoder.logs(
        x, Encoding(encoding.cells, DataFlags(edges=True, ties=True))
    ).parts
    terms = (shapes[..., None] * logs[None]).sum(axis=2) - _rounding_losses(dependence, variances)
    return score_tables.tabulate_levels(scores, terms)
