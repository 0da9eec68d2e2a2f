"""`program`: like `jax.jit`, but an eager call keeps its executable, in memory and on disk.

JAX's own persistent cache traces and lowers a function before it can look it up, which takes
seconds here. A program is looked up by its name and the types of its arguments instead.
"""

import collections
import contextlib
import contextvars
import functools
import os
import re
import secrets
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.extend.core import get_opaque_trace_state
from jax.extend.mlir.passmanager import PassManager

from betajax.runtime import store
from betajax.runtime.fingerprint import count_cores, fingerprint

MEMORY_LIMIT = 80 * 2**20
"""The bytes of executables that stay loaded. Each megabyte takes up to 400 of the 65,530 memory
maps that Linux allows a process, and JAX crashes when they run out."""

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()

_NUMPY = np.ndarray, np.generic
_FOR_REPORTS = re.compile(r"_log_|logging|dump|traceback|compilation_cache|persistent_cache")
_listener: contextvars.ContextVar[Callable[[], Any]] = contextvars.ContextVar("listener")


class _Loaded(NamedTuple):
    executable: jax.stages.Compiled
    size: int


class _Memory:
    """The executables that were used most recently. `jax.clear_caches` empties it."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[Hashable, _Loaded] = collections.OrderedDict()
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> _Loaded | None:
        with self._lock:
            if loaded := self.entries.get(key):
                self.entries.move_to_end(key)
        return loaded

    def keep(self, key: Hashable, loaded: _Loaded) -> _Loaded:
        with self._lock:
            entries = self.entries
            entries[key] = loaded
            while len(entries) > 1 and sum(each.size for each in entries.values()) > MEMORY_LIMIT:
                entries.popitem(last=False)
        return loaded

    def cache_clear(self) -> None:
        with self._lock:
            self.entries.clear()


_memory = _Memory()
register_backend_cache(_memory, "betajax's programs")


class Program[T]:
    """A function whose positional arguments are pytrees, and whose keywords are static."""

    def __init__(self, function: Callable[..., T]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._with_keywords = functools.cache(
            lambda **static: jax.jit(_named(functools.partial(function, **static), function))
        )

    def __call__(self, *args: Any, **static: Any) -> T:
        """Run the executable for these types of arguments, or stage the call into a trace."""
        if needs_jit():
            return self._with_keywords(**static)(*args)
        leaves, structure = jax.tree.flatten(args)
        return self._executable(structure, leaves, static)(*leaves)

    def in_threads(self, calls: Sequence[tuple[Any, ...]], **static: Any) -> list[T]:
        """Return ``self(*args, **static)`` for each of the `calls`, using all the cores.

        XLA runs a loop of small kernels on one core, but it runs calls from two threads on two.
        """
        if needs_jit() or len(calls) == 1:
            return [self(*args, **static) for args in calls]
        flat = [jax.tree.flatten(args) for args in calls]
        ready = [
            (self._executable(structure, leaves, static), leaves) for leaves, structure in flat
        ]
        x64, device = jax.config.jax_enable_x64, jax.config.values["jax_default_device"]

        def run(call: tuple[jax.stages.Compiled, list[Any]]) -> T:
            # The caller's settings may be its thread's own.
            with jax.enable_x64(x64), jax.default_device(device):
                return jax.block_until_ready(call[0](*call[1]))

        with ThreadPoolExecutor(count_cores()) as pool:
            return list(pool.map(run, ready))

    def _executable(self, structure: Any, leaves: list[Any], static: Any) -> jax.stages.Compiled:
        call = self._function, structure, tuple(map(_type_of, leaves)), (*static.items(),)
        key = call, (*jax.config.values.values(),)
        loaded = _memory.find(key) or _memory.keep(
            key, self._build(call, structure, leaves, static)
        )
        return loaded.executable

    def _build(self, call: Any, structure: Any, leaves: list[Any], static: Any) -> _Loaded:
        settings = sorted(pair for pair in jax.config.values.items() if _affects_programs(pair[0]))
        name = fingerprint(call, repr(settings))
        if found := store.load(name):
            return _Loaded(*found)
        _listener.get(lambda: None)()

        # JAX's caches hold an executable for as long as its function lives, so this one is new.
        def flat(*leaves: Any) -> T:
            return self._with_keywords(**static)(*structure.unflatten(leaves))

        flat.__name__, path = self._function.__name__, store.place_for(name)
        if path is not None and jax.config.values["jax_compilation_cache_dir"]:
            # An executable from JAX's own cache is written without its code, so that must miss.
            flat.__name__ += f"_{secrets.token_hex(8)}"
        lowered = jax.jit(flat).lower(*leaves)
        # Source locations would be a third of the executable.
        module: Any = lowered.compiler_ir()
        PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
        executable = lowered.compile(_options())
        return _Loaded(executable, store.save(path, executable))


program = Program


@contextlib.contextmanager
def on_compilation(listener: Callable[[], Any]) -> Iterator[None]:
    """Call `listener` before each program that this thread has to compile."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def _named(wrapper: Any, function: Any) -> Any:
    wrapper.__name__ = function.__name__
    return wrapper


def needs_jit() -> bool:
    """Tell whether a trace, a mesh or a debugging mode is in force, which only `jit` honours."""
    config: Any = jax.config
    debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    meshed = not jax.sharding.get_abstract_mesh().empty
    return debugging or meshed or get_opaque_trace_state() != _NO_TRACE


def _affects_programs(setting: str) -> bool:
    return not _FOR_REPORTS.search(setting)


def _type_of(leaf: Any) -> Any:
    if (abstract := getattr(leaf, "aval", None)) is not None:
        device = leaf.sharding if getattr(leaf, "committed", False) else None
        return abstract.shape, abstract.dtype, abstract.weak_type, device
    if isinstance(leaf, _NUMPY):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), None
    return type(leaf)


def _options() -> dict[str, Any]:
    """Return the compiler's options for a CPU, less those that the user has set."""
    if jax.default_backend() != "cpu":
        return {}
    # Level 1 compiles a little faster than the default, and its loops are as quick.
    hasty = jax.config.values.get("jax_disable_most_optimizations")
    level = "xla_backend_optimization_level"
    return {} if hasty or level in os.environ.get("XLA_FLAGS", "") else {level: 1}
