"""A fitted regression as a plain-text table."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from betajax.estimators.summary import Summary


def summarise(model: Any, level: float) -> Summary:
    """Lay out each coefficient with its standard error, Wald interval and p-value."""
    lines = [
        f"{type(model).__name__} with {model.n_components_} component(s): {model.status_.name} "
        f"after {model.n_iter_} iteration(s), log-likelihood {model.log_likelihood_:.3f}"
    ]
    width = max(len(name) for design in model._designs if design for name in design.names)
    titles = "estimate", "std. error", f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%", "p-value"
    header = f"  {'':{width}}" + "".join(f"{title:>12}" for title in titles)
    for title, names, estimates, errors in _blocks(model):
        margins = ndtri((1 + level) / 2) * errors
        with np.errstate(divide="ignore", invalid="ignore"):
            p_values = 2 * ndtr(-abs(estimates / errors))
        rows = zip(
            names,
            estimates,
            errors,
            estimates - margins,
            estimates + margins,
            p_values,
            strict=True,
        )
        lines += ["", title, header]
        for name, *numbers, p in rows:
            cells = "".join(f"{number:12.5g}" for number in numbers) + f"{p:12.2g}"
            cells = cells if np.isfinite(numbers[1]) else f"{cells[:12]}  (not identified)"
            lines.append(f"  {name:{width}}{cells}")
    return Summary("\n".join(lines))


def _blocks(model: Any) -> Iterator[tuple[str, Any, np.ndarray, np.ndarray]]:
    """Yield the title of each linear predictor, its terms, and its estimates and errors."""
    result, errors = model.result_, model.standard_errors_
    values, (mean, precision, mixing) = result.coefficients, model._designs
    for k, weight in enumerate(result.weights):
        whose = f"Component {k} (weight {weight:.3f}): " * (model.n_components_ > 1)
        if values.mean.ndim == 2:
            yield f"{whose}Mean, {result.link} link", mean.names, values.mean[k], errors.mean[k]
        else:
            base, *parts = model._parts
            for j, part in enumerate(parts):
                title = f"{whose}Log of the mean of {part} over that of {base}"
                yield title, mean.names, values.mean[k, j], errors.mean[k, j]
        yield f"{whose}Log precision", precision.names, values.precision[k], errors.precision[k]
        if k > 0 and values.mixing is not None:
            title = f"{whose}Log of the weight over that of component 0"
            yield title, mixing.names, values.mixing[k], errors.mixing[k]
    if values.masses is not None:
        cells = result.cells
        for j, m in np.argwhere(cells.has_pile).tolist():
            place = f"{cells.low[j] + cells.span[j] * cells.piles[j, m, 0]:.4g}"
            title = f"Log odds of a point mass at {place}" + f" in {model._parts[j]}" * (
                len(cells.step) > 1
            )
            yield title, mean.names, values.masses[j, m], errors.masses[j, m]
