"""Every public function and estimator method, first, stored and warm, beside its nearest peer.

Run ``python -m experiments.benchmarks.api [part of a name ...]``. The model has three components in
two columns. The special functions and `segment` have benchmarks of their own.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import nongaussian_mixtures
import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.optimize import elementwise
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB
from statsmodels.othermod.betareg import BetaModel
from tqdm import tqdm

import betajax as bj
from betajax import conjugate
from betajax.runtime import store
from experiments import report
from experiments.benchmarks.timing import best_time, overlapping

KEY = jax.random.key(0)
RIVAL, GAUSSIAN = "nongaussian-mixtures", "`GaussianMixture`"
TRAINING = overlapping(2000, 2, 3)


class Case(NamedTuple):
    """One of our calls, and the same work by a peer if there is one."""

    name: str
    ours: Callable[[], Any]
    peer: str = ""
    theirs: Callable[[], Any] | None = None


def fitting(n: int) -> Iterator[Case]:
    """Yield the calls that fit."""
    x = overlapping(n, 2, 3)

    def rival() -> Any:
        return nongaussian_mixtures.BetaMixture(3, random_state=0).fit(x)

    def sweep() -> Any:
        return [GaussianMixture(k, n_init=2, random_state=0).fit(x).bic(x) for k in range(1, 5)]

    model = bj.BetaMixture(3, random_state=0)
    yield Case("fit", lambda: bj.fit(KEY, x, 3), RIVAL, rival)
    yield Case(".fit", lambda: model.fit(x), RIVAL, rival)
    yield Case(".fit_predict", lambda: model.fit_predict(x), RIVAL, lambda: rival().predict(x))
    yield Case(".partial_fit", lambda: model.partial_fit(x))
    yield Case("select", lambda: bj.select(KEY, x, range(1, 5)), GAUSSIAN, sweep)
    yield Case("find_cells", lambda: bj.find_cells(x))

    y = x[:, 0] > np.median(x[:, 0])
    ours = bj.MixtureClassifier(bj.BetaMixture(1, random_state=0)).fit(x, y)
    peers = {
        RIVAL: bj.MixtureClassifier(nongaussian_mixtures.BetaMixture(1, random_state=0)).fit(x, y),
        "`GaussianNB`": GaussianNB().fit(x, y),
    }
    for method, arguments in {"fit": (x, y), "predict": (x,), "predict_proba": (x,)}.items():
        for name, peer in peers.items():
            call, theirs = (partial(getattr(model, method), *arguments) for model in (ours, peer))
            yield Case(f"MixtureClassifier.{method}", call, name, theirs)


def scoring(n: int) -> Iterator[Case]:
    """Yield the calls that pass once over rows."""
    x = overlapping(n, 2, 3)
    model = bj.BetaMixture(3, random_state=0).fit(TRAINING)
    rival = nongaussian_mixtures.BetaMixture(3, random_state=0).fit(TRAINING)
    gaussian = GaussianMixture(3, covariance_type="diag", random_state=0).fit(TRAINING)
    mixture, bic = model.mixture_, partial(gaussian.bic, x)
    for function, method in [
        ("log_prob", "score_samples"),
        ("log_likelihood", "score"),
        ("responsibilities", "predict_proba"),
        ("e_step", "predict_proba"),
        ("em_step", "predict_proba"),
    ]:
        ours = partial(getattr(bj, function), mixture, x)
        yield Case(function, ours, RIVAL, partial(getattr(rival, method), x))
    yield Case(
        "online_step",
        lambda: bj.online_step(mixture, None, x),
        RIVAL,
        partial(rival.predict_proba, x),
    )
    for method in ("predict", "predict_proba", "score_samples", "score"):
        ours = partial(getattr(model, method), x)
        yield Case(f".{method}", ours, RIVAL, partial(getattr(rival, method), x))
    yield Case("criteria", lambda: bj.criteria(mixture, x), GAUSSIAN, bic)
    yield Case(".bic, .aic, .mml, .icl, .criteria", lambda: model.bic(x), GAUSSIAN, bic)
    yield Case("standard_errors", lambda: bj.standard_errors(mixture, x))
    yield Case(".summary, .standard_errors", lambda: model.summary(x))


def uncertainty(n: int) -> Iterator[Case]:
    """Yield intervals, refits and tests, for one column."""
    x = overlapping(n, 1, 2, concentration=40)
    mixture = bj.fit(KEY, x, 2).mixture
    cuts = np.asarray(bj.thresholds(mixture))

    def resample() -> list[Any]:
        rows = np.random.default_rng(0).integers(n, size=(10, n))
        return [nongaussian_mixtures.BetaMixture(2, random_state=0).fit(x[each]) for each in rows]

    yield Case("confidence_intervals", lambda: bj.confidence_intervals(mixture, x))
    yield Case("bootstrap, 10 refits", lambda: bj.bootstrap(KEY, mixture, x, 10), RIVAL, resample)
    yield Case(
        "likelihood_ratio_test, 9 replicates", lambda: bj.likelihood_ratio_test(KEY, x, 1, n=9)
    )
    yield Case("states", lambda: bj.states(mixture, x), "NumPy", lambda: np.searchsorted(cuts, x))


def regressions(n: int) -> Iterator[Case]:
    """Yield a regression on three covariates, and its answers for each row."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 3))
    design = np.c_[np.ones(n), x]
    means = special.expit(design @ [-0.5, 0.4, -0.3, 0.2])
    y = rng.beta(20 * means, 20 * (1 - means))

    def their_fit() -> Any:
        return BetaModel(y, design).fit(disp=False)

    ours, theirs, peer = bj.BetaRegression(random_state=0).fit(x, y), their_fit(), "statsmodels"
    rows = partial(theirs.get_distribution, design, design[:, :1], transform=False)
    yield Case("regress", lambda: bj.regress(KEY, y, design), peer, their_fit)
    yield Case("BetaRegression.fit", lambda: bj.BetaRegression().fit(x, y), peer, their_fit)
    for method, arguments, work in [
        ("predict", (), lambda: theirs.predict(np.c_[np.ones(n), x])),
        ("predict_quantiles", (0.9,), lambda: rows().ppf(0.9)),
        ("sample", (), lambda: rows().rvs(random_state=rng)),
        ("residuals", (y,), lambda: special.ndtri(rows().cdf(y))),
    ]:
        call = partial(getattr(ours, method), x, *arguments)
        yield Case(f"BetaRegression.{method}", call, peer, work)


