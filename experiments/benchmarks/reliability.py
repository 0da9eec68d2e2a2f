"""How often a default fit finds the best maximum, on simulated problems and on real tables.

Run ``python -m experiments.benchmarks.reliability [data folder]``.
"""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from sklearn.preprocessing import MinMaxScaler
from tqdm import tqdm

import betajax as bj
from experiments import report
from experiments.applications import frames
from experiments.benchmarks.problems import Design, random_problem

SEEDS = range(10_000, 10_100)
"""None of these was used to tune the search."""
N_KEYS = 20
TABLES = (
    *("Wisconsin diagnostic", "Wisconsin original", "heart", "Haberman", "crx", "Australian"),
    *("German", "iris", "wine", "seeds", "ionosphere", "banknote", "sonar", "glass", "ecoli"),
    *("mammography", "thyroid", "hepatitis", "Parkinsons"),
)

DESIGNS = [
    *(
        Design(bj.Beta(), *design)
        for design in [
            ("overlapping", 3000, 1, 4),
            ("overlapping", 3000, 2, 6),
            ("overlapping", 3000, 5, 8),
            ("1% weight", 3000, 1, 4),
            ("1% weight", 3000, 2, 6),
            ("1% weight", 3000, 5, 8),
            ("1% weight", 3000, 50, 6),
            ("wide", 10_000, 1, 3),
            ("wide", 3000, 1, 4),
            ("wide", 10_000, 2, 4),
            ("U and J", 3000, 1, 4),
            ("U and J", 10_000, 2, 4),
            ("nested", 10_000, 1, 3),
            ("nested", 10_000, 2, 4),
            ("any", 100, 1, 2),
            ("any", 100, 3, 3),
            ("any", 300, 50, 4),
            ("any", 30_000, 15, 7),
            ("any", 100_000, 1, 4),
            ("any", 100_000, 3, 5),
        ]
    ),
    Design(bj.MultivariateBeta(), "any", 2000, 3, 4),
    Design(bj.CopulaBeta(), "any", 1000, 3, 3),
    Design(bj.Dirichlet(), "any", 2000, 3, 4),
    Design(bj.Dirichlet(), "any", 500, 30, 5),
    Design(bj.BetaBinomial(), "any", 1000, 1, 3),
    Design(bj.BetaBinomial(), "any", 500, 4, 4),
    Design(bj.DirichletMultinomial(), "any", 500, 10, 4),
    Design(bj.DirichletMultinomial(), "sparse", 500, 300, 5),
    Design(bj.DirichletMultinomial(), "sparse", 3000, 100, 4),
]


def shortfall(seed: int, design: Design) -> float:
    """Return the nats by which a default fit ends below one that starts at the truth."""
    truth, x = random_problem(seed, design)
    key, k = jax.random.key(seed), design.n_components
    guided, found = bj.fit(key, x, k, init=truth), bj.fit(key, x, k, family=design.family)
    return float(guided.log_likelihood - found.log_likelihood)


def _figures(nats: np.ndarray) -> list[str]:
    return [f"{np.mean(nats < 1):.0%}", f"{np.median(nats):.1f}", f"{nats.max():.1f}"]


def simulated() -> str:
    """Tabulate the shortfalls of each design."""
    rows = []
    for design in tqdm(DESIGNS, leave=False, disable=None):
        family, kind, n, d, k = design
        figures = _figures(np.maximum([shortfall(seed, design) for seed in SEEDS], 0))
        rows.append([f"`{type(family).__name__}`", kind, f"{n:,}", d, k, *figures])
    header = ["family", "kind", "rows", "columns", "K", "within 1 nat", "median", "worst"]
    return report.table(f"Shortfall in nats, on {len(SEEDS)} problems each", header, rows)


def real_tables(data: Path | None) -> Iterator[tuple[str, bj.Family, np.ndarray, int]]:
    """Yield each table's name, its family, its rows and its K."""
    for name, (frame, y) in frames.load_all(TABLES, data).items():
        ranks = {k: v.rank(method="dense") for k, v in frame.select_dtypes("str").items()}
        x = frame.assign(**ranks).astype(float)
        x = MinMaxScaler(clip=True).fit_transform(x.fillna(x.median()))
        yield name, bj.Beta(), x, len(np.unique(y))
    yield "twin study", bj.DirichletMultinomial(), frames.load_twins(data), 4


def between_keys(data: Path | None) -> str:
    """Tabulate how far the fits of each real table fall below the best of them."""
    rows = []
    for name, family, x, k in tqdm(list(real_tables(data)), leave=False, disable=None):
        fits = [bj.fit(jax.random.key(seed), x, k, family=family) for seed in range(N_KEYS)]
        reached = np.array([result.log_likelihood for result in fits])
        rows.append([name, f"{len(x):,}", x.shape[1], k, *_figures(reached.max() - reached)])
    header = ["table", "rows", "columns", "K", "within 1 nat", "median", "worst"]
    return report.table(f"Nats below the best of {N_KEYS} keys", header, rows)


def main(data: Path | None = None) -> None:
    """Write results/reliability.md and results/keys.md."""
    jax.config.update("jax_enable_x64", True)
    report.write_tables("reliability", simulated())
    report.write_tables("keys", between_keys(data))


if __name__ == "__main__":
    report.run(main, __doc__)
