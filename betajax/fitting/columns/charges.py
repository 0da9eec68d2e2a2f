"""What the criteria charge for a mixture whose components share some columns."""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.families.protocols import Charges, Costs, Prior
from betajax.runtime.arrays import take
from betajax.runtime.tracing import PyTree


def charge_columns(
    costs: Costs, counts: Array, curvature: PyTree, prior: Prior, active: Array
) -> Charges:
    """Return the charges of each column, (d,), for all the `active` components together.

    A shared column is charged as that of one component with all the rows.
    """
    whole = jax.tree.map(lambda leaf: leaf.sum(axis=0, keepdims=True), curvature)
    n = jnp.where(active, counts, 0).sum(keepdims=True)
    once = costs.family.costs(take(costs.params, slice(1)), costs.encoding).by_column(
        n, whole, prior
    )
    each = costs.by_column(counts, curvature, prior)

    def add_up(once: Array, each: Array) -> Array:
        total = jnp.where(active[:, None], each, 0).sum(axis=0)
        return jnp.where(costs.encoding.cells.freedom == 0, once[0], total).astype(counts.dtype)

    return jax.tree.map(add_up, once, each)


def naming_cost(freedom: Array) -> Array:
    """Return the nats that say which columns are informative, and which of those have all freedom.

    Each choice states a number of columns, then which ones. Noise would otherwise pay its way,
    since among thousands of columns some suit any groups of rows.
    """
    d, some, most = ((freedom >= least).sum(dtype=freedom.dtype) for least in range(3))

    def choose(size: Array, number: Array) -> Array:
        return -jax.scipy.special.betaln(number + 1, size - number + 1)

    return jnp.where(some > 0, choose(d, some) + choose(some, most), 0)
