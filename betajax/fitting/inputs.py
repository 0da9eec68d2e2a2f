"""The first stage of a fit: check the arguments, and learn how the data was recorded."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding, new_cells
from betajax.cells.fractions import coarsen, coarsened
from betajax.cells.piles import find_piles
from betajax.cells.ranges import estimate_bounds
from betajax.cells.tails import with_tails
from betajax.data.arguments import as_floats, as_log_priors, as_number, check_count, check_size
from betajax.data.batch import Batch, DataFlags
from betajax.data.blocks import SparseRows, count_rows
from betajax.data.devices import Placement
from betajax.data.intervals import Intervals
from betajax.data.validation import as_rows, check_rows
from betajax.data.weights import is_wide, weigh
from betajax.em import Constraints
from betajax.families.inflated import inflate
from betajax.families.protocols import Encoder, Family
from betajax.fitting.options import FitOptions
from betajax.fitting.stopping import StoppingRule
from betajax.mixture import Mixture, assemble, cast
from betajax.mixture.forms import reading
from betajax.runtime.arrays import is_count, take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import (
    AnyArray,
    certainly,
    is_spread,
    is_traced,
    jit_unless_on_host,
    namespace,
    possibly,
    to_host,
)

_GATHERED_ROWS = 2**16


class Inputs(NamedTuple):
    """The checked arguments of a fit."""

    family: Family
    batch: Batch  # The rows, with their weights counted in rows.
    unit: AnyArray  # The caller's sample weight that is worth one row.
    encoding: Encoding
    constraints: Constraints
    rule: StoppingRule
    init: Mixture | None
    n_init: AnyArray
    blank_history: AnyArray  # The history of no iterations, whose size must be static.
    placement: Placement
    search_flags: DataFlags | None = None  # Those of a cheaper likelihood for the search, if any.
    merged_rows: AnyArray = np.float32(0)  # The number of rows, if their repeats were merged.
    chooses_columns: AnyArray = np.False_
    thorough: AnyArray = np.True_  # This and the next two are those of `FitOptions`.
    sure_piles: AnyArray = np.False_
    scouting: AnyArray = np.False_
    searched: AnyArray = np.False_  # `init` is the result of a search, so none is needed.
    unscreened: AnyArray = np.False_  # Masses are wanted, but a trace hid the rows from the screen.


def validate(
    x: Any,
    n_components: int,
    options: FitOptions,
    key: Any = None,
    sweep: bool = False,
    covariates: Any = None,
) -> Inputs:
    """Check the arguments of `fit`, or of a `sweep` over K. An error names the fault."""
    family, init, placement = options.fitted_family, options.init, Placement.of(x)
    if init is not None and (init.n_components, init.family) != (n_components, family):
        raise ValueError(
            f"init has {init.n_components} components of {init.family}, but the fit asks for "
            f"{n_components} of {family}."
        )
    family = reading(x, family)
    unstated = options.cells is None and (options.bounds is None or isinstance(options.bounds, str))
    if unstated and init is not None and init.cells.tails is not None:
        # The start's shapes mean something only between its own estimated bounds.
        cells = (
            init.cells if is_traced(key, x, vars(options)) else init.cells._replace(freedom=None)
        )
        options = options.replace(cells=cells, bounds=None, resolution=None)
    if isinstance(x, Intervals) or _holds_more_than_points(options):
        options = options.replace(clean=False)
    sharded = placement.mesh is not None
    x = placement.put(x) if sharded else x
    x = as_rows(family.encoder, x, getattr(init, "n_columns", None), keep_spread=sharded)
    family.check(x.dtype, options.shape_prior)
    check_size(n_components, x)
    rule, n_init = _stopping_rule(options, x.dtype), check_count("n_init", options.n_init, 1)
    constraints = options.constraints(np.ones(n_components, bool), x.dtype)
    log_priors = as_log_priors(options.row_prior, options.labels, x, n_components)
    if is_spread(x) and is_spread(options.sample_weight):
        options = options.replace(sample_weight=placement.put(options.sample_weight))

    if x.shape[1] == 1 and n_components > 1 and not sweep and getattr(init, "masses", None) is None:
        options = options.replace(point_masses=False)  # The user may have counted the pile.

    eager = not is_traced(key, x, vars(options))
    choosing = chooses_columns(x, options) and (sweep or n_components > 1)
    if choosing and not eager:
        raise ValueError(
            "select_columns needs a look at the data. Under jit, vmap or grad, leave it off and "
            "pass an earlier fit as init, whose columns are then kept."
        )
    options = options.replace(select_columns=choosing, sure_piles=options.sure_piles or choosing)
    batch, unit, cells = read_training_rows(family, x, options, log_priors, eager, covariates)
    merged = batch.x.shape[0] < x.shape[0]
    stated = options.cells is not None or options.fixed is not None or cells.piles is not None
    unscreened = (
        is_traced(batch.x, batch.weights, cells) and _wants_masses(family, options) and not stated
    )
    if choosing:
        cells = cells._replace(freedom=np.zeros_like(cells.step))
    elif options.fixed is not None or not family.can_choose_columns():
        cells = cells._replace(freedom=None)
    if options.searched and not sweep:
        init = options.searched[0]
    if init is not None:
        init, cells = _with_same_categories(cast(init, x.dtype), cells)
    encoding = Encoding(cells, find_flags(family.encoder, batch, cells, options))
    if options.scouting:
        encoding = Encoding(cells, family.encoder.search_flags(encoding) or encoding.flags)
    if is_traced(log_priors):
        possible = jnp.isfinite(batch.log_priors.max(axis=1))
        batch = batch._replace(valid=possible if batch.valid is None else batch.valid & possible)
    if namespace(batch) is np:
        least = 0 if merged else options.least_rows  # Rows are merged because each is costly.
        batch, placement = _arrange(family.encoder, batch, encoding, options.devices, least)
    elif batch.weights is None:
        batch = batch._replace(weights=_row_weights(batch))
    return Inputs(
        family=family,
        batch=placement.put(batch),
        unit=unit,
        encoding=encoding,
        constraints=constraints,
        rule=rule,
        init=init,
        n_init=np.int32(n_init),
        blank_history=_blank_history(int(rule.max_iter), x.dtype),
        placement=placement,
        search_flags=family.encoder.search_flags(encoding),
        merged_rows=np.float32(merged * x.shape[0]),
        chooses_columns=np.bool_(choosing),
        thorough=np.bool_(options.thorough),
        sure_piles=np.bool_(options.sure_piles),
        scouting=np.bool_(options.scouting),
        searched=np.bool_(len(options.searched) > 0),
        unscreened=np.bool_(unscreened),
    )


def chooses_columns(x: Any, options: FitOptions) -> bool:
    """Tell whether a fit to the rows `x` chooses its columns. Raise `ValueError` if it cannot."""
    family, wish = options.fitted_family, options.select_columns
    if wish and not (family.can_choose_columns() and options.fixed is None):
        if wish == "auto":
            return False
        reason = "fixed components" if family.can_choose_columns() else repr(family)
        raise ValueError(
            "select_columns=True needs independent Beta, Binomial or Categorical columns that are "
            f"free to change, so it cannot go with {reason}."
        )
    if wish != "auto":
        return bool(wish)
    return is_wide(x, options.sample_weight, options.weight_kind)


def _with_same_categories(init: Mixture, cells: Cells) -> tuple[Mixture, Cells]:
    """Make room in both for the category codes of the other."""
    if not (size := init.family.count_categories(init.params)):
        return init, cells
    marks, size = cells.categories, max(size, cells.categories.shape[1])
    marks = namespace(marks).pad(marks, ((0, 0), (0, size - marks.shape[1])))
    params = init.family.with_categories(init.params, size)
    init = assemble(init.family, init.weights, params, init.cells, init.masses)
    return init, cells._replace(categories=marks)


def _holds_more_than_points(options: FitOptions) -> bool:
    """Tell whether the given model makes edge values or missing ones out of clean rows."""
    cells = options.cells or getattr(options.init, "cells", None)
    parts = getattr(cells, "coarsened", None), getattr(options.init, "masses", None)
    return any(part is not None for part in parts)


def read_training_rows(
    family: Family,
    x: AnyArray,
    options: FitOptions,
    log_priors: AnyArray = None,
    eager: bool = False,
    covariates: Any = None,
) -> tuple[Batch, AnyArray, Cells]:
    """Return the checked rows, the sample weight that is worth one of them, and their cells.

    Only an `eager` fit can weigh doubtful piles, or find more than its start has.
    """
    weights, unit, repeats = weigh(options.sample_weight, x, options.weight_kind)
    encoder, init = family.encoder, options.init
    if estimated := isinstance(options.bounds, str):
        options = options.replace(bounds=_estimate_bounds(encoder, x, repeats, options.resolution))
    cells = _known_cells(x, options)
    batch = check_rows(encoder, x, weights, cells, options.clean)
    batch = batch._replace(log_priors=log_priors, covariates=covariates)
    inherited = None if eager or init is None else cast(init, x.dtype).cells
    if options.cells is None:
        exact, blank = (
            options.clean and options.resolution is None,
            new_cells(x, options.data_bounds),
        )
        steps = as_resolution(0 if exact else options.resolution, x)
        cells = to_host(_find_cells(encoder, batch.x, repeats, blank, steps))
        if estimated:
            cells = with_tails(batch.x, repeats, cells, encoder.free_ranges(x.shape[1]))
        elif inherited is not None:
            cells = cells._replace(grid=inherited.grid, freedom=inherited.freedom)
            cells = coarsened(cells, inherited.coarsened)
        elif steps is None and not is_traced(batch, cells):
            cells = encoder.with_fractions(*_in_view(batch.x, repeats), cells)
    batch = batch._replace(x=coarsen(batch.x, cells))
    if namespace(batch, cells) is np:
        # Cross-validation could not deal out the parts of a row that merged other weights.
        whole = weights is None or (np.array_equal(weights, repeats) and is_count(weights).all())
        alone = log_priors is None and covariates is None
        if whole and alone and (merged := encoder.merge_repeats(batch, cells)):
            batch, repeats = merged, merged.weights
    if inherited is not None and options.point_masses and family.inflated() is not None:
        return batch, unit, cells._replace(piles=inherited.piles)
    return batch, unit, with_piles(cells, batch.x, repeats, family, options, doubtful=eager)


def _estimate_bounds(
    encoder: Encoder, x: AnyArray, repeats: AnyArray, resolution: Any
) -> np.ndarray:
    """Return the bounds that "data" stands for, (d, 2), or raise `ValueError`."""
    free, steps = encoder.free_ranges(x.shape[1]), as_resolution(resolution, x)
    if x.ndim > 2 or not free.any():
        raise ValueError(
            f'bounds="data" needs columns of measurements, which these rows of {encoder.name} are '
            "not."
        )
    if is_traced(x, repeats, steps):
        raise ValueError(
            'bounds="data" needs a look at the data. Under jit, vmap or grad, pass '
            'cells=find_cells(x, bounds="data") from outside instead.'
        )
    x, repeats = to_host((x, repeats))
    bounds = np.tile(np.array([0, 1], x.dtype), (len(free), 1))
    bounds[free] = estimate_bounds(x[:, free], repeats, None if steps is None else steps[free])
    return bounds


def with_piles(
    cells: Cells,
    x: AnyArray,
    repeats: AnyArray | None,
    family: Family,
    options: FitOptions,
    doubtful: bool = True,
) -> Cells:
    """Return the cells with the piles that the fit should consider, for checked rows `x`."""
    init, piles = options.init, None
    if not _wants_masses(family, options):
        pass
    elif init is not None and options.fixed is not None:
        piles = None if init.masses is None else as_floats(init.cells.piles, x.dtype)
    elif options.cells is not None:
        piles = cells.piles
    elif not is_traced(x, repeats, cells):
        x, repeats = _in_view(x, repeats)
        # The screen passes over the columns that are left out.
        left_out = cells.constant + ~family.encoder.may_pile(x.shape[1])[:, None]
        # Beside so many columns, there are too few rows to tell a heap from a narrow component.
        least = (0, 1 if options.select_columns is True else 0)
        piles = find_piles(x, repeats, cells._replace(constant=left_out), doubtful, least)
    if piles is not None:
        piles = inflate(family).encoder.possible_piles(cells._replace(piles=piles))
        piles = piles if possibly(np.any, piles) else None
    return cells._replace(piles=piles)


def _wants_masses(family: Family, options: FitOptions) -> bool:
    return options.point_masses and not options.clean and family.inflated() is not None


def _in_view(x: AnyArray, repeats: AnyArray | None) -> tuple[AnyArray, AnyArray | None]:
    """Return concrete rows on the host. Those that are spread over devices give a sample."""
    if namespace(x, repeats) is np:
        return x, repeats
    stride = math.ceil(count_rows(x) / _GATHERED_ROWS)
    return to_host(take((x, repeats), slice(None, None, stride)))


def stated_cells(x: AnyArray, bounds: Any, resolution: Any) -> Cells:
    """Return plain cells with any steps that the user gave, against which `x` is checked."""
    cells, steps = new_cells(x, bounds), as_resolution(resolution, x)
    return cells if steps is None else cells._replace(step=steps / cells.span)


def _known_cells(x: AnyArray, options: FitOptions) -> Cells:
    """Return what the options say about the cells, before a look at the data."""
    if options.cells is None:
        return stated_cells(x, options.data_bounds, options.resolution)
    if not isinstance(options.cells, Cells) or options.cells.step.shape != x.shape[1:2]:
        raise ValueError(f"cells must come from find_cells, on data with {x.shape[1]} column(s).")
    return jax.tree.map(lambda part: as_floats(part, x.dtype), options.cells)


def as_resolution(resolution: Any, x: AnyArray) -> AnyArray | None:
    """Return one rounding step per column, or raise `ValueError`."""
    if resolution is None:
        return None
    steps = as_floats(resolution, x.dtype)
    if steps.shape not in [(), x.shape[1:2]] or certainly(lambda steps: ~(steps >= 0), steps):
        raise ValueError(f"resolution must be a step ≥ 0, or one per column; got {resolution!r}.")
    return steps + np.zeros(x.shape[1], x.dtype)


@jit_unless_on_host
def _find_cells(encoder: Encoder, *arguments: AnyArray) -> Cells:
    traced = is_traced(arguments)
    x, repeats, plain, steps = jax.lax.stop_gradient(arguments) if traced else arguments
    cells = encoder.find_cells(x, repeats, plain, steps)
    if (filled := encoder.fill_implied(x, cells)) is None:
        return cells
    # The steps stay, because implied values carry the rounding errors of a sum.
    again = encoder.find_cells(filled, repeats, plain, cells.step * cells.span)
    return again._replace(grid=cells.grid)


def find_flags(encoder: Encoder, batch: Batch, cells: Cells, options: FitOptions) -> DataFlags:
    """Return what the checked rows of a fit hold, with their levels."""
    if options.clean:
        rounded = options.resolution is not None and certainly(np.any, options.resolution)
        found = encoder.find_flags(batch.x, cells) if rounded else DataFlags()
        flags = dataclasses.replace(found, edges=False, missing=False, ties_in_cells=False)
    else:
        flags = encoder.find_flags(batch.x, cells)
    if flags.ties:
        flags = flags.with_levels(encoder.find_levels(batch.x, batch.weights, cells))
    if options.cells is not None:
        return cells.for_new_rows(flags)
    return dataclasses.replace(flags, edges_in_cells=flags.edges and is_traced(cells))


def _stopping_rule(options: FitOptions, dtype: Any) -> StoppingRule:
    return StoppingRule(
        as_number(options.tol, dtype, lambda tol: tol >= 0, "tol must be a number of nats ≥ 0"),
        np.int32(check_count("max_iter", options.max_iter, 1)),
        np.bool_(options.accelerate),
        target=np.array(-np.inf, dtype),
    )


def _blank_history(max_iter: int, dtype: Any) -> np.ndarray:
    # A check for NaN would take the padding for a fault.
    padding = -np.inf if jax.config.jax_debug_nans else np.nan
    return np.full(min(2 ** max((max_iter - 1).bit_length(), 10), 2**16), padding, dtype)


@program
def _row_weights(batch: Batch) -> Array:
    return batch._replace(valid=None).row_weights()


def _arrange(
    encoder: Encoder, batch: Batch, encoding: Encoding, devices: Any, least_rows: int
) -> tuple[Batch, Placement]:
    """Order and pack the rows, and pad them to a standard size that the devices can share."""
    if not is_traced(encoding) and (order := encoder.row_order(batch.x, encoding)) is not None:
        batch = jax.tree.map(lambda leaf: leaf.take(order, axis=0), batch)
    batch = batch._replace(x=encoder.pack(batch.x))
    devices = [None] if devices is None or isinstance(batch.x, SparseRows) else devices
    return batch.padded(encoder.padding, len(devices), least_rows), Placement.over(devices)
