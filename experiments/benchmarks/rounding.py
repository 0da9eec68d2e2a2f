"""The error in the shapes after rounding, on random problems of every continuous family.

Run ``python -m experiments.benchmarks.rounding``, or name the families to measure. ``--true-k``
skips the sweeps over K, and ``--narrow`` measures narrow components instead.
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
SPREADS = 0.3, 0.5, 1, 2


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


def narrow_mixture(family: bj.Family, spread: float, seed: int) -> bj.Mixture:
    """Draw one component in three columns, whose standard deviations are about `spread`."""
    rng = np.random.default_rng(seed)
    means = rng.dirichlet([8, 8, 8])
    pairs = np.stack([means, 1 - means], axis=1) * (means * (1 - means) / spread**2)[:, None]
    shared = pairs[:, 1].mean()
    params: Any = pairs[None]
    if family == bj.Dirichlet():
        params = [means * pairs.sum(axis=1).mean()]
    elif family == bj.MultivariateBeta():
        params = [np.r_[means / (1 - means), 1] * shared]
    elif family == bj.CopulaBeta():
        params = bj.CopulaBeta.Params(params, random_mixture(family, seed).params.correlation[:1])
    return bj.Mixture(family, [1.0], params)


def measure_narrow(family: bj.Family, spread: float, seed: int) -> float:
    """Return the largest error of a shape, from whole percentages."""
    key, truth = jax.random.key(seed), narrow_mixture(family, spread / 100, seed)
    keep_sums = family == bj.Dirichlet() and seed % 2 == 0
    x = record(np.asarray(bj.sample(key, truth, 200_000)[0]), 100, keep_sums)
    fitted = bj.fit(key, x, 1, family=family).mixture
    return abs(np.divide(*(jax.tree.leaves(each.params)[0] for each in (fitted, truth))) - 1).max()


def measure(family: bj.Family, n_steps: int, seed: int, sweep: bool) -> list[float]:
    """Return the largest error of a shape, whether all are on target, and whether K is right.

    Last comes the largest error of a correlation. What was not measured is NaN.
    """
    key, truth = jax.random.key(seed), random_mixture(family, seed)
    keep_sums = family == bj.Dirichlet() and n_steps < 100 and seed % 2 == 0
    x = record(np.asarray(bj.sample(key, truth, 200_000)[0]), n_steps, keep_sums)
    if sweep:
        chosen = bj.select(key, x, [1, 2, 3], family=family)
        mixture = chosen.fits[1].mixture
        right = float(chosen.n_components == 2 and mixture.masses is None)
    else:
        mixture, right = bj.fit(key, x, 2, family=family).mixture, np.nan
    order = np.argsort(np.asarray(mixture.weights))
    shapes, *rest = (np.asarray(leaf)[order] for leaf in jax.tree.leaves(mixture.params))
    true_shapes, *true_rest = jax.tree.leaves(truth.params)
    misses = abs(shapes - true_shapes)
    close = misses < 0.02 * true_shapes
    if not close.all():
        rows, counts = np.unique(x, axis=0, return_counts=True)
        errors = bj.standard_errors(mixture, rows, sample_weight=counts).params
        close |= misses < 3 * np.asarray(jax.tree.leaves(errors)[0])[order]
    correlation = abs(np.subtract(rest, true_rest)).max() if rest else np.nan
    return [(misses / true_shapes).max(), close.all(), right, correlation]


def print_grids(labels: list[str], sweep: bool) -> None:
    """Print the errors for each family and grid."""
    print("| Family | Recorded to | Median | Worst | On target | True K | Correlations |")
    print("|---|---|---|---|---|---|---|")
    for label in labels:
        for name, n_steps in GRIDS.items():
            runs = [measure(FAMILIES[label], n_steps, seed, sweep) for seed in range(N_PROBLEMS)]
            errors, on_target, right, correlations = np.array(runs).T
            row = [f"`{label}`", name, f"{np.median(errors):.1%}", f"{errors.max():.1%}"]
            row += [f"{on_target.sum():.0f}", f"{right.sum():.0f}", f"{correlations.max():.3f}"]
            print(f"| {' | '.join(row)} |".replace("nan", ""), flush=True)


def print_narrow(labels: list[str]) -> None:
    """Print the median and the worst error for each standard deviation, in steps."""
    print(f"| Family | {' | '.join(map(str, SPREADS))} |\n|---|{'---|' * len(SPREADS)}")
    for label in labels:
        runs = [
            [measure_narrow(FAMILIES[label], spread, seed) for seed in range(N_PROBLEMS)]
            for spread in SPREADS
        ]
        row = (f"{np.median(errors):.1%} ({max(errors):.1%})" for errors in runs)
        print(f"| `{label}` | {' | '.join(row)} |", flush=True)


def main() -> None:
    """Print the table that the command line asks for."""
    jax.config.update("jax_enable_x64", True)
    labels = [label for label in sys.argv[1:] if not label.startswith("--")] or list(FAMILIES)
    if "--narrow" in sys.argv:
        print_narrow(labels)
    else:
        print_grids(labels, sweep="--true-k" not in sys.argv)


if __name__ == "__main__":
    main()
