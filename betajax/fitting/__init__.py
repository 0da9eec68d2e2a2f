"""From data to a fitted mixture: starts, acceleration and the loop that drives EM."""
