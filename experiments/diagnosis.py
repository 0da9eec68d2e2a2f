"""Cluster the breast-cancer table that comes with scikit-learn, and compare with the diagnosis.

Run ``python -m experiments.diagnosis``. The diagnoses are those of W. H. Wolberg and colleagues at
the University of Wisconsin; no model sees them. All the models get the three measurements that
Mangasarian, Street and Wolberg (1995) used for diagnosis.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import betajax as bj

MEASUREMENTS = ["mean texture", "worst area", "worst smoothness"]
MAX_COMPONENTS = 8


def timed(work: Callable[[], Any]) -> tuple[Any, list[float]]:
    """Return the result, and the seconds of a first and of a second call."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, seconds


def gaussian_by_bic(covariance: str, x: np.ndarray) -> GaussianMixture:
    """Fit each number of components, and return the fit that BIC prefers."""
    options = {"covariance_type": covariance, "n_init": 2, "random_state": 0}
    models = (GaussianMixture(k + 1, **options).fit(x) for k in range(MAX_COMPONENTS))
    return min(models, key=lambda model: model.bic(x))


def main() -> None:
    """Print the recommended model, then each model's agreement with the diagnosis and its time."""
    table = load_breast_cancer()
    x = table.data[:, [list(table.feature_names).index(name) for name in MEASUREMENTS]]
    columns = ", ".join(f"{j} is the {name}" for j, name in enumerate(MEASUREMENTS))
    print(f"Wisconsin diagnostic breast cancer, {len(x)} tumours. Column {columns}.")
    print("The first fit of each of betajax's models waits for the compiler.\n", flush=True)
    options: Any = {"max_components": MAX_COMPONENTS, "random_state": 0}
    scaled = StandardScaler().fit_transform(x)
    tools: dict[str, tuple[Callable[..., Any], np.ndarray]] = {
        "TableMixture, MML": (bj.TableMixture("auto", **options).fit, x),
        "MultivariateBeta, MML": (
            bj.MultivariateBetaMixture("auto", bounds="data", **options).fit,
            x,
        ),
        "Gaussian diagonal, BIC": (partial(gaussian_by_bic, "diag"), scaled),
        "Gaussian full, BIC": (partial(gaussian_by_bic, "full"), scaled),
    }
    lines = [f"{'model':24}{'K':>3}{'ARI':>7}{'purity':>8}{'first, s':>10}{'again':>7}"]
    for name, (fit, rows) in tools.items():
        model, (first, again) = timed(partial(fit, rows))
        if isinstance(model, bj.TableMixture):
            lengths = ", ".join(f"{length:.0f}" for length in model.selection_.criteria.mml)  # type: ignore[union-attr]
            print(f"{model.summary()}\n\nMessage lengths for K = 1, 2, …: {lengths}\n", flush=True)
        labels = model.predict(rows)
        purity = contingency_matrix(table.target, labels).max(axis=0).sum() / len(labels)
        scores = f"{adjusted_rand_score(table.target, labels):7.3f}{purity:8.3f}"
        lines.append(f"{name:24}{len(model.weights_):3}{scores}{first:10.2f}{again:7.2f}")
    print("\n".join(lines))
    print("\nPurity is the share of tumours that have their cluster's commoner diagnosis.")


if __name__ == "__main__":
    main()
