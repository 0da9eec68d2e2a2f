"""The `Mixture` pytree, and what it says about rows of data."""

import dataclasses
import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from betajax.blocks import draw_rows, map_rows
from betajax.cells import Cells, Encoding, Traits, plain_cells
from betajax.double_precision import keeps_precision
from betajax.families.base import Family
from betajax.options import as_log_priors, as_total_count, check_count, check_key
from betajax.programs import make_room
from betajax.simplex import normalise
from betajax.tracing import AnyArray, PyTree, is_traced, jit_unless_on_host, to_host, where_leading
from betajax.validation import Checked, as_rows, as_weights, check_rows
from betajax.weighting import weigh

_LEAVES = ("weights", "params", "cells")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Mixture:
    """A finite mixture: an immutable pytree whose family is static.

    Parameters
    ----------
    family : Family
        The kind of component, such as ``Beta()``.
    weights : array_like, shape (K,)
        The mixing weights. They are used in proportion to their sum.
    params : array_like
        The components' parameters, K on the first axis. Each family states the shape.
    cells : Cells, optional
        How the columns were recorded. `fit` fills it in; by default values are exact.
    bounds : array_like, shape (2,) or (d, 2), optional
        The range of the data, if it is not [0, 1].

    Examples
    --------
    >>> import betajax as bj
    >>> mixture = bj.Mixture(bj.Beta(), [0.3, 0.7], [[[2, 8]], [[9, 3]]])
    >>> bj.responsibilities(mixture, [0.1, 0.8]).argmax(axis=1).tolist()
    [0, 1]
    """

    family: Family
    weights: AnyArray
    params: PyTree
    cells: Cells

    def __init__(
        self,
        family: Family,
        weights: Any,
        params: Any,
        cells: Cells | None = None,
        *,
        bounds: Any = None,
    ) -> None:
        if not isinstance(family, Family):
            raise TypeError(f"family must be an instance such as betajax.Beta(); got {family!r}.")
        weights = _as_leaf(weights)
        params = jax.tree.map(_as_leaf, params, is_leaf=lambda node: type(node) in (list, tuple))
        first = jax.tree.leaves(params)[0]
        batch = weights.shape[:-1]
        n_columns = family.n_columns(to_host(params), len(batch))
        if weights.ndim == 0 or first.shape[: weights.ndim] != weights.shape:
            raise ValueError(
                f"weights has shape {weights.shape} and params {first.shape}; "
                "give one weight a component."
            )
        if not is_traced(weights) and (np.asarray(weights) < 0).any():
            raise ValueError(f"weights must not be negative; got {weights}.")
        if not is_traced(weights) and not np.asarray(weights).any(axis=-1).all():
            raise ValueError("In this mixture no weight is positive.")
        if cells is None:
            cells = plain_cells((*batch, n_columns), first.dtype, bounds)
        elif bounds is not None:
            raise ValueError("Give either cells or bounds: the cells already hold their bounds.")
        self.__dict__.update(family=family.snapshot(), weights=weights, params=params, cells=cells)

    @property
    def n_components(self) -> int:
        """The number of components, K."""
        return self.weights.shape[-1]

    @property
    def n_columns(self) -> int:
        """The number of columns of the data, d."""
        return self.cells.step.shape[-1]

    def replace(self, **changes: Any) -> "Mixture":
        """Return a copy with other `weights`, `params` or `cells`."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        if not isinstance(self.weights, np.ndarray | Array):
            return f"Mixture({self.family}, {self.weights}, {self.params})"
        with np.printoptions(precision=4, suppress=True, threshold=24, edgeitems=2):
            weights, params = (" ".join(str(v).split()) for v in (self.weights, self.params))
        return f"Mixture({self.family}, weights={weights}, params={params})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], Family]:
        """Give JAX the leaves."""
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in _LEAVES], self.family

    @classmethod
    def tree_unflatten(cls, family: Family, children: tuple[PyTree, ...]) -> "Mixture":
        """Rebuild without checks, because JAX also passes gradients and placeholders."""
        mixture = object.__new__(cls)
        mixture.__dict__.update(zip(_LEAVES, children, strict=True), family=family)
        return mixture


def assemble(family: Family, weights: AnyArray, params: PyTree, cells: Cells) -> Mixture:
    """Build a `Mixture` from parts that are known to fit together."""
    return Mixture.tree_unflatten(family, (weights, params, cells))


def _as_leaf(values: Any) -> AnyArray:
    keep = isinstance(values, Array) or is_traced(values)
    array = jnp.asarray(values) if keep else np.array(values)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def check_mixture(mixture: Any) -> None:
    """Raise unless this is one `Mixture`."""
    if not isinstance(mixture, Mixture):
        raise TypeError(f"Expected a Mixture, such as a fit's .mixture; got {type(mixture)}.")
    if mixture.weights.ndim != 1:
        raise ValueError(
            f"This is a batch of mixtures, with weights of shape {mixture.weights.shape}. "
            "Map over it with jax.vmap."
        )


@jit_unless_on_host
def _cast(tree: PyTree, like: AnyArray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(like.dtype, copy=False), tree)


def cast(mixture: Mixture, dtype: DTypeLike) -> Mixture:
    """Return the mixture in `dtype`, with whatever is concrete on the host."""
    if all(type(leaf) is np.ndarray and leaf.dtype == dtype for leaf in jax.tree.leaves(mixture)):
        return mixture
    like = np.zeros((), dtype)
    parts = (_cast(to_host(getattr(mixture, name)), like) for name in _LEAVES)
    return assemble(mixture.family, *parts)


def take_in(
    mixture: Mixture,
    x: Any,
    sample_weight: Any = None,
    *,
    weight_kind: str | None = None,
    labels: Any = None,
    row_prior: Any = None,
    clean: bool = False,
    ties: bool = False,
    pad: bool = False,
) -> tuple[Mixture, Checked, Traits]:
    """Check `x` against a mixture, and return both in the dtype of `x`, with the data's traits.

    With a `weight_kind`, the weights are counted in rows.
    """
    check_mixture(mixture)
    family = mixture.family
    x = as_rows(family, x, mixture.n_columns)
    mixture = cast(mixture, x.dtype)
    if weight_kind is None:
        weights = as_weights(sample_weight, x)
    else:
        weights = weigh(sample_weight, x, weight_kind, need_some=False).rows
    data = check_rows(family, x, weights, mixture.cells, clean)
    traits = Traits() if clean else family.find_traits(data.x, mixture.cells)
    traits = traits.for_new_rows(mixture.cells)
    log_priors = as_log_priors(row_prior, labels, x, mixture.n_components)
    if is_traced(data):
        data = data._replace(log_priors=log_priors)
    else:
        data = data._replace(x=family.pack(data.x), log_priors=log_priors)
        data = data.padded() if pad else data
        if not is_traced(mixture.params):
            make_room(family, traits, data.x.shape, x.dtype, mixture.n_components)
    return mixture, data, traits if ties else traits.untied


@jax.jit
def component_means(mixture: Mixture) -> Array:
    """Return each component's mean in the user's units, (K, d)."""
    return mixture.cells.to_units(mixture.family.means(mixture.params))


def log_weights(weights: Array) -> Array:
    """Return the logarithms of the normalised weights, with a finite gradient at zero."""
    empty = weights == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, normalise(weights))))


def encoding_of(mixture: Mixture, traits: Traits) -> Encoding:
    """Pair the traits with the mixture's cells, which are never differentiated."""
    return Encoding(jax.lax.stop_gradient(mixture.cells), traits)


