"""The cut points between neighbouring components in a column, and the states between them."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import as_index
from betajax.families.core.beta_margins import beta_crossing_logits
from betajax.mixture import Mixture, check_mixture
from betajax.mixture.marginals import as_points, from_logit, in_one_dtype
from betajax.mixture.masses import component_margins
from betajax.runtime.compiled import program
from betajax.special.elementwise import same_rank


def thresholds(mixture: Mixture, *, column: int | None = None) -> Array:
    """Return the cut points between components that are neighbours by their means.

    A threshold is the point between two means where the weighted densities are equal. There is at
    most one, although the two may cross again further out. For count families it is a cut in the
    probability behind the counts.

    Parameters
    ----------
    mixture : Mixture
        Its components may be in any order. Those of weight zero are placed last.
    column : int, optional
        The column whose marginal distribution is cut. Needed if there are several.

    Returns
    -------
    Array, shape (K − 1,)
        From the lowest pair to the highest, in the user's units. NaN where there is no crossing:
        one of the two is the likelier all the way between the means, or the means are equal.
    """
    check_mixture(mixture)
    if column is None and mixture.n_columns > 1:
        raise ValueError(
            f"Thresholds cut one column, but the mixture has {mixture.n_columns}. Pass column=."
        )
    column = 0 if column is None else column
    return _thresholds(mixture, as_index("column", column, mixture.n_columns))


def states(mixture: Mixture, x: ArrayLike) -> Array:
    """Return how many of its column's `thresholds` each value exceeds.

    Unlike the likeliest component, the state never falls as the value rises. Where two neighbours
    have no threshold, the cut is at the mean of the one that is nowhere the likelier.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shaped as for `cdf`
        For count families, proportions.

    Returns
    -------
    Array of int, shaped like `x`
        0 for the component with the lowest mean in the column, 1 for the next, and so on. It is −1
        for NaN, and in a column of categories.
    """
    check_mixture(mixture)
    return _states(mixture, as_points(mixture, x))


def _cuts(mixture: Mixture, column: Array) -> tuple[Array, Array]:
    """Return the cuts in the user's units, (K − 1,), and whether the densities cross there."""
    mixture = in_one_dtype(mixture)
    shares, shapes = (jnp.take(part, column, axis=1) for part in component_margins(mixture)[:2])
    logits, exists = beta_crossing_logits(mixture.weights[:, None] * shares, shapes)
    return from_logit(logits, jnp.take(mixture.cells.bounds, column, axis=0)), exists


@program
def _thresholds(mixture: Mixture, column: Array) -> Array:
    cuts, exists = _cuts(mixture, column)
    return jnp.where(exists, cuts, jnp.nan)


@program
def _states(mixture: Mixture, x: Array) -> Array:
    cuts = jax.vmap(lambda j: _cuts(mixture, j)[0])(jnp.arange(mixture.n_columns)).astype(x.dtype)
    in_use = jnp.arange(1, mixture.n_components) < jnp.count_nonzero(mixture.weights)
    # The last cut is never passed. It is NaN for categories, even with one component.
    last = jnp.inf * component_margins(mixture).shapes[0, :, :1, 0].astype(x.dtype)
    cuts = jnp.hstack([jnp.where(in_use[None], cuts, jnp.inf), last])
    points, cuts = same_rank(x[..., None], cuts if len(cuts) > 1 else cuts[0])
    unknown = (jnp.isnan(points) | jnp.isnan(cuts).any(axis=-1, keepdims=True))[..., 0]
    return jnp.where(unknown, -1, (points > cuts).sum(axis=-1, dtype=jnp.int32))
