"""Time the copula against a full Gaussian mixture: python -m experiments.benchmarks.copula.

Both keep their default settings. The data are 100,000 × 3 draws from four copula components, as
they are and rounded to 8 bits. The Gaussian mixture's default stop is far looser, so it is also
timed with a tolerance of one nat in all.
"""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from sklearn.mixture import GaussianMixture
from tqdm import tqdm

import betajax as bj
from experiments import report

N_ROWS, N_COLUMNS, N_COMPONENTS = 100_000, 3, 4
N_SEEDS = 10

MODELS: dict[str, Callable[..., Any]] = {
    "CopulaBetaMixture": bj.CopulaBetaMixture,
    "GaussianMixture": GaussianMixture,
    "GaussianMixture, 1 nat": partial(GaussianMixture, tol=1 / N_ROWS, max_iter=1000),
}


def draw(seed: int) -> np.ndarray:
    """Draw rows from a random mixture."""
    rng = np.random.default_rng(seed)
    shapes = rng.uniform(1, 20, (N_COMPONENTS, N_COLUMNS, 2))
    correlation = np.array([np.corrcoef(rng.normal(size=(N_COLUMNS, 7))) for _ in shapes])
    params = bj.CopulaBeta.Params(shapes, correlation)
    mixture = bj.Mixture(bj.CopulaBeta(), np.ones(N_COMPONENTS), params)
    with jax.enable_x64(True):
        return np.array(bj.sample(jax.random.key(seed), mixture, N_ROWS)[0])


def seconds(model: Callable[..., Any], x: np.ndarray, repeats: int = 3) -> float:
    """Return the least time of a few fits."""
    return min(
        timeit.repeat(lambda: model(N_COMPONENTS, random_state=0).fit(x), number=1, repeat=repeats)
    )


def main() -> None:
    """Write results/benchmark_copula.md."""
    exact = [draw(seed) for seed in range(N_SEEDS)]
    rounded = [np.round(255 * x) / 255 for x in exact]
    rows = []
    for name, tables in {"continuous": exact, "8-bit": rounded}.items():
        # Each table is fitted once beforehand, as those with and without edges compile apart.
        first = max(seconds(bj.CopulaBetaMixture, x, 1) for x in tqdm(tables, desc="compiling"))
        times = np.array(
            [[seconds(model, x) for model in MODELS.values()] for x in tqdm(tables, desc=name)]
        )
        ratios = times[:, :1] / times[:, 1:]
        ranges = (f"{np.median(r):.2f} ({r.min():.2f} to {r.max():.2f})" for r in ratios.T)
        rows.append([name, first, *np.median(times, axis=0), *ranges])
    header = ["data", "first fit", *MODELS, "ratio", "ratio at 1 nat"]
    title = f"Seconds to fit, median of {N_SEEDS} mixtures"
    report.write_tables("benchmark_copula", report.table(title, header, rows))


if __name__ == "__main__":
    main()
