"""Random Gamma, Dirichlet and multinomial variables, drawn for whole arrays at once.

JAX's own samplers repeat all their work until the last element is accepted, which on a CPU is five
to ten times slower than NumPy.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit

from betajax.runtime.arrays import is_count
from betajax.special.gamma import log_rising, polynomial

_LANES = 32
"""Elements that share a word, which has a bit for each one that still waits for a draw."""
_SINE = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11))
"""sin(πu)/u as a series in u², for |u| ≤ ½. XLA does not vectorise its own sine."""
_FEW_SUCCESSES = 10


def _by_rejection(propose: Callable[..., tuple[Any, Array]], key: Array, *params: Array) -> Any:
    """Repeat `propose`, which returns draws and tells which are rejected, until all have passed.

    After a first round for all elements, a round serves one waiting element in every 32. The rare
    element that needs many tries therefore costs the others little.
    """
    shape, size = params[0].shape, params[0].size
    tables = [jnp.pad(p.ravel(), (0, -size % _LANES)).reshape(_LANES, -1) for p in params]
    # The barrier keeps the arithmetic out of the sum below, where XLA would not vectorise it.
    draws, rejected = jax.lax.optimization_barrier(propose(jax.random.fold_in(key, 0), *tables))
    lanes, columns = np.arange(_LANES, dtype=np.uint32), np.arange(rejected.shape[1])
    waiting = (rejected.astype(np.uint32) << lanes[:, None]).sum(axis=0, dtype=np.uint32)

    def retry(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        turn, waiting, draws = state
        lowest = waiting & -waiting
        # Where none waits this is lane 32, which does not exist, so the draw is dropped.
        place = jax.lax.population_count(lowest - 1), columns
        new, rejected = propose(jax.random.fold_in(key, turn), *(table[place] for table in tables))
        draws = jax.tree.map(lambda old, one: old.at[place].set(one, mode="drop"), draws, new)
        return turn + 1, jnp.where(rejected, waiting, waiting ^ lowest), draws

    start = (jnp.array(1), waiting, draws)
    draws = jax.lax.while_loop(lambda state: state[1].any(), retry, start)[2]
    return jax.tree.map(lambda table: table.ravel()[:size].reshape(shape), draws)


def _normals(key: Array, like: Array) -> Array:
    """Draw normal variables in pairs, by Box and Muller's method. XLA's `erf_inv` is slower."""
    radius, angle = jax.random.uniform(key, (2, 1, -(-like.size // 2)), like.dtype)
    turns = angle + np.array([[0], [0.25]], like.dtype)
    u = abs(2 * (turns - jnp.floor(turns)) - 1) - 0.5  # sin(πu) = cos(2π·turns)
    pairs = jnp.sqrt(-2 * jnp.log(1 - radius)) * u * polynomial(_SINE, u**2)
    return jax.lax.optimization_barrier(pairs).ravel()[: like.size].reshape(like.shape)


def _propose_gamma(key: Array, shapes: Array) -> tuple[tuple[Array, Array], Array]:
    """Try Marsaglia and Tsang's cube of a normal variable, for shapes of at least 1."""
    normal_key, height_key = jax.random.split(key)
    centre = shapes - 1 / 3
    root = jnp.maximum(1 + _normals(normal_key, shapes) * jax.lax.rsqrt(9 * centre), 0)
    t, log_root = root - 1, jnp.log(root)
    log_acceptance = jnp.minimum(3 * centre * (log_root - t * (1 - t * (1 / 2 - t / 3))), 0)
    margin = log_acceptance - jnp.log(
        1 - jax.random.uniform(height_key, shapes.shape, shapes.dtype)
    )
    return (jnp.log(centre) + 3 * log_root, margin), margin < 0


@jax.custom_jvp
def _follow_shapes(shapes: Array, logs: Array) -> Array:
    """Return the logarithms of the draws, which move with the shapes so as to keep their rank."""
    return logs


_follow_shapes.defjvps(
    lambda dot, _, a, logs: dot * (jax.lax.random_gamma_grad(a, jnp.exp(logs)) * jnp.exp(-logs)),
    None,
)


def log_gamma(key: Array, shapes: Array) -> Array:
    """Draw the logarithms of Gamma variables, which do not underflow as the variables would."""
    # G(a) = G(a + 1)·exp(−E/a). An accepted draw's margin is exponential, so it serves as E.
    small = shapes < 1
    raised = jnp.where(small, shapes + 1, shapes)
    logs, margins = _by_rejection(_propose_gamma, key, jax.lax.stop_gradient(raised))
    return _follow_shapes(raised, logs) - jnp.where(small, margins / shapes, 0)


def dirichlet(key: Array, shapes: Array) -> Array:
    """Draw a composition for each set of `shapes`, (..., P)."""
    # Sums over a short last axis are slow.
    logs = log_gamma(key, jnp.moveaxis(shapes, -1, 0))
    return jnp.moveaxis(jax.nn.softmax(logs, axis=0), 0, -1)


