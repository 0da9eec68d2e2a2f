"""Refits to replicates of the data: the bootstrap, and the test of one more component."""
