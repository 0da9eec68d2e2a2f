"""Whole scripts in a new process, the first time and again, as multiples of their imports.

Run ``python -m experiments.benchmarks.scripts``.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from betajax.runtime import store
from experiments import report

N_FIRST, N_AGAIN = 3, 3

_DATA = """
import numpy as np
rng = np.random.default_rng({seed})
n = rng.integers(900, 1100)
means = rng.uniform(0.05, 0.95, (2, 3))[rng.integers(2, size=n)]
means[:, 0] = np.where(means[:, 1] == means[0, 1], 0.06, 0.7)  # so that some values round to 0
X = rng.beta(10 * means, 10 * (1 - means)).clip(1e-9, 1 - 1e-9)
"""
_OURS = "import betajax as bj; "
SCRIPTS = {
    "`BetaMixture(2).fit_predict`": _OURS + "bj.BetaMixture(2).fit_predict(X)",
    'rounded values: `"auto"`, `summary`, `predict`': (
        _OURS + "X = X.round(2); m = bj.BetaMixture('auto').fit(X); m.summary(X); m.predict(X)"
    ),
    'rounded values: `CopulaBetaMixture("auto")`': (
        _OURS + "bj.CopulaBetaMixture('auto').fit(X.round(2))"
    ),
    "`BetaRegression().fit`, `predict`": _OURS
    + "bj.BetaRegression().fit(X[:, :2], X[:, 2]).predict(X[:, :2])",
    '300 × 1,500: `BetaMixture("auto")`': (
        _OURS + "m = np.tile(rng.uniform(0.1, 0.6, 1500), (300, 1)); m[:100, :30] += 0.3; "
        "bj.BetaMixture('auto').fit_predict(rng.beta(20 * m, 20 * (1 - m)))"
    ),
    "nongaussian-mixtures, the first script": (
        "import nongaussian_mixtures as peer; peer.BetaMixture(2).fit(X).predict(X)"
    ),
}


def seconds(code: str, folder: str) -> float:
    """Return the time of a new process that runs `code`, with its programs kept in `folder`."""
    environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false", store.VARIABLE: folder}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)
    return time.perf_counter() - start


def main() -> None:
    """Write results/scripts.md. Every run has other data, of about 1,000 × 3 values."""
    imports = statistics.median(seconds("import jax, sklearn.mixture", "off") for _ in range(7))
    rows = []
    for name, script in SCRIPTS.items():
        times = []
        for attempt in range(N_FIRST):
            with tempfile.TemporaryDirectory() as folder:
                seeds = range(10 * attempt, 10 * attempt + 1 + N_AGAIN)
                times.append([seconds(_DATA.format(seed=s) + script, folder) for s in seeds])
        row = [name]
        for runs in [each[0] for each in times], [later for each in times for later in each[1:]]:
            median = statistics.median(runs)
            row += [f"{median:.1f}", f"{median / imports:.1f}", f"{max(runs) / imports:.1f}"]
        rows.append(row)
    header = ["script", "first: s", "× imports", "worst", "again: s", "× imports", "worst"]
    report.write_tables("scripts", report.table(f"The imports take {imports:.2f} s", header, rows))


if __name__ == "__main__":
    main()
