"""The Potts prior, under which nearby sites of a grid tend to share a label, in mean field."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from betajax.data.arguments import as_floats, as_number, check_count
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, certainly

STRENGTH = 10.0
RADIUS = 3.0
N_SWEEPS = 20
_FLAT_STEP = 0.2
"""The length of a step over which the guide does not change. The average step has length 1."""


def potts_prior(
    probabilities: ArrayLike,
    *,
    guide: ArrayLike | None = None,
    strength: float = STRENGTH,
    radius: float = RADIUS,
) -> Array:
    """Return the factors that the other sites put on each site's labels.

    The other sites vote with their probabilities, each with weight exp(−distance / `radius`). The
    factor of a label is proportional to exp(`strength` · its share of the votes). Flattened to
    (H·W, K), the result is a `row_prior` for `em_step` or `responsibilities`.

    Parameters
    ----------
    probabilities : array_like, shape (H, W, K)
        The current probability of each label at each site.
    guide : array_like, shape (H, W, C), optional
        Finite values, such as colours, whose changes lengthen the steps between sites. Votes then
        travel far through smooth regions and hardly cross edges. Without it every step counts 1.
    strength : float ≥ 0, default 10
        The log-odds, in nats, of a label with all the votes against one with none.
    radius : float > 0, default 3
        The distance, in average steps along rows and columns, over which a vote falls to 1/e.

    Returns
    -------
    Array, shape (H, W, K)
        Each site's factors sum to 1.
    """
    grid = _as_grid("probabilities", probabilities)
    return _prior(grid, _as_guide(guide, grid), *check_prior(strength, radius, grid.dtype))


def mean_field(
    log_densities: ArrayLike,
    *,
    guide: ArrayLike | None = None,
    strength: float = STRENGTH,
    radius: float = RADIUS,
    n_sweeps: int = N_SWEEPS,
) -> Array:
    """Return the probability of each label at each site, given any model's log-densities.

    Parameters
    ----------
    log_densities : array_like, shape (H, W, K)
        Each site's log-density under each label, plus the label's log weight if it has one. A
        constant for each site makes no difference, so log-responsibilities do as well.
    guide, strength, radius
        As for `potts_prior`.
    n_sweeps : int, default 20
        How many times all sites are updated. Static under `jit`.

    Returns
    -------
    Array, shape (H, W, K)

    Examples
    --------
    >>> import numpy as np, betajax as bj
    >>> evidence = np.tile([1.0, 0.0], (5, 5, 1))
    >>> evidence[2, 2] = [0, 1]
    >>> int(bj.segmentation.mean_field(evidence)[2, 2].argmax())
    0
    """
    grid = _as_grid("log_densities", log_densities)
    settings = check_prior(strength, radius, grid.dtype)
    return _sweep(
        grid, _as_guide(guide, grid), *settings, n_sweeps=check_count("n_sweeps", n_sweeps, 0)
    )


def smooth(values: ArrayLike, *, radius: float = RADIUS / 2) -> Array:
    """Average each site's values with those of the sites that vote on it, which keeps edges.

    In heavy noise a mixture cannot tell its components apart, but on smoothed values it can.

    Parameters
    ----------
    values : array_like, shape (H, W, C)
        They are also the guide.
    radius : float > 0, default 1.5
        As for `potts_prior`.

    Returns
    -------
    Array, shape (H, W, C)
    """
    grid = _as_grid("values", values)
    return _smooth(_as_guide(grid, grid), check_prior(0, radius, grid.dtype)[1])


def check_prior(strength: float, radius: float, dtype: np.dtype) -> tuple[AnyArray, AnyArray]:
    """Return the strength and the radius as arrays, or raise `ValueError`."""
    return (
        as_number(
            strength, dtype, lambda s: 0 <= s < np.inf, "strength must be a finite number ≥ 0"
        ),
        as_number(radius, dtype, lambda r: r > 0, "radius must be a positive number"),
    )


def _as_grid(name: str, values: ArrayLike) -> AnyArray:
    grid = as_floats(values)
    if grid.ndim != 3 or grid.size == 0:
        raise ValueError(f"{name} must have shape (height, width, labels); got {grid.shape}.")
    # One NaN would spread to every site. A log-density of −inf only rules a label out.
    if certainly(lambda grid: ~np.isfinite(grid.max(axis=-1)), grid):
        raise ValueError(f"{name} must have no NaN or +inf, and a finite value at every site.")
    return grid


def _as_guide(guide: ArrayLike | None, grid: AnyArray) -> AnyArray:
    if guide is None:
        return np.zeros((*grid.shape[:2], 1), grid.dtype)
    values = as_floats(guide, grid.dtype)
    if values.ndim != 3 or values.shape[:2] != grid.shape[:2]:
        raise ValueError(f"guide must have shape {(*grid.shape[:2], 'C')}; got {values.shape}.")
    if certainly(lambda values: ~np.isfinite(values), values):
        raise ValueError("guide must be finite.")
    return values


def _length(steps: Array) -> Array:
    """Return the norm over the last axis, with derivative 0 rather than NaN at 0."""
    square = (steps**2).sum(axis=-1, keepdims=True)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _links(guide: Array, radius: Array) -> list[Array]:
    """Return how much of a vote survives each step down, (H − 1, W, 1), and across."""
    changes = [_length(jnp.diff(guide, axis=i)) for i in (0, 1)]
    mean = (changes[0].sum() + changes[1].sum()) / max(changes[0].size + changes[1].size, 1)
    relative = [jnp.where(mean > 0, change / jnp.where(mean > 0, mean, 1), 1) for change in changes]
    return [jnp.exp(-(_FLAT_STEP + (1 - _FLAT_STEP) * r) / radius) for r in relative]


def _gather(votes: Array, links: Array, axis: int) -> Array:
    """Return what reaches each site from the others on its line. Any radius costs the same."""
    votes, links = votes.swapaxes(0, axis), links.swapaxes(0, axis)

    def pass_on(carried: Array, site: tuple[Array, Array]) -> tuple[Array, Array]:
        return (carried + site[0]) * site[1], carried

    zeros, closed = jnp.zeros_like(votes[0]), jnp.zeros_like(votes[:1, :, :1])
    forth = jax.lax.scan(pass_on, zeros, (votes, jnp.vstack([links, closed])))[1]
    back = jax.lax.scan(pass_on, zeros, (votes, jnp.vstack([closed, links])), reverse=True)[1]
    return (forth + back).swapaxes(0, axis)


def _spread(votes: Array, links: list[Array]) -> Array:
    """Send votes down and then across, and the other way round, so that influence is mutual."""
    down, across = (_gather(votes, links[axis], axis) for axis in (0, 1))
    return down + across + (_gather(down, links[1], 1) + _gather(across, links[0], 0)) / 2


@program
def _smooth(values: Array, radius: Array) -> Array:
    counted = jnp.dstack([values, jnp.ones_like(values[..., :1])])
    sums = counted + _spread(counted, _links(values, radius))
    return sums[..., :-1] / sums[..., -1:]


def _vote_shares(probabilities: Array, links: list[Array]) -> Array:
    votes = _spread(probabilities, links)
    return votes / jnp.maximum(votes.sum(axis=-1, keepdims=True), jnp.finfo(votes.dtype).tiny)


@program
def _prior(probabilities: Array, guide: Array, strength: Array, radius: Array) -> Array:
    return jax.nn.softmax(strength * _vote_shares(probabilities, _links(guide, radius)))


@program
def _sweep(
    log_densities: Array, guide: Array, strength: Array, radius: Array, *, n_sweeps: int
) -> Array:
    links = _links(guide, radius)

    def update(_: Array, probabilities: Array) -> Array:
        return jax.nn.softmax(log_densities + strength * _vote_shares(probabilities, links))

    return jax.lax.fori_loop(0, n_sweeps, update, jax.nn.softmax(log_densities))
