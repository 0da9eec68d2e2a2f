"""Cluster, model and classify three credit tables.

Run ``python -m experiments.applications.credit [data folder]``.

They are the UCI copies of Credit Approval and Statlog Australian Credit (Quinlan), which code the
same applications in two ways, and of Statlog German Credit (Hofmann).
"""

from pathlib import Path

from experiments import report
from experiments.applications import tables
from experiments.applications.tables import Results, Table, compare


def load(data: Path | None = None) -> dict[str, Table]:
    """Return the tables."""
    return tables.load(["crx", "Australian", "German"], data)


def main(data: Path | None = None) -> dict[str, Results]:
    """Write results/credit.md and results/credit.png."""
    return compare("credit", load(data))


if __name__ == "__main__":
    report.run(main, __doc__)
