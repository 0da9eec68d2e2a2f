"""Random rows from a mixture."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import check_count, check_key
from betajax.data.by_row import draw_blocks, draw_rows
from betajax.mixture import Mixture, check_mixture
from betajax.mixture.masses import sample_with_masses
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree, namespace


def sample(
    key: Array, mixture: Mixture, n: int, *, total_count: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Draw rows from a mixture. Continuous draws are differentiable in the shapes.

    A key gives the same rows for the same `n` and dtype, on the same kind of device.

    Parameters
    ----------
    key : PRNG key
    mixture : Mixture
    n : int
        The number of rows. Static under `jit`.
    total_count : array_like, optional
        For count families, the number of trials: one number, one per row, or for pairs of
        successes and failures one per row and column.

    Returns
    -------
    x : Array, shape (n, d), or (n, d, 2) for successes and failures
    labels : Array, shape (n,)
        The component that each row came from.
    """
    check_key(key)
    check_mixture(mixture)
    n, totals = check_count("n", n, 0), mixture.family.encoder.as_trials_to_draw(total_count)
    if totals is not None:
        row = (n, mixture.n_columns)
        if totals.ndim > len(row) or any(
            m not in (1, size) for m, size in zip(totals.shape, row, strict=False)
        ):
            raise ValueError(
                f"total_count has shape {totals.shape}. Give one number, one for each of the {n} "
                "rows, or for successes and failures one per row and column."
            )
        totals = namespace(totals).broadcast_to(totals, (n, *totals.shape[1:]))
    return draw_rows(_sample, key, n, mixture, totals)


@program
def _sample(key: Array, mixture: Mixture, blocks: PyTree) -> tuple[Array, Array]:
    def draw(key: Array, size: int, totals: Array | None) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        labels = jax.random.choice(label_key, mixture.n_components, (size,), p=mixture.weights)
        x = sample_with_masses(row_key, mixture, labels, totals)
        x = jnp.where(jnp.isfinite(mixture.weights.sum()), x, jnp.nan)
        return mixture.family.encoder.from_unit_scale(x, mixture.cells), labels

    return draw_blocks(draw, key, blocks)
