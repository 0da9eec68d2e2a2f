"""Room for compiled programs.

On a CPU each compiled kernel takes a few memory maps, and a fit of a new shape takes about a
thousand. Linux allows a process 65,530 by default, and JAX crashes when they run out.
"""

import functools
import sys
from collections.abc import Hashable
from pathlib import Path

import jax

_CROWDED = 0.7


def _share_of_maps() -> float:
    maps, limit = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
    if sys.platform != "linux" or not limit.exists():
        return 0
    return maps.read_bytes().count(b"\n") / int(limit.read_bytes())


@functools.lru_cache(maxsize=1024)
def make_room(*signature: Hashable) -> None:
    """Before work with a new `signature` is compiled, drop JAX's programs if maps are scarce."""
    if _share_of_maps() > _CROWDED:
        jax.clear_caches()
        make_room.cache_clear()
