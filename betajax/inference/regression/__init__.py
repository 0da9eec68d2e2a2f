"""Mixtures of regressions: their designs, their fit, and the distributions that they predict."""
