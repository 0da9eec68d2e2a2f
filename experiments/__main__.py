"""Run the four applications and the synthetic study.

Run as `python -m experiments [data folder]`. Tables and figures go to results/.
"""

from pathlib import Path

from experiments import report
from experiments.applications import (
    credit,
    general,
    medical,
    segmentation,
    sentiment,
    synthetic,
    tables,
)


def main(data: Path | None = None) -> None:
    """Run every experiment whose data is there, and then say which data was missing."""
    synthetic.main()
    missing = []
    results: dict[str, tables.Results] = {}
    for experiment in (medical, credit, general, segmentation, sentiment):
        try:
            results |= experiment.main(data) or {}
        except report.MissingDataError as error:
            missing.append(f"Skipped {experiment.__name__}: {error}")
    tables.write("medical_and_credit", results)
    if missing:
        raise report.MissingDataError("\n".join(missing))


if __name__ == "__main__":
    report.run(main, __doc__)
