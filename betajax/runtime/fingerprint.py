"""A name for a compiled program that changes with anything that could change its code."""

import functools
import hashlib
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from betajax.runtime.static import Static

_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted(_PACKAGE.rglob("*.py"))
# At import, since the files may be edited or upgraded while this process runs the old code.
_SOURCE_HASH = hashlib.sha256(b"\0".join(path.read_bytes() for path in _SOURCES)).hexdigest()


class _ForeignError(Exception):
    """The value involves code or devices that the fingerprint does not cover."""


def fingerprint(*parts: Any) -> str | None:
    """Return a hash of `parts` and of this installation, or None if it cannot cover them."""
    try:
        text = _describe(parts)
    except _ForeignError:
        return None
    return hashlib.sha256(f"{_installation()}\n{text}".encode()).hexdigest() if _SOURCES else None


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def _installation() -> str:
    devices = [(each.id, each.device_kind, each.client.platform_version) for each in jax.devices()]
    versions = _SOURCE_HASH, sys.version, jax.__version__, jaxlib.__version__, np.__version__
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return repr((versions, devices, flags, _processor(), count_cores()))


def _processor() -> Any:
    """Return the CPU's model and features, as one home directory can serve unlike machines."""
    if sys.platform == "linux":
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return platform.machine(), re.findall(r"^(?:model|flags|Features|CPU |isa).*", first, re.M)
    return platform.uname(), platform.processor(), np.show_config("dicts")["SIMD Extensions"]


def _describe(value: Any) -> str:
    """Return a text that is the same for equal values in any process."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number):
        return repr(value)
    if isinstance(value, np.dtype) or type(value).__name__ == "KeyTy":
        return str(value)
    if type(value) in (tuple, list):
        return f"({','.join(map(_describe, value))})"
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _describe((value.node_data(), value.children()))
    if hasattr(value, "__qualname__"):
        if (
            value.__module__.partition(".")[0] in ("betajax", "builtins")
            and "<" not in value.__qualname__
        ):
            return f"{value.__module__}.{value.__qualname__}"
    elif isinstance(value, Static) or hasattr(value, "__dataclass_fields__"):
        return _describe((type(value), sorted(vars(value).items())))
    raise _ForeignError
