"""How many rows a sample weight is worth."""

from typing import Any, NamedTuple

import numpy as np

from betajax.tracing import AnyArray, jit_unless_on_host, namespace
from betajax.validation import as_weights

_KINDS = ("auto", "frequency", "relative")


class Weighting(NamedTuple):
    """Sample weights, counted in rows.

    Attributes
    ----------
    rows : (N,) or None
        Frequencies as they are, and relative weights scaled to sum to Kish's effective sample size.
    unit : ()
        The caller's weight that is worth one row.
    repeats : (N,) or None
        How often each row was seen. A relative weight does not make its row a tie.
    """

    rows: AnyArray
    unit: AnyArray
    repeats: AnyArray


def check_weight_kind(weight_kind: Any) -> None:
    """Raise `ValueError` unless this names a kind of weight."""
    if not isinstance(weight_kind, str) or weight_kind not in _KINDS:
        raise ValueError(f"weight_kind must be one of {_KINDS}; got {weight_kind!r}.")


def are_frequencies(weights: AnyArray, weight_kind: str) -> AnyArray:
    """Tell whether the weights count repeated rows."""
    if weight_kind != "auto":
        return np.bool_(weight_kind == "frequency")
    return (weights == weights.round()).all()


def weigh(sample_weight: Any, x: AnyArray, weight_kind: str, need_some: bool = True) -> Weighting:
    """Check the sample weights of the rows `x`, and count them in rows."""
    check_weight_kind(weight_kind)
    # In float32, large fractional weights would look whole, and tiny ones would vanish.
    weights = as_weights(sample_weight, x, need_some=need_some, exact=True)
    if weights is None:
        return Weighting(None, np.ones((), x.dtype), None)
    return _count_rows(weights, are_frequencies(weights, weight_kind), np.zeros((), x.dtype))


@jit_unless_on_host
def _count_rows(weights: AnyArray, frequencies: AnyArray, like: AnyArray) -> Weighting:
    xp = namespace(weights)
    unscaled = frequencies | ~(weights.max() > 0)
    scaled = weights / xp.where(unscaled, 1, weights.max())
    shares = xp.where(unscaled, 1, scaled)
    kish = (shares**2).sum() / shares.sum()
    unit = xp.where(unscaled, 1, weights.max() * kish)
    repeats = xp.where(frequencies, weights, xp.sign(weights))
    with np.errstate(over="ignore"):
        return Weighting(
            *(xp.asarray(v).astype(like.dtype) for v in (scaled / kish, unit, repeats))
        )
