"""How code runs: on the host or under a JAX trace, and as compiled programs."""
