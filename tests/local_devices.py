"""Run with two devices: print the likelihoods of an estimator and of a sharded fit under jit."""

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import betajax as bj
from tests.helpers import KEY, THREE, draw

X = draw(THREE, 100_000)

if __name__ == "__main__":
    assert jax.device_count() == 2
    print(bj.BetaMixture(3, random_state=0).fit(X).log_likelihood_)
    rows = NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"))
    print(jax.jit(lambda x: bj.fit(KEY, x, 3, clean=True).log_likelihood)(jax.device_put(X, rows)))
