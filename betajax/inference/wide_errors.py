"""Standard errors of some quantities, where the information matrix is too large to be formed.

Conjugate gradients multiply a vector by the quantities' covariance matrix, in a few dozen passes
over the data. Vectors of random signs then give its whole diagonal at once, if the quantities are
nearly uncorrelated. Those for which the signs disagree are solved for one by one.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from betajax.em.information import information_product
from betajax.em.inputs import ModelInputs
from betajax.inference.standard_errors import FLAT, SADDLE, split_coordinates
from betajax.mixture import Mixture
from betajax.mixture.coordinates import constrain, flat_coordinates

_PROBES = 16
_RESIDUAL, _MOST_STEPS = 1e-4, 2000
_TOLERANCE = 0.03
"""The relative standard error that the signs may leave in a variance."""


def errors_by_component(
    function: Callable[[Mixture], Array], inputs: ModelInputs, unknown: Array
) -> Array:
    """Return the standard errors of a `function` of the mixture, (K, m), or else `unknown`."""
    mixture = inputs.mixture
    point, unravel = flat_coordinates(mixture)
    mask, unfitted = split_coordinates(inputs)
    product = information_product(inputs, mask)
    values, push = jax.linearize(lambda at: function(constrain(mixture, unravel(at))), point)
    pull, (n_components, size) = jax.linear_transpose(push, point), values.shape
    n_probes = min(_PROBES, size)

    def signs(*shape: int) -> Array:
        return jax.random.rademacher(jax.random.key(0), shape, point.dtype)

    # The norms of the matrix's rows stand in for its diagonal.
    random = signs(_PROBES, len(point))
    norms = jnp.sqrt((jax.vmap(product)(random) ** 2).mean(axis=0)) + FLAT
    rough = jax.vmap(lambda move: push(jnp.where(mask, move * jax.lax.rsqrt(norms), 0)))(random)
    scales = jnp.sqrt((rough**2).mean(axis=0))
    inverse_scales = jnp.where(scales > 0, 1 / jnp.where(scales > 0, scales, 1), 0)

    # A random right-hand side has a share in every direction, so it meets any negative curvature.
    probe = jnp.where(mask, jax.random.normal(jax.random.key(1), point.shape, point.dtype), 0)
    at_maximum = _solve(product, SADDLE, norms, probe * jnp.sqrt(norms))[1]

    def variances(k: Array) -> Array:
        @jax.vmap
        def times_covariance(probe: Array) -> tuple[Array, Array]:
            (gradient,) = pull(jnp.zeros_like(values).at[k].set(probe * inverse_scales[k]))
            move, solved = _solve(product, FLAT, norms, jnp.where(mask, gradient, 0))
            return push(move)[k] * inverse_scales[k], solved

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            by_signs, known, doubts = state
            worst = jax.lax.top_k(doubts, n_probes)[1]
            units = jax.nn.one_hot(worst, size, dtype=point.dtype)
            probes = jnp.where(by_signs, signs(n_probes, size), units)
            products, solved = times_covariance(probes)
            terms = probes * jnp.where(solved[:, None], products, 0)
            means, exact = terms.mean(axis=0), units.any(axis=0)
            scatter = terms.std(axis=0) / (n_probes - 1) ** 0.5 - _TOLERANCE * means
            scatter = jnp.where(solved.all(), scatter, 1)
            own = jnp.where(solved[:, None], terms, -units).sum(axis=0)  # Negative for no answer.
            known = jnp.where(by_signs, means, jnp.where(exact, own, known))
            doubts = jnp.where(by_signs, scatter, jnp.where(exact, -1, doubts))
            return jnp.array(False), known, jnp.nan_to_num(doubts)

        doubts = jnp.where(at_maximum, jnp.ones_like(values[0]), 0)
        start = jnp.array(size > 4 * _PROBES), -jnp.ones_like(values[0]), doubts
        return jax.lax.while_loop(lambda state: (state[2] > 0).any(), improve, start)[1]

    found = jax.lax.map(variances, jnp.arange(n_components))
    errors = scales * jnp.sqrt(found.clip(0))
    loose = False if unfitted is None else abs(push(unfitted)) > errors
    return jnp.where((found < 0) | loose, unknown, errors)


def _solve(
    product: Callable[[Array], Array], ridge: float, diagonal: Array, target: Array
) -> tuple[Array, Array]:
    """Solve by conjugate gradients, and tell whether that succeeded.

    JAX's own solver tells neither that, nor whether it met a direction of negative curvature.
    """
    first = (target**2 / diagonal).sum()

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, size, convex, n_steps = state
        return (size > _RESIDUAL**2 * first) & convex & (n_steps < _MOST_STEPS)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, size, _, n_steps = state
        image = product(direction) + ridge * direction
        curvature = (direction * image).sum()
        length = size / jnp.where(curvature > 0, curvature, jnp.inf)
        solution, residual = solution + length * direction, residual - length * image
        new_size = (residual**2 / diagonal).sum()
        direction = residual / diagonal + new_size / jnp.where(size > 0, size, 1) * direction
        return solution, residual, direction, new_size, curvature > 0, n_steps + 1

    start: tuple[Array, ...] = (0 * target, target, target / diagonal, first)
    start += jnp.array(True), jnp.int32(0)
    solution, _, _, size, _, _ = jax.lax.while_loop(unfinished, step, start)
    return solution, size <= _RESIDUAL**2 * first
