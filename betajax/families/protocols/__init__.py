"""What the rest of the package asks of a family.

A family needs an `Encoder`, which reads its rows, and the methods that `Family` lists. The rest is
optional: `SearchHints`, `Costs` and the step rule have defaults, and of `Moments` only the means
are needed.
"""

from betajax.families.protocols.costs import Charges, ColumnCosts, Costs, Prior
from betajax.families.protocols.encoder import Encoder
from betajax.families.protocols.family import Family, SearchHints, check_family
from betajax.families.protocols.moments import Moments
from betajax.families.protocols.parameters import (
    Parametrisation,
    component_coordinates,
    interpolate,
)
from betajax.families.protocols.steps import ExactStep, GradientStep

__all__ = [
    "Charges",
    "ColumnCosts",
    "Costs",
    "Encoder",
    "ExactStep",
    "Family",
    "GradientStep",
    "Moments",
    "Parametrisation",
    "Prior",
    "SearchHints",
    "check_family",
    "component_coordinates",
    "interpolate",
]
