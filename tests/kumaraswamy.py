"""A custom family. A pickled fixture names this module."""

import jax.numpy as jnp

import betajax as bj


class Kumaraswamy(bj.CustomFamily):
    def log_density(self, params, x):
        a, b = params.T
        return jnp.sum(jnp.log(a * b) + (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-(x**a)))

    def guess(self, x, weights):
        return jnp.stack([jnp.full(x.shape[1], 2.0), -1 / (weights @ jnp.log1p(-(x**2)))], axis=1)

    def unconstrain(self, params):
        return jnp.log(params)

    def constrain(self, free):
        return jnp.exp(free)
