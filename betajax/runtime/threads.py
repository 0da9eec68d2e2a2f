"""Work that is shared out over the cores.

XLA runs a loop of small kernels on one core and compiles mostly on one, but it releases Python's
lock for both, so calls from two threads run on two.
"""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from betajax.runtime.fingerprint import count_cores


def in_threads[T](
    tasks: Sequence[Callable[[], T]], on_failure: Callable[[], None] = lambda: None
) -> list[T]:
    """Return the result of each task. After an error or Ctrl-C, `on_failure` can end the others."""
    x64, device = jax.config.jax_enable_x64, jax.config.values["jax_default_device"]

    def run(task: Callable[[], T]) -> T:
        # The caller's settings may be its thread's own.
        with jax.enable_x64(x64), jax.default_device(device):
            return task()

    with ThreadPoolExecutor(count_cores()) as pool:
        futures = [pool.submit(contextvars.copy_context().run, run, task) for task in tasks]
        try:
            return [future.result() for future in futures]
        except BaseException:
            on_failure()
            pool.shutdown(cancel_futures=True)
            raise
