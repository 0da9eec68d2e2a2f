"""A mixture as JSON values, and back."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np

from betajax import families
from betajax.cells import Cells, plain_cells
from betajax.data.arguments import refuse_traced
from betajax.families.protocols import Family
from betajax.mixture import Mixture
from betajax.runtime.tracing import PyTree

_PARTS = ("weights", "params", "cells", "masses")
_DTYPES = ("float16", "float32", "float64")


def encode_mixture(mixture: Mixture) -> dict[str, Any]:
    """Return the family and the arrays, or raise `ValueError` if the family is not built in."""
    refuse_traced("save needs concrete values. Call it outside jit, vmap and grad.", mixture)
    return _encode_family(mixture.family) | encode(
        {part: getattr(mixture, part) for part in _PARTS}
    )


def least_version(document: dict[str, Any]) -> int:
    """Return the earliest format that holds this mixture, so that more releases can read it."""
    new_cells = document["cells"].keys() & {"categories", "tails"}
    shared = "correlation" in document.get("settings", {})
    groups = document.get("groups", {}).values()
    if "masses" in document and any(group["family"] == "Dirichlet" for group in groups):
        return 5
    if "freedom" in document["cells"]:
        return 4
    return 3 if new_cells or shared or "groups" in document else 2


def _built_in_families() -> dict[str, type[Family]]:
    exported = {name: getattr(families, name) for name in families.__all__}
    return {name: kind for name, kind in exported.items() if not inspect.isabstract(kind)}


def _encode_family(family: Family) -> dict[str, Any]:
    name = type(family).__name__
    if _built_in_families().get(name) is not type(family):
        raise ValueError(
            f"Only the built-in families can be saved, and {family} is not one of them. "
            "Pickle the mixture, or save its weights, params and cells yourself."
        )
    settings = {
        field: value if isinstance(value, str) else float(value)
        for field, value in dataclasses.asdict(family).items()
        if (field, value) != ("correlation", "full")
    }
    groups = {
        part.name: _encode_family(part.family) | {"columns": list(part.columns)}
        for part in getattr(family, "parts", ())
    }
    entries = {"family": name, "settings": settings, "groups": groups}
    return {key: entry for key, entry in entries.items() if entry}


def encode(part: PyTree) -> Any:
    """Return an array, or a record or a dict of them, as JSON values."""
    fields = part._asdict() if hasattr(part, "_fields") else part
    if isinstance(fields, dict):
        return {name: encode(field) for name, field in fields.items() if field is not None}
    array = np.asarray(part)
    return {"dtype": array.dtype.name, "values": array.tolist()}


def decode_mixture(document: dict[str, Any]) -> Mixture:
    """Invert `encode_mixture`, or raise `ValueError`."""
    family = _decode_family(document)
    weights = _decode("weights", document.get("weights"))
    params = _decode_params("params", document.get("params"), family)
    cells = decode_cells(document.get("cells"))
    masses = _decode("masses", document["masses"]) if "masses" in document else None
    plain = Mixture(family, weights, params).cells
    if plain.categories is not None and cells.categories is None:
        raise ValueError("cells lacks the categories.")
    columns, n_piles = plain.step.shape, np.shape(cells.piles)[-2:-1]
    shapes = jax.tree.map(np.shape, plain)._replace(
        coarsened=columns,
        freedom=columns,
        piles=(*columns, *n_piles, 2),
        grid=(*columns[:-1], 2),
        tails=(*columns, 2),
        mean_logs=(*columns, 2),
    )
    for field, arrays, expected in zip(Cells._fields, cells, shapes, strict=True):
        for found in jax.tree.leaves(arrays):
            if found.shape != expected:
                raise ValueError(f"cells.{field} has shape {found.shape}, not {expected}.")
            if field in ("piles", "tails") and (found > 1).any():
                raise ValueError(f"cells.{field} holds a value above 1.")
            if field == "freedom" and not np.isin(found, (0, 1, 2)).all():
                raise ValueError("cells.freedom holds a value other than 0, 1 and 2.")
            if field not in ("bounds", "mean_logs") and (found < 0).any():
                raise ValueError(f"cells.{field} holds a negative value.")
    plain_cells(cells.step.shape, cells.bounds.dtype, cells.bounds.tolist())  # Checks the bounds.
    return Mixture(family, weights, params, cells, masses=masses)


def _decode_family(document: Any) -> Family:
    name, known = document.get("family"), _built_in_families()
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"family is {name!r}, but this version of betajax knows only {', '.join(known)}."
        )
    try:
        groups = document.get("groups", {}).items()
        groups = {key: (_decode_family(group), group["columns"]) for key, group in groups}
        return known[name](**document.get("settings", {}), **groups)
    except TypeError, KeyError, AttributeError:
        given = document.get("groups") or document.get("settings")
        raise ValueError(f"settings {given!r} do not suit {name}.") from None


def _decode_params(name: str, entry: Any, family: Family) -> PyTree:
    if not (parts := getattr(family, "parts", ())):
        return _decode(name, entry, getattr(family, "Params", None))
    entries = entry if isinstance(entry, dict) else {}
    return {
        p.name: _decode_params(f"{name}.{p.name}", entries.get(p.name), p.family) for p in parts
    }


def decode_cells(entry: Any) -> Cells:
    """Invert `encode` for cells, whose `grid` may be a dict of arrays."""
    grids = entry.get("grid") if isinstance(entry, dict) else None
    if not isinstance(grids, dict) or not all(isinstance(each, dict) for each in grids.values()):
        return _decode("cells", entry, Cells)
    cells = _decode("cells", {key: entry[key] for key in entry.keys() - {"grid"}}, Cells)
    return cells._replace(grid={key: _decode("cells.grid", grid) for key, grid in grids.items()})


def _decode(name: str, entry: Any, record: Any = None) -> PyTree:
    """Return an array, or a NamedTuple of arrays if `record` gives its class."""
    optional = getattr(record, "_field_defaults", {}).keys()
    keys = [key for key in getattr(record, "_fields", ("dtype", "values")) if key not in optional]
    if not isinstance(entry, dict) or entry.keys() - optional != set(keys):
        raise ValueError(f"{name} must be an object with the keys {', '.join(keys)}.")
    if record is not None:
        return record(**{key: _decode(f"{name}.{key}", field) for key, field in entry.items()})
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{name} has dtype {entry['dtype']!r}, not one of {', '.join(_DTYPES)}.")
    # As objects, strings and booleans are not turned into numbers, and ragged rows stay lists.
    values = np.array(entry["values"], object)
    if not set(map(type, values.ravel())) <= {int, float}:
        raise ValueError(f"{name} must be a rectangular array of numbers.")
    largest = float(np.finfo(entry["dtype"]).max)
    if not all(abs(value) <= largest for value in values.ravel()):
        raise ValueError(f"{name} holds a value that is not finite in {entry['dtype']}.")
    return values.astype(entry["dtype"])
