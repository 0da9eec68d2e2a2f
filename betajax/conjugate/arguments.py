"""Checks on shapes and counts that may have any leading axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from betajax.data.arguments import as_floats
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, is_traced
from betajax.special.arguments import common_dtype
from betajax.special.precision import Precise, lossless_dtype, minus, split


def require(values: AnyArray, sound: AnyArray, demand: str, shown: AnyArray = None) -> AnyArray:
    """Raise unless `sound` holds everywhere. Under a trace, put NaN in the members that fail."""
    if is_traced(sound):
        return jnp.where(sound.all(axis=-1, keepdims=True) if sound.ndim else sound, values, np.nan)
    if not sound.all():
        place = tuple(np.argwhere(~sound)[0].tolist())
        value = str((values if shown is None else shown)[place]).removesuffix(".0")
        index = place if shown is None else place[:-1]
        raise ValueError(f"{demand}; got {value}{f' at index {list(index)}' if index else ''}.")
    return values


def with_classes(name: str, values: AnyArray) -> AnyArray:
    """Return `values`, or raise `ValueError` if its last axis has fewer than two classes."""
    if values.ndim == 0 or values.shape[-1] < 2:
        raise ValueError(
            f"{name} needs at least 2 classes on its last axis; got shape {values.shape}."
        )
    return values


def match_shapes(
    name: str, shape: tuple[int, ...], to: tuple[int, ...], other: str = "counts"
) -> None:
    """Raise `ValueError` unless the classes agree and the leading axes broadcast."""
    if shape[-1] != to[-1]:
        raise ValueError(f"{name} has {shape[-1]} classes, but {other} has {to[-1]}.")
    if any(m != n and 1 not in (m, n) for m, n in zip(shape[::-1], to[::-1], strict=False)):
        raise ValueError(
            f"The leading axes of {name}, {shape[:-1]}, and {other}, {to[:-1]}, do not broadcast."
        )


def as_given(values: Any) -> AnyArray:
    """Return floats that have lost nothing: concrete ones are float64 even if JAX's are not."""
    return as_floats(values, lossless_dtype(values))


def as_counts(
    counts: Any, successes: Any, trials: Any, dtype: Any = None, whole: bool = False
) -> AnyArray:
    """Return checked counts, (..., k), from whichever form was given."""
    if (counts is None) == (successes is None) or (successes is None) != (trials is None):
        raise TypeError("Give either counts, or both successes= and trials=.")
    name = "counts"
    if counts is None:
        counts, name = _with_failures(successes, trials, dtype), "successes and trials − successes"
    counts = with_classes(name, as_floats(counts, dtype))
    # Two scalars clear sound counts far more quickly than a mask does.
    if is_traced(counts) or not 0 <= counts.min(initial=0) <= counts.max(initial=0) < np.inf:
        sound = (counts >= 0) & (counts < np.inf)
        counts = require(counts, sound, f"{name} must be finite and ≥ 0")
    if whole:
        counts = require(counts, counts == counts.round(), f"{name} must be whole numbers")
    return counts


def _with_failures(successes: Any, trials: Any, dtype: Any) -> AnyArray:
    """Return (successes, trials − successes), (..., 2). Float32 could round the failures away."""
    pair = [jnp.asarray(n) if is_traced(n) else as_given(n) for n in (successes, trials)]
    match_shapes("successes", (*pair[0].shape, 2), (*pair[1].shape, 2), other="trials")
    dtype = dtype or common_dtype(pair[0])
    if is_traced(pair):
        return _subtract(*(split(n, dtype) for n in pair))
    counts = np.empty((*np.broadcast_shapes(pair[0].shape, pair[1].shape), 2), dtype)
    with np.errstate(invalid="ignore"):
        counts[..., 0], counts[..., 1] = pair[0], np.subtract(pair[1], pair[0], dtype=float)
    return counts


@program
def _subtract(successes: Precise, trials: Precise) -> AnyArray:
    shape = jnp.broadcast_shapes(successes.head.shape, trials.head.shape)
    successes, trials = jax.tree.map(lambda n: jnp.broadcast_to(n, shape), (successes, trials))
    return jnp.stack([successes.head, minus(trials, successes)], axis=-1)


def as_alpha(alpha: Any, dtype: Any = None) -> AnyArray:
    """Return checked shapes."""
    alpha = as_floats(alpha, dtype)
    return require(alpha, (alpha > 0) & (alpha < np.inf), "alpha must be positive and finite")


def as_share(name: str, value: Any, dtype: Any) -> tuple[AnyArray, AnyArray]:
    """Return one checked number in [0, 1], and its complement, which is taken before the cast."""
    share = as_given(value)
    if share.ndim:
        raise ValueError(f"{name} must be one number; got shape {share.shape}.")
    share = require(share, (share >= 0) & (share <= 1), f"{name} must lie in [0, 1]")
    return as_floats(share, dtype), as_floats(1 - share, dtype)