def frames(n: int) -> Iterator[Case]:
    """Yield the answers of a `TableMixture`, for two numbers and a category."""
    frame = pd.DataFrame(100 * overlapping(max(n, 2000), 2, 3), columns=["a", "b"])
    frame["kind"] = np.where(
        frame.a + frame.b.sample(frac=1, random_state=0).values > 100, "x", "y"
    )
    model, rows = bj.TableMixture(3, "none", random_state=0).fit(frame[:2000]), frame[:n]
    yield Case("TableMixture.predict", lambda: model.predict(rows))
    yield Case("TableMixture.sample", lambda: model.sample(n)[1])


def questions(n: int) -> Iterator[Case]:
    """Yield draws, tails and quantiles."""
    x, rng = overlapping(n, 2, 3), np.random.default_rng(0)
    model = bj.BetaMixture(3, random_state=0).fit(TRAINING)
    mixture, weights, (a, b) = model.mixture_, model.weights_, model.shapes_.transpose(2, 1, 0)

    def draw() -> np.ndarray:
        labels = rng.choice(3, n, p=weights)
        return rng.beta(a.T[labels], b.T[labels])

    def below() -> np.ndarray:
        return special.betainc(a, b, x[..., None]) @ weights

    def quantiles() -> list[np.ndarray]:
        def miss(j: int, point: np.ndarray, p: np.ndarray) -> np.ndarray:
            return special.betainc(a[j], b[j], point[..., None]) @ weights - p

        return [elementwise.find_root(partial(miss, j), (0, 1), args=(x[:, j],)).x for j in (0, 1)]

    yield Case("sample", lambda: bj.sample(KEY, mixture, n), "NumPy", draw)
    yield Case(".sample", lambda: model.sample(n), "NumPy", draw)
    yield Case("cdf", lambda: bj.cdf(mixture, x), "SciPy", below)
    yield Case(
        "sf",
        lambda: bj.sf(mixture, x),
        "SciPy",
        lambda: special.betainc(b, a, 1 - x[..., None]) @ weights,
    )
    yield Case(".cdf, .sf", lambda: model.cdf(x), "SciPy", below)
    yield Case("ppf", lambda: bj.ppf(mixture, x), "SciPy", quantiles)
    yield Case(
        ".ppf, one component",
        lambda: model.ppf(x, component=0),
        "SciPy",
        lambda: special.betaincinv(a[:, 0], b[:, 0], x),
    )


