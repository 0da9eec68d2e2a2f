"""Executables on disk, one to a file, in a directory that only this user can write.

Loading an executable runs its code, so nothing is read that another user could have written. Every
failure, from a read-only home to a corrupt entry, only means that the program is compiled again.
"""

import contextlib
import copyreg
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

VARIABLE = "BETAJAX_CACHE_DIR"
SIZE_LIMIT = 512 * 2**20

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.program(\.\w+)?")
_UNKNOWN_SIZE = 2**21


# JAX 0.12 compares this marker by identity. Pickled by value, it would give each result of a
# stored program a type of its own, which `lax.cond` refuses.
if repr(_MARKER := getattr(jax.core.ShapedArray((), np.float32), "layout", None)) == "AutoLayout":
    copyreg.pickle(type(_MARKER), repr)


def directory() -> Path | None:
    """Return where executables are kept, or None if the user has turned that off."""
    chosen = os.environ.get(VARIABLE)
    if chosen is None:
        return platformdirs.user_cache_path("betajax", appauthor=False)
    return None if chosen.lower() in ("", "0", "off") else Path(chosen).expanduser()


def load(name: str | None) -> tuple[jax.stages.Compiled, int] | None:
    """Return the executable of this name and its size, if a sound one is stored."""
    with contextlib.suppress(Exception):
        if (path := _path(name)) and _is_private(path.parent.stat()):
            with path.open("rb") as file:
                private, checksum, payload = (
                    _is_private(os.fstat(file.fileno())),
                    file.read(32),
                    file.read(),
                )
            if private and checksum == _checksum(path, payload):
                if b"lapack_" in payload:
                    _load_lapack()
                code, in_tree, out_tree = pickle.loads(payload)
                executable = serialize_executable.deserialize_and_load(
                    code, in_tree, out_tree, execution_devices=jax.devices()[:1]
                )
                with contextlib.suppress(OSError):
                    os.utime(path)  # The entries that were used least recently go first.
                return executable, len(payload)
    return None


def place_for(name: str | None) -> Path | None:
    """Return where an executable of this name can be written, if anywhere."""
    with contextlib.suppress(Exception):
        if path := _path(name):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(path.parent.stat()) and os.access(path.parent, os.W_OK):
                return path
    return None


def save(path: Path | None, executable: jax.stages.Compiled) -> int:
    """Store a newly compiled executable at the `place_for` it, and return its size."""
    size = _UNKNOWN_SIZE
    with contextlib.suppress(Exception):
        parts = serialize_executable.serialize(executable)
        size = len(parts[0])
        if path is not None:
            _write(path, pickle.dumps(parts))
            _make_room(path.parent)
    return size


def _path(name: str | None) -> Path | None:
    folder = directory()
    return folder / f"{name}.program" if name and folder and jax.process_count() == 1 else None


def _is_private(status: os.stat_result) -> bool:
    # Windows has no such bits, and keeps a user's application data private by itself.
    return sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


@functools.cache
def _load_lapack() -> None:
    """Lower a factorisation, since only that makes JAX link the routines that programs call."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))


def _write(path: Path, payload: bytes) -> None:
    """Write under another name first, so that other processes see all of an entry or none."""
    handle, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(_checksum(path, payload) + payload)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _make_room(folder: Path) -> None:
    """Delete the entries beyond the limit, and no file that is not one."""
    entries = [entry for entry in os.scandir(folder) if _OWN_FILE.fullmatch(entry.name)]
    total = 0
    for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime_ns):
        total += entry.stat().st_size
        if total > SIZE_LIMIT:
            Path(entry.path).unlink(missing_ok=True)
