"""Thirty-two labelled tables, as frames with their text columns and missing values.

The labels are those of the people who collected each table; the data folder's SOURCES.md names
them. Iris, wine and the diagnostic Wisconsin table come with scikit-learn.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_iris, load_wine

from experiments import report


class Table(NamedTuple):
    """A frame of features, and a label for each row."""

    x: pd.DataFrame
    y: np.ndarray


class Source(NamedTuple):
    """A file, its label's column, and the columns that are no features or are coded categories."""

    path: str
    label: str | int = -1
    dropped: Sequence[str | int] = ()
    coded: Sequence[str | int] = ()
    separator: str = ","


BUNDLED = {"iris": load_iris, "wine": load_wine, "Wisconsin diagnostic": load_breast_cancer}
SOURCES = {
    "crx": Source("credit/crx.data"),
    "Australian": Source("credit/australian.dat", coded=[3, 4, 5, 11], separator=r"\s+"),
    "German": Source("credit/german.csv"),
    "Wisconsin original": Source("medical/breast-cancer-wisconsin.data", dropped=[0]),
    "heart": Source("medical/heart.dat", coded=[2, 6, 10, 12], separator=r"\s+"),
    "Haberman": Source("medical/haberman.csv"),
    "hepatitis": Source("medical/hepatitis.data", 0),
    "mammography": Source("medical/mammographic_masses.data", dropped=[0], coded=[2, 3]),
    "thyroid": Source("medical/new-thyroid.csv"),
    "Parkinsons": Source("medical/parkinsons.data", "status", ["name"]),
    "seeds": Source("general/wheat-seeds.csv"),
    "ionosphere": Source("general/ionosphere.csv"),
    "banknote": Source("general/banknote_authentication.csv"),
    "sonar": Source("general/sonar.csv"),
    "glass": Source("general/glass.data", dropped=[0]),
    "ecoli": Source("general/ecoli.data", dropped=[0], separator=r"\s+"),
    "inflammation": Source("mixed/acute_inflammation.csv", "Nephritis"),
    "automobile": Source("mixed/automobile.csv", "symboling"),
    "prostate": Source(
        "mixed/byar_prostate.csv",
        "Stage",
        ["SurvStat"],
        ["Performance.rating", "Electrocardiogram.code"],
    ),
    "contraceptive": Source(
        "mixed/contraceptive.csv", "Contraceptive_method_used", coded=["Husbands_occupation"]
    ),
    "credit scoring": Source("mixed/credit_scoring.csv", "Status"),
    "cylinder bands": Source(
        "mixed/cylinder_bands.csv", "band_type", coded=["press", "unit_number"]
    ),
    "dermatology": Source("mixed/dermatology.csv", "class"),
    "echocardiogram": Source("mixed/echocardiogram.csv", "class"),
    "Hungarian heart": Source("mixed/heart_hungarian.csv", "num"),
    "horse colic": Source("mixed/horse_colic.csv", "surgical_lesion", ["surgery", "outcome"]),
    "labor": Source("mixed/labor.csv", "class"),
    "lymphography": Source("mixed/lymphography.csv", "class"),
    "zoo": Source("mixed/zoo.csv", "type"),
}
NAMES = sorted([*BUNDLED, *SOURCES], key=str.lower)
DEVELOPMENT, HELD_BACK = NAMES[::2], NAMES[1::2]
"""The tables on which the defaults of `TableMixture` may be decided, and the others."""


def load(name: str, data: Path | None = None) -> Table:
    """Return one of the `NAMES`."""
    if name in BUNDLED:
        x, y = BUNDLED[name](return_X_y=True, as_frame=True)
        return Table(x, y.to_numpy())
    source = SOURCES[name]
    return read_table(report.data_path(source.path, data), *source[1:])


def load_all(names: Iterable[str], data: Path | None = None) -> dict[str, Table]:
    """Return several tables by name."""
    return {name: load(name, data) for name in names}


def load_twins(data: Path | None = None) -> np.ndarray:
    """Return the gut microbiome counts of the twin study, with a row for each sample."""
    path = report.data_path("counts/Twins.csv", data)
    counts = read_table(path, "Taxa").x.to_numpy(float).T
    if (counts.sum(axis=1) == 2 * counts.T).all(axis=1).any():
        raise ValueError(f"{path} has a row of totals, which is no taxon. Remove it.")
    return counts


def read_table(
    path: Path,
    label: str | int = -1,
    dropped: Sequence[Any] = (),
    coded: Sequence[Any] = (),
    separator: str = ",",
) -> Table:
    """Read a table, which has no header if its `label` is a position, or raise `ValueError`."""
    named = isinstance(label, str)
    frame = pd.read_csv(
        path,
        sep=separator,
        header=0 if named else None,
        skipinitialspace=True,
        keep_default_na=False,
        na_values=["", "?", "NA", "NaN", "n/a"],
        encoding="utf-8",
    ).dropna(how="all")
    if frame.shape[1] < 2 or (named and label not in frame):
        raise ValueError(
            f"{path} has no column {label!r}. It should have nothing above its first row, and "
            f"{separator!r} between its fields. That row was read as {list(frame.columns)}."
        )
    for name, column in frame.select_dtypes("str").items():
        frame[name] = column.str.strip()
    labels = frame.pop(label if named else frame.columns[label])
    if labels.isna().any():
        raise ValueError(f"{path} has no label in row {labels.isna().idxmax()}, counted from 0.")
    frame = frame.drop(columns=list(dropped)).dropna(axis=1, how="all")
    for name, column in frame.select_dtypes(exclude="number").items():
        text = column[column.notna() & pd.to_numeric(column, errors="coerce").isna()]
        if 0 < len(text) < column.count() / 4:
            raise ValueError(f"{path} has {text.iloc[0]!r} among the numbers of column {name!r}.")
    frame = frame.astype(dict.fromkeys(coded, "category")).reset_index(drop=True)
    return Table(frame.rename(columns=str), labels.to_numpy())