def other_families(n: int) -> Iterator[Case]:
    """Yield the densities and draws of the other families, with one component."""
    rng, alpha = np.random.default_rng(0), np.array([0.5, 2, 3])
    shares = rng.dirichlet(alpha, n)
    counts = rng.multinomial(30, shares)
    pairs = np.stack([counts[:, :1], 30 - counts[:, :1]], axis=-1)
    simplex = bj.Mixture(bj.Dirichlet(), [1], [alpha])
    counted = conjugate.predictive(simplex)
    paired = bj.Mixture(bj.BetaBinomial(), [1], [[[2, 3]]])
    yield Case(
        "log_prob, Dirichlet",
        lambda: bj.log_prob(simplex, shares),
        "SciPy",
        lambda: stats.dirichlet.logpdf(shares.T, alpha),
    )
    yield Case(
        "sample, Dirichlet",
        lambda: bj.sample(KEY, simplex, n),
        "NumPy",
        lambda: rng.dirichlet(alpha, n),
    )
    yield Case(
        "log_prob, DirichletMultinomial",
        lambda: bj.log_prob(counted, counts),
        "SciPy",
        lambda: stats.dirichlet_multinomial.logpmf(counts, alpha, 30),
    )
    yield Case(
        "sample, DirichletMultinomial",
        lambda: bj.sample(KEY, counted, n, total_count=30),
        "NumPy",
        lambda: rng.multinomial(30, rng.dirichlet(alpha, n)),
    )
    yield Case(
        "log_prob, BetaBinomial",
        lambda: bj.log_prob(paired, pairs),
        "SciPy",
        lambda: stats.betabinom.logpmf(counts[:, 0], 30, 2, 3),
    )
    yield Case(
        "sample, BetaBinomial",
        lambda: bj.sample(KEY, paired, n, total_count=30),
        "SciPy",
        lambda: stats.betabinom.rvs(30, 2, 3, size=n, random_state=rng),
    )
    yield Case(
        "cdf, BetaBinomial",
        lambda: bj.cdf(paired, counts[:, 0], total_count=30),
        "SciPy",
        lambda: stats.betabinom.cdf(counts[:, 0], 30, 2, 3),
    )

    x, correlation = overlapping(n, 2, 3), np.array([[1, 0.5], [0.5, 1]])
    copula = bj.Mixture(
        bj.CopulaBeta(), [1], bj.CopulaBeta.Params([[[2.5, 3.5]] * 2], [correlation])
    )
    margin, normal = stats.beta(2.5, 3.5), stats.multivariate_normal(cov=correlation)

    def log_copula() -> np.ndarray:
        z = special.ndtri(margin.cdf(x))
        return normal.logpdf(z) + (margin.logpdf(x) - stats.norm.logpdf(z)).sum(axis=1)

    yield Case("log_prob, CopulaBeta", lambda: bj.log_prob(copula, x), "SciPy", log_copula)
    yield Case(
        "sample, CopulaBeta",
        lambda: bj.sample(KEY, copula, n),
        "SciPy",
        lambda: margin.ppf(special.ndtr(normal.rvs(n, rng))),
    )


def updates(n: int) -> Iterator[Case]:
    """Yield the conjugate functions, on `n` rows of three counts."""
    rng, alpha = np.random.default_rng(0), np.array([0.5, 2, 3])
    p, counts = alpha / alpha.sum(), rng.integers(1, 30, (n, 3))
    totals, shapes = counts.sum(axis=1), np.array([alpha, alpha[::-1]])
    prior = bj.Mixture(bj.Dirichlet(), [0.5, 0.5], shapes)

    def shares(values: np.ndarray) -> np.ndarray:
        return values / values.sum(axis=1, keepdims=True)

    def covariance() -> np.ndarray:
        mean = shares(alpha + counts)[..., None]
        return mean * (np.eye(3) - mean.mT) / (alpha.sum() + totals + 1)[:, None, None]

    def interval() -> Any:
        return stats.beta.interval(
            0.95, alpha + counts, (alpha.sum() + totals)[:, None] - alpha - counts
        )

    def evidence(alpha: np.ndarray) -> np.ndarray:
        return stats.dirichlet_multinomial.logpmf(counts, alpha, totals)

    def joint() -> np.ndarray:
        return np.log(0.5) + np.array([evidence(row) for row in shapes])

    cases: list[tuple[str, tuple[Any, ...], str, Callable[[], Any]]] = [
        ("update", (alpha,), "NumPy", lambda: alpha + counts),
        ("mle", (), "NumPy", lambda: shares(counts)),
        ("posterior_mean", (alpha,), "NumPy", lambda: shares(alpha + counts)),
        ("posterior_mode", (alpha,), "NumPy", lambda: shares(np.maximum(alpha + counts - 1, 0))),
        ("posterior_covariance", (alpha,), "NumPy", covariance),
        ("credible_interval", (alpha,), "SciPy", interval),
        (
            "multinomial_log_prob",
            (p,),
            "SciPy",
            lambda: stats.multinomial.logpmf(counts, totals, p),
        ),
        ("log_evidence", (alpha,), "SciPy", lambda: evidence(alpha)),
        ("log_predictive", (prior,), "SciPy", lambda: special.logsumexp(joint(), axis=0)),
        (
            "update_mixture",
            (prior,),
            "SciPy",
            lambda: (special.softmax(joint(), axis=0), shapes + counts[:, None]),
        ),
    ]
    for name, first, peer, theirs in cases:
        yield Case(
            f"conjugate.{name}", partial(getattr(conjugate, name), *first, counts), peer, theirs
        )
    yield Case(
        "conjugate.sample_posterior",
        lambda: conjugate.sample_posterior(KEY, alpha, counts[0], n=n),
        "NumPy",
        lambda: rng.dirichlet(alpha + counts[0], n),
    )


