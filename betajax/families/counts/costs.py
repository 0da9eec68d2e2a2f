"""What the shapes of the count families cost in the criteria."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.core.costs import Curvature, GroupCosts, log_determinant
from betajax.families.core.shapes import Information
from betajax.families.counts.encoders import Table, Terms
from betajax.runtime.arrays import dot


class CountCosts(GroupCosts):
    """Costs from the observed information, since the expected one has no closed form."""

    def curvature(self, features: Table, responsibilities: Array) -> Curvature:
        """Count the rows, and take the second derivatives in each a and in each A, apart."""
        shapes = self.family.layout.groups(self.params)
        terms = Terms(shapes, shapes.sum(axis=-1), jnp.zeros_like(shapes[..., 0]))
        gradient = jax.grad(
            lambda terms: (responsibilities * self.family.log_densities(terms, features)).sum()
        )
        observed, dispersed = (
            dot(responsibilities, (features.totals > least).T.astype(responsibilities.dtype))
            for least in (0, 1)
        )
        second = jax.jvp(gradient, (terms,), (jax.tree.map(jnp.ones_like, terms),))[1]
        return Curvature(observed, dispersed, second)

    def parts_charged(self, curvature: Curvature) -> Array:
        """Leave out classes that were never counted, and a class that takes all the counts."""
        counted = (curvature.terms.parts != 0).any(axis=0)
        return counted & (counted.sum(axis=-1, keepdims=True) > 1)

    def information(self, shapes: Array, curvature: Curvature, ridge: Array) -> Information:
        """Return the observed information."""
        info = np.finfo(shapes.dtype)
        diagonal = jnp.maximum(-curvature.terms.parts, 0) + ridge
        variances = jnp.where(shapes > 0, 1 / diagonal, 0)
        total = jnp.minimum(
            1 / jnp.maximum(curvature.terms.groups, info.tiny), variances.sum(-1) / info.eps
        )
        # Away from a maximum the information need not be positive; the ridge's share of it is.
        least = (variances**2 * ridge).sum(axis=-1) / 2
        return Information(variances, total, jnp.maximum(total - variances.sum(axis=-1), least))

    def statement_cost(self, shapes: Array, curvature: Curvature, log_lattice: Array) -> Array:
        """Return ½·log |I + F/λ| with λ^P = h²·12^P.

        An unseen class makes |F| zero. With the "1 +" outside the determinant, the whole group
        would then be stated for free. With fewer counts than classes even this is too little for
        maximum-likelihood shapes, so each pays at least what any family's parameter does.
        """
        n_parts = jnp.maximum((shapes > 0).sum(axis=-1, dtype=shapes.dtype), 1)
        ridge = jnp.exp(log_lattice / n_parts)[..., None] * jnp.ones_like(shapes)
        log_ratio = log_determinant(self.information(shapes, curvature, ridge)) - log_lattice
        return jnp.maximum(log_ratio, n_parts * jnp.log1p(curvature.observed / 12)) / 2
