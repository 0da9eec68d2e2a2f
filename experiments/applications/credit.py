"""Cluster, model and classify three credit tables.

Run ``python -m experiments.applications.credit [data folder]``.

They are the UCI copies of Credit Approval and Statlog Australian Credit (Quinlan), which code the
same applications in two ways, and of Statlog German Credit (Hofmann).
"""

from pathlib import Path

from experiments import report
from experiments.applications.tables import Results, Table, compare, read_table

FILES = {"crx": "crx.data", "Australian": "australian.dat", "German": "german.csv"}


def load(data: Path | None = None) -> dict[str, Table]:
    """Return the tables."""
    return {
        name: read_table(report.data_path(f"credit/{file}", data)) for name, file in FILES.items()
    }


def main(data: Path | None = None) -> dict[str, Results]:
    """Write results/credit.md and results/credit.png."""
    return compare("credit", load(data))


if __name__ == "__main__":
    report.run(main, __doc__)
