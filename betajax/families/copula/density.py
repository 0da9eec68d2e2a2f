"""The log-density of `CopulaBeta`, from tables of normal scores that each pass makes once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.cells.geometry import averaging_gap, edge_widths
from betajax.data.batch import DataFlags
from betajax.families.beta import AveragedBeta
from betajax.families.copula import gaussian, normal_scores, score_tables
from betajax.families.copula.conditioning import log_box
from betajax.families.copula.encoder import Boxes, CopulaFeatures, relative_spreads
from betajax.families.core.continuous import Natural
from betajax.families.core.marked_rows import on_marked_rows
from betajax.runtime.arrays import dot
from betajax.special.gamma import log_normaliser

_MARGINS = AveragedBeta()
_CHUNK_SIZE = 2**18
"""Each row of a box has a covariance matrix per component. So many entries stay in the cache."""


class CopulaTables(NamedTuple):
    """What K components contribute to the log-densities of any block."""

    margins: tuple[Array, Array]
    shapes: Array
    dependence: gaussian.Dependence
    table: Array
    levels: Array | None
    edges: gaussian.Edges | None
    normalisers: Array  # (2, K, d): each margin's −log B, as a natural term and from the shapes.


def tabulate_copula(
    margins: Natural, dependence: gaussian.Dependence, encoding: Encoding
) -> CopulaTables:
    """Tabulate the scores at the nodes of the grid and, for the lower bound, at the edge cells."""
    (cells, flags), shapes = encoding, jnp.where(margins.parts > 0, margins.parts, 1)
    # The statistic of the first counts the values, so a cell that needs no normaliser gives back
    # the second.
    normalisers = jnp.stack([margins.groups, -log_normaliser(margins.parts)])
    widths = edge_widths(cells)
    nodes = [jnp.tile(grid, (len(widths), 1)) for grid in score_tables.nodes(shapes.dtype, flags)]
    score = functools.partial(normal_scores.exact_scores, shapes[:, :, None])
    if flags.edges and not flags.wide:
        lower = np.array([True, False])
        ends = jnp.where(lower, widths, 1 - widths), jnp.where(lower, 1 - widths, widths)
        # Together, so that the scores are compiled once.
        at_ends, at_nodes = jnp.split(
            score(*map(jnp.hstack, zip(ends, nodes, strict=True))), [2], axis=-1
        )
        offsets = -normalisers[1, ..., None] - jnp.log(widths)[None]
        edges = gaussian.Edges(jnp.where(lower, at_ends, -at_ends), offsets, -normalisers[0])
    else:
        at_nodes, edges = score(*nodes), None
    table = score_tables.tabulate(at_nodes)
    return CopulaTables(
        _MARGINS.coefficients(margins, Encoding(cells, DataFlags())),
        shapes,
        dependence,
        table,
        _tabulate_levels(table, margins.parts, dependence, encoding) if flags.few_levels else None,
        edges,
        normalisers,
    )


def copula_log_densities(tables: CopulaTables, features: CopulaFeatures) -> Array:
    """Return the log-densities less the offset, (K, B)."""
    plain, boxes = _near_centres(tables, features), features.boxes
    if boxes is None:
        return plain
    d, k = len(features.values), len(plain)
    rows, most = (boxes, features.margins[: 2 * d]), max(_CHUNK_SIZE // (k * d**2), 4)
    exact = on_marked_rows(lambda r: _over_boxes(tables, *r), boxes.marked, rows, plain, most)
    return jnp.where(boxes.marked[None], exact, plain)


def _near_centres(tables: CopulaTables, features: CopulaFeatures) -> Array:
    """Return the log-densities, with the mean density over any cell to second order."""
    logs, changes = features.margins[: 2 * len(features.values)], []
    if features.places is None:
        x = features.values
        scores = normal_scores.exact_scores(tables.shapes[:, :, None], x, 1 - x)
        margins = _MARGINS.log_densities(tables.margins, logs)
    elif tables.levels is not None:
        terms, scores, *changes = score_tables.look_up(tables.levels, features.places)
        margins = terms + tables.margins[1][:, None]
    else:
        scores, deviations = score_tables.interpolate(tables.table, features.places)
        margins = _MARGINS.log_densities(tables.margins, logs)
        if deviations is not None:
            margins -= _rounding_losses(tables.dependence, deviations).sum(axis=1)
            if features.spreads is not None:
                changes = [_margin_changes(tables.shapes, features.spreads), deviations]
    if changes:
        by_copula = gaussian.couple(tables.dependence.coupling, scores) * changes[1]
        margins += averaging_gap(changes[0] - by_copula)
    if tables.edges is None or features.sides is None:
        return margins + gaussian.log_copula(tables.dependence, scores)
    sides = features.sides
    return margins + gaussian.censored_log_copula(tables.dependence, tables.edges, scores, sides)


def _over_boxes(tables: CopulaTables, boxes: Boxes, logs: Array) -> Array:
    """Return the log probability of each row's intervals, times the density of its points."""
    if isinstance(boxes.ends, tuple):
        places = jax.tree.map(lambda *pair: jnp.hstack(pair), *boxes.ends)
        scores = score_tables.interpolate(tables.table, places)[0]
    else:
        logits = jnp.hstack(jnp.unstack(boxes.ends))
        scores = normal_scores.scores_at_logits(tables.shapes[:, :, None], logits)
    ends = jnp.stack(jnp.split(scores, 2, axis=2))
    points, used = (mask.astype(logs.dtype) for mask in (boxes.points, boxes.sweeps.any(axis=0)))
    margins = dot(tables.margins[0], logs * points.repeat(2, axis=0))
    margins += dot(tables.normalisers[0], used) - dot(tables.normalisers[1], used - points)
    correlation = tables.dependence.correlation
    return margins + log_box(correlation, ends, *boxes[2:])


def _margin_changes(shapes: Array, spreads: Array) -> Array:
    """Return how each margin's log-density changes over a deviation in the cell, (K, d, B)."""
    return (shapes[..., :1] - 1) * spreads[:1] - (shapes[..., 1:] - 1) * spreads[1:]


def _rounding_losses(dependence: gaussian.Dependence, deviations: Array) -> Array:
    """Return what the mean over each cell, (K, d, B), is below the log copula at its centre.

    Like the margins' mean logarithms, it keeps equal columns from gaining freely.
    """
    return dependence.excess[..., None] * deviations**2 / 2


def _tabulate_levels(
    table: Array, shapes: Array, dependence: gaussian.Dependence, encoding: Encoding
) -> Array:
    """Work out, for each level, all of the log-density that involves one column only."""
    x, places = score_tables.levels(encoding)
    scores, deviations = score_tables.interpolate(table, places)
    assert deviations is not None
    logs = _MARGINS.encoder.logs(
        x, Encoding(encoding.cells, DataFlags(edges=True, ties=True))
    ).parts
    terms = (shapes[..., None] * logs[None]).sum(axis=2) - _rounding_losses(dependence, deviations)
    if encoding.flags.rough:
        return score_tables.tabulate_levels(terms, scores)
    inside = (x > 0) & encoding.cells.varies[:, None]
    spreads = relative_spreads(jnp.where(inside, x, 0.5), inside, encoding.cells)
    return score_tables.tabulate_levels(terms, scores, _margin_changes(shapes, spreads), deviations)