def row_weights(data: Checked) -> Array:
    """Return each row's weight, and NaN for an invalid row, so that it shows in every sum."""
    weights = jnp.ones(data.x.shape[0], data.x.dtype) if data.weights is None else data.weights
    return weights if data.valid is None else jnp.where(data.valid, weights, jnp.nan)


@functools.partial(jax.jit, static_argnames="answer")
def score_rows(mixture: Mixture, data: Checked, traits: Traits, answer: str) -> Array:
    """Return "log_prob", (N,), "responsibilities", (N, K), or the likeliest "labels", (N,)."""
    traits = dataclasses.replace(traits, exact=answer != "labels")
    family, encoding = mixture.family, encoding_of(mixture, traits)
    coefficients = family.coefficients(family.natural(mixture.params, encoding.cells), encoding)
    priors = log_weights(mixture.weights)[:, None]

    def score(block: AnyArray, log_priors: Array | None) -> Array:
        features, offset = family.features(block, encoding)
        evaluate = family.exact_log_densities if traits.exact else family.log_densities
        joint = evaluate(coefficients, features) + priors
        chex.assert_shape(joint, (mixture.n_components, block.shape[0]))
        if log_priors is not None:
            joint += log_priors.T
        if answer == "labels":
            return joint.argmax(axis=0)
        if answer == "responsibilities":
            return jax.nn.softmax(joint, axis=0).T
        return jax.nn.logsumexp(joint, axis=0) + offset

    scores = map_rows(score, data.x, data.log_priors)
    return scores if data.valid is None else where_leading(data.valid, scores, jnp.nan)


