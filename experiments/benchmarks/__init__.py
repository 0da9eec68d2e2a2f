"""Measurements of speed, memory, accuracy and the reliability of the search."""
