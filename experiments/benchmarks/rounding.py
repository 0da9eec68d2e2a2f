"""The error in the shapes after rounding, with censoring and with clipping.

Run ``python -m experiments.benchmarks.rounding``.
"""

import jax
import numpy as np

import betajax as bj

_CORRELATION = [[1, 0.8, -0.5], [0.8, 1, -0.6], [-0.5, -0.6, 1]]
_COPULA = bj.CopulaBeta.Params([[[0.4, 3], [0.8, 4], [5, 2]]], [_CORRELATION])
MIXTURES = {
    "`Beta`": bj.Mixture(bj.Beta(), [0.5, 0.5], [[[0.4, 8], [3, 3]], [[10, 0.5], [2, 9]]]),
    "`Dirichlet`": bj.Mixture(bj.Dirichlet(), [0.5, 0.5], [[0.3, 6, 0.6], [5, 0.4, 3]]),
    "`MultivariateBeta`": bj.Mixture(bj.MultivariateBeta(), [0.5, 0.5], [[0.4, 3, 6], [9, 5, 0.5]]),
    "`CopulaBeta`": bj.Mixture(bj.CopulaBeta(), [1.0], _COPULA),
}
GRIDS = {"5 points": 4, "1 decimal": 10, "2 decimals": 100, "8 bits": 255}


def record(exact: np.ndarray, n_steps: int, keep_sums: bool) -> np.ndarray:
    """Round to a grid. With `keep_sums`, each row's largest remainders are the ones rounded up."""
    if not keep_sums:
        return (exact * n_steps).round() / n_steps
    remainders, whole = np.modf(exact * n_steps)
    ranks = (-remainders).argsort(axis=1).argsort(axis=1)
    return (whole + (ranks < n_steps - whole.sum(axis=1, keepdims=True))) / n_steps


def errors(fit: bj.FitResult, truth: bj.Mixture) -> str:
    """Describe the largest relative error of any shape, and the largest of any correlation."""
    if fit.status == bj.Status.DEGENERATE:
        return "collapses"
    (shapes, *rest), (true_shapes, *true_rest) = map(
        jax.tree.leaves, (fit.mixture.params, truth.params), strict=True
    )
    others = [f", {np.abs(a - b).max():.3f}" for a, b in zip(rest, true_rest, strict=True)]
    return f"{np.abs(shapes / true_shapes - 1).max():.1%}" + "".join(others)


def main() -> None:
    """Print the errors for each family and grid."""
    jax.config.update("jax_enable_x64", True)
    key = jax.random.key(0)
    print("| Family | Recorded to | Rows with a 0 or 1 | betajax | Clipped |")
    print("|---|---|---|---|---|")
    for label, truth in MIXTURES.items():
        exact = np.asarray(bj.sample(key, truth, 200_000)[0])
        k, family = truth.n_components, truth.family
        for name, n_steps in GRIDS.items():
            x = record(exact, n_steps, keep_sums=family == bj.Dirichlet() and n_steps < 100)
            censored = bj.fit(key, x, k, family=family)
            # Plain cells take every value as exact. The true start spares clipping a bad optimum.
            clipped = bj.fit(
                key, x.clip(1e-10, 1 - 1e-10), k, init=truth, fixed=[False] * k, cells=truth.cells
            )
            edges = ((x == 0) | (x == 1)).any(axis=1).mean()
            row = label, name, f"{edges:.0%}", errors(censored, truth), errors(clipped, truth)
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
