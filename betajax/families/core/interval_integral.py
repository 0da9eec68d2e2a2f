"""The integral of a Beta kernel over any interval of [0, 1]."""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.families.core.cell_integral import log_logit_integral
from betajax.families.core.edge_integral import log_edge_integral
from betajax.special.elementwise import forward_differentiated

_NOTHING = -1e30


@forward_differentiated
def log_interval_integral(a: Array, b: Array, low: Array, high: Array) -> Array:
    """Return log ∫ xᵃ⁻¹·(1 − x)ᵇ⁻¹ dx from `low` to a greater `high`, for arrays of one shape."""
    # The part above a half is mirrored, so that each part has at most one singular end, at 0.
    a, b = jnp.stack([a, b]), jnp.stack([b, a])
    low, high = jnp.stack([low, 1 - high]), jnp.minimum(jnp.stack([high, 1 - low]), 0.5)
    empty, from_bound = low >= high, low <= 0
    high = jnp.where(empty, 0.5, high)
    low = jnp.where(empty | from_bound, high / 2, low)

    half = (jnp.log1p((high - low) / low) + jnp.log1p((high - low) / (1 - high))) / 2
    x = jax.nn.sigmoid(jax.scipy.special.logit(low) + half)
    inner = log_logit_integral(a, b, x, jnp.stack([-half, half]))
    inner += a * jnp.log(x) + b * jnp.log1p(-x)
    parts = jnp.where(from_bound, log_edge_integral(a, b, high), inner)
    return jnp.logaddexp(*jnp.where(empty, _NOTHING, parts))
