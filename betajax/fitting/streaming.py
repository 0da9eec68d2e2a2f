"""A fit over chunks: a search on a sample in memory, then exact passes over the source."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from betajax.cells import Traits
from betajax.chunks import Chunks, survey
from betajax.em import expect_rows
from betajax.families.base import Family
from betajax.fitting import climb
from betajax.fitting.engine import reach_optimum
from betajax.fitting.job import plan
from betajax.fitting.problem import prepare
from betajax.fitting.result import FitResult, conclude
from betajax.mixture import Mixture, cast, sum_log_probs
from betajax.options import as_resolution, new_cells
from betajax.sharding import Placement
from betajax.tracing import PyTree, is_traced, to_host
from betajax.validation import Checked

_next_mixture = jax.jit(climb.next_mixture)
_absorb = jax.jit(climb.absorb)
_mark_unsound = jax.jit(climb.mark_unsound)


@functools.partial(jax.jit, static_argnums=0)
def _over_devices(
    function: Callable[..., PyTree],
    placement: Placement,
    mixture: Mixture,
    piece: Checked,
    traits: Traits,
) -> PyTree:
    return placement.sum(lambda shared, rows: function(shared, rows, traits), mixture, piece)


def fit_chunks(
    key: Array,
    chunks: Chunks,
    n_components: int,
    *,
    family: Family,
    init: Mixture | None,
    callback: climb.Callback | None,
    **options: Any,
) -> FitResult:
    """Fit as `fit` does, holding only one piece of the data at a time."""
    if is_traced(key, init) or options["labels"] is not None or options["row_prior"] is not None:
        raise ValueError("A fit over chunks cannot be traced, and takes no labels or row_prior.")
    cells = options.pop("cells")
    bounds = options.pop("bounds") if cells is None else cells.bounds
    seed, devices = np.asarray(jax.random.key_data(key)), options.pop("devices") or [None]
    seen = survey(chunks, family, bounds, seed, options.pop("weight_kind"))
    dtype, placement = seen.rows.dtype, Placement.over(devices)
    resolution = as_resolution(options.pop("resolution"), seen.rows)
    if cells is None:
        cells = seen.find_cells(family, new_cells(seen.rows, bounds), resolution)
    options.update(sample_weight=seen.weights / seen.unit, weight_kind="frequency", cells=cells)
    job = plan(seen.rows, n_components, family=family, **options)
    traits = family.find_traits(np.nan_to_num(seen.extremes, nan=0.5), job.encoding.cells)
    traits = dataclasses.replace(traits, gaps=seen.has_gaps).for_new_rows(job.encoding.cells)
    job = job._replace(encoding=job.encoding._replace(traits=traits), unit=dtype.type(seen.unit))

    def add_up(function: Callable[..., PyTree], mixture: Mixture, traits: Traits) -> PyTree:
        total, weight, mixture = None, 0.0, to_host(mixture)
        for _, data in chunks.read(family, bounds, seen.rows):
            weight += data.weights.sum()
            piece = data._replace(weights=data.weights / seen.unit).padded(len(devices))
            part = _over_devices(function, placement, mixture, placement.put(piece), traits)
            part = jax.tree.map(lambda leaf: np.asarray(leaf, float), part)
            total = part if total is None else jax.tree.map(np.add, total, part)
        if not np.isclose(weight, seen.total_weight, rtol=1e-9, atol=0):
            raise ValueError("The source gave other rows when it was read again.")
        return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), total)

    problem = prepare(job)
    init = None if init is None else cast(init, dtype)
    run, reorder = reach_optimum(key, job, problem, np.ones(n_components, bool), init, callback)
    run = climb.hand_over(run, growth=seen.total_weight / seen.weights.sum())
    problem = problem._replace(offset=np.zeros((), dtype))  # These passes include it.
    while not run.verdict.final:
        stats = add_up(expect_rows, _next_mixture(problem, run)[0], traits)
        run = _absorb(problem, run, job.rules, stats)
        if callback is not None:
            callback(1, float(problem.log_likelihood(run.spot.statistics)))
    result = conclude(job, _mark_unsound(problem, run), reorder, problem.offset)
    if not traits.ties:
        return result
    exact = job.unit * add_up(sum_log_probs, result.mixture, traits.untied)
    return result._replace(log_likelihood=jax.device_put(exact))
