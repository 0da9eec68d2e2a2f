"""The sum over the ways to read a row's zeros on a grid, without listing those ways.

Given the sum t of the Gamma variables behind a composition, its parts are independent, so each zero
can be absent or small on its own. What remains is an integral over log t. The integrand is close to
a product of closed forms, whose integral is cheap, so two nodes suffice for the ratio of the two.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.special.gamma import lgamma

_PLACES = np.arange(-7.5, 3.3, 0.2)
"""The inverse sinh of log t at the nodes of the cheap integral. Small shapes give a long tail."""
_LEAST_SHAPE, _LEAST_SHIFT, _MOST_SHIFT = 0.01, -20, 10


class Absence(NamedTuple):
    """The log probabilities, (K, d), that each part is absent and that it is present."""

    absent: Array
    present: Array


def sum_rule(
    shapes: Array, absence: Absence, zeros: Array, others: Array, width: Array
) -> tuple[Array, Array, Array]:
    """Return each row's expected total shape, (K, B), and two values of t with their log weights.

    `zeros`, (d, B), have cells of this `width`, and the shapes of the other parts add up to
    `others`, (K, B). The weights, (2, K, B), apply to probabilities given t under that total shape.
    """
    a, zeros = jnp.where(shapes > 0, shapes, 1)[..., None], zeros[None]
    absent, present = (logs[..., None] for logs in absence)
    others = jnp.maximum(others, _LEAST_SHAPE)
    # The weight of a small part where t = 1, which crowds the others.
    small = present + a * (jnp.log(width) - jnp.log1p(width * others[:, None] / (a + 1)))
    small -= lgamma(a + 1)

    def add_up(by_part: Array) -> Array:
        return jnp.where(zeros, by_part, 0).sum(axis=1)

    most = jnp.log(others + add_up(a * jnp.exp(present)))[:, None]
    expected = add_up(a * jax.nn.sigmoid(small - absent + a * most))
    total = others + expected
    small += a * jnp.log(total)[:, None]

    @jax.vmap
    def log_gain(shift: Array) -> Array:
        """Return what the readings add to the Gamma distribution, where t = total·exp(shift)."""
        return add_up(jnp.logaddexp(absent, small + a * shift[:, None])) - expected * shift

    places = _PLACES.astype(shapes.dtype)[:, None, None]
    shifts = jnp.minimum(np.sinh(places) * jax.lax.rsqrt(1 + total)[None], _MOST_SHIFT)
    logs = jax.nn.log_softmax(
        np.log(np.cosh(places)) + total[None] * (shifts - jnp.expm1(shifts)), 0
    )
    logs += log_gain(shifts)
    nodes, log_weights = _two_point_rule(shifts, jax.nn.softmax(logs, axis=0))
    nodes = nodes.clip(_LEAST_SHIFT, _MOST_SHIFT)
    log_weights += jax.nn.logsumexp(logs, axis=0, keepdims=True) - log_gain(nodes)
    return total, total[None] * jnp.exp(nodes), log_weights


def _two_point_rule(points: Array, weights: Array) -> tuple[Array, Array]:
    """Return Gauss's nodes and log weights for a distribution along the first axis."""
    mean = (weights * points).sum(axis=0, keepdims=True)
    variance, third = ((weights * (points - mean) ** n).sum(axis=0, keepdims=True) for n in (2, 3))
    spread = jnp.sqrt(variance + 1e-12)
    signs = np.array([-1, 1], points.dtype)[:, None, None]
    slant = signs * jnp.arcsinh(third / spread**3 / 2)
    return mean + signs * spread * jnp.exp(slant), jax.nn.log_sigmoid(-2 * slant)
