"""Studies on real and simulated data, beside other models."""
