"""A fit over chunks: a search on a sample in memory, then exact passes over the source."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding, new_cells
from betajax.cells.fractions import coarsen
from betajax.data.arguments import refuse_traced
from betajax.data.batch import Batch, DataFlags
from betajax.data.chunks import Chunks
from betajax.data.devices import Placement
from betajax.em.expectation import expect_rows
from betajax.fitting.degeneracy import mark_redundant
from betajax.fitting.driver import add_on_host, over_devices, run_pass_by_pass
from betajax.fitting.em_state import transfer
from betajax.fitting.inputs import Inputs, as_resolution, validate, with_piles
from betajax.fitting.options import FitOptions
from betajax.fitting.point_masses import with_masses
from betajax.fitting.problem import encode
from betajax.fitting.refinement import refine
from betajax.fitting.result import FitResult, finalise, publish
from betajax.fitting.solve import reach_maximum, solve_best
from betajax.fitting.survey import Survey, read_chunks, survey
from betajax.mixture import Mixture
from betajax.mixture.density import sum_log_probs
from betajax.mixture.inputs import as_recorded
from betajax.runtime.tracing import PyTree, to_host


def fit_chunks(key: Array, chunks: Chunks, n_components: int, options: FitOptions) -> FitResult:
    """Fit as `fit` does, holding only one piece of the data at a time."""
    refuse_traced("A fit over chunks cannot be traced.", key, vars(options))
    if options.labels is not None or options.row_prior is not None:
        raise ValueError("A fit over chunks takes no labels or row_prior.")
    encoder, bounds, given = options.fitted_family.encoder, options.data_bounds, options.cells
    steps = given.step * given.span if isinstance(given, Cells) else options.resolution
    seen = survey(
        chunks, encoder, bounds, np.asarray(jax.random.key_data(key)), options.weight_kind, steps
    )
    inputs = _validate_sample(seen, n_components, options)
    if inputs.encoding.cells.piles is None:
        inputs = with_masses(inputs, None)
    else:
        inputs = solve_best(key, inputs, options.callback)[0]
    problem = encode(inputs)
    state, sort = reach_maximum(key, inputs, problem, options.callback)
    if finer := refine(inputs, state.iterate.mixture):
        inputs, problem = finer, encode(finer)
        state, sort = reach_maximum(key, inputs, problem, options.callback)
    devices = options.devices or [None]
    dtype, flags, placement = seen.rows.dtype, inputs.encoding.flags, Placement.over(devices)

    def checked_pieces() -> Iterator[Batch]:
        weight = 0.0
        for _, batch in read_chunks(chunks, encoder, bounds, steps, seen.rows):
            weight += batch.weights.sum()
            piece = Batch(coarsen(batch.x, inputs.encoding.cells), batch.weights / seen.unit)
            yield placement.put(piece.padded(encoder.padding, len(devices)))
        if not np.isclose(weight, seen.total_weight, rtol=1e-9, atol=0):
            raise ValueError("The source gave other rows when it was read again.")

    def add_up(function: Callable[..., PyTree], mixture: Mixture, flags: DataFlags) -> PyTree:
        visit = functools.partial(over_devices, placement, to_host(mixture), function=function)
        return add_on_host((visit(piece, flags) for piece in checked_pieces()), dtype)

    state = transfer(state, dtype.type(seen.total_weight / seen.weights.sum()))
    problem = problem._replace(offset=np.zeros((), dtype))  # These passes include it.
    expect = functools.partial(add_up, expect_rows, flags=flags)
    state = run_pass_by_pass(problem, state, inputs.rule, expect, options.callback)

    def loss(*mixtures: Mixture) -> np.ndarray:
        before, after = (expect(each).log_likelihood for each in mixtures)
        return before - after

    state = mark_redundant(problem, state, loss)
    result = finalise(inputs, state, sort, problem.offset)
    if not flags.ties:
        return publish(result)
    exact = inputs.unit * add_up(sum_log_probs, *as_recorded(result.mixture, flags))
    return publish(result._replace(log_likelihood=jax.device_put(exact)))


def _validate_sample(seen: Survey, n_components: int, options: FitOptions) -> Inputs:
    """Return the inputs of a fit to the sample, with the cells and the flags of all the data."""
    encoder, cells = options.fitted_family.encoder, options.cells
    if cells is None:
        steps = as_resolution(options.resolution, seen.rows)
        x, repeats = seen.checked(encoder, options.data_bounds, steps)
        cells = seen.find_cells(encoder, new_cells(x, options.data_bounds), steps)
        cells = encoder.with_fractions(x, repeats, cells) if steps is None else cells
        cells = with_piles(cells, coarsen(x, cells), repeats, options.fitted_family, options)
    options = options.replace(cells=cells, bounds=None, resolution=None, devices=None)
    options = options.replace(sample_weight=seen.weights / seen.unit, weight_kind="frequency")
    inputs = validate(seen.rows, n_components, options)
    cells = inputs.encoding.cells
    rows = coarsen(np.nan_to_num(seen.extremes, nan=0.5), cells)
    if seen.has_missing or inputs.encoding.flags.missing:
        rows = np.concatenate([rows, np.nan * rows[:1]])
    flags = cells.for_new_rows(encoder.find_flags(rows, cells))
    encoding = Encoding(cells, flags.with_levels(inputs.encoding.flags.levels))
    unit = seen.rows.dtype.type(seen.unit)
    return inputs._replace(
        encoding=encoding, search_flags=encoder.search_flags(encoding), unit=unit
    )
