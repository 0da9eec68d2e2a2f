"""Spare components of weight zero, which let nearby numbers of components share a program."""

import jax
import numpy as np

from betajax.data.batch import Batch
from betajax.families.protocols import Family
from betajax.mixture import Mixture, assemble
from betajax.runtime.arrays import take
from betajax.runtime.tracing import namespace, to_host

_LITTLE_WORK = 2**17
"""Up to so many values × components, a pass takes far less time than a call."""


def takes_spare_slots(family: Family) -> bool:
    """Tell whether the family is built in. A user's own need not cope with an empty component."""
    return type(family).__module__.startswith("betajax.")


def tight_slots(n_components: int) -> int:
    """Round up to 1, 2, …, 6, 8, 10, 12, 14, 16, 20, …, which wastes under a fifth of the work."""
    grain = 1 if n_components <= 6 else max(2 ** (n_components - 1).bit_length() // 8, 2)
    return -(-n_components // grain) * grain


def loose_slots(n_components: int) -> int:
    """Round up to 8, 16, 32, …."""
    return max(8, 2 ** (n_components - 1).bit_length())


def with_spare_slots(mixture: Mixture, batch: Batch) -> Mixture:
    """Fill up the `loose_slots` of a mixture on the host, if scoring `batch` stays quick."""
    if batch.log_priors is not None or not takes_spare_slots(mixture.family):
        return mixture
    k, slots = mixture.n_components, loose_slots(mixture.n_components)
    work = mixture.family.hints.cost * slots * sum(leaf.size for leaf in jax.tree.leaves(batch.x))
    # Standard errors need a matrix with a row and a column for each parameter.
    work = max(work, (slots * sum(leaf.size for leaf in jax.tree.leaves(mixture.params)) // k) ** 2)
    if work > _LITTLE_WORK or namespace(mixture, batch) is not np:
        return mixture
    return in_slots(mixture, slots)


def in_slots(mixture: Mixture, slots: int) -> Mixture:
    """Add copies of the last component, with weight zero, to a mixture on the host."""
    k, weights = mixture.n_components, np.zeros(slots, mixture.weights.dtype)
    weights[:k] = mixture.weights
    params, masses = take((mixture.params, mixture.masses), np.minimum(np.arange(slots), k - 1))
    return assemble(mixture.family, weights, params, mixture.cells, masses)


def first_components[T](tree: T, n_components: int) -> T:
    """Drop the spare slots from the first axis of each leaf, without compiling anything."""
    return jax.device_put(take(to_host(tree), slice(n_components)))
