"""What each part of the search is worth: the reliability experiment with that part turned off.

Run ``python -m experiments.benchmarks.ablation``.
"""

import time
from typing import Any
from unittest import mock

import jax
import numpy as np

import betajax as bj
from betajax.fitting.settings import EM, SEARCH
from experiments import report
from experiments.benchmarks.problems import Design, random_problem
from experiments.benchmarks.timing import forget_programs

FIRST_SEED = 8000
LINE = [Design(bj.Beta(), kind, 3000, 1, 4) for kind in ("overlapping", "1% weight", "U and J")]
PLANE = [Design(bj.Beta(), kind, 3000, 2, 6) for kind in ("overlapping", "1% weight")]
RARE = [Design(bj.Beta(), "1% weight", 3000, 5, 8)]
LONG = [Design(bj.Beta(), "1% weight", 3000, 50, 6)]
LARGE = [Design(bj.Beta(), "1% weight", 30_000, 3, 5)]
WIDE = [Design(bj.DirichletMultinomial(), "sparse", 500, 300, 5)]

STUDIES: list[tuple[list[Design], int, dict[str, tuple[type, dict[str, Any]]]]] = [
    (LINE, 100, {
        "scattered starts": (SEARCH, {"k_means_period": 1, "confirmations": 0}),
        "more patience on bins": (SEARCH, {"binned_patience": (1, 1)}),
    }),
    (PLANE + RARE, 100, {
        "swaps": (SEARCH, {"gain_slack": -np.inf}),
        "insertions": (SEARCH, {"n_insertions": 0}),
        "insertions at outliers": (SEARCH, {"outlier_power": 0}),
        "abandoning hopeless runs": (EM, {"abandon_factor": 1e30}),
    }),
    (LONG, 100, {
        "splits": (SEARCH, {"split_sharpness": 0}),
        "principal components": (SEARCH, {"max_dimensions": np.inf}),
        "the early end for distinct components": (SEARCH, {"distinct_loss": np.inf}),
    }),
    (LARGE, 50, {"the second subsample": (SEARCH, {"max_second_rows": 0})}),
    (WIDE, 10, {
        "annealing": (SEARCH, {"annealing_steps": 0}),
        "the small-cluster penalty": (SEARCH, {"small_penalty": 0}),
    }),
]  # fmt: skip


def _figures(problems: list[tuple[bj.Mixture, np.ndarray]], guided: np.ndarray) -> list[str]:
    """Fit every problem with freshly compiled programs, and compare with the `guided` fits."""
    forget_programs()
    reached, seconds = [], []
    for seed, (truth, x) in enumerate(problems):
        start = time.process_time()
        result = bj.fit(jax.random.key(seed), x, truth.n_components, family=truth.family)
        reached.append(float(result.log_likelihood))
        seconds.append(time.process_time() - start)
    shortfalls = guided - reached
    misses = f"{(shortfalls > 1).sum()} of {len(problems)}"
    return [misses, f"{max(shortfalls.max(), 0):.0f}", f"{1e3 * np.median(seconds):.0f}"]


def study(designs: list[Design], n_seeds: int, parts: dict[str, Any]) -> list[list[str]]:
    """Return a row for each part: the figures with the whole search, and without that part."""
    seeds = range(FIRST_SEED, FIRST_SEED + n_seeds)
    problems = [random_problem(seed, design) for design in designs for seed in seeds]
    fits = (bj.fit(jax.random.key(0), x, truth.n_components, init=truth) for truth, x in problems)
    guided = np.array([result.log_likelihood for result in fits])
    whole, rows = _figures(problems, guided), []
    for name, (settings, changes) in parts.items():
        with mock.patch.multiple(settings, **changes):
            without = _figures(problems, guided)
        rows.append([name, *(f"{a} → {b}" for a, b in zip(whole, without, strict=True))])
    return rows


def main() -> None:
    """Write results/ablation.md."""
    jax.config.update("jax_enable_x64", True)
    rows = [row for arguments in STUDIES for row in study(*arguments)]
    header = ["without", "over 1 nat short", "worst shortfall", "median CPU ms"]
    report.write_tables("ablation", report.table("The search without one part", header, rows))


if __name__ == "__main__":
    main()
