"""Cluster twelve more tables with the same settings.

Run ``python -m experiments.applications.general [data folder]``.

Iris and wine come with scikit-learn. The others are copies from the UCI repository.
"""

from pathlib import Path

import pandas as pd
from sklearn.datasets import load_iris, load_wine

from experiments import report
from experiments.applications.tables import Table, cluster, compare, read_table

FILES = {
    "seeds": ("general/wheat-seeds.csv", 0),
    "ionosphere": ("general/ionosphere.csv", 0),
    "banknote": ("general/banknote_authentication.csv", 0),
    "sonar": ("general/sonar.csv", 0),
    "glass": ("general/glass.data", 1),
    "ecoli": ("general/ecoli.data", 1),
    "mammography": ("medical/mammographic_masses.data", 1),
    "thyroid": ("medical/new-thyroid.csv", 0),
}
"""The tables whose label is last, and how many of their first columns are not features."""


def load(data: Path | None = None) -> dict[str, Table]:
    """Return the tables."""
    tables = {
        "iris": Table(*load_iris(return_X_y=True)),
        "wine": Table(*load_wine(return_X_y=True)),
    }
    for name, (file, skipped) in FILES.items():
        x, y = read_table(report.data_path(file, data))
        tables[name] = Table(x[:, skipped:], y)
    path = report.data_path("medical/hepatitis.data", data)
    liver = pd.read_csv(path, header=None, na_values="?").to_numpy()
    voices = pd.read_csv(report.data_path("medical/parkinsons.data", data), index_col="name")
    status = voices.pop("status").to_numpy()
    return tables | {
        "hepatitis": Table(liver[:, 1:], liver[:, 0]),
        "Parkinsons": Table(voices.to_numpy(), status),
    }


def main(data: Path | None = None) -> None:
    """Write results/general.md and results/general.png."""
    compare("general", load(data), [cluster])


if __name__ == "__main__":
    report.run(main, __doc__)
