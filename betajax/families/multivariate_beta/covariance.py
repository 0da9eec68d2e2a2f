"""The covariance of Gᵢ/(Gᵢ + G₀) and Gⱼ/(Gⱼ + G₀), for independent Gamma variables.

Writing 1/z as ∫ exp(−sz) ds and expanding gives positive terms, so nothing cancels. With
Aᵢ = aᵢ + a₀ and the means mᵢ = aᵢ/Aᵢ,

    Cov = mᵢ·mⱼ · Σₙ n·B(Aᵢ + 1, n)·B(Aⱼ + 1, n) / B(a₀, n),    n = 1, 2, …

The terms fall like n^−(1 + aᵢ + aⱼ + a₀), far too slowly for small shapes. So the first are summed,
the next are integrated over log n by Gauss–Legendre quadrature, and the rest follow that power law.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.special import betaln

_SUMMED = 64
_FAR = 1e13


def _summation_rule() -> tuple[np.ndarray, np.ndarray]:
    """Return the values of n and their weights. The last is `_FAR`, with weight 0."""
    whole = np.arange(1.0, _SUMMED + 3)
    whole_weights = (whole <= _SUMMED).astype(float)
    # Euler and Maclaurin's correction from a sum to an integral, in central differences.
    whole_weights[-4:] += np.array([0, -1, 1, 0]) / 24 - np.array([-1, 3, -3, 1]) * 17 / 5760
    nodes, node_weights = np.polynomial.legendre.leggauss(64)
    half_range = np.log(_FAR / (_SUMMED + 0.5)) / 2
    spread = (_SUMMED + 0.5) * np.exp(half_range * (nodes + 1))
    return np.r_[whole, spread, _FAR], np.r_[whole_weights, half_range * node_weights * spread, 0]


def shared_gamma_covariances(shapes: Array) -> Array:
    """Return the covariances off the diagonal, (K, d, d), for shapes (K, d + 1) with a₀ last."""
    n, weights = (values.astype(shapes.dtype)[None, None] for values in _summation_rule())
    own, shared = shapes[:, :-1, None], shapes[:, -1:, None]
    log_factors = betaln(own + shared + 1, n) + (np.log(n) - betaln(shared, n)) / 2
    factors = own / (own + shared) * jnp.exp(log_factors)
    near = jnp.matmul(factors * weights, factors.mT, precision="highest")
    far = factors[..., -1:] * _FAR**0.5
    total = near + far * far.mT / (own + own.mT + shared)
    return (total + total.mT) / 2
