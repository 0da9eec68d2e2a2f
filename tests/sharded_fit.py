"""One of the two processes of the distributed test. It prints a sharded fit's likelihood."""

import sys

import jax
from jax.sharding import NamedSharding, PartitionSpec

if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

    import betajax as bj
    from tests.helpers import KEY, THREE, draw

    x = draw(THREE, 20_000)
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",)), PartitionSpec("rows"))
    spread = jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
    print(float(bj.fit(KEY, spread, 3).log_likelihood))
