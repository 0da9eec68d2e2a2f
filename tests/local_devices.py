"""Run with two devices: print the likelihoods of an estimator, a fit under jit, and chunks."""

from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import betajax as bj
from betajax.fitting import streaming
from tests.helpers import KEY, THREE, draw

X = draw(THREE, 100_000)

if __name__ == "__main__":
    assert jax.device_count() == 2
    print(bj.BetaMixture(3, random_state=0).fit(X).log_likelihood_)
    rows = NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"))
    print(jax.jit(lambda x: bj.fit(KEY, x, 3, clean=True).log_likelihood)(jax.device_put(X, rows)))
    with mock.patch.object(streaming, "over_devices", wraps=streaming.over_devices) as passes:
        print(bj.fit(KEY, bj.Chunks(np.split(X, 4)), 3, devices=jax.devices()).log_likelihood)
    assert {call.args[2].x.sharding.num_devices for call in passes.call_args_list} == {2}
