"""A fitted mixture of regressions, and the distribution that it gives each row."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.cells import Cells
from betajax.data.batch import Covariates
from betajax.families.inflated import inflate
from betajax.families.protocols import Family
from betajax.families.regression import Coefficients, Regressed, predictors
from betajax.fitting.criteria import Criteria
from betajax.inference.regression.inputs import as_covariates
from betajax.mixture import Mixture, assemble
from betajax.mixture.forms import public_form
from betajax.runtime.arrays import dot
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree


class RegressionCoefficients(NamedTuple):
    """The coefficients of K components, in the columns of their designs. Unused ones are None.

    Attributes
    ----------
    mean : (K, p), or (K, d − 1, p) for a composition
        A composition has a row for the logarithm of each part's mean over that of the first.
    precision : (K, q)
        Those of the logarithm of the precision, a + b.
    mixing : (K, r)
        Those of the logarithm of each component's weight over that of the first.
    masses : (d, M, p)
        Those of the log odds of each of the `piles` in `cells`, which all components share.
    """

    mean: AnyArray = None
    precision: AnyArray = None
    mixing: AnyArray = None
    masses: AnyArray = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Regression:
    """What `regress` returns: a pytree whose `family` and `link` are static.

    Attributes
    ----------
    coefficients : RegressionCoefficients
    weights : (K,)
        The components' shares of the training rows.
    params, masses : optional
        Without a design for the mean, those of the components, as in a `Mixture`.
    cells : Cells
        How the response was recorded.
    log_likelihood : ()
        A rounded value counts with the mean density over its cell. No penalty is included.
    n_iter, status : ()
        As in `FitResult`.
    criteria : Criteria or None
    standard_errors : RegressionCoefficients or None
        These two are there if they were asked for.
    """

    family: Family = dataclasses.field(metadata={"static": True})
    link: str = dataclasses.field(metadata={"static": True})
    coefficients: RegressionCoefficients
    weights: AnyArray
    params: PyTree
    masses: AnyArray
    cells: Cells
    log_likelihood: AnyArray
    n_iter: AnyArray
    status: AnyArray
    criteria: Criteria | None = None
    standard_errors: RegressionCoefficients | None = None

    def mixtures(
        self,
        X: ArrayLike | None,
        *,
        precision: ArrayLike | None = None,
        mixing: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        precision_offset: ArrayLike | None = None,
    ) -> Mixture:
        """Return the distribution of each row's response, as a batch of N mixtures.

        Ask them anything under `jax.vmap`: ``jax.vmap(betajax.mean)(result.mixtures(X))``.

        Parameters
        ----------
        X, precision, mixing, offset, precision_offset
            As for `regress`, with the same columns.

        Returns
        -------
        Mixture
        """
        given = Covariates(X, precision, mixing, offset, precision_offset)
        covariates = as_covariates(given, None, jax.dtypes.canonicalize_dtype(self.weights.dtype))
        for name, own, design in zip(
            ("X", "precision", "mixing"), self.coefficients, covariates, strict=False
        ):
            expected, found = (0 if each is None else each.shape[-1] for each in (own, design))
            if expected != found:
                raise ValueError(f"{name} had {expected} column(s) in the fit; got {found}.")
        return _row_mixtures(self, covariates)


@program
def _row_mixtures(result: Regression, covariates: Covariates) -> Mixture:
    return row_mixtures(result, covariates)


def row_mixtures(result: Regression, covariates: Covariates) -> Mixture:
    """Return `Regression.mixtures` for checked covariates."""
    (mean, precision, mixing, masses), cells, k = (
        result.coefficients,
        result.cells,
        len(result.weights),
    )
    columns = jax.tree.map(jnp.transpose, covariates)
    weights = jnp.tile(result.weights, (len(jax.tree.leaves(covariates)[0]), 1))
    if mixing is not None:
        weights = jax.nn.softmax(dot(covariates.mixing, mixing.T))
    if mean is None:
        return jax.vmap(
            lambda own: assemble(result.family, own, result.params, cells, result.masses)
        )(weights)

    response: Any = result.family if masses is None else inflate(result.family)
    masses = None if masses is None else jnp.tile(jax.lax.collapse(masses, 0, 2), (k, 1, 1))
    params = Coefficients(mean.reshape(k, -1, mean.shape[-1]), precision, masses)
    by_row: Array = Regressed(response, result.link, mean.ndim == 2).row_params(
        predictors(params, columns), cells
    )
    return jax.vmap(lambda own, params: public_form(assemble(response, own, params, cells)))(
        weights, by_row
    )
