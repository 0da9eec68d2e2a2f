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
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.extend.mlir.passmanager import PassManager

from betajax.runtime import store
from betajax.runtime.fingerprint import fingerprint

T = TypeVar("T")

MEMORY_LIMIT = 80 * 2**20
"""The bytes of executables that stay loaded. Each megabyte takes up to 400 of the 65,530 memory
maps that Linux allows a process, and JAX crashes when they run out."""

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()

_FOR_REPORTS = re.compile(r"_log_|logging|dump|traceback|compilation_cache|persistent_cache")
_listener: contextvars.ContextVar[Callable[[], Any]] = contextvars.ContextVar("listener")


class _Loaded(NamedTuple):
    executable: jax.stages.Compiled
    size: int


_loaded: collections.OrderedDict[Hashable, _Loaded] = collections.OrderedDict()
_lock = threading.Lock()


class Program(Generic[T]):
    """A function whose positional arguments are pytrees, and whose keywords are static."""

    def __init__(self, function: Callable[..., T]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._with_keywords = functools.cache(
            lambda **static: jax.jit(_named(functools.partial(function, **static), function))
        )

    def __call__(self, *args: Any, **static: Hashable) -> T:
        """Run the executable for these types of arguments, or stage the call into a trace."""
        if _needs_jit():
            return self._with_keywords(**static)(*args)
        leaves, structure = jax.tree.flatten(args)
        key = self._function, structure, tuple(map(_type_of, leaves)), (*static.items(),)
        key += (tuple(jax.config.values.values()),)
        with _lock:
            if loaded := _loaded.get(key):
                _loaded.move_to_end(key)
        if not loaded:
            loaded = _keep(key, self._build(key[:-1], structure, leaves, static))
        return loaded.executable(*leaves)

    def _build(self, key: Any, structure: Any, leaves: list[Any], static: Any) -> _Loaded:
        settings = sorted(pair for pair in jax.config.values.items() if _affects_programs(pair[0]))
        name = fingerprint(key, repr(settings))
        if found := store.load(name):
            return _Loaded(*found)
        _listener.get(lambda: None)()

        # JAX's caches hold an executable for as long as its function lives, so this one is new.
        def flat(*leaves: Any) -> T:
            return self._with_keywords(**static)(*structure.unflatten(leaves))

        lowered = jax.jit(_named(flat, self._function)).lower(*leaves)
        # Source locations would be a third of the executable.
        module: Any = lowered.compiler_ir()
        PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
        executable = lowered.compile(_options())
        return _Loaded(executable, store.save(name, executable))


program = Program


@contextlib.contextmanager
def on_compilation(listener: Callable[[], Any]) -> Iterator[None]:
    """Call `listener` before each program that this thread has to compile."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def unload_programs() -> None:
    """Forget the executables in memory."""
    with _lock:
        _loaded.clear()


def _named(wrapper: Any, function: Any) -> Any:
    wrapper.__name__ = function.__name__
    return wrapper


def _needs_jit() -> bool:
    """Tell whether a trace, a mesh or a debugging mode is in force, which only `jit` honours."""
    config: Any = jax.config
    debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    meshed = not jax.sharding.get_abstract_mesh().empty
    return debugging or meshed or get_opaque_trace_state() != _NO_TRACE


def _affects_programs(setting: str) -> bool:
    return not _FOR_REPORTS.search(setting)


def _type_of(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), None
    if isinstance(leaf, jax.Array):
        return (
            leaf.shape,
            leaf.dtype,
            jax.typeof(leaf).weak_type,
            leaf.sharding if leaf.committed else None,
        )
    return type(leaf)


def _keep(key: Hashable, loaded: _Loaded) -> _Loaded:
    with _lock:
        _loaded[key] = loaded
        while len(_loaded) > 1 and sum(each.size for each in _loaded.values()) > MEMORY_LIMIT:
            _loaded.popitem(last=False)
    return loaded


def _options() -> dict[str, Any]:
    """Return the compiler's options for a CPU, less those that the user has set."""
    if jax.default_backend() != "cpu":
        return {}
    # Level 1 compiles a fifth faster than the default, and its loops are as quick.
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if store.IS_JAX_0_10:
        options["xla_cpu_use_fusion_emitters"] = False
    return {name: v for name, v in options.items() if name not in os.environ.get("XLA_FLAGS", "")}
