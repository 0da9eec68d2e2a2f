"""Standard errors of some quantities, where the information matrix is too large to be formed.

Conjugate gradients multiply a vector by the quantities' covariance matrix, in a few dozen passes
over the data. Vectors of random signs then give its whole diagonal at once, if the quantities are
nearly uncorrelated. Those for which the signs disagree are solved for one by one.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from betajax.em.information import information_product
from betajax.em.inputs import ModelInputs
from betajax.inference.standard_errors import FLAT, split_coordinates
from betajax.mixture import Mixture
from betajax.mixture.coordinates import constrain, flat_coordinates

_PROBES = 16
_TOLERANCE = 0.03
"""The relative standard error that the signs may leave in a variance."""


def errors_by_component(function: Callable[[Mixture], Array], inputs: ModelInputs) -> Array:
    """Return the standard errors of a `function` of the mixture whose result is (K, m)."""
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

    def variances(k: Array) -> Array:
        @jax.vmap
        def times_covariance(probe: Array) -> Array:
            (gradient,) = pull(jnp.zeros_like(values).at[k].set(probe * inverse_scales[k]))
            move = cg(
                lambda v: product(v) + FLAT * v,
                jnp.where(mask, gradient, 0),
                M=lambda v: v / norms,
                tol=1e-4,
                maxiter=2000,
            )[0]
            return push(move)[k] * inverse_scales[k]

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            by_signs, known, doubts = state
            worst = jax.lax.top_k(doubts, n_probes)[1]
            units = jax.nn.one_hot(worst, size, dtype=point.dtype)
            probes = jnp.where(by_signs, signs(n_probes, size), units)
            terms = probes * times_covariance(probes)
            means, exact = terms.mean(axis=0), units.any(axis=0)
            scatter = terms.std(axis=0) / (n_probes - 1) ** 0.5 - _TOLERANCE * means
            known = jnp.where(by_signs, means, jnp.where(exact, terms.sum(axis=0), known))
            doubts = jnp.where(by_signs, scatter, jnp.where(exact, -1, doubts))
            return jnp.array(False), known, jnp.nan_to_num(doubts)

        start = jnp.array(size > 4 * _PROBES), jnp.zeros_like(values[0]), jnp.ones_like(values[0])
        return jax.lax.while_loop(lambda state: (state[2] > 0).any(), improve, start)[1]

    errors = scales * jnp.sqrt(jax.lax.map(variances, jnp.arange(n_components)))
    return errors if unfitted is None else jnp.where(abs(push(unfitted)) > errors, jnp.nan, errors)
