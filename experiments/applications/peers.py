"""Other tools that cluster a frame, each with the preprocessing that it needs and no tuning."""

import importlib.util
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

N_INIT = 6
"""The starts of each peer that draws them at random."""

_MCLUST = """
suppressMessages(library(mclust))
x <- read.csv(file("stdin"))
cat(Mclust(x, G = as.integer(commandArgs(TRUE)), verbose = FALSE)$classification)
"""

type Clusterer = Callable[[pd.DataFrame, int, int], np.ndarray]
"""It takes a frame, a number of clusters and a seed, and returns a label for each row."""


def _split(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the standardised numeric columns and the categorical ones, without constant ones."""
    sizes = frame.nunique()
    numeric = frame.loc[:, sizes > 2].select_dtypes("number")
    return (numeric - numeric.mean()) / numeric.std(), frame.loc[:, sizes > 1].drop(columns=numeric)


def _as_numbers(frame: pd.DataFrame) -> np.ndarray:
    """Put the mean in place of a missing number, and indicators in place of categories."""
    numeric, categorical = _split(frame)
    indicators = [pd.get_dummies(categorical[name]) for name in categorical]
    return pd.concat([numeric.fillna(0), *indicators], axis=1).to_numpy(float)


def _scikit_learn(model: Any, frame: pd.DataFrame, n_clusters: int, seed: int) -> np.ndarray:
    return model(n_clusters, n_init=N_INIT, random_state=seed).fit_predict(_as_numbers(frame))


def stepmix(frame: pd.DataFrame, n_clusters: int, seed: int) -> np.ndarray:
    """Fit independent normal and categorical columns, with the missing values left out."""
    from stepmix import StepMix

    numeric, categorical = _split(frame)
    codes = pd.DataFrame({name: pd.factorize(column)[0] for name, column in categorical.items()})
    # Only its model for complete columns has a floor on the variances, without which fits fail.
    complete = numeric.notna().all()
    parts = {
        "continuous": numeric.loc[:, complete],
        "continuous_nan": numeric.loc[:, ~complete],
        "categorical_nan": codes.replace(-1, np.nan),
    }
    measurement = {k: {"model": k, "n_columns": v.shape[1]} for k, v in parts.items() if v.size}
    x = pd.concat(parts, axis=1).to_numpy(float)
    options = {"n_init": N_INIT, "abs_tol": 1e-4, "random_state": seed, "progress_bar": 0}
    return StepMix(n_clusters, measurement=measurement, **options).fit(x).predict(x)


def mclust(frame: pd.DataFrame, n_clusters: int, seed: int) -> np.ndarray:
    """Let mclust choose its covariance model on the numeric columns. If it fails, all are 0."""
    numeric = frame[_split(frame)[0].columns]
    table = numeric.fillna(numeric.mean()).to_csv(index=False)
    command = ["Rscript", "-e", f"set.seed({seed})", "-e", _MCLUST, str(n_clusters)]
    labels = subprocess.run(command, input=table, capture_output=True, text=True).stdout.split()
    return np.array(labels or [0] * len(frame), int)


def on_common_scale() -> dict[str, Clusterer]:
    """Return peers for columns that are all proportions, which they take as they are."""

    def cluster(model: Any, frame: pd.DataFrame, n_clusters: int, seed: int) -> np.ndarray:
        filled = frame.fillna(frame.mean()).to_numpy()
        return model(n_clusters, n_init=N_INIT, random_state=seed).fit_predict(filled)

    diagonal = partial(GaussianMixture, covariance_type="diag")
    return {"Gaussian, diagonal": partial(cluster, diagonal), "k-means": partial(cluster, KMeans)}


def installed() -> dict[str, Clusterer]:
    """Return the peers by name. StepMix and mclust are among them if they are installed."""
    peers: dict[str, Clusterer] = {
        "Gaussian, diagonal": partial(
            _scikit_learn, partial(GaussianMixture, covariance_type="diag")
        ),
        "Gaussian, full": partial(_scikit_learn, GaussianMixture),
        "k-means": partial(_scikit_learn, KMeans),
    }
    if importlib.util.find_spec("stepmix"):
        peers["StepMix"] = stepmix
    probe = ["Rscript", "-e", "library(mclust)"]
    if shutil.which("Rscript") and not subprocess.run(probe, capture_output=True).returncode:
        peers["mclust"] = mclust
    return peers
