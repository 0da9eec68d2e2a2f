"""The check of rows against a mixture that already exists."""

from typing import Any, NamedTuple

import numpy as np

from betajax.cells.fractions import coarsen
from betajax.data.arguments import as_log_priors
from betajax.data.batch import Batch, DataFlags
from betajax.data.intervals import Intervals
from betajax.data.validation import as_rows, check_rows
from betajax.data.weights import as_weights, weigh
from betajax.mixture import Mixture, assemble, cast, check_mixture
from betajax.mixture.forms import over_intervals, working_form
from betajax.runtime.tracing import AnyArray, is_traced, may_hold, namespace, to_host


class Evaluation(NamedTuple):
    """A mixture's working form, checked rows in its dtype, and what those rows may hold."""

    mixture: Mixture
    batch: Batch
    flags: DataFlags


def read_rows(
    mixture: Mixture,
    x: Any,
    sample_weight: Any = None,
    *,
    weight_kind: str | None = None,
    labels: Any = None,
    row_prior: Any = None,
    clean: bool = False,
    pad: bool = False,
    as_points: bool = False,
) -> tuple[Evaluation, AnyArray]:
    """Check `x` against the mixture. With `pad`, similar numbers of rows share a program.

    With a `weight_kind` the weights are counted in rows. The second result is then the caller's
    weight that is worth one row. With `as_points`, inner values do not stand for their cells.
    """
    check_mixture(mixture)
    if isinstance(x, Intervals):
        mixture, clean = over_intervals(mixture), False
    encoder = mixture.family.encoder
    x = as_rows(encoder, x, mixture.n_columns)
    mixture = cast(mixture, x.dtype)
    if weight_kind is None:
        weights, unit = as_weights(sample_weight, x), np.ones((), x.dtype)
    else:
        weights, unit, _ = weigh(sample_weight, x, weight_kind, need_some=False)
    batch = check_rows(encoder, x, weights, mixture.cells, clean)
    batch = batch if as_points else batch._replace(x=coarsen(batch.x, mixture.cells))
    clean = clean and mixture.masses is None and mixture.cells.coarsened is None
    mixture = working_form(mixture)
    encoder = mixture.family.encoder
    flags = DataFlags() if clean else encoder.find_flags(batch.x, mixture.cells)
    flags = mixture.cells.for_new_rows(flags.untied if as_points else flags)
    if flags.ties:
        flags = flags.with_levels(encoder.find_levels(batch.x, batch.weights, mixture.cells))
    batch = batch._replace(log_priors=as_log_priors(row_prior, labels, x, mixture.n_components))
    if not is_traced(batch):
        batch = batch._replace(x=encoder.pack(batch.x))
        batch = batch.padded(encoder.padding) if pad else batch
    return Evaluation(mixture, batch, flags), unit


def read_points(mixture: Mixture, x: Any, sample_weight: Any = None, **options: Any) -> Evaluation:
    """Check rows as `read_rows` does, for a density, which takes each inner value as a point."""
    return read_rows(mixture, x, sample_weight, as_points=True, **options)[0]


def read_recorded(
    mixture: Mixture, x: Any, sample_weight: Any = None, **options: Any
) -> Evaluation:
    """Check rows for a prediction or a likelihood, which need cells where a component is narrow."""
    mixture, batch, _ = points = read_points(mixture, x, sample_weight, **options)
    if options.get("clean") or (coarse := keep_unresolved_steps(mixture)) is None:
        return points
    encoder, cells = mixture.family.encoder, coarse.cells
    batch = batch._replace(x=coarsen(batch.x, cells))
    flags = cells.for_new_rows(encoder.find_flags(batch.x, cells))
    return Evaluation(coarse, batch, flags.with_levels(encoder.find_all_levels(batch.x, cells)))


def keep_unresolved_steps(mixture: Mixture) -> Mixture | None:
    """Keep only the steps of columns in which a cell is not like a point. None if there is none."""
    family, cells = mixture.family, mixture.cells
    if not may_hold(cells.step > 0):
        return None
    unresolved = family.unresolved_columns(mixture.params, cells)
    if cells.coarsened is not None:
        unresolved = unresolved | (cells.coarsened > 0)
    if not may_hold(unresolved):
        return None
    cells = cells._replace(step=namespace(unresolved).where(unresolved, cells.step, 0))
    return assemble(family, mixture.weights, mixture.params, cells)


def as_recorded(mixture: Mixture, flags: DataFlags) -> tuple[Mixture, DataFlags]:
    """Return what `read_recorded` would for the training rows, given the flags of their fit."""
    coarse = keep_unresolved_steps(to_host(mixture)) if flags.ties else None
    return (mixture, flags.untied) if coarse is None else (coarse, flags)
