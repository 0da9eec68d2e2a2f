"""Online EM, for data that passes by once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.cells import Traits
from betajax.double_precision import keeps_precision
from betajax.em import Statistics, expect_rows, maximise, mixing_weights, part_way
from betajax.families.base import Prior
from betajax.mixture import Mixture, assemble, take_in
from betajax.options import as_decay, as_fixed, as_prior
from betajax.tracing import choose, is_traced
from betajax.validation import Checked
from betajax.weighting import weigh


@keeps_precision
def online_step(
    mixture: Mixture,
    running: Statistics | None,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    fixed: Any = None,
    decay: float = 0.6,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
) -> tuple[Mixture, Statistics]:
    """Blend a batch into the running statistics, and take an M-step on them.

    The batch gets the share (its weight / all weight so far)^`decay`. Under a trace, an invalid
    batch or `decay` changes nothing. A column that was left out as constant stays out; an eager
    call refuses a batch in which it varies.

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
    weight_kind, fixed, weight_concentration_prior, shape_prior : optional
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
                f"Column {woken[0]} was constant or nearly empty when the mixture was fitted, so "
                "it was left out, but it varies in this batch. Fit again, on rows that show that."
            )
    prior = as_prior(weight_concentration_prior, shape_prior, data.x.dtype)
    # The running statistics keep the caller's scale, in which one batch can outweigh another.
    unit = weigh(data.weights, data.x, weight_kind, need_some=False).unit
    exponent, fixed = as_decay(decay, data.x.dtype), as_fixed(fixed, mixture.n_components)
    return _online_step(mixture, running, data, traits, prior, fixed, exponent, unit)


@jax.jit
def _online_step(
    mixture: Mixture,
    running: Statistics | None,
    data: Checked,
    traits: Traits,
    prior: Prior,
    fixed: Array | None,
    decay: Array,
    unit: Array,
) -> tuple[Mixture, Statistics]:
    batch = expect_rows(mixture, data, traits)
    running = jax.tree.map(jnp.zeros_like, batch) if running is None else running
    running = jax.tree.map(lambda leaf: leaf.astype(unit.dtype), running)
    old, new = running.counts.sum(), batch.counts.sum()
    share = (new / (old + new)) ** decay
    # Both are rescaled to all the weight so far, against which the priors count.
    batch = batch.scaled((old + new) / new)
    old_scale = jnp.where(old > 0, (1 - share) * (old + new) / old, 0)
    blended = running.scaled(old_scale) + batch.scaled(share)
    if mixture.family.exact_m_step:
        updated = maximise(mixture, blended.scaled(1 / unit), prior, fixed)
    else:
        # Such statistics hold only at the parameters that gave them, so the steps are blended.
        target = assemble(
            mixture.family,
            mixing_weights(mixture, blended.counts / unit, prior),
            maximise(mixture, batch.scaled(1 / unit), prior, fixed).params,
            mixture.cells,
        )
        updated = part_way(mixture, target, share)
    valid = (new > 0) & (decay > 0.5) & (decay <= 1)
    return choose(valid, (updated, blended), (mixture, running))
