"""Links between a linear predictor and the mean proportions."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri

LINKS = ("logit", "probit", "cloglog", "loglog")
_LIMITS = {"logit": (-60, 60), "probit": (-10, 10), "cloglog": (-60, 4), "loglog": (-4, 60)}
"""Beyond these predictors a mean is under about 10⁻²³ from its bound, and is held there."""


def check_link(link: str, n_parts: int) -> None:
    """Raise `ValueError` unless a response of so many parts can have this link."""
    if link not in LINKS:
        raise ValueError(f"link must be one of {LINKS}; got {link!r}.")
    if link != "logit" and n_parts > 2:
        raise ValueError(f'A response of {n_parts} parts needs link="logit"; got {link!r}.')


def to_means(link: str, predictors: Array, paired: bool) -> Array:
    """Return the means of P parts, (K, P, B), from P − 1 predictors.

    A `paired` response is a proportion and its complement. Otherwise the first part is the base.
    """
    eta = jnp.clip(predictors, *_LIMITS[link])
    if link == "logit" and eta.shape[1] > 1:
        return jax.nn.softmax(jnp.pad(eta, ((0, 0), (1, 0), (0, 0))), axis=1)
    if link in ("logit", "probit"):
        cdf = jax.nn.sigmoid if link == "logit" else ndtr
        sides = [cdf(eta), cdf(-eta)]
    else:
        rate = jnp.exp(eta if link == "cloglog" else -eta)
        sides = [-jnp.expm1(-rate), jnp.exp(-rate)][:: 1 if link == "cloglog" else -1]
    return jnp.concatenate(sides if paired else sides[::-1], axis=1)


def to_predictors(link: str, means: Array, paired: bool) -> Array:
    """Invert `to_means` for one set of means, (P, B)."""
    means = means[::-1] if paired else means
    if link == "logit":
        return jnp.log(means[1:] / means[:1])
    if link == "probit":
        return ndtri(means[1:])
    return jnp.log(-jnp.log(means[:1])) if link == "cloglog" else -jnp.log(-jnp.log(means[1:]))
