"""Mixtures and fitted estimators as versioned JSON files."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from betajax.io.mixtures import decode_mixture, encode_mixture, least_version
from betajax.mixture import Mixture

FORMAT = "betajax.Mixture"
VERSION = 5
_ESTIMATOR_VERSION = 4


def save(path: str | os.PathLike[str], mixture: Any) -> None:
    """Write a mixture or a fitted estimator to a JSON file, from which `load` restores every bit.

    The write is atomic: a reader sees the old file or the new one, even if the program is stopped.

    Parameters
    ----------
    path : str or path-like
        A file that exists is replaced, and keeps its permissions.
    mixture : Mixture or estimator
        A finite mixture of a built-in family, a batch of them, or one of this package's fitted
        estimators, with its column names and categories.
    """
    if isinstance(mixture, Mixture):
        content = encode_mixture(mixture)
        version = least_version(content)
    elif hasattr(mixture, "get_params"):
        from betajax.io.estimators import encode_estimator  # It loads scikit-learn.

        content, version = encode_estimator(mixture), _ESTIMATOR_VERSION
    else:
        raise TypeError(
            "save(path, mixture) needs a Mixture, such as a fit's .mixture, or a fitted estimator; "
            f"got {type(mixture)}."
        )
    document = {"format": FORMAT, "version": version} | content
    try:
        _decode(document)
    except ValueError as error:
        raise ValueError(f"This mixture cannot be saved: {error}") from None
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    _write_atomically(Path(path), "{\n" + ",\n".join(lines) + "\n}\n")


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    Mixture or estimator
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
        return _decode(document)
    except ValueError as error:
        raise ValueError(f"{path} is malformed: {error}") from None


def _decode(document: dict[str, Any]) -> Any:
    if "estimator" not in document:
        return decode_mixture(document)
    from betajax.io.estimators import decode_estimator

    try:
        return decode_estimator(document)
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"the estimator has a missing or misplaced part: {error!r}.") from None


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
