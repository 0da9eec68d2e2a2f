"""The search for the best of the likelihood's many maxima.

`stages` chooses a small `summary` of the data and runs `trials` on it. A trial is one run of EM,
from a fresh start (`starts`), from a change to the best run (`split_merge`), or, on very wide
tables, from `annealing`. `schedule` decides which kind comes next, and when to stop.
"""
