"""Checks on the data and the other arguments, and rows in blocks, chunks and devices."""
