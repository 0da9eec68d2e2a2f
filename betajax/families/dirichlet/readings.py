"""The sum over the ways to read a row's zeros on a grid, without listing those ways.

Given the sum t of the Gamma variables behind a composition, its parts are independent, so each zero
can be absent or small on its own. What remains is an integral over log t, by the trapezoidal rule.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.special.gamma import lgamma, log_rising

_NODES = 1.7 * np.arange(-3, 3) + 0.6
"""The nodes for log t, in standard deviations. A fit would exploit the overshoot of wider steps."""
_FINE = np.arange(-7.5, 3.3, 0.2)
"""The inverse sinh of those for a cheap integrand, which reach far into the lower tail."""
_LEAST_SHAPE, _MOST_SHIFT = 0.01, 10
_SKEWED = 30
"""Below this total shape, log t has a lower tail that the few nodes miss."""


class Absence(NamedTuple):
    """The log probabilities, (K, d), that each part is absent and that it is present."""

    absent: Array
    present: Array


def sum_rule(
    shapes: Array, absence: Absence, zeros: Array, others: Array, width: Array
) -> tuple[Array, Array, Array]:
    """Return each row's expected total shape, (K, B), and values of t with their log weights.

    `zeros`, (d, B), have cells of this `width`, and the shapes of the other parts add up to
    `others`, (K, B). The weights, (Q, K, B), apply to probabilities given t under that total shape.
    """
    a, others = jnp.where(shapes > 0, shapes, 1)[..., None], jnp.maximum(others, _LEAST_SHAPE)
    absent, present = (logs[..., None] for logs in absence)
    rises = log_rising(others[:, None], a)
    small = present + _rough_log_gamma_cdf(a, width * jnp.exp(rises / a))

    def add_up(by_part: Array) -> Array:
        return jnp.where(zeros[None], by_part, 0).sum(axis=1)

    expected = add_up(a * jax.nn.sigmoid(small - absent))
    total = others + expected
    small += a * jnp.log(total)[:, None] - rises

    @jax.vmap
    def log_gain(shift: Array) -> Array:
        """Return about what the readings add to the distribution, where t = total·exp(shift)."""
        return add_up(jnp.logaddexp(absent, small + a * shift[:, None])) - expected * shift

    def rule(places: np.ndarray, widths: np.ndarray) -> tuple[Array, Array, Array]:
        places, widths = (each.astype(total.dtype)[:, None, None] for each in (places, widths))
        shifts = jnp.minimum(places * jax.lax.rsqrt(1 + total)[None], _MOST_SHIFT)
        logs = jax.nn.log_softmax(np.log(widths) + total[None] * (shifts - jnp.expm1(shifts)), 0)
        return shifts, logs, jax.nn.logsumexp(logs + log_gain(shifts), axis=0)

    # The error of the few nodes on the cheap integrand corrects them on the true one.
    shifts, log_weights, coarse = rule(_NODES, np.ones_like(_NODES))
    correction = (rule(np.sinh(_FINE), np.cosh(_FINE))[2] - coarse) / (1 + (total / _SKEWED) ** 4)
    return total, total[None] * jnp.exp(shifts), log_weights + correction[None]


def _rough_log_gamma_cdf(a: Array, x: Array) -> Array:
    """Return log P(a, x) within a factor of two, from a geometric bound on its series."""
    x, reach = jnp.minimum(x, a + 1), a + 1 + 0.8 * jnp.sqrt(a + 1)
    return a * jnp.log(x) - x - lgamma(a + 1) - jnp.log1p(-x / reach)
