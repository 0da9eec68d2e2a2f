"""What the benchmarks share: timers, peak memory, and simulated data."""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil

from betajax.runtime import store

SEEDS = range(20_000, 20_010)
"""Two problems of each kind. Nothing was tuned on them."""


def forget_programs() -> None:
    """Make the next call compile, and keep its programs off the disk."""
    os.environ[store.VARIABLE] = "off"
    jax.clear_caches()


def best_time(work: Callable[[], Any], repeats: int = 5, budget: float = 2.0) -> tuple[float, Any]:
    """Return the least of a few warm timings, in seconds, and the result."""
    result = jax.block_until_ready(work())
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return min(times), result


def median_and_worst(ratios: Any) -> list[str]:
    """Format the median and the least of some ratios of a peer's time to betajax's."""
    return [f"{np.median(ratios):.1f}", f"{min(ratios):.1f}"]


def peak_megabytes(work: Callable[[], Any]) -> float:
    """Return how far the resident memory rises during `work`, sampled every millisecond."""
    if platform.libc_ver()[0] == "glibc":
        # Otherwise the work reuses what earlier runs freed, and seems to need nothing.
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    base = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        jax.block_until_ready(work())
    finally:
        done.set()
        watcher.join()
    return (peak - base) / 1e6


def methylation_like(n: int, seed: int = 0) -> np.ndarray:
    """Draw one column with unmethylated, partly methylated and methylated sites."""
    rng = np.random.default_rng(seed)
    shapes = np.array([[2.5, 30], [2.7, 1.7], [40, 4.5]])[rng.choice(3, n, p=[0.3, 0.4, 0.3])]
    return rng.beta(shapes[:, :1], shapes[:, 1:])


def overlapping(n: int, d: int, k: int, seed: int = 0, concentration: float = 10) -> np.ndarray:
    """Draw from `k` Beta components with unequal weights and means between 0.25 and 0.75."""
    rng = np.random.default_rng(seed)
    means = rng.uniform(0.25, 0.75, (k, d))[rng.choice(k, n, p=rng.dirichlet(np.full(k, 5)))]
    return rng.beta(concentration * means, concentration * (1 - means))
