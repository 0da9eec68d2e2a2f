"""What the experiments share: finding their data, and writing their tables and figures."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

RESULTS = Path("results")

_UCI = "the UCI Machine Learning Repository, https://archive.ics.uci.edu"
SOURCES = {
    "credit": f"Credit Approval, Statlog Australian Credit and Statlog German Credit in {_UCI}",
    "medical": (
        "Breast Cancer Wisconsin (original), Statlog Heart, Haberman, Mammographic Mass, Thyroid, "
        f"Hepatitis and Parkinsons in {_UCI}"
    ),
    "general": f"Seeds, Ionosphere, Banknote Authentication, Sonar, Glass and Ecoli in {_UCI}",
    "mixed": (
        f"twelve tables of mixed columns, most of them in {_UCI}, and Byar's prostate trial in the "
        "R package clustMD, each as a comma-separated file with a header"
    ),
    "wide": "the R packages RPMM, COCOA and DMtest, as comma-separated files with a row per sample",
    "proportions": "the R packages betareg and DirichletReg",
    "regression": "the R packages zoib and DSS, and github.com/bobdouma/proportions_beta_Dirichlet",
    "counts": "the R package DirichletMultinomial (after Holmes, Harris and Quince, 2012)",
    "sentiment": f"Sentiment Labelled Sentences (Kotzias et al., 2015) in {_UCI}",
    "images": (
        "the validation split of BSDS500 (Arbeláez, Maire, Fowlkes and Malik, 2011), "
        "https://github.com/BIDS/BSDS500, with each <id>.jpg beside its ground truth <id>.mat"
    ),
}
"""Where the public files in each subfolder of the data folder come from."""


class MissingDataError(FileNotFoundError):
    """Public data that has not been downloaded. The message says where it comes from."""


def data_argument(description: str | None) -> Path | None:
    """Read the command line, which may name the data folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs="?", type=Path, help="data folder (default: $BETAJAX_DATA)")
    return parser.parse_args().data


def run(main: Callable[[Path | None], object], description: str | None) -> None:
    """Call an experiment from the command line. Missing data ends it without a traceback."""
    try:
        main(data_argument(description))
    except MissingDataError as error:
        raise SystemExit(str(error)) from None


def data_path(name: str, data: Path | None = None) -> Path:
    """Return the path of `name`, such as "credit/crx.data", in `data` or else in BETAJAX_DATA."""
    folder = data or os.environ.get("BETAJAX_DATA")
    if folder and (path := Path(folder, name)).exists():
        return path
    fault = f"{name} is not in {folder}" if folder else f"No data folder was given for {name}"
    raise MissingDataError(
        f"{fault}. Set BETAJAX_DATA to a folder that holds it, or pass that folder as an argument. "
        f"It comes from {SOURCES[Path(name).parts[0]]}."
    )


def spread(values: ArrayLike, digits: int = 3) -> str:
    """Format the mean and the standard deviation of `values`."""
    array = np.asarray(values, float)
    return f"{array.mean():.{digits}f} ± {array.std(ddof=min(array.size - 1, 1)):.{digits}f}"


def table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table under a title. Floats get three decimals."""
    lines = [
        "| " + " | ".join(f"{v:.3f}" if isinstance(v, float) else str(v) for v in row) + " |"
        for row in [header, ["---"] * len(header), *rows]
    ]
    return "\n".join([f"### {title}", "", *lines])


def write_tables(name: str, *tables: str) -> None:
    """Print the tables, and write them to results/`name`.md."""
    text = "\n\n".join(tables) + "\n"
    print(text)
    _result_path(f"{name}.md").write_text(text, encoding="utf-8")


def write_figure(name: str, figure: Figure) -> None:
    """Write the figure to results/`name`.png."""
    figure.savefig(_result_path(f"{name}.png"), dpi=120)


def _result_path(file_name: str) -> Path:
    RESULTS.mkdir(exist_ok=True)
    print(f"Writing {RESULTS / file_name}")
    return RESULTS / file_name
