"""The applications and the benchmarks. They use only the public names of betajax."""
