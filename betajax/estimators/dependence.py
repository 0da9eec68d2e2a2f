"""The products that `TableMixture` fits, and the choice among them.

Compiling takes longer than fitting, so one program searches for all three kinds of dependence, on
the approximate likelihood. Only the kind that the criterion prefers is then fitted exactly.
"""

from typing import Any

import numpy as np

from betajax.cells import Cells
from betajax.estimators.recording import Recording
from betajax.families import Beta, Categorical, CopulaBeta, Family, Product
from betajax.families.copula import DEPENDENCES, AnyCopulaBeta
from betajax.mixture import Mixture, assemble


def product(numeric: np.ndarray, copula: Family | None = None, joined: Any = False) -> Product:
    """Return the product of independent columns, but for those `joined` by a `copula`."""
    joined = numeric & joined & (copula is not None)
    groups = {
        "categorical": (Categorical(prior_rows=1), ~numeric),
        "independent": (Beta(), numeric & ~joined),
        "correlated": (copula, joined),
    }
    return Product(**{k: (f, np.flatnonzero(m)) for k, (f, m) in groups.items() if f and m.any()})


def exact_model(recording: Recording, dependence: str) -> dict[str, Any]:
    """Return the options of a fit with this dependence."""
    schema, cells, continuous = recording
    copula = None if dependence == "none" else CopulaBeta(correlation=dependence)
    return {"family": product(schema.numeric, copula, continuous), "cells": cells}


def scouting_model(recording: Recording, dependence: str) -> dict[str, Any]:
    """Return the options of an approximate fit, whose program is the same for any dependence."""
    schema, cells, continuous = recording
    kinds = np.full_like(cells.step, DEPENDENCES.index(dependence))
    family = product(schema.numeric, AnyCopulaBeta(), continuous)
    return {"family": family, "cells": cells._replace(dependence=kinds), "scouting": True}


def as_start(scout: Mixture, family: Product, cells: Cells) -> Mixture:
    """Return the result of an approximate fit as a mixture of the exact `family`."""
    params, parts = dict(scout.params), {part.name: part for part in family.parts}
    if "correlated" not in parts:
        shapes = np.zeros((scout.n_components, scout.n_columns, 2), scout.weights.dtype)
        found = {"independent": params.get("independent")} | {
            "correlated": params.pop("correlated").shapes
        }
        for part in scout.family.parts:  # type: ignore[attr-defined]
            if part.name in found:
                shapes[:, part.own] = found[part.name]
        params["independent"] = shapes[:, parts["independent"].own]
    return assemble(
        family, scout.weights, params, cells._replace(piles=scout.cells.piles), scout.masses
    )
