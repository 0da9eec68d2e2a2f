"""Recover known Olkin–Liu mixtures: their parameters, their clusters and their size.

Run as `python -m experiments.applications.synthetic`. It needs no data.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from tqdm import tqdm

import betajax as bj
from experiments import report

N_ROWS, N_SEEDS = 1000, 20
WEIGHTS = np.array([0.5, 0.3, 0.2])
SHAPES = {
    "bivariate": np.array([[2.0, 3, 12], [14, 4, 6], [8, 20, 5]]),
    "five-variate": np.array([[1.0, 2, 4, 2, 1, 6], [6, 2, 2, 8, 3, 4], [3, 9, 6, 2, 8, 3]]),
}
"""Each component's shapes, the shared one last."""
SIZES = (50, 200, 1000)
SEPARATIONS = (1.0, 0.6, 0.4)
"""How far the bivariate components' log-shapes stay from their average."""
CANDIDATES = range(1, 7)
CRITERIA = ("mml", "bic", "aic", "icl")
METHODS: dict[str, Callable[..., Any]] = {
    "MultivariateBeta": bj.MultivariateBetaMixture,
    "Beta": bj.BetaMixture,
    "CopulaBeta": bj.CopulaBetaMixture,
    "Gaussian diagonal": functools.partial(GaussianMixture, covariance_type="diag", n_init=5),
    "Gaussian full": functools.partial(GaussianMixture, n_init=5),
    "k-means": functools.partial(KMeans, n_init=5),
}


def draw_rows(shapes: np.ndarray, n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw rows and their components from Gamma variables, without the library's sampler."""
    rng = np.random.default_rng([seed, n])
    labels = rng.choice(len(WEIGHTS), n, p=WEIGHTS)
    gammas = rng.gamma(shapes[labels])
    return gammas[:, :-1] / (gammas[:, :-1] + gammas[:, -1:]), labels


def recover(name: str, shapes: np.ndarray) -> list[str]:
    """Return tables of the estimated parameters, and of every method's clusters and density."""
    estimates = []
    scores: dict[str, list[tuple[float, float]]] = {method: [] for method in METHODS}
    for seed in tqdm(range(N_SEEDS), desc=f"Fitting the {name} mixture"):
        x, _ = draw_rows(shapes, N_ROWS, seed)
        unseen, labels = draw_rows(shapes, N_ROWS, N_SEEDS + seed)
        models = {m: build(len(WEIGHTS), random_state=seed).fit(x) for m, build in METHODS.items()}
        for method, model in models.items():
            likelihood = model.score(unseen) if hasattr(model, "score_samples") else np.nan
            scores[method].append((adjusted_rand_score(labels, model.predict(unseen)), likelihood))
        found = models["MultivariateBeta"]
        _, order = linear_sum_assignment(abs(np.log(shapes[:, None] / found.shapes_)).sum(axis=2))
        estimates.append(np.column_stack([found.weights_, found.shapes_])[order])

    rows = []
    for k, true in enumerate(np.column_stack([WEIGHTS, shapes])):
        rows.append([k + 1, "true", *(f"{value:g}" for value in true)])
        rows.append(["", "estimated", *(report.spread(v, 2) for v in np.array(estimates)[:, k].T)])
    symbols = [f"a{i}" for i in [*range(1, shapes.shape[1]), 0]]
    setting = f"the {name} mixture: {N_SEEDS} samples of {N_ROWS:,} rows"
    return [
        report.table(f"Parameters of {setting}", ["Component", "", "Weight", *symbols], rows),
        report.table(
            f"Methods on {setting}",
            ["Method", "Held-out ARI", "Held-out log-likelihood a row"],
            (
                [method, *("" if np.isnan(v).any() else report.spread(v) for v in np.array(s).T)]
                for method, s in scores.items()
            ),
        ),
    ]


def drawn_together(separation: float) -> np.ndarray:
    """Return the bivariate shapes, moved towards each other."""
    logs = np.log(SHAPES["bivariate"])
    return np.exp(logs.mean(axis=0) + separation * (logs - logs.mean(axis=0)))


def sweep(x: np.ndarray, seed: int) -> bj.Criteria:
    """Return every criterion for every candidate."""
    # Rows of weight zero give all sample sizes one compiled program.
    padded, weights = np.resize(x, (N_ROWS, x.shape[1])), np.arange(N_ROWS) < len(x)
    with jax.enable_x64(True):
        return bj.select(
            jax.random.key(seed),
            padded,
            CANDIDATES,
            family=bj.MultivariateBeta(),
            sample_weight=weights,
            tol=0.01,
        ).criteria


def choices_table() -> str:
    """Tabulate how often each criterion finds the true number of components."""
    rows = []
    for separation, n in tqdm(list(itertools.product(SEPARATIONS, SIZES)), desc="Choosing K"):
        shapes = drawn_together(separation)
        x, labels = draw_rows(shapes, 20_000, 0)
        truth = bj.Mixture(bj.MultivariateBeta(), WEIGHTS, shapes)
        overlap = np.mean(np.argmax(bj.responsibilities(truth, x), axis=1) != labels)
        lengths = []
        for seed in range(N_SEEDS):
            x, _ = draw_rows(shapes, n, seed)
            criteria = sweep(x, seed)
            gaussian = [GaussianMixture(k, random_state=seed).fit(x).bic(x) for k in CANDIDATES]
            lengths.append([*(getattr(criteria, name) for name in CRITERIA), gaussian])
        chosen = np.array(CANDIDATES)[np.argmin(lengths, axis=2)]
        cells = (f"{np.sum(k == len(WEIGHTS))} ({k.mean():.1f})" for k in chosen.T)
        rows.append([f"{overlap:.0%}", n, *cells])
    return report.table(
        f"Samples out of {N_SEEDS} in which K = 3 is chosen (and the mean K), from 1 to 6",
        ["Overlap (Bayes error)", "Rows", *map(str.upper, CRITERIA), "Gaussian full, BIC"],
        rows,
    )


def draw() -> Figure:
    """Show one sample at each overlap, above its message lengths."""
    figure = Figure(figsize=(12, 7), layout="constrained")
    for separation, (upper, lower) in zip(SEPARATIONS, figure.subplots(2, 3).T, strict=True):
        shapes = drawn_together(separation)
        x, labels = draw_rows(shapes, N_ROWS, 0)
        upper.scatter(*x.T, c=labels, s=5, cmap="tab10", vmin=0, vmax=9)
        upper.set(title=f"Separation {separation:g}", xlabel="x₁", ylabel="x₂")
        upper.set(xlim=(0, 1), ylim=(0, 1))
        for n in SIZES:
            lengths = sweep(draw_rows(shapes, n, 0)[0], 0).mml
            lower.plot(CANDIDATES, lengths - lengths.min(), "o-", label=f"{n:,} rows")
        lower.set_yscale("symlog", linthresh=10)
        lower.set(xlabel="K", ylabel="Message length above the shortest (nats)", ylim=(-1, None))
        lower.legend()
    return figure


def main() -> None:
    """Write the tables and the figure."""
    tables = [table for name, shapes in SHAPES.items() for table in recover(name, shapes)]
    report.write_tables("synthetic", *tables, choices_table())
    report.write_figure("synthetic", draw())


if __name__ == "__main__":
    main()
