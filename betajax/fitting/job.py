"""The arguments of a fit, checked, with what a look at the data shows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from betajax.cells import Cells, Encoding, Traits
from betajax.families.base import Family, Prior
from betajax.fitting.stopping import Rules
from betajax.options import (
    as_cells,
    as_fixed,
    as_log_priors,
    as_prior,
    as_resolution,
    check_count,
    check_size,
    new_cells,
)
from betajax.programs import make_room
from betajax.sharding import Placement
from betajax.tracing import AnyArray, is_spread, is_traced, jit_unless_on_host, namespace, to_host
from betajax.validation import Checked, as_floats, as_rows, check_rows
from betajax.weighting import Weighting, weigh

N_INIT = 2
TOL = 1e-3
MAX_ITER = 1000


class Job(NamedTuple):
    """Checked data and settings."""

    family: Family
    data: Checked
    """With its weights counted in rows."""
    unit: AnyArray
    """The caller's sample weight that is worth one row."""
    encoding: Encoding
    prior: Prior
    rules: Rules
    n_init: AnyArray
    fixed: AnyArray | None
    history: AnyArray
    """The history of no iterations, whose size must be static."""
    placement: Placement
    thorough: AnyArray = np.True_
    """False asks for a short search, for a candidate that is unlikely to be chosen."""


def plan(
    x: Any,
    n_components: int,
    *,
    family: Family,
    n_columns: int | None = None,
    sample_weight: Any = None,
    weight_kind: str = "auto",
    labels: Any = None,
    row_prior: Any = None,
    fixed: Any = None,
    n_init: int = N_INIT,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    accelerate: bool = True,
    bounds: Any = None,
    resolution: Any = None,
    cells: Cells | None = None,
    weight_concentration_prior: Any = None,
    shape_prior: Any = None,
    clean: bool = False,
    devices: Any = None,
) -> Job:
    """Check the arguments of `fit`, look at how the data was recorded, and place it."""
    placement = Placement.of(x)
    if placement.mesh is not None:
        x = placement.put(x)
    x = as_rows(family, x, n_columns, keep_spread=placement.mesh is not None)
    family = family.snapshot()
    family.check(x.dtype)
    check_size(n_components, x)
    max_iter, n_init = check_count("max_iter", max_iter, 1), check_count("n_init", n_init, 1)
    tolerance = as_floats(tol, x.dtype)
    if tolerance.shape or not (is_traced(tolerance) or tolerance >= 0):
        raise ValueError(f"tol must be a number of nats ≥ 0; got {tol!r}.")
    rules = Rules(tolerance, np.int32(max_iter), np.bool_(accelerate), np.array(-np.inf, x.dtype))
    if shape_prior is not None and not family.takes_shape_prior:
        raise ValueError(f"{family} has no shapes for shape_prior to act on.")
    prior = as_prior(weight_concentration_prior, shape_prior, x.dtype)
    resolution = as_resolution(0 if clean and resolution is None else resolution, x)
    log_priors = as_log_priors(row_prior, labels, x, n_components)

    if is_spread(x) and is_spread(sample_weight):
        sample_weight = placement.put(sample_weight)
    weighting, own_cells = weigh(sample_weight, x, weight_kind), cells is None
    if cells is None:
        data, cells = look_at(family, x, weighting, new_cells(x, bounds), resolution, clean)
    else:
        cells = as_cells(cells, x)
        data = check_rows(family, x, weighting.rows, cells, clean)
    if clean:
        traits = Traits(ties=not is_traced(resolution) and bool(np.any(resolution)))
    else:
        traits = family.find_traits(data.x, cells)
    traits = traits if own_cells else traits.for_new_rows(cells)

    if data.weights is None and namespace(data, log_priors) is not np:
        data = data._replace(weights=_ones(data.x))
    data = data._replace(log_priors=log_priors)
    encoding = Encoding(cells, traits)
    if namespace(data) is np:
        data, placement = _arrange(family, data, encoding, devices)
    if not is_traced(data):
        make_room("fit", family, traits, data.x.shape, x.dtype, n_components)
    fixed, data = as_fixed(fixed, n_components), placement.put(data)
    history = _empty_history(max_iter, x.dtype)
    return Job(
        family,
        data,
        weighting.unit,
        encoding,
        prior,
        rules,
        np.int32(n_init),
        fixed,
        history,
        placement,
    )


def _empty_history(max_iter: int, dtype: Any) -> np.ndarray:
    # A check for NaN would take the padding for a fault.
    padding = -np.inf if jax.config.jax_debug_nans else np.nan
    return np.full(min(2 ** max((max_iter - 1).bit_length(), 10), 2**16), padding, dtype)


def look_at(
    family: Family,
    x: AnyArray,
    weighting: Weighting,
    cells: Cells,
    resolution: AnyArray,
    clean: bool = False,
) -> tuple[Checked, Cells]:
    """Check training rows, and complete `cells` from them."""
    data = check_rows(family, x, weighting.rows, cells, clean)
    return data, to_host(_find_cells(family, data.x, weighting.repeats, cells, resolution))


@jax.jit
def _ones(x: AnyArray) -> AnyArray:
    return jnp.ones(len(x), x.dtype)


@jit_unless_on_host
def _find_cells(
    family: Family, x: AnyArray, repeats: AnyArray, cells: Cells, resolution: AnyArray | None
) -> Cells:
    x, repeats = jax.lax.stop_gradient((x, repeats)) if is_traced(x, repeats) else (x, repeats)
    return family.find_cells(x, repeats, cells, resolution)


def _arrange(
    family: Family, data: Checked, encoding: Encoding, devices: Any
) -> tuple[Checked, Placement]:
    """Order and pack the rows, and pad them to a standard size that the devices can share."""
    if not is_traced(encoding) and (order := family.fitting_order(data.x, encoding)) is not None:
        data = jax.tree.map(lambda leaf: leaf.take(order, axis=0), data)
    data = data._replace(x=family.pack(data.x))
    devices = devices if devices is not None and isinstance(data.x, np.ndarray) else [None]
    return data.padded(len(devices)), Placement.over(devices)