def _propose_binomial(key: Array, n: Array, p: Array) -> tuple[Array, Array]:
    """Try Hörmann's transformed rejection, which needs p ≤ ½ and n·p ≥ 10."""
    place, height = jax.random.uniform(key, (2, *n.shape), n.dtype)
    spread, inside = jnp.sqrt(n * p * (1 - p)), jnp.minimum(place, 1 - place)
    b = 1.15 + 2.53 * spread
    a = 0.0248 * b + 0.01 * p - 0.0873
    k = jnp.floor((2 * a / inside + b) * (place - 0.5) + n * p + 0.5)
    mode = jnp.floor((n + 1) * p)
    low, gap = jnp.minimum(k, mode), abs(k - mode)
    # The log ratio of the probabilities of low + gap and of low.
    rise = log_rising(n - low - gap + 1, gap) - log_rising(low + 1, gap) + gap * logit(p)
    level = jnp.log(height * (2.83 + 5.1 / b) * spread / (a / inside**2 + b))
    too_high = level > jnp.sign(k - mode) * rise
    return k, (n * p >= _FEW_SUCCESSES) & ((k < 0) | (k > n) | too_high)


def _count_up(key: Array, n: Array, p: Array) -> Array:
    """Invert the binomial distribution function term by term, which suits a small n·p."""
    odds = p / (1 - p)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, mass, left, count = state
        mass *= (n - k) * odds / (k + 1)
        # Where rounding has left a little over, the vanishing terms end the count.
        goes_on = (left > 0) & (mass > np.finfo(n.dtype).eps / 16)
        return k + 1, mass, jnp.where(goes_on, left - mass, 0), count + goes_on.astype(count.dtype)

    mass = jnp.exp(n * jnp.log1p(-p))
    left = jax.random.uniform(key, n.shape, n.dtype) - mass
    start: tuple[Array, ...] = (jnp.zeros((), n.dtype), mass, left, jnp.zeros_like(n))
    return jax.lax.while_loop(lambda state: (state[2] > 0).any(), step, start)[3]


def _binomial(key: Array, n: Array, p: Array) -> Array:
    few_key, many_key = jax.random.split(key)
    minor = jnp.minimum(p, 1 - p)
    few = n * minor < _FEW_SUCCESSES
    counted = _count_up(few_key, jnp.where(few, n, 0), minor)
    k = jnp.where(few, counted, _by_rejection(_propose_binomial, many_key, n, minor))
    return jnp.where(p > 0.5, n - k, k)


def multinomial(key: Array, totals: Array, probabilities: Array) -> Array:
    """Share out `totals`, (...), among classes with these `probabilities`, (..., P)."""
    probabilities = jnp.moveaxis(jax.lax.stop_gradient(probabilities), -1, 0)
    rests = jax.lax.cumsum(probabilities, reverse=True)
    shares = jnp.minimum(probabilities / jnp.where(rests == 0, 1, rests), 1)

    def take(left: Array, turn: tuple[Array, Array]) -> tuple[Array, Array]:
        count = _binomial(turn[0], left, turn[1])
        return left - count, count

    last, counts = jax.lax.scan(take, totals, (jax.random.split(key, len(shares) - 1), shares[:-1]))
    return jnp.moveaxis(jnp.concatenate([counts, last[None]]), 0, -1)


def share_out(key: Array, total: Array, weights: Array) -> Array:
    """Make one multinomial draw over many `weights`, (N,), by halving them log₂ N times."""
    depth = (len(weights) - 1).bit_length()
    padded, widths = (
        jnp.pad(weights, (0, 2**depth - len(weights))),
        [2**i for i in range(depth)][::-1],
    )

    def left_shares(width: int) -> Array:
        left, right = padded.reshape(-1, 2, width).sum(axis=2).T
        return (left / jnp.where(left > 0, left + right, 1)).repeat(2 * width)

    def halve(counts: Array, level: tuple[Array, ...]) -> tuple[Array, None]:
        # Each stretch of the weights keeps its count in its first place.
        left = _binomial(level[0], counts, level[1])
        return left + jnp.roll(counts - left, level[2]), None

    levels = jax.random.split(key, depth), jnp.stack([*map(left_shares, widths)]), jnp.array(widths)
    return jax.lax.scan(halve, jnp.zeros_like(padded).at[0].set(total), levels)[0][: len(weights)]


def draw_counts(key: Array, probabilities: Array, total_count: Array | None) -> Array:
    """Draw counts with these `probabilities`, (B, P) or (B, d, P), and the user's totals."""
    if total_count is None:
        raise ValueError("Sampling counts needs total_count, the number of trials.")
    trials, shape = jnp.asarray(total_count, probabilities.dtype), probabilities.shape[:-1]
    if trials.ndim > len(shape):
        raise ValueError("total_count has too many axes. Give one number, or one per row.")
    trials = jnp.broadcast_to(trials[:, None] if trials.ndim < len(shape) else trials, shape)
    return jnp.where(is_count(trials)[..., None], multinomial(key, trials, probabilities), jnp.nan)
