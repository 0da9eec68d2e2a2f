"""Cluster samples by hundreds or thousands of methylation probes, real and simulated.

Run ``python -m experiments.applications.wide [data folder]``. The real tables are normal tissues
(Christensen and others, 2009) and the breast and colon samples of The Cancer Genome Atlas.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import betajax as bj
from experiments import report
from experiments.applications import frames, peers, tables

SOURCES = {
    "tissues": frames.Source("wide/rpmm_tissues.csv", "tissue"),
    "breast": frames.Source("wide/tcga_breast_er.csv", "ER_status", ["age_diagnosis"]),
    "colon": frames.Source("wide/tcga_colon.csv", "group", ["gender", "age"]),
}
N_PROBLEMS = 20
N_COLUMNS = 1000


class Design(NamedTuple):
    """Groups of these `sizes`, whose means differ by `gap` standard deviations in some columns."""

    sizes: tuple[int, ...]
    n_informative: int = 0
    gap: float = 0


DESIGNS = [
    Design((6,)),
    Design((12,)),
    Design((60,)),
    Design((3, 3), 100, 6),
    Design((6, 6), 50, 6),
    Design((50, 10), 50, 2),
    Design((20, 20, 20), 20, 4),
]


def simulate(rng: np.random.Generator, design: Design, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a table whose first columns are informative, and each row's group.

    Every column has a mean and a concentration of its own, from J-shaped to narrow.
    """
    k, m = len(design.sizes), design.n_informative
    labels = rng.permutation(np.repeat(np.arange(k), design.sizes))
    concentrations = np.exp(rng.uniform(np.log(5), np.log(300), d))
    concentrations[:m] = concentrations[:m].clip(60)
    # In this angle, a Beta's standard deviation is about 1/(2·√concentration) whatever its mean.
    angles = np.tile(rng.uniform(0.2, np.pi / 2 - 0.2, d), (k, 1))
    shifts = np.sign(np.pi / 4 - angles[0]) * design.gap / (2 * np.sqrt(concentrations))
    angles[rng.integers(k, size=m), np.arange(m)] += shifts[:m]
    means = np.sin(angles[labels]) ** 2
    return rng.beta(means * concentrations, (1 - means) * concentrations), labels


def recovery(design: Design, rng: np.random.Generator) -> list[object]:
    """Return how often K is right, and the median and the worst of the found and false columns."""
    right, found, false = [], [], []
    for _ in range(N_PROBLEMS):
        model = bj.BetaMixture("auto").fit(simulate(rng, design, N_COLUMNS)[0])
        true, others = np.split(model.informative_, [design.n_informative])
        right.append(model.n_components_ == len(design.sizes))
        found.append(true.sum() / max(len(true), 1))
        false.append(others.sum())
    return [
        f"{sum(right)} of {N_PROBLEMS}",
        f"{np.median(found):.0%}, {min(found):.0%}" if design.n_informative else "–",
        f"{np.median(false):.0f}, {max(false)}",
    ]


def main(data: Path | None = None) -> None:
    """Write results/wide.md."""
    tools: dict[str, peers.Clusterer] = {
        "BetaMixture": lambda x, k, seed: bj.BetaMixture(k, select_columns=True).fit_predict(x)
    }
    tools |= peers.on_common_scale()
    scores = {}
    for name, source in SOURCES.items():
        table = frames.read_table(report.data_path(source.path, data), *source[1:])
        scores[name] = tables.collect(tables.cluster(table, tools))
    rng = np.random.default_rng(0)
    simulated = [[*design, *recovery(design, rng)] for design in tqdm(DESIGNS)]
    header = ["groups", "informative", "gap", "right K", "columns found", "false columns"]
    report.write_tables(
        "wide",
        *tables.format_tables(scores),
        report.table(f"Simulated tables of {N_COLUMNS:,} columns", header, simulated),
    )


if __name__ == "__main__":
    report.run(main, __doc__)
