"""The Beta function and its relatives, differentiable in every argument."""

from betajax.special.beta import betaln, multibetaln
from betajax.special.incomplete import betainc, log_betainc

__all__ = ["betainc", "betaln", "log_betainc", "multibetaln"]
