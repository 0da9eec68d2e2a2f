"""The coverage of intervals, and the level of the likelihood-ratio test.

Run ``python -m experiments.benchmarks.uncertainty [coverage] [level]``.
"""

import sys

import jax
import numpy as np
from scipy import stats

import betajax as bj
from experiments import report

N_ROWS, N_SAMPLES = 1000, 1000
QUANTITIES = "weights", "means", "concentrations", "thresholds", "masses"


def covered(seed: int, recording: str) -> list[float]:
    """Return the share of each quantity's intervals that hold the truth, on one random problem."""
    rng, piled = np.random.default_rng(seed), recording == "point mass"
    means, sizes = rng.uniform([0.1, 0.6], [0.3, 0.85]), rng.uniform(8, 30, 2)
    weights, mass = rng.dirichlet([15, 15]), piled * rng.uniform(0.08, 0.2)
    truth = bj.Mixture(bj.Beta(), weights, (sizes * [means, 1 - means]).T[:, None])
    x = rng.beta(*truth.params[rng.choice(2, N_ROWS, p=weights), 0].T)
    x = np.where(rng.random(N_ROWS) < mass, 1, x.clip(1e-12, 1 - 1e-12))
    x = (20 * x).round() / 20 if recording == "rounded" else x
    key = jax.random.key(seed)
    # With one column, only a sweep weighs point masses beside several components.
    fitted = (bj.select(key, x, [2]).best if piled else bj.fit(key, x, 2)).mixture
    found = bj.confidence_intervals(fitted, x)
    if found.masses:
        low, high = np.max(found.masses, axis=-1)  # The other places hold 0.
        found = found._replace(masses=(low, high))
    truths = weights, (means + mass * (1 - means))[:, None], sizes[:, None], bj.thresholds(truth)
    pairs = zip((getattr(found, name) for name in QUANTITIES), (*truths, mass), strict=True)
    return [
        np.mean((np.array(ends[0]) <= value) & (value <= np.array(ends[1]))) if ends else np.nan
        for ends, value in pairs
    ]


def coverage() -> str:
    """Tabulate the coverage of 95% intervals. A mass that was not found counts as missed."""
    rows = []
    for recording in "exact", "rounded", "point mass":
        each = np.array([covered(40_000 + i, recording) for i in range(N_SAMPLES)])
        shares = np.nan_to_num(each).mean(axis=0)
        rows.append([recording, *(f"{share:.1%}" if share else "" for share in shares)])
    return report.table("Coverage", ["values", *QUANTITIES], rows)


def _p_value(seed: int, n_columns: int, k: int, digits: int) -> float:
    rng = np.random.default_rng(seed)
    means = (np.arange(k)[:, None] + rng.uniform(0.35, 0.65, (k, n_columns))) / k
    shapes = rng.uniform(6, 12) * k**2 * np.array([means, 1 - means])[:, rng.integers(k, size=200)]
    x = np.round(rng.beta(*shapes), digits)
    return float(bj.likelihood_ratio_test(jax.random.key(seed), x, k, n=19).p_value)


def level() -> str:
    """Tabulate how often 200 true null hypotheses are rejected, each with 19 replicates."""
    rows = []
    for name, design in [
        ("K = 1, one column", (1, 1, 15)),
        ("K = 1, one column, one decimal", (1, 1, 1)),
        ("K = 2, two columns", (2, 2, 15)),
    ]:
        p = np.array([_p_value(50_000 + i, *design) for i in range(200)])
        uniform = stats.chisquare(np.histogram(p - 0.025, np.linspace(0, 1, 11))[0]).pvalue
        shares = (f"{np.mean(p <= alpha + 1e-6):.1%}" for alpha in (0.05, 0.25, 0.5))
        rows.append([name, *shares, f"{uniform:.2f}"])
    return report.table("Rejections", ["null", "at 5%", "at 25%", "at 50%", "uniformity: p"], rows)


if __name__ == "__main__":
    for part in coverage, level:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            report.write_tables(f"uncertainty_{part.__name__}", part())
