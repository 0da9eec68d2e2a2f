"""The speed of the bootstrap beside a loop over nongaussian-mixtures.

Run ``python -m experiments.benchmarks.bootstrap``.
"""

import time
import warnings
from functools import partial

import jax
import nongaussian_mixtures
import numpy as np

import betajax as bj
from experiments import report
from experiments.benchmarks.timing import SEEDS, best_time, median_and_worst, overlapping


def speed() -> str:
    """Time 1,000 refits of 1,000 × 2 values with K = 3. The peer's time is scaled up from 30."""
    seconds = []
    for seed in SEEDS[:5]:
        key, x = jax.random.key(seed), overlapping(1000, 2, 3, seed, concentration=30)
        refit = partial(bj.bootstrap, key, bj.fit(key, x, 3).mixture, x, 1000)
        ours = [best_time(partial(refit, parametric=drawn), 1)[0] for drawn in (False, True)]
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            for picks in np.random.default_rng(seed).integers(1000, size=(30, 1000)):
                nongaussian_mixtures.BetaMixture(3, random_state=0).fit(x[picks])
        seconds.append([*ours, (time.perf_counter() - start) * 1000 / 30])
    *kinds, theirs = np.transpose(seconds)
    rows = [
        [name, np.median(own), *median_and_worst(theirs / own)]
        for name, own in zip(["resampling", "parametric"], kinds, strict=True)
    ]
    return report.table("1,000 refits", ["bootstrap", "seconds", "times as fast", "worst"], rows)


if __name__ == "__main__":
    report.write_tables("bootstrap", speed())
