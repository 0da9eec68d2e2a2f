"""The options of `fit`, as the one value that is passed on inside."""

import dataclasses
from collections.abc import Callable
from typing import Any

from betajax.cells import Cells
from betajax.em.inputs import ModelOptions
from betajax.families import Beta
from betajax.families.protocols import Family, check_family
from betajax.mixture import Mixture, check_mixture
from betajax.runtime.tracing import to_host

type Callback = Callable[[int, float], Any]

N_INIT = 2
TOL = 1e-3
MAX_ITER = 1000


@dataclasses.dataclass(frozen=True)
class FitOptions(ModelOptions):
    """The keyword arguments of `fit`, which describes them."""

    family: Any = None
    init: Mixture | None = None
    n_init: int = N_INIT
    tol: float = TOL
    max_iter: int = MAX_ITER
    accelerate: bool = True
    bounds: Any = None
    resolution: Any = None
    cells: Cells | None = None
    point_masses: bool = True
    select_columns: bool | str = False
    devices: Any = None
    callback: Callback | None = None
    thorough: bool = True  # False asks for a short search, where a rough fit will do.
    least_rows: int = 0  # Fewer rows are padded to so many, so that several fits share programs.
    # The rest are for `TableMixture` alone.
    sure_piles: bool = False  # Every pile gets a mass, and no model without them is tried.
    scouting: bool = False  # The cheaper likelihood of the search is used to the end.
    searched: tuple[Mixture, ...] = ()  # What such fits found, one for each K, to be finished.

    def __post_init__(self) -> None:
        if self.cells is not None and not (self.bounds is None and self.resolution is None):
            raise ValueError(
                "cells already hold the bounds and the resolution; give those to find_cells."
            )
        if isinstance(self.bounds, str) and self.bounds != "data":
            raise ValueError(f'bounds must be numbers or "data"; got {self.bounds!r}.')
        if self.point_masses not in (True, False):
            raise ValueError(f"point_masses must be True or False; got {self.point_masses!r}.")
        if self.select_columns not in ("auto", True, False):
            raise ValueError(
                f'select_columns must be "auto", True or False; got {self.select_columns!r}.'
            )
        if self.init is not None:
            check_mixture(self.init)
        elif self.fixed is not None:
            raise ValueError("fixed needs init, which gives the fixed components their parameters.")

    @property
    def fitted_family(self) -> Family:
        """The family: the one that was given, or else that of `init`, or else `Beta`."""
        default = Beta() if self.init is None else self.init.family
        return check_family(default if self.family is None else self.family)

    @property
    def data_bounds(self) -> Any:
        """The bounds: those of `cells`, or else those that were given, or else those of `init`."""
        if self.cells is None and self.bounds is None and self.init is not None:
            return to_host(self.init.cells.bounds)
        return getattr(self.cells, "bounds", self.bounds)
