"""Online EM, for data that passes by once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.cells import Traits
from betajax.em import Statistics, expect_rows, maximise, part_way
from betajax.families.base import Prior
from betajax.mixture import Mixture, assemble, take_in
from betajax.options import as_prior
from betajax.simplex import normalise
from betajax.tracing import choose, is_traced
from betajax.validation import Checked


def online_step(
    mixture: Mixture,
    running: Statistics | None,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    decay: float = 0.6,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
) -> tuple[Mixture, Statistics]:
    """Blend a batch into the running statistics, and take an M-step on them.

    The batch gets the share (its weight / all weight so far)^`decay`. Under a trace, an invalid
    batch is skipped. A column that was left out as constant stays out; an eager call refuses a
    batch in which it varies.

    Parameters
    ----------
    mixture : Mixture
        At first, usually a fit to an earlier batch.
    running : Statistics or None
        What the previous step returned. At first, the fit's `statistics`, or None.
    x : array_like, shape (N, d) or (N,)
    sample_weight : array_like, shape (N,), optional
    decay : float in (0.5, 1], default 0.6
        1 weighs all rows alike. Less forgets the statistics of early, poor parameters sooner.
    weight_concentration_prior, shape_prior : optional
        As for `fit`.

    Returns
    -------
    mixture : Mixture
    running : Statistics
    """
    mixture, data, traits = take_in(mixture, x, sample_weight, ties=True, pad=True)
    if not is_traced(data, mixture) and not mixture.cells.varies.all():
        now = mixture.family.find_cells(data.x, data.weights, mixture.cells, mixture.cells.step)
        if len(woken := np.flatnonzero(now.varies & ~mixture.cells.varies)):
            raise ValueError(
                f"Column {woken[0]} was constant when the mixture was fitted, so it was left out, "
                "but it varies in this batch. Fit again, on rows that show it varying."
            )
    prior = as_prior(weight_concentration_prior, shape_prior, data.x.dtype)
    return _online_step(mixture, running, data, traits, prior, decay)


@jax.jit
def _online_step(
    mixture: Mixture,
    running: Statistics | None,
    data: Checked,
    traits: Traits,
    prior: Prior,
    decay: Array,
) -> tuple[Mixture, Statistics]:
    batch = expect_rows(mixture, data, traits)
    running = jax.tree.map(jnp.zeros_like, batch) if running is None else running
    old, new = running.counts.sum().astype(data.x.dtype), batch.counts.sum()
    share = (new / (old + new)) ** decay
    # Both are rescaled to all the weight so far, against which the priors count.
    old_scale = jnp.where(old > 0, (1 - share) * (old + new) / old, 0)
    blended = jax.tree.map(
        lambda a, b: old_scale * a + share * (old + new) / new * b, running, batch
    )
    if mixture.family.exact_m_step:
        updated = maximise(mixture, blended, prior)
    else:
        # Such statistics hold only at the parameters that gave them, so the steps are blended.
        sums = jax.tree.map(lambda leaf: (old + new) / new * leaf, batch)
        target = assemble(
            mixture.family,
            normalise(blended.counts),
            maximise(mixture, sums, prior).params,
            mixture.cells,
        )
        updated = part_way(mixture, target, share)
    return choose(new > 0, (updated, blended), (mixture, running))