@jax.jit
def sum_log_probs(mixture: Mixture, data: Checked, traits: Traits) -> Array:
    """Return the weighted sum of the rows' log-densities."""
    return (row_weights(data) * score_rows(mixture, data, traits, "log_prob")).sum()


@keeps_precision
def log_prob(mixture: Mixture, x: ArrayLike, *, clean: bool = False) -> Array:
    """Return the log-density, or log-probability, of each row.

    Inside the bounds it is the exact density. At an edge, and in an edge cell that held training
    values, it is the cell's mean density. Missing entries are left out. So is a column that was
    constant in training, as long as it keeps its value; another value there scores very low.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
    clean : bool, default False
        Promise that `x` has no edge values and no gaps, which makes a traced call cheaper.

    Returns
    -------
    Array, shape (N,)
        Under a trace, NaN for an invalid row. Concrete invalid data raises `ValueError`.
    """
    return score_rows(*take_in(mixture, x, clean=clean), "log_prob")


@keeps_precision
def responsibilities(
    mixture: Mixture, x: ArrayLike, *, row_prior: ArrayLike | None = None, clean: bool = False
) -> Array:
    """Return the posterior probability of each component for each row.

    Parameters
    ----------
    mixture, x, clean
        As for `log_prob`.
    row_prior : array_like, shape (N, K), optional
        Factors ≥ 0 on the mixing weights, row by row.

    Returns
    -------
    Array, shape (N, K)
    """
    return score_rows(*take_in(mixture, x, row_prior=row_prior, clean=clean), "responsibilities")


@keeps_precision
def log_likelihood(
    mixture: Mixture,
    x: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    labels: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    clean: bool = False,
) -> Array:
    """Return the weighted sum of `log_prob`.

    Parameters
    ----------
    mixture, x, clean
        As for `log_prob`.
    sample_weight : array_like, shape (N,), optional
        Factors on the rows' terms. A row of weight zero has no effect, whatever it holds.
    labels, row_prior : optional
        As for `fit`. A labelled row counts with its own component's weight and density only.

    Returns
    -------
    Array, shape ()
    """
    return sum_log_probs(
        *take_in(mixture, x, sample_weight, labels=labels, row_prior=row_prior, clean=clean)
    )


def sample(
    key: Array, mixture: Mixture, n: int, *, total_count: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Draw rows from a mixture. Continuous draws are differentiable in the shapes.

    A key gives the same rows for the same `n` and dtype, on the same kind of device.

    Parameters
    ----------
    key : PRNG key
    mixture : Mixture
    n : int
        The number of rows. Static under `jit`.
    total_count : array_like, optional
        For count families, the number of trials: one number, one a row, or for `BetaBinomial`
        one a row and column.

    Returns
    -------
    x : Array, shape (n, d), or (n, d, 2) for `BetaBinomial`
    labels : Array, shape (n,)
        The component that each row came from.
    """
    check_key(key)
    check_mixture(mixture)
    n, totals = check_count("n", n, 0), as_total_count(total_count)
    if totals is not None:
        row = (n, mixture.n_columns)[: mixture.family.row_rank]
        if totals.ndim > len(row) or any(
            m not in (1, size) for m, size in zip(totals.shape, row, strict=False)
        ):
            raise ValueError(
                f"total_count has shape {totals.shape}. Give one number, one for each of the {n} "
                "rows, or for BetaBinomial one a row and column."
            )
    return _sample(key, mixture, n, totals)


@functools.partial(jax.jit, static_argnames="n")
def _sample(key: Array, mixture: Mixture, n: int, total_count: Array | None) -> tuple[Array, Array]:
    def draw(key: Array, size: int, totals: Array | None) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        labels = jax.random.choice(label_key, mixture.n_components, (size,), p=mixture.weights)
        x = mixture.family.sample_from(row_key, mixture.params, labels, totals)
        x = jnp.where(jnp.isfinite(mixture.weights.sum()), x, jnp.nan)
        return (mixture.cells.to_units(x) if x.ndim == 2 else x), labels

    if total_count is not None:
        total_count = jnp.broadcast_to(total_count, (n, *total_count.shape[1:]))
    return draw_rows(draw, key, n, total_count)
