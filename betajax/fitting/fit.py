"""`fit`, the public entry to EM."""

from typing import Any

from jax import Array
from numpy.typing import ArrayLike

from betajax.cells import Cells
from betajax.data.arguments import check_count, check_key
from betajax.data.chunks import Chunks, as_chunks
from betajax.data.precision import in_double_if, needs_double
from betajax.data.validation import as_rows
from betajax.families import Beta
from betajax.families.protocols import Family
from betajax.fitting.inputs import chooses_columns, read_training_rows, validate
from betajax.fitting.options import MAX_ITER, N_INIT, TOL, Callback, FitOptions
from betajax.fitting.result import FitResult
from betajax.fitting.solve import solve_inputs
from betajax.fitting.streaming import fit_chunks
from betajax.mixture import Mixture
from betajax.mixture.forms import reading


def fit(
    key: Array,
    x: ArrayLike | Chunks,
    n_components: int,
    *,
    family: Family | None = None,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    init: Mixture | None = None,
    fixed: Any = None,
    labels: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    n_init: int = N_INIT,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    accelerate: bool = True,
    bounds: Any = None,
    resolution: ArrayLike | None = None,
    cells: Cells | None = None,
    point_masses: bool = True,
    select_columns: bool | str = False,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
    devices: Any = None,
    callback: Callback | None = None,
) -> FitResult:
    """Fit a mixture by maximum likelihood.

    Starts are tried on a summary of the data and improved by split-and-merge moves; the best is
    then finished on all of it. Exact zeros and ones, rounding and missing values need no
    option. It works under `jit` and `vmap`, and is differentiable in `x`, `sample_weight` and the
    priors.

    Parameters
    ----------
    key : PRNG key
    x : array_like, shape (N, d) or (N,), or Intervals or Chunks
        The data. Its dtype, at least float32, is that of the computation. An array that is sharded
        by rows is fitted where it lies. `Chunks` and large memory maps are read piece by piece.
    n_components : int
        The number of components, K. Static under `jit`.
    family : Family, optional
        By default that of `init`, or else ``Beta()``.
    sample_weight : array_like, shape (N,), optional
        A row of weight zero has no effect, whatever it holds.
    weight_kind : {"auto", "frequency", "relative"}, default "auto"
        Frequencies count repeated rows. Relative weights count as Kish's effective sample size,
        whatever their scale. "auto" takes the weights for frequencies if all are whole numbers.
    init : Mixture, optional
        A mixture to go on from, whose order of components is kept. If it is not finite, leads to a
        degenerate fit, or contradicts the labels, the fit starts afresh.
    fixed : array_like of bool, shape (K,), optional
        The components of `init` whose parameters stay as they are. Their weights are still fitted.
    labels : array_like of int, shape (N,), optional
        The component of each row where it is known, and −1 elsewhere.
    row_prior : array_like, shape (N, K), optional
        Factors ≥ 0 on the mixing weights, row by row. `labels` is the case of zeros and ones.
    n_init : int, default 2
        The number of starts that the search begins with. It adds more by itself while the best
        maximum is in doubt.
    tol : float, default 1e-3
        Stop when the estimated remaining gain in log-likelihood is below this many nats.
    max_iter : int, default 1000
        The most passes over the data in one run.
    accelerate : bool, default True
        False gives textbook EM.
    bounds : array_like, shape (2,) or (d, 2), or "data", optional
        The range of the data. By default that of `init`, or else [0, 1]. "data" estimates it for
        each column, and a later value outside it then gets a low score.
    resolution : float or array_like, shape (d,), optional
        The step to which values were rounded, in their own units; 0 for exact values. By default
        it is found from the ties.
    cells : Cells, optional
        The result of `find_cells`, to use instead of `bounds`, `resolution` and a look at `x`.
    point_masses : bool, default True
        Give a value that occurs far more often than any Beta explains a probability of its own, if
        that shortens the message length. One column with K above 1 gets none, unless `init` has
        them. Traced data gets them only on the piles of `cells`. With `fixed`, or under
        a trace, a fit from `init` has the masses that `init` has.
    select_columns : bool or "auto", default False
        Let the columns that do not tell components apart share one distribution, and choose them
        by the message length. "auto" does so if columns outnumber rows. It needs independent
        `Beta`, `Binomial` or `Categorical` columns in memory. A traced fit cannot choose, but keeps
        the choice that `init` or `cells` hold. The key and `n_init` then play no part.
    weight_concentration_prior : float ≥ 1, optional
        The concentration of a symmetric Dirichlet prior on the weights.
    shape_prior : (float, float), optional
        The shape and the rate of a Gamma prior on every shape a. The mode is taken over log a, so
        a weak prior such as (0.1, 0.1) has one.
    clean : bool, default False
        Promise that `x` has no edge values, no missing values and no ties, which makes a traced
        call cheaper. Eager calls find that out for themselves.
    devices : sequence of Device, optional
        Split the rows of concrete, dense data over these devices.
    callback : callable, optional
        An eager fit calls it several times a second, with the passes made since the last call and
        the current log-likelihood.

    Returns
    -------
    FitResult
        Without `init`, `labels` or `row_prior`, the components are ordered by their means.

    Raises
    ------
    ValueError
        If `x` is misshapen, or concrete and invalid. Invalid traced data gives
        `Status.INVALID_INPUT`.

    Examples
    --------
    >>> import jax, betajax as bj
    >>> result = bj.fit(jax.random.key(0), [0.1, 0.12, 0.15, 0.8, 0.85, 0.9], 2)
    >>> bool(result.status == bj.Status.CONVERGED)
    True
    """
    return fit_with(key, x, n_components, FitOptions.among(locals()))


def fit_with(key: Array, x: Any, n_components: int, options: FitOptions) -> FitResult:
    """Do what `fit` does, given its options as one value."""
    check_key(key)
    n_components = check_count("n_components", n_components, 1)
    if isinstance(x, Chunks) and options.select_columns not in ("auto", False):
        raise ValueError("select_columns=True needs the data in memory, not in Chunks.")
    chunks = as_chunks(x, options.sample_weight)
    if chunks and (chunks is x or not chooses_columns(x, options)):
        options = options.replace(select_columns=False)
        return in_double_if(
            chunks.needs_double(options.data_bounds),
            lambda: fit_chunks(key, chunks, n_components, options),
        )
    return in_double_if(
        needs_double(x, options.data_bounds, key, vars(options)),
        lambda: solve_inputs(key, validate(x, n_components, options, key), options.callback),
    )


def find_cells(
    x: ArrayLike,
    *,
    family: Family = Beta(),  # noqa: B008
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    bounds: Any = None,
    resolution: ArrayLike | None = None,
) -> Cells:
    """Return the steps, edge cells, constant columns and piles that `fit` would find in `x`.

    Give them to a hand-built `Mixture` before running `em_step` on rounded data, or to several fits
    whose densities must be comparable. On a coarse scale, where a cluster can look like a pile, the
    result has only those piles beside which one Beta describes the column.

    Parameters
    ----------
    x, family, sample_weight, weight_kind, bounds, resolution
        As for `fit`.

    Returns
    -------
    Cells
    """
    options = FitOptions.among(locals())
    family = reading(x, options.fitted_family)
    return in_double_if(
        needs_double(x, bounds, sample_weight, resolution),
        lambda: read_training_rows(family, as_rows(family.encoder, x), options)[2],
    )
