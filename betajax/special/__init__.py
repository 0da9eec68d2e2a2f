"""The Beta function and its relatives, differentiable in every argument."""

from betajax.special.beta import betaln, multibetaln

__all__ = ["betaln", "multibetaln"]
