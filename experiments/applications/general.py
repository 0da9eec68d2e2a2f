"""Cluster twelve more tables with the same settings.

Run ``python -m experiments.applications.general [data folder]``.

Iris and wine come with scikit-learn. The others are copies from the UCI repository.
"""

from pathlib import Path

from experiments import report
from experiments.applications import tables
from experiments.applications.tables import Table, cluster, compare

NAMES = (
    *("iris", "wine", "seeds", "ionosphere", "banknote", "sonar", "glass", "ecoli"),
    *("mammography", "thyroid", "hepatitis", "Parkinsons"),
)


def load(data: Path | None = None) -> dict[str, Table]:
    """Return the tables."""
    return tables.load(NAMES, data)


def main(data: Path | None = None) -> None:
    """Write results/general.md and results/general.png."""
    compare("general", load(data), [cluster])


if __name__ == "__main__":
    report.run(main, __doc__)