def without_rows(folder: Path) -> Iterator[Case]:
    """Yield the calls whose work does not depend on any rows."""
    mixture = bj.BetaMixture(3, random_state=0).fit(TRAINING[:, :1]).mixture_
    sums, free, path = (
        bj.e_step(mixture, TRAINING[:, :1]),
        bj.unconstrain(mixture),
        folder / "model",
    )
    calls: list[tuple[Any, ...]] = [
        (bj.m_step, mixture, sums),
        (bj.expected_log_likelihood, mixture, sums),
        (bj.constrain, mixture, free),
        (bj.save, path, mixture),
        (bj.load, path),
        (conjugate.jeffreys, 3),
        (bj.difference_cdf, mixture, mixture, 0.1),
        (bj.difference_ppf, mixture, mixture, 0.9),
    ]
    about_mixture: list[Any] = [
        bj.unconstrain,
        bj.mean,
        bj.covariance,
        bj.thresholds,
        bj.separation,
    ]
    about_mixture += [
        conjugate.predictive,
        conjugate.effective_sample_size,
        conjugate.add_vague_component,
    ]
    for function, *arguments in calls + [(function, mixture) for function in about_mixture]:
        yield Case(function.__name__, partial(function, *arguments))


def first_time(work: Callable[[], Any]) -> float:
    """Return the seconds of a call that has no program in memory."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def measure(case: Case) -> list[str]:
    """Return the seconds of a first call and a stored one, warm milliseconds, and the ratio."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ[store.VARIABLE] = folder
        first, stored = (first_time(case.ours) for _ in range(2))
        os.environ[store.VARIABLE] = "off"
    warm = best_time(case.ours, budget=1)[0]
    ratio = "" if case.theirs is None else f"{best_time(case.theirs, budget=1)[0] / warm:.1f}"
    return [f"{first:.2f}", f"{stored:.2f}", f"{1e3 * warm:,.2f}", ratio]


def main(wanted: list[str]) -> None:
    """Write results/benchmark_api.md, for the names that hold any of `wanted`, or for all."""
    jax.config.update("jax_enable_x64", True)

    def is_wanted(case: Case) -> bool:
        return not wanted or any(part in case.name for part in wanted)

    groups = (
        fitting,
        scoring,
        uncertainty,
        regressions,
        frames,
        questions,
        other_families,
        updates,
    )
    pairs = (pair for cases in groups for pair in zip(cases(100), cases(10**6), strict=True))
    rows = [
        [f"`{small.name}`", small.peer, *measure(small), *measure(large)]
        for small, large in tqdm(pairs, unit=" calls")
        if is_wanted(small)
    ]
    with tempfile.TemporaryDirectory() as folder:
        others = [
            [f"`{case.name}`", *measure(case)[:3]]
            for case in without_rows(Path(folder))
            if is_wanted(case)
        ]
    columns = [
        name
        for n in ("100", "10⁶")
        for name in (f"{n} rows: first s", "stored s", "warm ms", "ratio")
    ]
    report.write_tables(
        "benchmark_api",
        report.table("Calls on rows", ["Call", "Peer", *columns], rows),
        report.table("Calls without rows", ["Call", "first s", "stored s", "warm ms"], others),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
