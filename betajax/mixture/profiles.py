"""What each component is like in each column, in the order in which the columns separate them."""

from typing import NamedTuple

import numpy as np

from betajax.cells.levels import beta_variances
from betajax.mixture import Mixture
from betajax.mixture.marginals import component_means
from betajax.mixture.masses import component_margins
from betajax.mixture.separation import separation
from betajax.mixture.ties import informative_columns
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, to_host


class Profile(NamedTuple):
    """A numeric column in the user's units, or the indicator of one `category` of a column."""

    column: int
    category: int | None
    separation: float
    means: np.ndarray  # (K,)
    deviations: np.ndarray  # (K,): the standard deviations within the components.
    overall: float
    scores: np.ndarray  # (K,): the means less the overall one, in overall standard deviations.


def profiles(mixture: Mixture, n_columns: int) -> list[Profile]:
    """Describe so many of the columns that separate most, and each one's categories that occur.

    If the fit chose some columns, the others are left out.
    """
    mixture, strengths = to_host(mixture), separation(mixture)
    weights, found = mixture.weights / mixture.weights.sum(), []
    categories = mixture.family.category_probabilities(mixture.params)
    if len(categories) < mixture.n_columns:
        means, variances = to_host(_moments(mixture))

    def describe(j: int, code: int | None, means: np.ndarray, variances: np.ndarray) -> Profile:
        offsets = means - weights @ means
        scores = offsets / max(np.sqrt(weights @ (variances + offsets**2)), 1e-300)
        return Profile(j, code, strengths[j], means, np.sqrt(variances), weights @ means, scores)

    order = np.argsort(-strengths, kind="stable")
    if (informative := informative_columns(mixture)).any() and mixture.cells.freedom is not None:
        order = order[informative[order]]
    for j in order[:n_columns].tolist():
        if j in categories:
            shares = enumerate(categories[j].T)
            found += [describe(j, code, p, p * (1 - p)) for code, p in shares if p.any()]
        else:
            found.append(describe(j, None, means[:, j], variances[:, j]))
    return found


@program
def _moments(mixture: Mixture) -> tuple[AnyArray, AnyArray]:
    """Return the components' means and variances, (K, d), without any array of (K, d, d)."""
    weights, shapes, values, masses = component_margins(mixture)
    means, cells = component_means(mixture), mixture.cells
    centres = ((means - cells.low[None]) / cells.span[None])[..., None]
    offsets = shapes[..., 0] / shapes.sum(axis=-1) - centres
    variances = (weights * (beta_variances(shapes) + offsets**2)).sum(axis=-1)
    if values is not None and masses is not None:
        variances += (masses * (values[None] - centres) ** 2).sum(axis=-1)
    return means, variances * cells.span[None] ** 2
