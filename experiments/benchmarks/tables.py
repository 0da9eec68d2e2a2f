"""`TableMixture` beside StepMix and mclust, and on a million rows; `BetaMixture` on wide tables.

Run ``python -m experiments.benchmarks.tables [data folder]``, with R's mclust on the path.
"""

import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import betajax as bj
from experiments import report
from experiments.applications import frames, peers, wide
from experiments.benchmarks.timing import SEEDS, forget_programs, median_and_worst, peak_megabytes

N_GROUPS = 4
_MCLUST = """
suppressMessages(library(mclust))
x <- read.csv(file("stdin"))
cat(system.time(Mclust(x, verbose = FALSE))[["elapsed"]])
"""


def mixed_frame(n: int, seed: int) -> pd.DataFrame:
    """Draw 12 skewed and correlated measurements, 3 scales and 15 categorical columns.

    Every third column has 2% of its values missing.
    """
    rng = np.random.default_rng(seed)
    groups, common = rng.integers(N_GROUPS, size=n), 0.6 * rng.normal(size=n)
    columns: list[Any] = []
    for j in range(12):
        logs = 0.3 * (rng.normal(size=N_GROUPS)[groups] + common + rng.normal(size=n))
        columns.append((50 * np.exp(logs)).round(1 if j % 2 else 6))
    columns += [1.0 * rng.binomial(6, rng.uniform(0.2, 0.8, N_GROUPS)[groups]) for _ in range(3)]
    for size in np.arange(15) % 7 + 2:
        totals = rng.dirichlet(np.ones(size), N_GROUPS).cumsum(axis=1)[groups, :-1]
        columns.append(pd.Categorical((rng.random((n, 1)) > totals).sum(axis=1)))
    frame = pd.DataFrame({f"x{j}": column for j, column in enumerate(columns)})
    return frame.mask((rng.random(frame.shape) < 0.02) & (np.arange(len(columns)) % 3 == 0))


def seconds(work: Callable[[], Any]) -> float:
    """Time one call."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def against_stepmix(frame: pd.DataFrame, k: int) -> list[str]:
    """Fit independent columns from the same number of starts, with three seeds."""
    fits = [bj.TableMixture(k, "none", n_init=peers.N_INIT, random_state=s).fit for s in SEEDS[:3]]
    first, ours = seconds(partial(fits[0], frame)), [seconds(partial(fit, frame)) for fit in fits]
    theirs = [seconds(partial(peers.stepmix, frame, k, seed)) for seed in SEEDS[:3]]
    return [f"{first:.0f}", f"{np.median(ours):.2f}", *median_and_worst(np.divide(theirs, ours))]


def against_mclust(frame: pd.DataFrame) -> list[str]:
    """Choose the dependence and K, up to 9, as mclust does by default."""
    fits = [bj.TableMixture("auto", max_components=9, random_state=s).fit for s in SEEDS[:2]]
    first, ours = seconds(partial(fits[0], frame)), [seconds(partial(fit, frame)) for fit in fits]
    table, command = frame.to_csv(index=False), ["Rscript", "-e", _MCLUST]
    theirs = subprocess.run(command, input=table, capture_output=True, text=True, check=True).stdout
    ratios = float(theirs) / np.array(ours)
    return [f"{first:.0f}", f"{np.median(ours):.2f}", *median_and_worst(ratios)]


def first_fit(model: Any, x: Any) -> list[str]:
    """Return the seconds of a first fit, the gigabytes that it adds, and its K."""
    start = time.perf_counter()
    megabytes = peak_megabytes(lambda: model.fit(x).weights_)
    return [f"{time.perf_counter() - start:.0f}", f"{megabytes / 1000:.1f}", model.n_components_]


def main(data: Path | None = None) -> None:
    """Write results/tables.md."""
    forget_programs()
    real = {name: frames.load(name, data).x for name in ("prostate", "German", "wine")}
    ratios = [
        ["StepMix", "prostate", *against_stepmix(real["prostate"], 2)],
        ["StepMix", "German", *against_stepmix(real["German"], 2)],
        ["StepMix", "20,000 × 30", *against_stepmix(mixed_frame(20_000, SEEDS[0]), N_GROUPS)],
        ["mclust", "wine", *against_mclust(real["wine"])],
    ]
    large = [
        ["1,000,000 × 30", *first_fit(bj.TableMixture(N_GROUPS), mixed_frame(10**6, SEEDS[1]))]
    ]
    for n, d in (300, 1500), (500, 10_000), (500, 100_000):
        design = wide.Design((n // 2, n // 4, n // 4), d // 100, 2)
        x = wide.simulate(np.random.default_rng(SEEDS[0]), design, d)[0]
        large.append([f"{n} × {d:,}", *first_fit(bj.BetaMixture("auto"), x)])
    header = ["peer", "table", "first: s", "warm: s", "times as fast", "worst"]
    report.write_tables(
        "tables",
        report.table("Frames", header, ratios),
        report.table("First fits of large tables", ["table", "s", "GB", "K"], large),
    )


if __name__ == "__main__":
    report.run(main, __doc__)
