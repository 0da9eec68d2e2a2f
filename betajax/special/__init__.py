"""The Beta function and its relatives, differentiable in every argument."""

from betajax.special.beta import betaln, multibetaln
from betajax.special.incomplete import betainc, log_betainc
from betajax.special.inverse import betaincinv

__all__ = ["betainc", "betaincinv", "betaln", "log_betainc", "multibetaln"]
