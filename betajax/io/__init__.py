"""Mixtures as versioned JSON files."""

import dataclasses
import inspect
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np

from betajax import families
from betajax.cells import Cells, plain_cells
from betajax.data.arguments import refuse_traced
from betajax.families.protocols import Family
from betajax.mixture import Mixture
from betajax.runtime.tracing import PyTree

FORMAT = "betajax.Mixture"
VERSION = 2
_PARTS = ("weights", "params", "cells", "masses")
_DTYPES = ("float16", "float32", "float64")


def save(path: str | os.PathLike[str], mixture: Mixture) -> None:
    """Write a mixture to a JSON file, from which `load` restores every bit.

    The write is atomic: a reader sees the old file or the new one, even if the program is stopped.

    Parameters
    ----------
    path : str or path-like
        A file that exists is replaced, and keeps its permissions.
    mixture : Mixture
        A finite mixture of a built-in family, or a batch of them.
    """
    if not isinstance(mixture, Mixture):
        raise TypeError(
            "save(path, mixture) needs a Mixture, such as a fit's .mixture or an estimator's "
            f".mixture_; got {type(mixture)}."
        )
    refuse_traced("save needs concrete values. Call it outside jit, vmap and grad.", mixture)
    name = type(mixture.family).__name__
    if _built_in_families().get(name) is not type(mixture.family):
        raise ValueError(
            f"Only the built-in families can be saved, and {mixture.family} is not one of them. "
            "Pickle the mixture, or save its weights, params and cells yourself."
        )
    document = {"format": FORMAT, "version": VERSION, "family": name}
    if settings := dataclasses.asdict(mixture.family):
        document["settings"] = {field: float(value) for field, value in settings.items()}
    document |= _encode_fields({part: getattr(mixture, part) for part in _PARTS})
    try:
        _decode_mixture(document)
    except ValueError as error:
        raise ValueError(f"This mixture cannot be saved: {error}") from None
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    _write_atomically(Path(path), "{\n" + ",\n".join(lines) + "\n}\n")


def load(path: str | os.PathLike[str]) -> Mixture:
    """Read a mixture that `save` wrote. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    Mixture
        With NumPy leaves of the saved dtypes, whether or not JAX has 64-bit types enabled.

    Raises
    ------
    ValueError
        If the file is truncated, malformed, not a saved mixture, or from a newer version.
    """
    content = Path(path).read_bytes()
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        ours = FORMAT.encode() in content or not content.strip()
        fault = "truncated or damaged" if ours else "truncated, or not a saved betajax mixture"
        raise ValueError(f"{path} is {fault}. It is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'{path} is not a saved betajax mixture: it lacks "format": "{FORMAT}".')
    version = document.get("version")
    if not (isinstance(version, int | float) and version >= 1):
        raise ValueError(f"{path} is malformed: version is {version!r}, not a number ≥ 1.")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version {VERSION} that "
            "this betajax reads. Upgrade betajax."
        )
    try:
        return _decode_mixture(document)
    except ValueError as error:
        raise ValueError(f"{path} is malformed: {error}") from None


def _built_in_families() -> dict[str, type[Family]]:
    exported = {name: getattr(families, name) for name in families.__all__}
    return {name: kind for name, kind in exported.items() if not inspect.isabstract(kind)}


def _encode_fields(fields: dict[str, PyTree]) -> dict[str, Any]:
    return {name: _encode(field) for name, field in fields.items() if field is not None}


def _encode(part: PyTree) -> Any:
    if hasattr(part, "_fields"):
        return _encode_fields(part._asdict())
    array = np.asarray(part)
    return {"dtype": array.dtype.name, "values": array.tolist()}


def _decode_mixture(document: dict[str, Any]) -> Mixture:
    name, known = document.get("family"), _built_in_families()
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"family is {name!r}, but this version of betajax knows only {', '.join(known)}."
        )
    try:
        family = known[name](**document.get("settings", {}))
    except TypeError:
        raise ValueError(f"settings {document['settings']!r} do not suit {name}.") from None
    weights = _decode("weights", document.get("weights"))
    params = _decode("params", document.get("params"), getattr(family, "Params", None))
    cells = _decode("cells", document.get("cells"), Cells)
    masses = _decode("masses", document["masses"]) if "masses" in document else None
    shapes = jax.tree.map(np.shape, Mixture(family, weights, params).cells)
    n_piles = np.shape(cells.piles)[-2:-1]
    shapes = shapes._replace(
        coarsened=shapes.step, piles=(*shapes.step, *n_piles, 2), grid=(*shapes.step[:-1], 2)
    )
    for field, found, expected in zip(Cells._fields, cells, shapes, strict=True):
        if found is None:
            continue
        if found.shape != expected:
            raise ValueError(f"cells.{field} has shape {found.shape}, not {expected}.")
        if field == "piles" and (found > 1).any():
            raise ValueError("cells.piles holds a value above 1.")
        if field != "bounds" and (found < 0).any():
            raise ValueError(f"cells.{field} holds a negative value.")
    plain_cells(cells.step.shape, cells.bounds.dtype, cells.bounds.tolist())  # Checks the bounds.
    return Mixture(family, weights, params, cells, masses=masses)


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


def _write_atomically(path: Path, text: str) -> None:
    target = path.resolve()  # Writing through a link must not replace the link.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save {path}: it exists and is not a regular file.")
    # Unlike tempfile, open() gives the permissions that the umask asks for.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8", newline="\n") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
