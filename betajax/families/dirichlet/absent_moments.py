"""The moments, margins and draws of compositions whose parts may be absent."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.core.draws import log_gamma
from betajax.families.inflated.moments import Margins, PiledMoments
from betajax.runtime.tracing import AnyArray, namespace

_NODES = 192
_MOST_ATOMS = 32
"""The Betas in a margin. So many are exact for up to five other parts that may be absent."""
_TINY = 1e-30


class AbsentMoments(PiledMoments):
    """Each part is absent with the probability of its mass, given that some part is present."""

    @property
    def absence(self) -> AnyArray:
        """The probability that each part is absent, (K, d). A constant one always is."""
        return namespace(self.masses, self.cells).where(
            self.cells.varies[None], self.masses[..., 0], 1
        )

    def pile_probabilities(self) -> AnyArray:
        """Leave out the rows in which all the parts would be absent."""
        nothing = self.absence.prod(axis=1)[:, None, None]
        return ((self.masses - nothing) / (1 - nothing)).clip(0)

    def means(self, means: Array) -> Array:
        """Return the expectation of a/A, where A is the sum of the shapes that are present."""
        _, weights, shapes = self._transform()
        return (weights[..., None] * shapes).sum(axis=1)

    def covariances(self, means: Array, covariances: Array) -> Array:
        """Use that 1/(A·(A + 1)) is the integral of exp(−t·A)·(1 − exp(−t))."""
        t, weights, shapes = self._transform()
        terms, means = -(weights * jnp.expm1(-t))[..., None] * shapes, self.means(means)
        across = jnp.einsum("kti,ktj->kij", terms, shapes, precision="highest")
        own = terms.sum(axis=1) * (self.params + 1)
        products = jnp.where(np.eye(own.shape[1], dtype=bool), own[..., None], across)
        return products - means[..., None] * means[:, None]

    def _transform(self) -> tuple[Array, Array, Array]:
        """Prepare to write 1/A as the integral of exp(−t·A), which is a product over the parts.

        Return nodes t, (K, T), their weights times the expectation of exp(−t·A), and each part's
        expected shape when the patterns of absence are weighted by it, (K, T, d).
        """
        a, p = self.params, self.absence
        least = jnp.where(p < 1, a, jnp.inf).min(axis=1, keepdims=True)
        low = np.finfo(a.dtype).eps ** 0.75 / (1 + a.sum(axis=1, keepdims=True))
        low, high = jax.lax.stop_gradient((jnp.log(low), jnp.log(40 / least)))
        step = (high - low) / _NODES
        t = jnp.exp(low + step * np.arange(_NODES, dtype=a.dtype)[None])
        present = (1 - p[:, None]) * jnp.exp(-t[..., None] * a[:, None])
        factors = jnp.maximum(p[:, None] + present, _TINY**0.5)
        weights = step * t * factors.prod(axis=-1) / (1 - p.prod(axis=1, keepdims=True))
        return t, weights, a[:, None] * present / factors

    def margins(self) -> Margins:
        """Give each part a Beta for each sum of the other shapes, and a mass at 1 for none."""
        a, p = self.params, self.absence
        others = jnp.where(np.eye(a.shape[1], dtype=bool)[None], 1, p[:, None])
        alone, weights, sums = jax.vmap(jax.vmap(_sum_of_present, (None, 0)))(a, others)
        nothing = p.prod(axis=1, keepdims=True)
        present = jnp.maximum((1 - p) / (1 - nothing), _TINY**0.5)
        masses = jnp.stack([(p - nothing) / (1 - nothing), present * alone], axis=-1)
        shapes = jnp.stack(jnp.broadcast_arrays(a[..., None], sums), axis=-1)
        values = jnp.broadcast_to(np.array([0, 1], a.dtype), masses.shape[1:])
        return Margins(present[..., None] * weights, shapes, values, masses)

    def sample(self, key: Array, labels: Array, total_count: Array | None) -> Array:
        """Draw the first part that is present, then the later ones, and then the shares."""
        p, (first_key, later_key, share_key) = self.absence, jax.random.split(key, 3)
        reached = (1 - p.cumprod(axis=1))[labels]
        uniforms = jax.random.uniform(first_key, (len(labels), 1), p.dtype)
        begun = reached > uniforms * reached[:, -1:]
        first = begun & ~jnp.pad(begun[:, :-1], ((0, 0), (1, 0)))
        present = first | begun & (jax.random.uniform(later_key, begun.shape, p.dtype) >= p[labels])
        logs = log_gamma(share_key, self.params[labels].T)
        return jax.nn.softmax(logs, axis=0, where=present.T).T


def _sum_of_present(shapes: Array, absence: Array) -> tuple[Array, Array, Array]:
    """Return the probability that no part is present, and those of some sums of shapes, (A,)."""
    n_atoms, total = min(2 ** (len(shapes) - 1) - 1, _MOST_ATOMS), shapes.sum()

    def add_part(state: tuple[Array, ...], part: tuple[Array, Array]) -> tuple[tuple, None]:
        (none, weights, sums), (a, p) = state, part
        weights = jnp.hstack([p * weights, (1 - p) * weights, (1 - p) * none])
        sums = jnp.hstack([sums, sums + a, a])
        groups = _groups(*jax.lax.stop_gradient((weights, sums)), n_atoms)
        weights, moments = (
            jax.ops.segment_sum(v, groups, n_atoms) for v in (weights, weights * sums)
        )
        in_use = weights > _TINY**0.5
        sums = jnp.where(in_use, moments / jnp.where(in_use, weights, 1), total)
        return (p * none, jnp.where(in_use, weights, 0), sums), None

    empty = jnp.zeros(n_atoms, shapes.dtype)
    return jax.lax.scan(add_part, (jnp.ones_like(total), empty, empty + total), (shapes, absence))[
        0
    ]


def _groups(weights: Array, values: Array, n_groups: int) -> Array:
    """Return a group for each value, so that merging each group loses little variance."""
    order = jnp.argsort(jnp.where(weights > 0, values, jnp.inf))
    weights, gaps = weights[order], abs(jnp.diff(jnp.log(values[order])))
    # The best groups are as dense as the cube root of the density, but a gap needs only one cut.
    cuts = jnp.where(weights[1:] > 0, jnp.cbrt((weights[1:] + weights[:-1]) * gaps**2), 0)
    for _ in range(12):
        cuts = jnp.minimum(cuts * (n_groups - 0.5) / jnp.maximum(cuts.sum(), _TINY), 1)
    groups = jnp.pad(cuts.cumsum() + 0.25, (1, 0)).astype(jnp.int32)
    return jnp.zeros_like(groups).at[order].set(groups)
