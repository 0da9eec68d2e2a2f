"""Cluster labelled frames as they come, with `TableMixture` and with its peers.

Run ``python -m experiments.applications.raw_tables [data folder]``, with the benchmark extra
installed. Each tool gets the true number of classes, and one setting for all the tables.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score
from tqdm import tqdm

import betajax as bj
from experiments import report
from experiments.applications import frames, peers

N_SEEDS = 3


def table_mixture(frame: pd.DataFrame, n_clusters: int, seed: int) -> np.ndarray:
    """Cluster with the default settings."""
    return bj.TableMixture(n_clusters, random_state=seed).fit_predict(frame)


def agreement(tool: peers.Clusterer, table: frames.Table) -> float:
    """Return the mean adjusted Rand index over the seeds."""
    runs = (tool(table.x, len(np.unique(table.y)), seed) for seed in range(N_SEEDS))
    return float(np.mean([adjusted_rand_score(table.y, labels) for labels in runs]))


def main(data: Path | None = None) -> None:
    """Write results/raw_tables.md."""
    tools, texts = {"TableMixture": table_mixture} | peers.installed(), []
    for title, names in [("Development", frames.DEVELOPMENT), ("Held-back", frames.HELD_BACK)]:
        tables = {name: frames.load(name, data) for name in names}
        scores = [[agreement(tool, t) for tool in tools.values()] for t in tqdm(tables.values())]
        rows = [[name, *row] for name, row in zip(names, scores, strict=True)]
        rows.append(["mean", *np.mean(scores, axis=0).tolist()])
        texts.append(report.table(f"{title} tables: adjusted Rand index", ["table", *tools], rows))
    report.write_tables("raw_tables", *texts)


if __name__ == "__main__":
    report.run(main, __doc__)
