"""The public functions and estimator methods, cold and warm, beside their nearest peers.

Run ``python -m experiments.benchmark_api``. The model has three components in two columns.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import nongaussian_mixtures
import numpy as np
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import betajax as bj
from experiments.timing import best_time, overlapping

Call = Callable[[], Any]


def _cases(n: int) -> dict[str, tuple[Call, str, Call | None]]:
    """Return, for each name, our call, the peer's name and the peer's call, on `n` rows."""
    key, rng = jax.random.key(0), np.random.default_rng(0)
    x, training = overlapping(n, 2, 3), overlapping(2000, 2, 3)
    model = bj.BetaMixture(3, random_state=0).fit(training)
    rival = nongaussian_mixtures.BetaMixture(3, random_state=0).fit(training)
    gaussian = GaussianMixture(3, covariance_type="diag", random_state=0).fit(training)
    mixture, (a, b) = model.mixture_, model.shapes_.transpose(2, 1, 0)
    counts, alpha = rng.integers(0, 30, (n, 3)), np.array([0.5, 2, 3])
    totals = counts.sum(axis=1)
    counted = bj.Mixture(bj.DirichletMultinomial(), [1], [alpha])

    def draw() -> np.ndarray:
        labels = rng.choice(3, n, p=model.weights_)
        return rng.beta(a.T[labels], b.T[labels])

    def pmf() -> np.ndarray:
        return stats.dirichlet_multinomial.logpmf(counts, alpha, totals)

    ng, sk = "nongaussian-mixtures", "`GaussianMixture`"
    return {
        "fit": (
            lambda: bj.fit(key, x, 3),
            ng,
            lambda: nongaussian_mixtures.BetaMixture(3, random_state=0).fit(x),
        ),
        "log_prob": (lambda: bj.log_prob(mixture, x), ng, lambda: rival.score_samples(x)),
        "log_likelihood": (lambda: bj.log_likelihood(mixture, x), ng, lambda: rival.score(x)),
        "responsibilities": (
            lambda: bj.responsibilities(mixture, x),
            ng,
            lambda: rival.predict_proba(x),
        ),
        "e_step": (lambda: bj.e_step(mixture, x), ng, lambda: rival.predict_proba(x)),
        "em_step": (lambda: bj.em_step(mixture, x), ng, lambda: rival.predict_proba(x)),
        "criteria": (lambda: bj.criteria(mixture, x), sk, lambda: gaussian.bic(x)),
        "standard_errors": (lambda: bj.standard_errors(mixture, x), "", None),
        "sample": (lambda: bj.sample(key, mixture, n), "NumPy", draw),
        "cdf": (
            lambda: bj.cdf(mixture, x),
            "SciPy",
            lambda: special.betainc(a, b, x[..., None]) @ model.weights_,
        ),
        "sf": (
            lambda: bj.sf(mixture, x),
            "SciPy",
            lambda: special.betainc(b, a, 1 - x[..., None]) @ model.weights_,
        ),
        "ppf, one component": (
            lambda: bj.ppf(mixture, x, component=0),
            "SciPy",
            lambda: special.betaincinv(a[:, 0], b[:, 0], x),
        ),
        "log_prob, counts": (lambda: bj.log_prob(counted, counts), "SciPy", pmf),
        "conjugate.log_evidence": (lambda: bj.conjugate.log_evidence(alpha, counts), "SciPy", pmf),
        ".predict": (lambda: model.predict(x), ng, lambda: rival.predict(x)),
        ".predict_proba": (lambda: model.predict_proba(x), ng, lambda: rival.predict_proba(x)),
        ".score_samples": (lambda: model.score_samples(x), ng, lambda: rival.score_samples(x)),
        ".bic": (lambda: model.bic(x), sk, lambda: gaussian.bic(x)),
    }


def _measure(ours: Call, theirs: Call | None) -> str:
    start = time.perf_counter()
    jax.block_until_ready(ours())
    cold, warm = time.perf_counter() - start, best_time(ours, budget=0.2)[0]
    ratio = "" if theirs is None else f"{best_time(theirs, budget=0.2)[0] / warm:.1f}"
    return f"{cold:.2f} | {1e3 * warm:,.2f} | {ratio}"


def main() -> None:
    """Print the table."""
    jax.config.update("jax_enable_x64", True)
    small, large = _cases(100), _cases(10**6)
    print(
        "| Call | Peer | 100 rows: cold s | warm ms | ratio | 10⁶ rows: cold s | warm ms | ratio |"
    )
    print("|---" * 8 + "|")
    for name, (ours, peer, theirs) in small.items():
        print(
            f"| `{name}` | {peer} | {_measure(ours, theirs)} | {_measure(*large[name][::2])} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
