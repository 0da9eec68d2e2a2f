"""Random mixtures of many kinds, and rows drawn from them with NumPy alone."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

import betajax as bj

KINDS = ("overlapping", "1% weight", "wide", "U and J", "nested")


class Design(NamedTuple):
    """A class of simulated problems.

    Attributes
    ----------
    family : Family
    kind : str
        One of `KINDS`, "any" for each of them in turn, or "sparse" for ten counts per row.
    n_rows, n_columns, n_components : int
    """

    family: bj.Family
    kind: str
    n_rows: int
    n_columns: int
    n_components: int


def random_problem(seed: int, design: Design) -> tuple[bj.Mixture, np.ndarray]:
    """Draw a mixture of this design, and its rows."""
    family, kind, n, d, k = design
    rng = np.random.default_rng([seed, n, d, k])
    kind = KINDS[seed % len(KINDS)] if kind == "any" else kind
    weights = 0.7 * rng.dirichlet(np.full(k, 2)) + 0.3 / k
    if kind == "1% weight":
        # A component of two or three rows has no maximum worth finding.
        rare = max(0.01, 10 / n)
        weights = np.append((1 - rare) * rng.dirichlet(np.full(k - 1, 2)), rare)
    paired = family in (bj.Beta(), bj.BetaBinomial(), bj.CopulaBeta())
    layout = (k, d, 2) if paired else (k, 1, d + (family == bj.MultivariateBeta()))
    shapes = _random_shapes(rng, kind, layout)
    params: Any = shapes if paired else shapes[:, 0]
    if family == bj.CopulaBeta():
        factors = rng.normal(size=(k, d, d + 2))
        factors /= np.linalg.norm(factors, axis=2, keepdims=True)
        params = bj.CopulaBeta.Params(shapes, factors @ factors.mT)
    labels = rng.choice(k, n, p=weights)
    return bj.Mixture(family, weights, params), _draw_rows(rng, design, params, labels)


def _random_shapes(rng: np.random.Generator, kind: str, layout: tuple[int, int, int]) -> np.ndarray:
    """Return the shapes of K components, each of G groups of P parts."""
    k, n_groups, n_parts = layout
    if kind == "sparse":
        return 50 * rng.dirichlet(np.ones(n_parts), (k, n_groups)).clip(1e-6)

    def log_uniform(low: float, high: float, size: Any = None) -> np.ndarray:
        return np.exp(rng.uniform(np.log(low), np.log(high), size))

    means = special.softmax(rng.normal(0, rng.uniform(0.3, 0.9), layout), axis=-1)
    shapes = n_parts / 2 * log_uniform(5, 80, (k, 1, 1)) * means
    if kind == "wide":
        shapes[0] = log_uniform(0.8, 2, layout[1:])
    elif kind == "U and J":
        shapes[0] = log_uniform(0.25, 0.9, layout[1:])
        shapes[1] = log_uniform(2, 12, layout[1:])
        shapes[1, :, rng.integers(n_parts)] = log_uniform(0.3, 1, n_groups)
    elif kind == "nested":
        shapes[0] = n_parts / 2 * log_uniform(3, 15) * means[0]
        shapes[1] = log_uniform(8, 60) * shapes[0] * log_uniform(0.8, 1.25, layout[1:])
    return shapes


def _draw_rows(
    rng: np.random.Generator, design: Design, params: Any, labels: np.ndarray
) -> np.ndarray:
    family = design.family
    if family == bj.CopulaBeta():
        noise = rng.normal(size=(len(labels), design.n_columns, 1))
        scores = (np.linalg.cholesky(params.correlation)[labels] @ noise)[..., 0]
        a, b = np.moveaxis(params.shapes[labels], -1, 0)
        return special.betaincinv(a, b, special.ndtr(scores)).clip(1e-12, 1 - 1e-12)
    gammas = rng.gamma(params[labels]) + 1e-300
    if family == bj.MultivariateBeta():
        return (gammas[:, :-1] / (gammas[:, :-1] + gammas[:, -1:])).clip(1e-12, 1 - 1e-12)
    parts = gammas / gammas.sum(axis=-1, keepdims=True)
    if family in (bj.Beta(), bj.Dirichlet()):
        return (parts[..., 0] if family == bj.Beta() else parts).clip(1e-12, 1 - 1e-12)
    totals = 10 if design.kind == "sparse" else rng.integers(20, 300, parts.shape[:-1])
    return rng.multinomial(totals, parts).astype(float)
