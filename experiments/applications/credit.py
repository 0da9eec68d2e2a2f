"""Cluster and classify three credit tables.

Run ``python -m experiments.applications.credit [data folder]``.

They are the UCI copies of Credit Approval and Statlog Australian Credit (Quinlan), which code the
same applications in two ways, and of Statlog German Credit (Hofmann).
"""

from pathlib import Path

from experiments import report
from experiments.applications import frames
from experiments.applications.frames import Table
from experiments.applications.tables import compare


def load(data: Path | None = None) -> dict[str, Table]:
    """Return the tables."""
    return frames.load_all(["crx", "Australian", "German"], data)


def main(data: Path | None = None) -> None:
    """Write results/credit.md and results/credit.png."""
    compare("credit", load(data))


if __name__ == "__main__":
    report.run(main, __doc__)
