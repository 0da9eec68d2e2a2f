"""How `em_step` and `online_step` may use a family's M-step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from betajax.families.protocols.parameters import Parametrisation, interpolate
from betajax.runtime.tracing import PyTree

_SHORTEST_FRACTION = 1e-3


class ExactStep:
    """The rule for an M-step that cannot lower the likelihood, on statistics that stay valid."""

    def safeguard(
        self, family: Parametrisation, old: PyTree, new: PyTree, improves: Callable[[PyTree], Array]
    ) -> PyTree:
        """Return parameters between `old` and the M-step's `new` ones that `improves` accepts."""
        return new

    def blend(
        self,
        family: Parametrisation,
        old: PyTree,
        from_batch: Callable[[], PyTree],
        from_running: Callable[[], PyTree],
        fraction: Array,
    ) -> PyTree:
        """Return the parameters of online EM, in which the latest batch has this `fraction`.

        The two functions make an M-step on the batch's statistics and on the running ones.
        """
        return from_running()


class GradientStep(ExactStep):
    """The rule for an M-step that only points uphill, from statistics that are local gradients."""

    def safeguard(
        self, family: Parametrisation, old: PyTree, new: PyTree, improves: Callable[[PyTree], Array]
    ) -> PyTree:
        """Halve the step until the objective does not fall."""
        fraction = jax.lax.while_loop(
            lambda fraction: (fraction > 0) & ~improves(interpolate(family, old, new, fraction)),
            lambda fraction: jnp.where(fraction > _SHORTEST_FRACTION, fraction / 2, 0),
            jnp.ones((), jax.tree.leaves(old)[0].dtype),
        )
        return interpolate(family, old, new, fraction)

    def blend(
        self,
        family: Parametrisation,
        old: PyTree,
        from_batch: Callable[[], PyTree],
        from_running: Callable[[], PyTree],
        fraction: Array,
    ) -> PyTree:
        """Blend the steps, since statistics hold only at the parameters that gave them."""
        return interpolate(family, old, from_batch(), fraction)
