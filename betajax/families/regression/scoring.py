"""The information of a regression's coefficients, and a step of Fisher scoring."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.regression.encoder import solve_symmetric
from betajax.runtime.arrays import dot

_LONGEST_STEP = 4.0
"""The most that a step changes a linear predictor, as a root mean square over the rows."""


def row_information(means: Array, slopes: Array, precision: Array, trials: Array | None) -> Array:
    """Return about each row's information in its R + 1 predictors, (K, R + 1, R + 1, B).

    `means` is (K, P, B), `slopes`, (K, R, P, B), holds those of their logarithms, and the last
    predictor is the logarithm of the `precision`, (K, 1, B). It only has to scale the steps.
    """

    def excess(a: Array) -> Array:
        return 0.5 + 1 / (6 * a + 2)  # Nearly a²·ψ′(a) − a.

    if trials is None:
        extra = excess(means * precision)
        weights, cross = means * precision + extra, (slopes * extra[:, None]).sum(axis=2)
        last = extra.sum(axis=1, keepdims=True) - excess(precision)
    else:
        # Those of a normal variable with the same variance.
        n = trials[None, None]
        weights = means * n * (1 + precision) / (n + precision)
        cross = jnp.zeros_like(slopes[:, :, 0])
        last = n * (n - 1).clip(0) * (precision / (1 + precision) / (n + precision)) ** 2 / 2
    among = (slopes[:, :, None] * (slopes * weights[:, None])[:, None]).sum(axis=3)
    top = jnp.concatenate([among, cross[:, :, None]], axis=2)
    return jnp.concatenate([top, jnp.concatenate([cross, last], axis=1)[:, None]], axis=1)


def add_up(information: Array, mean: Array, precision: Array) -> Array:
    """Turn that of weighted rows into that of the coefficients, (K, R·p + q, R·p + q)."""
    n_means = information.shape[1] - 1
    designs = [mean] * n_means + [precision]
    return jnp.block(
        [
            [gram(information[:, i, j], a, b) for j, b in enumerate(designs)]
            for i, a in enumerate(designs)
        ]
    )


def gram(weights: Array, first: Array, second: Array) -> Array:
    """Return the sums of products of two designs, (p, B) and (q, B), under `weights`, (K, B)."""
    products = dot((weights[:, None] * first[None]).reshape(-1, weights.shape[1]), second.T)
    return products.reshape(len(weights), len(first), len(second))


def scoring_step(information: Array, *gradients: Array) -> list[Array]:
    """Return the change in each block of coefficients, given its gradient, (K, size).

    Marquardt's damping keeps the step short where the information is small, and fades at the top.
    """
    damping = [jnp.linalg.norm(g, axis=1, keepdims=True) / _LONGEST_STEP + 0 * g for g in gradients]
    identity = np.eye(information.shape[1], dtype=information.dtype)[None]
    least = 16 * np.finfo(information.dtype).eps * information + 1e-20
    damped = information + identity * (jnp.hstack(damping)[:, None] + least)
    step = solve_symmetric(damped, jnp.hstack(gradients)[..., None])[..., 0]
    return jnp.split(step, np.cumsum([g.shape[1] for g in gradients])[:-1], axis=1)
