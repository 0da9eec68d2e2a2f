"""A mixture as users see it, and the working form, in which its family holds all its parameters."""

from typing import Any

from betajax.data.intervals import Intervals
from betajax.families.inflated import inflate, join_masses
from betajax.families.protocols import Family
from betajax.mixture import Mixture, assemble


def working_form(mixture: Mixture) -> Mixture:
    """Move any point masses into the parameters."""
    if mixture.masses is None:
        return mixture
    params = join_masses(mixture.params, mixture.masses)
    return assemble(inflate(mixture.family), mixture.weights, params, mixture.cells)


def reading(x: Any, family: Family) -> Family:
    """Return the form of `family` that reads this kind of data, or raise `ValueError`."""
    return family.over_intervals() if isinstance(x, Intervals) else family


def over_intervals(mixture: Mixture) -> Mixture:
    """Return the working form that reads `Intervals`, or raise `ValueError`."""
    if mixture.masses is not None:
        raise ValueError(
            "A mixture with point masses cannot score Intervals. Take differences of its cdf, or "
            "fit it with point_masses=False."
        )
    if mixture.cells.tails is not None:
        raise ValueError('A mixture with bounds="data" cannot score Intervals.')
    return assemble(mixture.family.over_intervals(), mixture.weights, mixture.params, mixture.cells)


def public_form(mixture: Mixture) -> Mixture:
    """Invert `working_form`, and forget any special way of reading rows."""
    family, params, masses = mixture.family.as_shown(mixture.params, mixture.cells)
    return assemble(family, mixture.weights, params, mixture.cells, masses)
