"""Cluster all the labelled frames, and compare held-out likelihoods on the numeric ones.

Run ``python -m experiments.applications.raw_tables [data folder]``, with the benchmark extra
installed.
"""

from pathlib import Path

from experiments import report
from experiments.applications import frames
from experiments.applications.tables import cluster, compare, score_held_out

MEASURED = "banknote", "iris", "Parkinsons", "seeds", "thyroid", "wine"
"""The tables of at most 25 columns that hold only continuous measurements."""


def main(data: Path | None = None) -> None:
    """Write results/development, held_back and likelihood, each as .md and .png."""
    for title, names, step in [
        ("development", frames.DEVELOPMENT, cluster),
        ("held_back", frames.HELD_BACK, cluster),
        ("likelihood", MEASURED, score_held_out),
    ]:
        compare(title, frames.load_all(names, data), [step])


if __name__ == "__main__":
    report.run(main, __doc__)
