"""The error in the shapes after rounding, on random problems of every continuous family.

Run ``python -m experiments.benchmarks.rounding``, or name the families to measure.
"""

import sys
from typing import Any

import jax
import numpy as np

import betajax as bj

FAMILIES = {
    type(family).__name__: family
    for family in (bj.Beta(), bj.Dirichlet(), bj.MultivariateBeta(), bj.CopulaBeta())
}
GRIDS = {"5 points": 4, "7 points": 6, "1 decimal": 10, "2 decimals": 100, "8 bits": 255}
N_PROBLEMS = 6


def record(exact: np.ndarray, n_steps: int, keep_sums: bool) -> np.ndarray:
    """Round to a grid. With `keep_sums`, each row's largest remainders are the ones rounded up."""
    if not keep_sums:
        return (exact * n_steps).round() / n_steps
    remainders, whole = np.modf(exact * n_steps)
    ranks = (-remainders).argsort(axis=1).argsort(axis=1)
    return (whole + (ranks < n_steps - whole.sum(axis=1, keepdims=True))) / n_steps


def random_mixture(family: bj.Family, seed: int) -> bj.Mixture:
    """Draw two components in three columns, with shapes from 0.5 to 10."""
    rng = np.random.default_rng(seed)
    layout = {"Dirichlet": [3], "MultivariateBeta": [4]}.get(type(family).__name__, [3, 2])
    params: Any = np.exp(rng.uniform(np.log(0.5), np.log(10), (2, *layout)))
    if family == bj.CopulaBeta():
        loadings = rng.uniform(0.3, 0.95, (2, 3, 1)) * rng.choice([-1, 1], (2, 3, 1))
        params = bj.CopulaBeta.Params(params, np.where(np.eye(3), 1, loadings * loadings.mT))
    return bj.Mixture(family, [0.4, 0.6], params)


def measure(family: bj.Family, n_steps: int, seed: int) -> list[float]:
    """Return the largest error of a shape, whether all are on target, and whether K is right.

    Last comes the largest error of a correlation, or NaN.
    """
    key, truth = jax.random.key(seed), random_mixture(family, seed)
    keep_sums = family == bj.Dirichlet() and n_steps < 100 and seed % 2 == 0
    x = record(np.asarray(bj.sample(key, truth, 200_000)[0]), n_steps, keep_sums)
    sweep = bj.select(key, x, [1, 2, 3], family=family)
    mixture = sweep.fits[1].mixture
    rows, counts = np.unique(x, axis=0, return_counts=True)
    errors = bj.standard_errors(mixture, rows, sample_weight=counts).params
    order = np.argsort(np.asarray(mixture.weights))
    (shapes, *rest), (spreads, *_) = (
        [np.asarray(leaf)[order] for leaf in jax.tree.leaves(each)]
        for each in (mixture.params, errors)
    )
    true_shapes, *true_rest = jax.tree.leaves(truth.params)
    misses = abs(shapes - true_shapes)
    on_target = ((misses < 0.02 * true_shapes) | (misses < 3 * spreads)).all()
    right = sweep.n_components == 2 and mixture.masses is None
    correlation = abs(np.subtract(rest, true_rest)).max() if rest else np.nan
    return [(misses / true_shapes).max(), on_target, right, correlation]


def main() -> None:
    """Print the errors for each family and grid."""
    jax.config.update("jax_enable_x64", True)
    print("| Family | Recorded to | Median | Worst | On target | True K | Correlations |")
    print("|---|---|---|---|---|---|---|")
    for label in sys.argv[1:] or FAMILIES:
        for name, n_steps in GRIDS.items():
            runs = [measure(FAMILIES[label], n_steps, seed) for seed in range(N_PROBLEMS)]
            errors, on_target, right, correlations = np.array(runs).T
            row = [f"`{label}`", name, f"{np.median(errors):.1%}", f"{errors.max():.1%}"]
            row += [f"{on_target.sum():.0f}", f"{right.sum():.0f}"]
            row += [f"{correlations.max():.3f}".replace("nan", "")]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
