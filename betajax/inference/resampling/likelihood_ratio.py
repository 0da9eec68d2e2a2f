"""The bootstrap likelihood-ratio test of K components against K + 1."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.cells import Cells
from betajax.data.arguments import check_count
from betajax.data.batch import DataFlags
from betajax.data.precision import keeps_precision
from betajax.families import Beta
from betajax.families.protocols import Family
from betajax.fitting.fit import fit_with
from betajax.fitting.inputs import Inputs
from betajax.fitting.options import MAX_ITER, N_INIT, TOL, FitOptions
from betajax.fitting.point_masses import with_masses
from betajax.fitting.problem import encode
from betajax.fitting.solve import reach_maximum
from betajax.inference.resampling.replicates import draw_like, inputs_for_draws
from betajax.mixture import Mixture
from betajax.runtime.batching import replicate
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray

N_REPLICATES = 199


class LikelihoodRatioTest(NamedTuple):
    """What `likelihood_ratio_test` returns.

    Attributes
    ----------
    statistic : ()
        Twice the log-likelihood that one more component gains, or 0 if that fit is degenerate.
    p_value : ()
        The statistic's rank among the replicates, from the top, over n + 1. Ties fall at random.
    replicates : (n,)
        The statistics of the data sets that were drawn from K components.
    """

    statistic: AnyArray
    p_value: AnyArray
    replicates: AnyArray


def likelihood_ratio_test(
    key: Array,
    x: ArrayLike,
    n_components: int,
    family: Family = Beta(),  # noqa: B008
    n: int = N_REPLICATES,
    *,
    sample_weight: ArrayLike | None = None,
    n_init: int = N_INIT,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    bounds: Any = None,
    resolution: ArrayLike | None = None,
    cells: Cells | None = None,
    point_masses: bool = True,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
) -> LikelihoodRatioTest:
    """Test K components against K + 1, by the parametric bootstrap.

    The data and every replicate go through one search, for both numbers of components. Both models
    have the point masses of the fit with K.

    Parameters
    ----------
    key : PRNG key
    x : array_like, shape (N, d) or (N,)
    n_components : int
        K, under the null hypothesis. Static under `jit`, as is `n`.
    family : Family, default Beta()
    n : int, default 199
        The number of replicates. The least p-value is 1/(n + 1).
    sample_weight : array_like, shape (N,), optional
        How often each row was seen.
    n_init, tol, max_iter, bounds, resolution, cells, point_masses : optional
        As for `fit`.
    weight_concentration_prior, shape_prior : optional
        As for `fit`.

    Returns
    -------
    LikelihoodRatioTest
    """
    options, n = FitOptions.among(locals()), check_count("n", n, 1)
    return against_one_more(key, fit_with(key, x, n_components, options).mixture, x, n, options)


@keeps_precision
def against_one_more(
    key: Array, mixture: Mixture, x: Any, n: int, options: FitOptions
) -> LikelihoodRatioTest:
    """Test a `mixture` that was fitted to `x` with these `options`."""
    if mixture.cells.freedom is not None or options.fixed is not None:
        raise ValueError(
            "The test compares free fits to all the columns, so it cannot follow a fit with fixed "
            "components or with select_columns."
        )
    inputs = inputs_for_draws(key, mixture, x, mixture.n_components + 1, options)
    shared = with_masses(inputs, inputs.encoding.cells.piles), mixture, inputs.encoding.flags
    n = check_count("n", n, 1)
    return _rank(key, replicate(_statistics, key, n + 1, *jax.lax.stop_gradient(shared)))


@program
def _statistics(
    key: Array, indices: Array, inputs: Inputs, null: Mixture, flags: DataFlags
) -> Array:
    """Return the statistic of each replicate, of which number 0 is the data."""
    slots = null.n_components + 1

    def statistic(index: Array) -> Array:
        draw_key, search_key = jax.random.split(jax.random.fold_in(key, index))
        rows = jnp.where(
            index == 0, inputs.batch.x, draw_like(draw_key, null, inputs.batch.x, flags)
        )
        own = inputs._replace(batch=inputs.batch._replace(x=rows))
        problem = encode(own)

        def reach(active: Array) -> tuple[Array, Array]:
            sized: Any = {"constraints": inputs.constraints._replace(active=active)}
            state = reach_maximum(
                search_key, own._replace(**sized), problem._replace(**sized), None
            )
            return state[0].iterate.statistics.log_likelihood, state[0].unsound.any()

        reached, unsound = jax.lax.map(reach, np.arange(slots) < np.c_[[slots - 1, slots]])
        return jnp.where(unsound[1], 0, 2 * jnp.maximum(reached[1] - reached[0], 0))

    valid = np.True_ if inputs.batch.valid is None else inputs.batch.valid.all()
    return jnp.where(valid, jax.lax.map(statistic, indices), jnp.nan)


@program
def _rank(key: Array, statistics: Array) -> LikelihoodRatioTest:
    observed, replicates = statistics[0], statistics[1:]
    # Fits that gain nothing are tied, and would heap the p-values at 1.
    ahead = jax.random.randint(key, (), 0, 1 + (replicates == observed).sum())
    rank = (1 + (replicates > observed).sum() + ahead).astype(observed.dtype)
    p_value = jnp.where(jnp.isnan(observed), jnp.nan, rank / len(statistics))
    return LikelihoodRatioTest(observed, p_value, replicates)
