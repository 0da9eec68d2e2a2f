"""The check of a regression's designs, and the orthonormal bases in which it is fitted."""

from typing import Any, NamedTuple

import jax
import numpy as np

from betajax.data.arguments import as_floats
from betajax.data.batch import Covariates
from betajax.runtime.arrays import where_leading
from betajax.runtime.tracing import AnyArray, is_traced, namespace

_ARGUMENTS = Covariates("X", "precision", "mixing", "offset", "precision_offset")
_MASS_SLOPES, _MASS_LEVEL = 2.5, 10.0
"""The prior standard deviations of a mass's logit: along any covariate, and on average."""


class CollinearError(ValueError):
    """A design in which some `columns` are a combination of each other."""

    def __init__(self, design: str, columns: list[Any]) -> None:
        super().__init__(design, columns)
        self.design, self.columns = design, columns

    def __str__(self) -> str:
        if len(self.columns) == 1:
            return f"Column {self.columns[0]!r} of the {self.design} design is always 0. Drop it."
        return (
            f"The columns {self.columns} of the {self.design} design are collinear, so their "
            "coefficients cannot be told apart. Drop one of them."
        )


class Penalties(NamedTuple):
    """The precision matrices of normal priors on the coefficients of orthonormal designs."""

    mean: AnyArray
    precision: AnyArray
    masses: AnyArray
    centre: AnyArray  # That of the prior on the precision's coefficients. The others have 0.


def is_concrete(*values: Any) -> bool:
    """Tell whether a fit can look at these values, and so choose between models."""
    return not is_traced(values)


def as_covariates(
    given: Covariates, n_rows: int | None, dtype: Any, counted: AnyArray = None
) -> Covariates:
    """Return each design and offset as a matrix, with zeros in the rows that are not `counted`."""
    first = next((values for values in given if values is not None), None)
    if first is None:
        raise ValueError("A regression needs X, or a design for mixing. Without either, use fit.")
    n_rows = len(first) if n_rows is None else n_rows
    if given.mean is None and any(each is not None for each in (given.precision, *given[3:])):
        raise ValueError("precision and the offsets need a design X for the mean.")
    if given.mean is not None and given.precision is None:
        given = given._replace(precision=np.ones(n_rows, dtype))
    named = zip(_ARGUMENTS, given, strict=True)
    return Covariates(*(as_design(*each, n_rows, dtype, counted) for each in named))


def as_design(
    name: str, values: Any, n_rows: int, dtype: Any, counted: AnyArray = None
) -> AnyArray:
    """Return one design or offset as a finite matrix, or None if there is none."""
    if values is None:
        return None
    matrix = as_floats(values, dtype)
    if matrix.ndim not in (1, 2) or len(matrix) != n_rows or not matrix.size:
        raise ValueError(f"{name} must have shape ({n_rows}, columns); got {matrix.shape}.")
    matrix = matrix.reshape(n_rows, -1)
    matrix = matrix if counted is None else where_leading(counted, matrix, 0)
    if not is_traced(matrix) and not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"Row {row}, column {column} of {name} holds {matrix[row, column]}, but covariates "
            "must be finite. Drop the row, or fill the value in."
        )
    return matrix


def orthonormal_basis(name: str, design: AnyArray, shares: AnyArray) -> AnyArray:
    """Return B, (p, p), such that ``design @ B`` has a mean square of 1 in every direction.

    The rows count by their `shares`, which sum to 1. A collinear design raises `CollinearError`,
    or under a trace gives NaN.
    """
    if traced := is_traced(design, shares):
        design, shares = jax.lax.stop_gradient((design, shares))
    xp, eps = namespace(design, shares), np.finfo(design.dtype).eps
    weighted = design * shares[:, None] ** 0.5
    sizes = xp.sqrt(xp.einsum("np,np->p", weighted, weighted))
    basis = scales = xp.diag(1 / xp.where(sizes > 0, sizes, 1))
    # A Gram matrix has half the digits of its design, and a second round wins them back.
    for _ in range(2):
        turned = xp.matmul(weighted, basis, **{"precision": "highest"} if traced else {})
        variances, axes = xp.linalg.eigh(turned.T @ turned)
        basis = basis @ (axes / xp.sqrt(variances.clip(64 * eps))[None])
        if not traced and variances[0] > eps**0.5:
            break
    # How far the least direction lies from the others, relative to the sizes of the columns.
    lengths = xp.linalg.norm(basis / xp.diag(scales)[:, None], axis=0)
    collinear = lengths.max() > 0.1 * eps**-0.7
    if traced:
        return xp.where(collinear, np.nan, basis)
    if collinear:
        direction = abs(basis[:, lengths.argmax()] / np.diag(scales))
        raise CollinearError(name, np.flatnonzero(direction > 1e-3 * direction.max()).tolist())
    return basis


def find_penalties(
    covariates: Covariates,
    bases: Covariates,
    shares: AnyArray,
    ridge: AnyArray,
    prior: AnyArray | None,
) -> Penalties:
    """Return the penalties for the `covariates` as they were given."""
    xp, design, basis = (
        namespace(covariates, bases, shares, ridge, prior),
        covariates.mean,
        bases.mean,
    )
    centres = shares @ design
    variances = shares @ (design - centres[None]) ** 2 if is_traced(ridge) or ridge else 0 * centres
    level = xp.outer(*[centres @ basis] * 2)
    masses = (
        xp.eye(len(level), dtype=level.dtype) - level
    ) / _MASS_SLOPES**2 + level / _MASS_LEVEL**2
    ones = shares @ covariates.precision @ bases.precision
    centre, strength = (0, 0) if prior is None else (prior[0], prior[1] ** -2)
    identity = xp.eye(len(ones), dtype=ones.dtype)
    return Penalties(
        ridge * (basis.T * variances[None]) @ basis, strength * identity, masses, centre * ones
    )
