"""Cluster and classify four medical tables.

Run ``python -m experiments.applications.medical [data folder]``.

The diagnostic Wisconsin table (Wolberg, Street and Mangasarian) comes with scikit-learn. The others
are the UCI copies of the original Wisconsin table (Wolberg), Statlog Heart and Haberman's Survival.
"""

from pathlib import Path

from experiments import report
from experiments.applications import frames
from experiments.applications.frames import Table
from experiments.applications.tables import compare


def load(data: Path | None = None) -> dict[str, Table]:
    """Return the tables, or only the bundled one if the files are missing."""
    found = frames.load_all(["Wisconsin diagnostic"])
    try:
        found |= frames.load_all(["Wisconsin original", "heart", "Haberman"], data)
    except report.MissingDataError as error:
        print(f"{error}\nGoing on with: {', '.join(found)}.")
    return found


def main(data: Path | None = None) -> None:
    """Write results/medical.md and results/medical.png."""
    compare("medical", load(data))


if __name__ == "__main__":
    report.run(main, __doc__)
