"""A heat map of what sets the components apart."""

import itertools

import numpy as np
from matplotlib.axes import Axes

from betajax.data.arguments import check_count
from betajax.mixture.profiles import profiles
from betajax.plot.inputs import Model, as_axes, column_names, mixture_of

_MOST_CATEGORIES = 4
_LIMIT = 2.0


def heatmap(model: Model, *, n_columns: int = 12, ax: Axes | None = None) -> Axes:
    """Draw each component's mean in the columns that separate the components most.

    The colour is the distance from the overall mean, in overall standard deviations, and the text
    is the mean in the column's own units. A categorical column gets a line for each of the four
    categories whose shares differ most.

    Parameters
    ----------
    model : Mixture, FitResult, Selection or fitted estimator
        An estimator supplies the names of the columns and of the categories.
    n_columns : int, default 12
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    mixture, lines = mixture_of(model), []
    names = list(getattr(model, "_column_names", lambda: None)() or column_names(None, mixture))
    found = profiles(mixture, check_count("n_columns", n_columns, 1))
    for _, group in itertools.groupby(found, lambda line: line.column):
        ranked = sorted(group, key=lambda line: -np.ptp(line.means).round(9))
        # The second of two categories repeats the first.
        lines += ranked[-1:] if len(ranked) == 2 else ranked[:_MOST_CATEGORIES]

    ax, labels = as_axes(ax), []
    scores = np.array([line.scores for line in lines])
    image = ax.imshow(scores, cmap="RdBu_r", vmin=-_LIMIT, vmax=_LIMIT, aspect="auto")
    for i, line in enumerate(lines):
        name, form = names[line.column], "{:.3g}" if line.category is None else "{:.0%}"
        if line.category is not None:
            known = getattr(model, "categories_", {}).get(name)
            name = f"{name} = {line.category if known is None else known[line.category]}"
        labels.append(str(name))
        for k, (mean, score) in enumerate(zip(line.means, line.scores, strict=True)):
            colour = "white" if abs(score) > 0.6 * _LIMIT else "black"
            ax.text(k, i, form.format(mean), ha="center", va="center", color=colour, size="small")
    ax.set_yticks(range(len(lines)), labels, parse_math=False)
    shares = mixture.weights / mixture.weights.sum()
    ax.set_xticks(range(len(shares)), [f"{k}\n{share:.0%}" for k, share in enumerate(shares)])
    ax.set_xlabel("component and its weight")
    ax.figure.colorbar(image, ax=ax, label="standard deviations from the overall mean")
    return ax
