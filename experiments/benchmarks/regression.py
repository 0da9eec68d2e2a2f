"""Warm regressions beside statsmodels and R's betamix and aod.

Run ``python -m experiments.benchmarks.regression``, with R's betareg, flexmix and aod on the path.
"""

import subprocess
from functools import partial

import jax
import numpy as np
import pandas as pd
from scipy.special import expit
from statsmodels.othermod.betareg import BetaModel

import betajax as bj
from experiments import report
from experiments.benchmarks.timing import SEEDS, best_time, median_and_worst

N_SITES, SITES_IN_R = 100_000, 200
_BETAMIX = """
library(betareg); library(flexmix)
time <- system.time(fit <- betamix(y ~ x, d, k = 2, FLXconcomitant = FLXPmultinom(~w)))
cat(time[["elapsed"]], format(as.numeric(logLik(fit)), digits = 12))
"""
_AOD = """
library(aod)
one <- function(site) try(logLik(betabin(cbind(s, f) ~ g, ~1, site)), silent = TRUE)
time <- system.time(fits <- lapply(split(d, d$site), one))
cat(time[["elapsed"]], sapply(fits, function(x) if (is.numeric(x)) as.numeric(x) else -Inf))
"""


def in_r(code: str, table: pd.DataFrame) -> np.ndarray:
    """Run code on the data frame `d`, and return the numbers that it prints."""
    command = ["Rscript", "-e", 'set.seed(0); d <- read.csv(file("stdin"))', "-e", code]
    rows = table.to_csv(index=False)
    done = subprocess.run(command, input=rows, capture_output=True, text=True, check=True)
    return np.array(done.stdout.splitlines()[-1].split(), float)


def many_rows(rng: np.random.Generator) -> tuple[float, float, float]:
    """Return our seconds, the peer's, and our lead in log-likelihood, as the next two do."""
    x = rng.normal(size=(100_000, 10))
    means, precision = expit(rng.normal() / 2 + x @ rng.normal(0, 0.2, 10)), rng.uniform(10, 60)
    y = rng.beta(precision * means, precision * (1 - means))
    ours, model = best_time(partial(bj.BetaRegression().fit, x, y), 3)
    theirs, peer = best_time(lambda: BetaModel(y, np.c_[np.ones(len(y)), x]).fit(disp=0), 2)
    return ours, theirs, model.log_likelihood_ - peer.llf


def two_lines(rng: np.random.Generator) -> tuple[float, float, float]:
    """Fit two components with a covariate on the mean, and one on the weights."""
    table = pd.DataFrame(rng.normal(size=(2000, 2)), columns=["x", "w"])
    lines = rng.normal(0, 0.6, (2, 2))[1 * (rng.random(2000) < expit(table.w))]
    means = expit(lines[:, 0] + lines[:, 1] * table.x)
    y = rng.beta(30 * means, 30 * (1 - means))
    ours, model = best_time(partial(bj.BetaRegression(2, mean="x", weights="w").fit, table, y), 3)
    theirs, reached = in_r(_BETAMIX, table.assign(y=y))
    return ours, theirs, model.log_likelihood_ - reached


@jax.jit
@partial(jax.vmap, in_axes=(0, None))
def _fit_sites(counts: jax.Array, design: jax.Array) -> jax.Array:
    return bj.regress(
        jax.random.key(0), counts, design, family=bj.BetaBinomial(), tol=1e-3
    ).log_likelihood


def many_sites(rng: np.random.Generator) -> tuple[float, float, float]:
    """Fit each site's two groups of four samples. The lead is that of the worst site."""
    groups, trials = np.arange(8) // 4, 1 + rng.poisson(30, (N_SITES, 8))
    means = rng.uniform(0.1, 0.9, (N_SITES, 1))
    successes = rng.binomial(trials, rng.beta(20 * means, 20 * (1 - means), trials.shape))
    counts, design = 1.0 * np.dstack([successes, trials - successes]), np.c_[np.ones(8), groups]
    with jax.enable_x64():
        ours, reached = best_time(partial(_fit_sites, counts, design), 1)
    table = pd.DataFrame(counts[:SITES_IN_R].reshape(-1, 2), columns=["s", "f"])
    found = in_r(_AOD, table.assign(g=np.tile(groups, SITES_IN_R), site=table.index // 8))
    return (
        ours,
        found[0] * N_SITES / SITES_IN_R,
        (np.asarray(reached)[:SITES_IN_R] - found[1:]).min(),
    )


def shortfall(seed: int) -> float:
    """Return the nats by which a default fit of three random lines falls below one of 40 starts."""
    rng = np.random.default_rng(seed)
    design = np.c_[np.ones(500), rng.normal(size=(500, 2))]
    groups = rng.choice(3, 500, p=rng.dirichlet(np.full(3, 4)))
    means = expit((design * rng.normal(0, 0.7, (3, 3))[groups]).sum(axis=1))
    precisions = np.exp(rng.uniform(2, 5, 3))[groups]
    y = rng.beta(precisions * means, precisions * (1 - means)).clip(1e-12, 1 - 1e-12)
    fits = (
        bj.BetaRegression(3, n_init=n, random_state=seed + n).fit(design[:, 1:], y) for n in (2, 40)
    )
    default, thorough = (fit.log_likelihood_ for fit in fits)
    return max(thorough - default, 0)


def main() -> None:
    """Write results/regression.md."""
    rows = []
    for name, peer, work, n_problems in [
        ("100,000 rows, 10 covariates", "statsmodels", many_rows, 3),
        ("2,000 rows, K = 2", "`betamix`", two_lines, 3),
        (f"{N_SITES:,} sites of 8 samples", "`aod::betabin`", many_sites, 1),
    ]:
        ours, theirs, leads = np.transpose(
            [work(np.random.default_rng(s)) for s in SEEDS[:n_problems]]
        )
        rows.append([name, peer, np.median(ours), *median_and_worst(theirs / ours), leads.min()])
    nats = np.array([shortfall(seed) for seed in range(30_000, 30_050)])
    header = ["work", "peer", "seconds", "times as fast", "worst", "least lead in nats"]
    report.write_tables(
        "regression",
        report.table("Warm fits", header, rows),
        report.table(
            "Shortfall of the search on 50 problems",
            ["within 1 nat", "median", "worst"],
            [[f"{np.mean(nats < 1):.0%}", np.median(nats), nats.max()]],
        ),
    )


if __name__ == "__main__":
    main()
