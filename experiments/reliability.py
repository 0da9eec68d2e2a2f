"""How often a default fit does as well as one that starts at the true parameters.

Run ``python -m experiments.reliability``.
"""

import jax
import numpy as np
from tqdm import tqdm

import betajax as bj

SHAPES = [
    (3000, 1, 3),
    (3000, 2, 6),
    (3000, 3, 4),
    (3000, 5, 8),
    (3000, 10, 5),
    (3000, 20, 8),
    (30_000, 4, 6),
    (30_000, 15, 7),
]
SEEDS = range(1000, 1050)


def random_problem(seed: int, n: int, d: int, k: int) -> tuple[bj.Mixture, np.ndarray]:
    """Draw overlapping Beta components, one of about 1% weight, and `n` rows from them."""
    rng = np.random.default_rng(seed)
    weights = np.append(0.99 * rng.dirichlet(np.full(k - 1, 2)), 0.01)
    spread = rng.uniform(0.15, 0.45)
    means = rng.uniform(0.5 - spread, 0.5 + spread, (k, d))
    shapes = np.exp(rng.uniform(np.log(5), np.log(80), (k, 1, 1))) * np.stack(
        [means, 1 - means], -1
    )
    drawn = shapes[rng.choice(k, n, p=weights)]
    x = rng.beta(drawn[..., 0], drawn[..., 1])
    return bj.Mixture(bj.Beta(), weights, shapes), x.clip(1e-12, 1 - 1e-12)


def main() -> None:
    """Print the share of problems on which the default fit is within 0.1 nats, or better."""
    jax.config.update("jax_enable_x64", True)
    print("| rows | columns | K | reached | worst shortfall (nats) |\n|---|---|---|---|---|")
    for n, d, k in SHAPES:
        shortfalls = []
        for seed in tqdm(SEEDS, leave=False, disable=None):
            truth, x = random_problem(seed, n, d, k)
            key = jax.random.key(seed)
            guided = bj.fit(key, x, k, init=truth)
            shortfalls.append(float(guided.log_likelihood - bj.fit(key, x, k).log_likelihood))
        reached = np.mean(np.less(shortfalls, 0.1))
        print(f"| {n:,} | {d} | {k} | {reached:.0%} | {max(shortfalls):.1f} |", flush=True)


if __name__ == "__main__":
    main()
