"""How well each column, on its own, tells the components apart."""

from typing import Any

import jax
import numpy as np
from scipy.special import betainc, entr, expit

from betajax.cells import Cells
from betajax.data.arguments import refuse_traced
from betajax.mixture import Mixture, check_mixture
from betajax.mixture.masses import component_margins
from betajax.mixture.ties import informative_columns
from betajax.runtime.compiled import program
from betajax.runtime.tracing import to_host

_CUTS = np.linspace(-3.5, 3.5, 21)
"""A column is cut at so many standard deviations of each component's logit."""
_BINS_AT_ONCE = 2**20
_margins = program(component_margins)


def separation(mixture: Mixture) -> np.ndarray:
    """Return the share of the uncertainty about a row's component that each column removes.

    It is the mutual information of the column and the component, over the entropy of the weights.
    0 says that the column is alike in all the components, and 1 that it alone tells them apart. A
    rounded value counts with its cell. For counts it describes the probabilities behind them. It
    does not work under `jit` or `vmap`.

    Parameters
    ----------
    mixture : Mixture

    Returns
    -------
    ndarray, shape (d,)

    Examples
    --------
    >>> import betajax as bj
    >>> mixture = bj.Mixture(bj.Beta(), [1, 1], [[[2, 60], [3, 3]], [[60, 2], [3, 3]]])
    >>> bj.separation(mixture).round(3).tolist()
    [1.0, 0.0]
    """
    check_mixture(mixture)
    refuse_traced("separation needs a concrete mixture. Call it outside jit and vmap.", mixture)
    mixture = to_host(mixture)
    weights, k, d = mixture.weights / mixture.weights.sum(), mixture.n_components, mixture.n_columns
    information, categories = np.zeros(d), mixture.family.category_probabilities(mixture.params)
    for j, probabilities in categories.items():
        information[j] = _information(weights, probabilities)
    informative = informative_columns(mixture)
    information *= informative
    numeric = np.setdiff1d(np.flatnonzero(informative), list(categories))
    if len(numeric):
        margins = jax.tree.map(lambda part: np.asarray(part, float), _margins(mixture))
        n_bins = len(numeric) * len(_CUTS) * k * margins.weights[:, 0].size
        for columns in np.array_split(numeric, min(n_bins // _BINS_AT_ONCE + 1, len(numeric))):
            bins = _bin_columns(margins, mixture.cells.columns(columns), columns)
            information[columns] = _information(weights, bins)
    entropy = entr(weights).sum()
    return (information / entropy).clip(0, 1) if entropy > 0 else np.zeros(d)


def _information(weights: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the mutual information, given each component's `probabilities`, (K, …, bins)."""
    overall = entr(np.tensordot(weights, probabilities, 1)).sum(axis=-1)
    return overall - np.tensordot(weights, entr(probabilities).sum(axis=-1), 1)


def _bin_columns(margins: Any, cells: Cells, columns: np.ndarray) -> np.ndarray:
    """Return each component's probability of the bins of some columns, (K, c, bins)."""
    weights, shapes = margins.weights[:, columns, :, None], margins.shapes[:, columns]
    a, b = np.moveaxis((weights * shapes).sum(axis=2)[..., None] + 1e-30, 2, 0)
    a, b = (shape / (weights.sum(axis=2) + 1e-30) for shape in (a, b))
    spreads = np.maximum(np.hypot(1 / a, 1 / b), np.sqrt(1 / a + 1 / b))
    cuts = np.hstack(expit(np.log(a / b) + _CUTS * spreads))
    step, grain = cells.step[:, None], np.where(cells.step > 0, cells.step, 1)[:, None]
    cuts = np.where(step > 0, (np.floor(cuts / grain) + 0.5) * grain, cuts)
    cuts = np.sort(cuts.clip(cells.reach[:, :1], 1 - cells.reach[:, 1:]))[:, None]
    below = betainc(shapes[..., :1], shapes[..., 1:], cuts)
    shares = (weights * np.diff(below, prepend=0, append=1).clip(0)).sum(axis=2)
    if margins.masses is None:
        return shares
    # A pile at an edge cannot be told from the rest of its cell. Others get a bin of their own.
    masses, values = margins.masses[:, columns], margins.values[columns]
    shares[..., 0] += (masses * (values == 0)).sum(axis=-1)
    shares[..., -1] += (masses * (values == 1)).sum(axis=-1)
    return np.concatenate([shares, masses * (values % 1 > 0)], axis=-1)
