"""The error in the shapes after rounding, with censoring and with clipping.

Run ``python -m experiments.benchmarks.rounding``.
"""

import jax
import numpy as np

import betajax as bj

MIXTURES = [
    bj.Mixture(bj.Beta(), [0.45, 0.15, 0.4], [[[0.4, 8]], [[8, 8]], [[10, 0.5]]]),
    bj.Mixture(bj.Dirichlet(), [0.5, 0.5], [[0.3, 6, 0.6], [5, 0.4, 3]]),
    bj.Mixture(bj.MultivariateBeta(), [0.5, 0.5], [[0.4, 3, 6], [9, 0.5, 4]]),
]
GRIDS = {"1 decimal": 10, "2 decimals": 100, "8 bits": 255, "3 decimals": 1000}


def main() -> None:
    """Print the largest relative error of any shape."""
    jax.config.update("jax_enable_x64", True)
    key = jax.random.key(0)
    print(
        "| Family | Recorded to | Rows with a 0 or 1 | betajax | Clipped |\n|---|---|---|---|---|"
    )
    for truth in MIXTURES:
        exact = np.asarray(bj.sample(key, truth, 200_000)[0])
        for name, levels in GRIDS.items():
            x = (exact * levels).round() / levels
            k, family = truth.n_components, truth.family
            censored = bj.fit(key, x, k, family=family)
            # Plain cells take every value as exact. The true start spares clipping a bad optimum.
            clipped = bj.fit(
                key, x.clip(1e-10, 1 - 1e-10), k, init=truth, fixed=[False] * k, cells=truth.cells
            )
            ours, theirs = (
                np.abs(fit.mixture.params / truth.params - 1).max() for fit in (censored, clipped)
            )
            edges = ((x == 0) | (x == 1)).any(axis=1).mean()
            shown = f"{theirs:.0%}" if clipped.status != bj.Status.DEGENERATE else "collapses"
            print(
                f"| `{type(family).__name__}` | {name} | {edges:.0%} | {ours:.1%} | {shown} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
