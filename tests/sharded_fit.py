"""One of the two processes of the distributed test. It prints sharded fits' likelihoods."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


def with_zeros():
    """Rounded values with a pile at 0, in more rows than a sharded fit gathers to look at."""
    rng = np.random.default_rng(0)
    return (rng.beta(5, 5, 80_000) * (rng.random(80_000) > 0.3)).round(2)


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

    import betajax as bj
    from tests.helpers import KEY, THREE, draw

    sharding = NamedSharding(jax.make_mesh((4,), ("rows",)), PartitionSpec("rows"))
    fits = [
        bj.fit(KEY, jax.make_array_from_callback(x.shape, sharding, x.__getitem__), k)
        for x, k in [(draw(THREE, 20_000), 3), (with_zeros(), 1)]
    ]
    print(*(float(fit.log_likelihood) for fit in fits))
