"""The integral of a Beta kernel over an edge cell, by a rule whose derivatives are cheap.

`log_betainc` gives the same value, but its loop and the derivatives of that would double the time
to compile a fit. Here Gauss–Legendre nodes in log x follow the shapes without being differentiated.
The result is then a log-sum-exp of linear terms, and its derivatives are moments over the nodes.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)
_FALL = 30.0
"""The nodes end where the integrand is at least this many nats below its peak."""
_FLAT = 3e-5
"""Where b·x is below this, (1 − x)ᵇ is so nearly linear that one node covers all the rest."""


def log_edge_integral(a: Array, b: Array, width: Array) -> Array:
    """Return log ∫ xᵃ⁻¹·(1 − x)ᵇ⁻¹ dx from 0 to `width` ≤ ½, to about ten digits."""
    log_start, length = _window(*jax.lax.stop_gradient((a, b, width)))
    places, log_weights = (
        jax.lax.broadcast_to_rank(values.astype(a.dtype), a.ndim + 1)
        for values in ((_NODES + 1) / 2, np.log(_WEIGHTS / 2))
    )
    log_x = log_start[..., None] + length[..., None] * places
    terms = a[..., None] * log_x + (b[..., None] - 1) * jnp.log1p(-jnp.exp(log_x))
    terms += log_weights + jnp.log(length)[..., None]
    # Below the window, xᵃ⁻¹ is integrated exactly, with the other factor at the mean of x.
    below = a * log_start - jnp.log(a) + (b - 1) * jnp.log1p(-jnp.exp(log_start) * (a / (a + 1)))
    top = jax.lax.stop_gradient(jnp.maximum(terms.max(axis=-1), below))
    return top + jnp.log(jnp.exp(terms - top[..., None]).sum(axis=-1) + jnp.exp(below - top))


def _window(a: Array, b: Array, width: Array) -> tuple[Array, Array]:
    """Return the start and the length of the range of log x that needs nodes.

    At s below its peak, the integrand over log x has fallen by at least slope·s + (a − slope)·s²/(2
    + s). At s above an inner peak it has fallen by at least a·(eˢ − 1 − s).
    """
    decay, tiny = jnp.maximum(b - 1, 0), np.finfo(a.dtype).tiny
    peak = jnp.minimum(width, a / (a + decay))
    slope = jnp.maximum(a - decay * peak / (1 - peak), 0)
    linear = 2 * slope - _FALL
    root = jnp.hypot(linear, math.sqrt(8 * _FALL) * jnp.sqrt(a))
    down = 4 * _FALL / jnp.maximum(linear + root, 1e-3)
    up = jnp.log(jnp.minimum(width / peak, 1 + _FALL / a + jnp.sqrt(2 * _FALL / a)))
    start = jnp.minimum(jnp.maximum(-down, -jnp.log(peak * (1 + decay)) + math.log(_FLAT)), up)
    return jnp.log(peak) + start, jnp.maximum(up - start, tiny)
