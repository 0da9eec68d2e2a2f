"""Time the special functions against SciPy's on a million float64 values.

Run as `python -m experiments.benchmarks.special`. Compilation is left out.
"""

import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.special

from betajax import special

SIZE = 1_000_000
SHAPE_RANGES = ((0.5, 10), (0.1, 1e3), (1e-3, 1e5))


def best_seconds(function: Callable[..., Any], arguments: list[np.ndarray]) -> float:
    """Return the shortest of three runs, the first of which may compile."""
    return min(timeit.repeat(lambda: np.asarray(function(*arguments)), number=1, repeat=3))


def main() -> None:
    """Print a Markdown table, for log-uniform shapes and uniform x or p."""
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    print(f"JAX {jax.__version__} on {jax.default_backend()}, SciPy {scipy.__version__}\n")
    print("| Function | Shapes | betajax (ms) | SciPy (ms) | Speed-up |\n|---|---|---|---|---|")
    for name, arity in (("betaln", 2), ("betainc", 3), ("betaincinv", 3)):
        for low, high in SHAPE_RANGES:
            shapes = np.exp(rng.uniform(np.log(low), np.log(high), (2, SIZE)))
            arguments = [*shapes, rng.random(SIZE)][:arity]
            ours = best_seconds(getattr(special, name), arguments)
            theirs = best_seconds(getattr(scipy.special, name), arguments)
            print(
                f"| `{name}` | {low:g} to {high:g} | {1e3 * ours:.0f} | {1e3 * theirs:.0f} "
                f"| {theirs / ours:.1f}× |"
            )


if __name__ == "__main__":
    main()
