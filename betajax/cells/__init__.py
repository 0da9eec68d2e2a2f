"""The cell that a recorded value stands for: rounding steps, edges and ranges."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from betajax.data.batch import DataFlags
from betajax.runtime.arrays import take
from betajax.runtime.tracing import AnyArray, certainly, may_hold, namespace


class Cells(NamedTuple):
    """What a mixture remembers about how each of its d columns was recorded.

    All but `bounds` are on the unit scale. Pairs hold the lower side, then the upper one.

    Attributes
    ----------
    bounds : (d, 2)
        The range of each column, in the user's units.
    step : (d,)
        The rounding step, or 0 for a column without ties.
    width : (d, 2)
        The widths of the edge cells.
    reach : (d, 2)
        Values this close to an edge count as that edge: `width` where the cell held training
        values, and 0 elsewhere.
    constant : (d, 2)
        Beta shapes that describe a column which is left out, because it never varied or is nearly
        all missing; 0 for the others.
    piles : (d, M, 2) or None
        The value and the cell's width of each pile, which a fit may give a point mass. Places
        that a column does not need have width 0.
    coarsened : (d,) or None
        For a column of fractions k/n with varying n, the number of steps to which it is rounded,
        and 0 for the others.
    grid : (2,) or None
        The number of steps in the whole, and then 1 if the rounding kept the sums of compositions,
        or else 0. With it, a family with dependent columns integrates over every rounded cell. It
        is set for compositions on a coarse grid, and by a fit that finds a narrow component.
        A `Product` has a dict of them, by the names of its groups.
    categories : (d, L) or None
        For columns of category codes, 1 for each code that occurred in training, and 0 elsewhere.
    tails : (d, 2) or None
        Where the bounds were estimated, the share of each edge cell's probability that lies beyond
        its bound, and 0 elsewhere.
    mean_logs : (d, 2) or None
        Where the bounds were estimated, the means of log x and log(1 − x), for a weak prior.
    freedom : (d,) or None
        Where a fit chose its columns, 0 if all the components share a column's distribution, 1 if
        they share only its concentration, and 2 if they share nothing.
    dependence : (d,) or None
        Only while `TableMixture` compares the kinds of dependence, the one that is being tried.
    """

    bounds: AnyArray
    step: AnyArray
    width: AnyArray
    reach: AnyArray
    constant: AnyArray
    piles: AnyArray = None
    coarsened: AnyArray = None
    grid: AnyArray = None
    categories: AnyArray = None
    tails: AnyArray = None
    mean_logs: AnyArray = None
    freedom: AnyArray = None
    dependence: AnyArray = None

    @property
    def varies(self) -> AnyArray:
        """Whether each column takes part in the likelihood."""
        return self.constant[..., 0] == 0

    @property
    def low(self) -> AnyArray:
        """The lower bound of each column."""
        return self.bounds[..., 0]

    @property
    def span(self) -> AnyArray:
        """The length of each column's range."""
        return self.bounds[..., 1] - self.bounds[..., 0]

    @property
    def has_pile(self) -> AnyArray:
        """Which places of `piles` are in use, (d, M)."""
        return (self.piles[..., 1] > 0) & self.varies[..., None]

    @property
    def shares_masses(self) -> bool:
        """Whether all components have the same masses, as one column cannot tell theirs apart."""
        return self.step.shape[-1] == 1

    @property
    def spread(self) -> AnyArray:
        """About each column's standard deviation in the logit if its bounds are far, or else 1."""
        xp = namespace(self)
        if self.mean_logs is None:
            return xp.ones_like(self.step)
        gaps = 1 - xp.exp(self.mean_logs).sum(axis=-1)
        return xp.sqrt(xp.where(gaps > 0, xp.minimum(8 * gaps, 1), 1))

    def columns(self, chosen: Any) -> Cells:
        """Return the cells of some of the columns."""
        return take(self._replace(grid=None), np.asarray(chosen))

    def for_new_rows(self, flags: DataFlags) -> DataFlags:
        """Return the `flags` for rows other than those from which the cells were found."""
        return dataclasses.replace(flags, constants=may_hold(~self.varies))

    def to_units(self, unit: AnyArray) -> AnyArray:
        """Map rows, (N, d), from the unit scale to the user's."""
        return self.low[None] + self.span[None] * unit


class Encoding(NamedTuple):
    """All that a family needs to turn rows into features and to read them back."""

    cells: Cells
    flags: DataFlags


def plain_cells(shape: tuple[int, ...], dtype: DTypeLike, bounds: AnyArray = None) -> Cells:
    """Return the cells of exact values, for columns of shape (..., d)."""
    if isinstance(bounds, str):
        raise ValueError(
            f"bounds must be numbers here; got {bounds!r}. Only fit, select and find_cells take "
            '"data", for rows that are all in memory.'
        )
    xp = namespace(bounds)
    limits = xp.asarray((0, 1) if bounds is None else bounds, dtype)
    if limits.shape[-1:] != (2,) or limits.shape[-2:-1] not in [(), (1,), shape[-1:]]:
        raise ValueError(
            f"bounds must be one (low, high) pair, or one pair for each of the {shape[-1]} "
            f"columns; got shape {limits.shape}."
        )
    if certainly(lambda ends: ~np.isfinite(ends) | (ends[..., :1] >= ends[..., 1:]), limits):
        raise ValueError(f"bounds must be finite with low < high; got {bounds!r}.")
    zeros = xp.zeros((*shape, 2), dtype)
    return Cells(xp.broadcast_to(limits, zeros.shape) + zeros, zeros[..., 0], zeros, zeros, zeros)


def new_cells(x: AnyArray, bounds: Any) -> Cells:
    """Return plain cells for the columns of `x`."""
    return plain_cells(x.shape[1:2], x.dtype, bounds)
