"""What a fit says beyond its parameters: the number of components, and standard errors."""
