"""Pictures of mixtures and fits. Each draws on `ax`, or on a new figure, and returns the axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("betajax.plot needs Matplotlib: pip install matplotlib") from error

from betajax.plot.clusters import heatmap
from betajax.plot.columns import histogram, pp
from betajax.plot.fits import criteria, history
from betajax.plot.planes import contours, ternary
from betajax.plot.regressions import residuals

__all__ = ["contours", "criteria", "heatmap", "histogram", "history", "pp", "residuals", "ternary"]
