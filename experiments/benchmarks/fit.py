"""The time and likelihood of warm fits, and the time of one EM pass, beside the peers.

Run ``python -m experiments.benchmarks.fit [fits] [passes] [recorded]``.
"""

import functools
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gmmx
import jax
import nongaussian_mixtures
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

import betajax as bj
from experiments import report
from experiments.benchmarks.problems import Design, random_problem
from experiments.benchmarks.rounding import FAMILIES, random_mixture, record
from experiments.benchmarks.timing import (
    SEEDS,
    best_time,
    median_and_worst,
    methylation_like,
    overlapping,
)

SIZES = [
    *[(300, 1, 2), (1300, 2, 3), (2500, 1, 3), (5000, 5, 4), (30_000, 3, 5), (20_000, 50, 4)],
    *[(200_000, 8, 8), (850_000, 1, 3)],
]


def _gmmx(x: np.ndarray, k: int) -> float:
    with jax.enable_x64(False):
        start = gmmx.GaussianMixtureModelJax.from_k_means(
            x.astype(np.float32), k, covariance_type="diag", n_init=1, random_state=0
        )
        result = gmmx.EMFitter().fit(x=x.astype(np.float32), gmm=start)
        return float(result.log_likelihood) * len(x)


def _rival(x: np.ndarray, k: int) -> float:
    return len(x) * nongaussian_mixtures.BetaMixture(k, random_state=0).fit(x).lower_bound_


def _compare(design: Design, seed: int) -> list[float]:
    """Return the seconds of the estimator, the function and both peers, and the nats gained."""
    x, k = random_problem(seed, design)[1], design.n_components
    tools: list[Callable[[], Any]] = [
        lambda: bj.BetaMixture(k, random_state=0).fit(x).log_likelihood_,
        functools.partial(bj.fit, jax.random.key(0), x, k),
        functools.partial(_rival, x, k),
        functools.partial(_gmmx, x, k),
    ]
    seconds, results = zip(*(best_time(tool, repeats=3, budget=0.3) for tool in tools), strict=True)
    return [*seconds, results[0] - results[2]]


def fits() -> None:
    """Print warm default fits of random problems, as ratios of a peer's time to the estimator's."""
    rows, medians = [], []
    for n, d, k in SIZES:
        design = Design(bj.Beta(), "any", n, d, k)
        ours, function, rival, gaussian, gains = np.array([_compare(design, s) for s in SEEDS]).T
        medians.append(np.median(rival / ours))
        times = (f"{1e3 * np.median(seconds):,.1f}" for seconds in (ours, function))
        ratios = *median_and_worst(rival / ours), f"{np.median(gaussian / ours):.1f}"
        nats = f"{np.median(gains):.1f}", f"{gains.min():.1f}"
        rows.append([f"{n:,} × {d}, K = {k}", *times, *ratios, *nats])
    header = ["data", "`BetaMixture` ms", "`bj.fit` ms", "ratio", "worst", "ratio to gmmx"]
    print(report.table(f"{len(SEEDS)} problems each", [*header, "nats gained", "least"], rows))
    print(f"\nGeometric mean of the first six: {statistics.geometric_mean(medians[:6]):.1f}")


def _per_iteration(run: Callable[[int], Any], few: int, many: int) -> float:
    """Return the time of one more iteration, which leaves out the start and the preparation."""
    short, long = (
        best_time(functools.partial(run, n), repeats=3, budget=1)[0] for n in (few, many)
    )
    return (long - short) / (many - few)


def _pass_times(n: int, d: int, k: int) -> tuple[float, float]:
    x = overlapping(n, d, k, concentration=10 if d < 16 else 3).clip(1e-9, 1 - 1e-9)
    means = np.random.default_rng(0).uniform(0.45, 0.55, (k, d))
    init = bj.Mixture(bj.Beta(), np.ones(k) / k, 3 * np.stack([means, 1 - means], axis=-1))
    job = functools.partial(bj.fit, jax.random.key(0), x, k, init=init, tol=0, accelerate=False)
    # Holding no component fixed changes nothing, except that the fit never starts afresh.
    job = functools.partial(job, fixed=np.zeros(k, bool), cells=init.cells)

    def ours(iterations: int) -> None:
        assert job(max_iter=iterations).n_iter == iterations

    def theirs(iterations: int) -> None:
        options = {"covariance_type": "diag", "init_params": "random_from_data", "random_state": 0}
        GaussianMixture(k, tol=0, max_iter=iterations, **options).fit(x)

    return _per_iteration(ours, 1, 11), _per_iteration(theirs, 1, 4)


def passes() -> None:
    """Print one EM iteration, M-step included, beside one of a diagonal Gaussian mixture."""
    print("| N | d | K | betajax ms | scikit-learn ms | ratio |\n|---|---|---|---|---|---|")
    ratios = []
    for n, d, k in [(2**20, 1, 3), (2**20, 3, 8), (2**20, 16, 16), (2**17, 128, 32)]:
        ours, theirs = _pass_times(n, d, k)
        ratios.append(theirs / ours)
        print(
            f"| {n:,} | {d} | {k} | {1e3 * ours:.1f} | {1e3 * theirs:.0f} | {ratios[-1]:.1f} |",
            flush=True,
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}")


def recorded() -> None:
    """Print what edges, rounding, missing values and piles cost, against data without them."""
    print("| data | clean ms | edges | 2 decimals | 7 points | 20% missing | 20% zeros |")
    print("|---|---|---|---|---|---|---|")
    for x, k in [
        (methylation_like(850_000), 3),
        (overlapping(200_000, 8, 8), 8),
        (overlapping(1000, 2, 3), 3),
    ]:
        holes = np.random.default_rng(1).random(x.shape) < 0.2
        edges = np.where(x < np.quantile(x, 0.02), 0, np.where(x > np.quantile(x, 0.98), 1, x))
        rounded = x.round(2), (6 * x).round() / 6
        times = [
            best_time(functools.partial(bj.fit, jax.random.key(0), v, k))[0]
            for v in (x, edges, *rounded, np.where(holes, np.nan, x), np.where(holes, 0, x))
        ]
        ratios = " | ".join(f"{seconds / times[0]:.1f}×" for seconds in times[1:])
        print(
            f"| {len(x):,} × {x.shape[1]}, K = {k} | {1e3 * times[0]:.1f} | {ratios} |", flush=True
        )


def dependent() -> None:
    """Print what rounding costs in the families with dependent columns, over three problems."""
    print("| family | clean ms | 2 decimals | 7 points |\n|---|---|---|---|")
    for label, family in list(FAMILIES.items())[1:]:
        key, times = jax.random.key(0), []
        fit = functools.partial(bj.fit, key, n_components=2, family=family)
        for seed in range(3):
            x = np.asarray(bj.sample(key, random_mixture(family, seed), 200_000)[0])
            variants = x, record(x, 100, keep_sums=False), record(x, 6, keep_sums=False)
            times.append([best_time(functools.partial(fit, v))[0] for v in variants])
        clean, *others = np.array(times).T
        ratios = (f"{np.median(t / clean):.1f}× ({np.max(t / clean):.1f}×)" for t in others)
        print(f"| `{label}` | {1e3 * np.median(clean):.0f} | {' | '.join(ratios)} |", flush=True)


def main() -> None:
    """Run the parts named on the command line, or all of them."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ConvergenceWarning)
    for part in fits, passes, recorded, dependent:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
            print()


if __name__ == "__main__":
    main()
