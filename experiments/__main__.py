"""Run the applications and the synthetic study.

Run as `python -m experiments [data folder]`. Tables and figures go to results/.
"""

from pathlib import Path

from experiments import report
from experiments.applications import (
    credit,
    medical,
    proportions,
    raw_tables,
    segmentation,
    sentiment,
    synthetic,
    wide,
)


def main(data: Path | None = None) -> None:
    """Run every experiment whose data is there, and then say which data was missing."""
    synthetic.main()
    missing = []
    for experiment in (medical, credit, raw_tables, wide, proportions, segmentation, sentiment):
        try:
            experiment.main(data)
        except report.MissingDataError as error:
            missing.append(f"Skipped {experiment.__name__}: {error}")
    if missing:
        raise report.MissingDataError("\n".join(missing))


if __name__ == "__main__":
    report.run(main, __doc__)
