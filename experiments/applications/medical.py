"""Cluster, model and classify four medical tables.

Run ``python -m experiments.applications.medical [data folder]``.

The diagnostic Wisconsin table (Wolberg, Street and Mangasarian) comes with scikit-learn. The others
are the UCI copies of the original Wisconsin table (Wolberg), Statlog Heart and Haberman's Survival.
"""

from pathlib import Path

from sklearn.datasets import load_breast_cancer

from experiments import report
from experiments.applications.tables import Results, Table, compare, read_table


def load(data: Path | None = None) -> dict[str, Table]:
    """Return the tables, or only the bundled one if the files are missing."""
    tables = {"Wisconsin diagnostic": Table(*load_breast_cancer(return_X_y=True))}
    try:
        scores, labels = read_table(report.data_path("medical/breast-cancer-wisconsin.data", data))
        # The first column is the sample's number.
        tables["Wisconsin original"] = Table(scores[:, 1:], labels)
        tables["heart"] = read_table(report.data_path("medical/heart.dat", data))
        tables["Haberman"] = read_table(report.data_path("medical/haberman.csv", data))
    except report.MissingDataError as error:
        print(f"{error}\nGoing on with: {', '.join(tables)}.")
    return tables


def main(data: Path | None = None) -> dict[str, Results]:
    """Write results/medical.md and results/medical.png."""
    return compare("medical", load(data))


if __name__ == "__main__":
    report.run(main, __doc__)
