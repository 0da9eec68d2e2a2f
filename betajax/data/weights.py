"""Sample weights: their check, and how many rows each is worth."""

from typing import Any, NamedTuple

import numpy as np

from betajax.data.arguments import as_floats
from betajax.runtime.tracing import AnyArray, is_spread, is_traced, jit_unless_on_host, namespace

_KINDS = ("auto", "frequency", "relative")


class Weighting(NamedTuple):
    """Sample weights, counted in rows. Without weights, the arrays of shape (N,) are None."""

    rows: AnyArray  # (N,): frequencies, or relative weights scaled to sum to Kish's sample size.
    unit: AnyArray  # The caller's weight that is worth one row.
    repeats: AnyArray  # (N,): how often each row was seen. A relative weight makes no tie.


def as_weights(
    sample_weight: Any, x: AnyArray, *, need_some: bool = False, exact: bool = False
) -> AnyArray | None:
    """Return the sample weights as an array, or raise `ValueError` if they are invalid.

    They get the dtype of `x`, or with `exact`, float64 if they are on the host.
    """
    if sample_weight is None:
        return None
    on_host = not (is_traced(sample_weight) or is_spread(sample_weight))
    dtype = np.float64 if exact and on_host else x.dtype
    check_weight_range(sample_weight, dtype)
    weights = as_floats(sample_weight, dtype, keep_spread=is_spread(x))
    if weights.shape != x.shape[:1]:
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but x has {x.shape[0]} rows; "
            "give one weight per row."
        )
    if namespace(weights) is np:
        for broken, fault in [(~np.isfinite(weights), "not finite"), (weights < 0, "negative")]:
            if broken.any():
                row = broken.argmax()
                raise ValueError(f"sample_weight is {fault} in row {row}: {weights[row]:g}.")
        if need_some and not weights.any():
            raise ValueError("Every sample_weight is zero; at least one must be positive.")
    return weights


def check_weight_range(sample_weight: Any, dtype: Any) -> None:
    """Raise `ValueError` if sums of these weights, on their own scale, do not fit in `dtype`."""
    if sample_weight is None or dtype != np.float32 or namespace(sample_weight) is not np:
        return
    weights = as_floats(sample_weight, np.float64)
    if 0 < weights.max(initial=0) < 1e-30 or 1e30 < weights.max(initial=0) < np.inf:
        raise ValueError(
            f"The largest sample_weight is {weights.max():g}, and sums on that scale do not fit in "
            "float32. Rescale the weights, or use float64 data."
        )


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


def is_wide(x: AnyArray, sample_weight: Any, weight_kind: str) -> bool:
    """Tell whether the columns outnumber the rows, each counted as often as it was seen."""
    repeats = weigh(sample_weight, x, weight_kind).repeats
    n_rows = x.shape[0] if repeats is None or is_traced(repeats) else repeats.sum()
    return len(x.shape) > 1 and bool(x.shape[1] > n_rows)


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
