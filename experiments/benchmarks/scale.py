"""Batches of fits, sweeps over K, counts, data beyond memory, and growth in N, d and K.

Run ``python -m experiments.benchmarks.scale [batch] [sweep] [counts] [stream] [growth]``.
"""

import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import nongaussian_mixtures
import numpy as np
import psutil
from scipy import sparse
from sklearn.mixture import GaussianMixture

import betajax as bj
from experiments import report
from experiments.applications import frames
from experiments.benchmarks.problems import Design, random_problem
from experiments.benchmarks.timing import (
    SEEDS,
    best_time,
    median_and_worst,
    methylation_like,
    overlapping,
    peak_megabytes,
)


def batch() -> None:
    """Print 200 fits of different problems under `vmap`, beside a loop over the rival."""
    design = Design(bj.Beta(), "any", 2500, 1, 3)
    x = np.stack([random_problem(SEEDS[0] + i, design)[1] for i in range(200)])
    model = nongaussian_mixtures.BetaMixture(3, random_state=0)
    theirs, rival = best_time(lambda: [len(v) * model.fit(v).lower_bound_ for v in x], repeats=1)
    fit = functools.partial(bj.fit, jax.random.key(0), n_components=3)
    ways: dict[str, Any] = {
        "`vmap(fit)`": jax.vmap(lambda v: fit(v).log_likelihood),
        "`jit(vmap(fit))`": jax.jit(jax.vmap(lambda v: fit(v).log_likelihood)),
        "the same, `clean=True`": jax.jit(jax.vmap(lambda v: fit(v, clean=True).log_likelihood)),
        "`bj.fit`, loop": lambda x: [fit(v).log_likelihood for v in x],
    }
    rows = [["nongaussian-mixtures, loop", f"{theirs:.2f}", "1.0", ""]]
    for name, way in ways.items():
        seconds, ours = best_time(functools.partial(way, x), repeats=3)
        worse = (np.array(ours) < np.array(rival) - 1).sum()
        rows.append([name, f"{seconds:.2f}", f"{theirs / seconds:.1f}", str(worse)])
    print(report.table("200 fits", ["", "seconds", "ratio", "fits 1 nat below the peer's"], rows))


def sweep() -> None:
    """Print K = 1…10 on 100,000 × 4, beside diagonal Gaussian mixtures with as many starts."""
    sizes, runs = range(1, 11), []
    tables = [random_problem(seed, Design(bj.Beta(), "any", 100_000, 4, 5))[1] for seed in SEEDS]
    ways = [
        lambda x: bj.select(jax.random.key(0), x, sizes).n_components,
        lambda x: min(
            sizes,
            key=lambda k: (
                GaussianMixture(k, covariance_type="diag", n_init=2, random_state=0).fit(x).bic(x)
            ),
        ),
    ]
    ways[0](tables[0])
    for x, way in itertools.product(tables, ways):
        start = time.perf_counter()
        runs.append((way(x), time.perf_counter() - start))
    (our_k, ours), (their_k, theirs) = np.transpose(runs[::2]), np.transpose(runs[1::2])
    print(
        f"Median seconds: {np.median(ours):.1f}, against {np.median(theirs):.1f}. "
        f"Median and worst ratio: {median_and_worst(theirs / ours)}. "
        f"The true K is chosen {(our_k == 5).sum()} and {(their_k == 5).sum()} times."
    )


def counts() -> None:
    """Print the Twins fit with ten keys beside R's, if R is there, and three sparse tables."""
    x = frames.load_twins()
    models = [bj.DirichletMultinomialMixture(4, random_state=seed) for seed in SEEDS]
    ours = np.array([best_time(functools.partial(m.fit, x), repeats=1)[0] for m in models])
    reached = [model.log_likelihood_ for model in models]
    print(
        f"Twins, K = 4: median {np.median(ours):.2f} s; log-likelihood median "
        f"{np.median(reached):.1f}, worst {min(reached):.1f}"
    )
    if shutil.which("Rscript"):
        code = (
            "suppressMessages(library(DirichletMultinomial)); set.seed(1); "
            "x <- as.matrix(read.table(file('stdin'))); "
            "cat(system.time(dmn(x, 4))[['elapsed']])"
        )
        rows = "\n".join(" ".join(f"{count:.0f}" for count in row) for row in x)
        theirs = float(subprocess.check_output(["Rscript", "-e", code], input=rows, text=True))
        print(f"R's dmn: {theirs:.1f} s. Median and worst ratio: {median_and_worst(theirs / ours)}")

    model = models[0]
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(2000, 0.2), 4)[rng.integers(4, size=5000)]
    for words in 10, 40, 160:
        table = sparse.csr_array(rng.multinomial(words, topics))
        seconds = best_time(lambda table=table: model.fit(table).weights_, repeats=1)[0]  # type: ignore[misc]
        print(f"5,000 × 2,000 with {table.nnz:,} non-zeros: {seconds:.2f} s", flush=True)


def stream() -> None:
    """Print a fit of 100 million values in a mapped file, and the memory beyond that file."""
    with tempfile.TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(Path(folder) / "x.npy", "w+", float, (10**8, 1))
        for seed in range(100):
            x[seed * 10**6 : (seed + 1) * 10**6] = methylation_like(10**6, seed)
        process, private = psutil.Process(), []

        def note_memory(*_: object) -> None:
            memory = process.memory_info()
            private.append(memory.rss - memory.shared)

        start = time.perf_counter()
        result = bj.fit(jax.random.key(0), x, 3, callback=note_memory)
        print(
            f"{result}\n{time.perf_counter() - start:.0f} s; "
            f"the process held {max(private) / 1e6:.0f} MB beyond the file"
        )


def growth() -> None:
    """Plot the time and the peak memory of a fit against N, d and K."""
    series = {
        "N (d = 1, K = 3)": [(10**p, (10**p, 1, 3)) for p in range(3, 9)],
        "d (N = 20,000, K = 3)": [(d, (20_000, d, 3)) for d in (1, 10, 100, 1000)],
        "K (N = 100,000, d = 20)": [(k, (100_000, 20, k)) for k in (2, 8, 30, 100)],
    }
    figure, axes = plt.subplots(2, 3, figsize=(10, 5), sharex="col", layout="constrained")
    for column, (name, points) in zip(axes.T, series.items(), strict=True):
        measured = []
        for size, (n, d, k) in points:
            x = methylation_like(n) if d == 1 else overlapping(n, d, k, concentration=30)
            work = functools.partial(bj.fit, jax.random.key(0), x, k)
            measured.append((size, best_time(work, repeats=1)[0], max(peak_megabytes(work), 1)))
            print(name, *measured[-1], flush=True)
        sizes, *curves = np.array(measured).T
        for ax, curve, unit in zip(column, curves, ["seconds", "peak MB"], strict=True):
            ax.loglog(sizes, curve, "o-", label="betajax")
            ax.loglog(sizes, curve[-1] * sizes / sizes[-1], ":", color="grey", label="linear")
            ax.set_ylabel(unit)
        column[1].set_xlabel(name)
    axes[0, 0].legend()
    report.RESULTS.mkdir(exist_ok=True)
    figure.savefig(report.RESULTS / "growth.png", dpi=90)


def main() -> None:
    """Run the parts named on the command line, or all of them."""
    jax.config.update("jax_enable_x64", True)
    for part in batch, sweep, counts, stream, growth:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
            print()


if __name__ == "__main__":
    main()
