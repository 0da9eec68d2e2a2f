"""The bootstrap: refits with matched components, and the stability of each cluster."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import as_floats, check_count, check_key
from betajax.data.batch import DataFlags
from betajax.data.precision import keeps_precision
from betajax.data.weights import are_frequencies
from betajax.fitting.inputs import Inputs
from betajax.fitting.options import MAX_ITER, TOL, FitOptions
from betajax.fitting.point_masses import with_masses
from betajax.fitting.problem import Problem, encode
from betajax.fitting.result import finalise
from betajax.fitting.search.relabelling import best_matching
from betajax.fitting.solve import go_on_from_start
from betajax.inference.resampling.replicates import (
    draw_like,
    inputs_for_draws,
    resample,
    validate_like,
)
from betajax.mixture import Mixture, assemble, check_mixture
from betajax.mixture.forms import public_form
from betajax.mixture.scorer import Block, Scorer
from betajax.runtime.arrays import dot, take
from betajax.runtime.batching import replicate
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, may_hold, to_host
from betajax.special.precision import lossless_dtype

N_REFITS = 1000


class Bootstrap(NamedTuple):
    """What `bootstrap` returns.

    Attributes
    ----------
    mixtures : Mixture
        The n refits as one batch, for `jax.vmap`. Component k of each matches the original's.
    stability : (K,)
        The mean Jaccard similarity between a cluster's rows and those that a refit assigns to its
        match. It is 1 for a cluster that no refit changes, and 0 for one without rows.
    status : (n,)
        The `Status` of each refit.
    """

    mixtures: Mixture
    stability: AnyArray
    status: AnyArray


class _Source(NamedTuple):
    """Where replicates come from: a `mixture` to draw from, or else the rows themselves."""

    mixture: Mixture | None = None
    flags: DataFlags | None = None
    frequencies: AnyArray = None


@keeps_precision
def bootstrap(
    key: Array,
    mixture: Mixture,
    x: ArrayLike,
    n: int = N_REFITS,
    *,
    parametric: bool = False,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    fixed: Any = None,
    labels: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
) -> Bootstrap:
    """Refit a mixture to replicates of its data.

    Each refit starts from `mixture`, and keeps its cells, its piles and its choice of columns.

    Parameters
    ----------
    key : PRNG key
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
        The data that it was fitted to.
    n : int, default 1000
        The number of refits. Static under `jit`.
    parametric : bool, default False
        False resamples the rows. True draws rows from the mixture, with the rounding, the trials
        and the missing values of `x`. That takes no `Intervals`, labels or relative weights.
    sample_weight, weight_kind, fixed, labels, row_prior : optional
        As they were given to `fit`.
    weight_concentration_prior, shape_prior, tol, max_iter : optional
        As they were given to `fit`.

    Returns
    -------
    Bootstrap
    """
    check_key(key)
    check_mixture(mixture)
    n, k = check_count("n", n, 1), mixture.n_components
    options = FitOptions.among(locals() | {"init": mixture})
    if parametric:
        inputs = inputs_for_draws(key, mixture, x, k, options)
        source = _Source(mixture, inputs.encoding.flags)
    else:
        inputs = validate_like(mixture, x, k, options)
        # Merged rows count their repeats, whatever the kind of the weights.
        frequencies = np.bool_(inputs.merged_rows > 0)
        if sample_weight is not None:
            weights = as_floats(sample_weight, lossless_dtype(sample_weight))
            frequencies = are_frequencies(weights, weight_kind) | frequencies
        source = _Source(frequencies=frequencies if may_hold(frequencies) else None)
    inputs = with_masses(inputs, inputs.encoding.cells.piles)
    shared = jax.lax.stop_gradient((inputs, encode(inputs), source))
    mixtures, similarities, status = replicate(_refit_each, key, n, *shared)
    return jax.device_put(Bootstrap(mixtures, to_host(similarities).mean(axis=0), status))


@program
def _refit_each(key: Array, indices: Array, *shared: Any) -> tuple[Mixture, Array, Array]:
    return jax.lax.map(lambda i: _refit(jax.random.fold_in(key, i), *shared), indices)


def _refit(
    key: Array, inputs: Inputs, original: Problem, source: _Source
) -> tuple[Mixture, Array, Array]:
    """Return one refit, the Jaccard similarity of each of its clusters, and its status."""
    if source.mixture is None:
        weights = resample(key, original.blocks.weights, source.frequencies)
        problem = original._replace(blocks=original.blocks._replace(weights=weights))
    else:
        draws = draw_like(key, source.mixture, inputs.batch.x, source.flags)
        problem = encode(inputs._replace(batch=inputs.batch._replace(x=draws)))
    result = finalise(inputs, go_on_from_start(inputs, problem), np.False_, problem.offset)
    assert inputs.init is not None
    start, found = original.mixture(inputs.init.weights, inputs.init.params), result.mixture
    scorers = original.scorer(start), original.scorer(found)
    soft, hard = original.add_up(_overlaps, scorers)
    order = jnp.arange(len(soft))
    # Labels and fixed parameters have named the components already.
    if inputs.constraints.fixed is None and inputs.batch.log_priors is None:
        order = best_matching(soft)
    weights, params = take((found.weights, found.params), order)
    shared = jnp.diag(hard[:, order])
    unions = hard.sum(axis=1) + hard.sum(axis=0)[order] - shared
    matched = public_form(assemble(found.family, weights, params, found.cells))
    return matched, shared / jnp.where(unions > 0, unions, 1), result.status


def _overlaps(scorers: tuple[Scorer, Scorer], block: Block) -> Array:
    """Return the weight that each two components share, (2, K, K): by chance, and by label."""
    logs = [scorer.log_joint(block) for scorer in scorers]
    soft = [jax.nn.softmax(each, axis=0) for each in logs]
    one_hot = functools.partial(jax.nn.one_hot, dtype=block.weights.dtype, axis=0)
    hard = [one_hot(each.argmax(axis=0), len(each)) for each in logs]
    return jnp.stack([dot(old * block.weights[None], new.T) for old, new in (soft, hard)])
