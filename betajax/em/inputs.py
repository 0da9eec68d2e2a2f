"""The options that say which model the data is under, and their check."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from betajax.data.arguments import as_fixed, as_floats, as_number
from betajax.data.batch import Batch, DataFlags
from betajax.em import Constraints
from betajax.families.protocols import Prior
from betajax.mixture import Mixture
from betajax.mixture.inputs import read_rows
from betajax.mixture.slots import with_spare_slots
from betajax.runtime.tracing import AnyArray, certainly, is_traced


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The arguments that `fit` shares with the functions that take its result. See `fit`."""

    sample_weight: Any = None
    weight_kind: str = "auto"
    fixed: Any = None
    labels: Any = None
    row_prior: Any = None
    weight_concentration_prior: Any = None
    shape_prior: Any = None
    clean: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the options out of a public function's `arguments`, which may hold others too."""
        return cls(
            **{name: arguments[name] for name in cls.__dataclass_fields__.keys() & arguments}
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values."""
        return dataclasses.replace(self, **changes)

    def prior(self, dtype: Any) -> Prior:
        """Return the priors' parameters, or raise `ValueError`."""
        concentration = as_number(
            1 if self.weight_concentration_prior is None else self.weight_concentration_prior,
            dtype,
            lambda value: 1 <= value < np.inf,
            "weight_concentration_prior must be one number ≥ 1, since the posterior has no mode "
            "below that",
        )
        if self.shape_prior is None:
            return Prior(concentration - 1, *np.zeros(2, dtype))
        pair = as_floats(self.shape_prior, dtype)
        if pair.shape != (2,) or certainly(lambda pair: ~((pair > 0) & (pair < np.inf)), pair):
            raise ValueError(
                f"shape_prior must be a positive pair (shape, rate); got {self.shape_prior!r}."
            )
        return Prior(concentration - 1, pair[0], pair[1])

    def constraints(self, active: AnyArray, dtype: Any) -> Constraints:
        """Return the constraints on the `active` components, (K,), or raise `ValueError`."""
        return Constraints(self.prior(dtype), active, as_fixed(self.fixed, len(active)))


class ModelInputs(NamedTuple):
    """A mixture and checked rows under a model. `unit` is the sample weight that counts as 1."""

    mixture: Mixture
    batch: Batch
    flags: DataFlags
    constraints: Constraints
    unit: AnyArray


def validate_model(
    mixture: Mixture, x: Any, options: ModelOptions, pad: bool = False, spare_slots: bool = False
) -> ModelInputs:
    """Check rows and options against a mixture, whose components of weight zero are not in use.

    With `pad` the rows, and with `spare_slots` the components, are filled up to a common size.
    """
    (mixture, batch, flags), unit = read_rows(
        mixture,
        x,
        options.sample_weight,
        weight_kind=options.weight_kind,
        labels=options.labels,
        row_prior=options.row_prior,
        clean=options.clean,
        pad=pad,
    )
    if spare_slots and options.fixed is None:
        mixture = with_spare_slots(mixture, batch)
    constraints = options.constraints(mixture.weights != 0, batch.x.dtype)
    return ModelInputs(mixture, batch, flags, constraints, unit)


def refuse_new_variation(mixture: Mixture, batch: Batch) -> None:
    """Raise `ValueError` if concrete rows vary in a column that the mixture leaves out."""
    cells = mixture.cells
    if is_traced(batch, mixture) or cells.varies.all():
        return
    now = mixture.family.encoder.find_cells(batch.x, batch.weights, cells, cells.step)
    if len(columns := np.flatnonzero(now.varies & ~cells.varies)):
        raise ValueError(
            f"Column {columns[0]} was constant or nearly empty when the mixture was fitted, so it "
            "was left out, but it varies in this batch. Fit again, on rows that show that."
        )
