"""Checks on shapes and counts that may have any leading axes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from betajax.tracing import AnyArray, is_traced, namespace
from betajax.validation import as_floats


def require(values: AnyArray, sound: AnyArray, demand: str, shown: AnyArray = None) -> AnyArray:
    """Raise unless `sound` holds everywhere. Under a trace, put NaN in the members that fail."""
    if is_traced(sound):
        return jnp.where(sound.all(axis=-1, keepdims=True) if sound.ndim else sound, values, np.nan)
    if not sound.all():
        place = tuple(np.argwhere(~sound)[0].tolist())
        value = (values if shown is None else shown)[place]
        index = place if shown is None else place[:-1]
        raise ValueError(f"{demand}; got {value:g}{f' at index {list(index)}' if index else ''}.")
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


def as_counts(
    counts: Any, successes: Any, trials: Any, dtype: Any = None, whole: bool = False
) -> AnyArray:
    """Return checked counts, (..., k), from whichever form was given."""
    if (counts is None) == (successes is None) or (successes is None) != (trials is None):
        raise TypeError("Give either counts, or both successes= and trials=.")
    name = "counts"
    if counts is None:
        successes = as_floats(successes, dtype)
        trials = as_floats(trials, successes.dtype)
        xp, name = namespace(successes, trials), "successes and trials − successes"
        match_shapes("successes", (*successes.shape, 2), (*trials.shape, 2), other="trials")
        successes, trials = xp.broadcast_arrays(successes, trials)
        with np.errstate(invalid="ignore"):
            counts = xp.stack([successes, trials - successes], axis=-1)
    counts = with_classes(name, as_floats(counts, dtype))
    # Two scalars clear sound counts far more quickly than a mask does.
    if is_traced(counts) or not 0 <= counts.min(initial=0) <= counts.max(initial=0) < np.inf:
        sound = (counts >= 0) & (counts < np.inf)
        counts = require(counts, sound, f"{name} must be finite and ≥ 0")
    if whole:
        counts = require(counts, counts == counts.round(), f"{name} must be whole numbers")
    return counts


def as_alpha(alpha: Any, dtype: Any = None) -> AnyArray:
    """Return checked shapes."""
    alpha = as_floats(alpha, dtype)
    return require(alpha, (alpha > 0) & (alpha < np.inf), "alpha must be positive and finite")


def as_share(name: str, value: Any, dtype: Any) -> AnyArray:
    """Return one checked number in [0, 1]."""
    share = as_floats(value, dtype)
    if share.ndim:
        raise ValueError(f"{name} must be one number; got shape {share.shape}.")
    return require(share, (share >= 0) & (share <= 1), f"{name} must lie in [0, 1]")
