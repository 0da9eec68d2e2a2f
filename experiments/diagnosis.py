"""Cluster the breast-cancer table that comes with scikit-learn, and compare with the diagnosis.

Run ``python -m experiments.diagnosis``. The diagnoses are those of W. H. Wolberg and colleagues at
the University of Wisconsin; no model sees them.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import MinMaxScaler

import betajax as bj

CANDIDATES = range(1, 9)
N_INIT = 2


def timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """Return the result, and the seconds of a first and of a second call."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, seconds[0], seconds[1]


def gaussian_sweep(x: np.ndarray, covariance: str) -> list[GaussianMixture]:
    """Fit a Gaussian mixture of each candidate size."""
    options = {"covariance_type": covariance, "n_init": N_INIT, "random_state": 0}
    return [GaussianMixture(k, **options).fit(x) for k in CANDIDATES]


def agreement(diagnosis: np.ndarray, labels: np.ndarray) -> str:
    """Format the adjusted Rand index, and the share of rows whose cluster's majority they share."""
    purity = contingency_matrix(diagnosis, labels).max(axis=0).sum() / len(labels)
    return f"{adjusted_rand_score(diagnosis, labels):7.3f}{purity:8.3f}"


def main() -> None:
    """Print each family's criteria, then each model's agreement with the diagnosis and time."""
    table, diagnosis = load_breast_cancer(return_X_y=True)
    x = MinMaxScaler(clip=True).fit_transform(table)
    print(f"Wisconsin diagnostic breast cancer: {len(x)} tumours, {x.shape[1]} measurements")
    rows = []

    def add_row(name: str, k: int, chosen: np.ndarray, two: np.ndarray, *seconds: float) -> None:
        scores = agreement(diagnosis, chosen) + agreement(diagnosis, two)
        rows.append(f"{name:26}{k:3}{scores}{seconds[0]:9.2f}{seconds[1]:8.2f}")

    with jax.enable_x64():
        for family in bj.Beta(), bj.MultivariateBeta():
            sweep, *seconds = timed(
                functools.partial(
                    bj.select, jax.random.key(0), x, CANDIDATES, family=family, n_init=N_INIT
                )
            )
            print(f"\n{family}\n  K{'MML':>11}{'BIC':>11}{'AIC':>11}{'ICL':>11}")
            for k, *scores in zip(sweep.candidates, *sweep.criteria[:4], strict=True):
                mark = "  <- MML's choice" * (k == sweep.n_components)
                print(f"{k:3}" + "".join(f"{score:11.1f}" for score in scores) + mark)
            chosen, two = (
                np.argmax(bj.responsibilities(fit.mixture, x), axis=1)
                for fit in (sweep.best, sweep.fits[1])
            )
            add_row(f"{type(family).__name__}, MML", sweep.n_components, chosen, two, *seconds)
    for covariance in "diag", "full":
        models, *seconds = timed(functools.partial(gaussian_sweep, x, covariance))
        best = min(models, key=lambda model: model.bic(x))
        add_row(
            f"Gaussian {covariance}, BIC",
            best.n_components,
            best.predict(x),
            models[1].predict(x),
            *seconds,
        )

    print(f"\n{'':29}{'at the chosen K':>15}{'at K = 2':>15}{'seconds, 8 fits':>17}")
    print(f"{'model':26}{'K':>3}" + f"{'ARI':>7}{'purity':>8}" * 2 + f"{'first':>9}{'again':>8}")
    print("\n".join(rows))
    print("\nA first call includes compilation. More clusters than diagnoses lower the ARI.")


if __name__ == "__main__":
    main()
