"""The protocol that turns a user's rows into the features on which a family computes."""

import abc
import dataclasses
from typing import Any, ClassVar

import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import COARSE_STEP
from betajax.cells.repeats import merge_repeats
from betajax.data.batch import Batch, DataFlags
from betajax.data.tables import is_sparse
from betajax.data.validation import Rule
from betajax.runtime.static import Static
from betajax.runtime.tracing import AnyArray, PyTree, possibly


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder(Static, abc.ABC):
    """Validates rows, learns how they were recorded, and encodes them. It sees no parameters.

    What it learns is kept in the mixture's `Cells`. `name` is the family's, for error messages.
    """

    name: str

    padding: ClassVar[PyTree] = 0.5
    """Stands in for the values of rows without weight. The family must be able to score it."""

    # Validation

    def arrange(self, x: Any) -> Any:
        """Give a float table the shape of the family's rows, or raise `ValueError`."""
        if is_sparse(x):
            raise ValueError(f"{self.name} does not take sparse data; pass x.toarray().")
        if x.ndim not in (1, 2):
            raise ValueError(f"{self.name} needs data of shape (N, d); got {x.shape}.")
        return x[:, None] if x.ndim == 1 else x

    def to_unit_scale(self, x: AnyArray, cells: Cells) -> AnyArray:
        """Map rows from the user's bounds to [0, 1]."""
        if not possibly(lambda bounds: bounds != (0, 1), cells.bounds):
            return x
        return (x - cells.low[None]) / cells.span[None]

    def from_unit_scale(self, x: Array, cells: Cells) -> Array:
        """Invert `to_unit_scale`."""
        return cells.to_units(x)

    @abc.abstractmethod
    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """List the ways in which `x`, on the unit scale, can be invalid or break the `flags`."""

    def as_trials(self, total_count: Any) -> AnyArray | None:
        """Return the `total_count` of a question about counts, or raise `ValueError`."""
        if total_count is not None:
            raise ValueError(f"total_count applies to count families, not to {self.name}.")
        return None

    def as_trials_to_draw(self, total_count: Any) -> AnyArray | None:
        """Return the `total_count` of random rows, or raise `ValueError`."""
        return self.as_trials(total_count)

    # The recording

    def free_ranges(self, n_columns: int) -> np.ndarray:
        """Tell which columns may have any bounds, so that those can be estimated."""
        return np.zeros(n_columns, bool)

    def may_pile(self, n_columns: int) -> np.ndarray:
        """Tell which columns may have point masses, if the family has them at all."""
        return np.ones(n_columns, bool)

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Return `cells`, completed from training rows that were each seen `repeats` times."""
        return cells

    def with_fractions(self, x: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> Cells:
        """Return `cells` in which any columns of fractions k/n with varying n are coarsened."""
        return cells

    def approximated_columns(self, cells: Cells) -> AnyArray:
        """Tell which columns, (d,), have cells that only a `grid` would have integrated."""
        return (cells.step <= COARSE_STEP) & (cells.grid is None)

    def with_grid(self, x: np.ndarray, weights: np.ndarray, cells: Cells) -> Cells:
        """Return `cells` with the `grid` that makes the family integrate over all rounded cells."""
        finest = cells.step.min(where=cells.step > 0, initial=1)
        return cells._replace(grid=np.array([round(1 / finest), 0], x.dtype))

    def fill_implied(self, x: AnyArray, cells: Cells) -> AnyArray | None:
        """Return `x` with any missing values that their rows imply, for finding the edge cells."""
        return None

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Return what `x` may hold."""
        return DataFlags()

    def with_missing(self, flags: DataFlags) -> DataFlags:
        """Return the flags that the same rows would have if some of their values were missing."""
        return dataclasses.replace(flags, missing=True)

    def find_levels(self, x: AnyArray, weights: AnyArray | None, cells: Cells) -> AnyArray | None:
        """Return the `levels` of rows with ties, if the family can integrate over their cells."""
        return None

    def find_all_levels(self, x: AnyArray, cells: Cells) -> AnyArray | None:
        """Return `levels` with which a row's answer does not depend on the other rows."""
        return self.find_levels(x, None, cells)

    def centre_flags(self, encoding: Encoding) -> DataFlags | None:
        """Return flags that read cells at their centres, if the rows need a `cell_correction`."""
        return None

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """Return flags for a cheaper likelihood with nearly the same maxima, if there is one."""
        return None

    # Features

    def merge_repeats(self, batch: Batch, cells: Cells) -> Batch | None:
        """Return concrete rows with the equal ones merged, or None if that does not pay."""
        return merge_repeats(batch, cells)

    def pack(self, x: Any) -> Any:
        """Return the form of a valid NumPy or SciPy table that is quickest to encode."""
        return x

    def row_order(self, x: Any, encoding: Encoding) -> AnyArray | None:
        """Return an order of concrete rows that makes the passes of a fit quicker, or None."""
        return None

    @abc.abstractmethod
    def features(self, x: AnyArray, encoding: Encoding) -> tuple[PyTree, Array]:
        """Return a block's features, and the part of each log-density that has no parameter."""

    @abc.abstractmethod
    def embed(self, features: PyTree, weights: Array, encoding: Encoding) -> AnyArray:
        """Return points, (D, B), that are near each other for similar rows. Starts use them."""

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Tell whether rows of nearly one `position` may be replaced by their mean features."""
        return False

    def position(self, features: PyTree, encoding: Encoding) -> Array:
        """Return each row's place in [0, 1], or −1, −2 or −3 for kinds of row to keep apart."""
        raise NotImplementedError

    # Drawn rows

    def trials(self, x: Array) -> PyTree:
        """Return the `total_count` with which to draw rows like `x`, or None."""
        return None

    def record(self, draws: Array, x: Array, cells: Cells, flags: DataFlags | None) -> Array:
        """Record `draws` as the rows `x` were, and keep within any `flags`."""
        return draws

    # Reports and plots

    def special_values(self, x: np.ndarray, cells: Cells) -> dict[str, np.ndarray]:
        """Return masks, (N, d), of the checked values that are censored or missing, by kind."""
        return {}

    def dimension(self, n_columns: int) -> int:
        """Return how many of a row's proportions can vary freely."""
        return n_columns

    def from_table(self, x: Any, n_columns: int, trials: Any) -> Any:
        """Return the rows that a flat table, with any numbers of trials, stands for."""
        if trials is not None:
            raise ValueError(f"trials= needs a BetaBinomial or Binomial mixture, not {self.name}.")
        return x

    def proportions(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return checked rows as proportions, (N, d), and any numbers of trials behind them."""
        return np.clip(x, 0, 1), None
