"""A fitted estimator as a plain-text table."""

import collections
import itertools
from typing import Any

import jax
import numpy as np

from betajax.data.weights import are_frequencies
from betajax.fitting.criteria import Criteria
from betajax.inference.intervals import ConfidenceIntervals
from betajax.mixture import Mixture
from betajax.mixture.inputs import read_points
from betajax.mixture.masses import list_masses
from betajax.mixture.profiles import profiles

_MOST_COLUMNS = 30
_MOST_CATEGORIES = 8
_INTERVAL_WIDTH = 20


class Summary(str):
    """Text that shows as it is in a notebook or at a prompt, without `print`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def summarise(
    model: Any,
    x: Any,
    options: dict[str, Any],
    criteria: Criteria | None,
    intervals: ConfidenceIntervals | None,
    errors: dict[str, Any],
) -> Summary:
    """Lay out the status, the criteria, and each component, and how the columns were recorded."""
    lines, names = _heading(model, criteria), model._column_names()
    d, values = model.means_.shape[1], jax.tree.leaves(model.mixture_.params)[0]
    names = names or [f"x{j}" for j in range(d)]
    # Shapes beyond the columns' own belong to the component as a whole.
    names += ["(shared)"] * (values.shape[1] - d)
    shape_errors = jax.tree.leaves(errors["params"])[0] if errors else None
    shown = range(min(len(names), _MOST_COLUMNS))
    if model.mixture_.cells.freedom is not None and model.informative_.any():
        with jax.enable_x64():
            shown = [
                *dict.fromkeys(line.column for line in profiles(model.mixture_, _MOST_COLUMNS))
            ]  # type: ignore[assignment]
    width = max(len(names[j]) for j in shown)
    ends = getattr(intervals, "means", None)
    interval = "" if ends is None else f"  {'95% interval':{_INTERVAL_WIDTH}}"
    header = f"  {'':{width}}  {'mean':>10}{interval}  {model._params_name}"
    for k in range(model.n_components_):
        weight = _number(model.weights_, errors.get("weights"), k)
        if intervals is not None and errors["weights"][k] > 0:
            weight += f", 95% interval {_interval(intervals.weights, k)}"
        lines += ["", f"Component {k}: weight {weight}", header]
        for j in shown:
            mean = f"{model.means_[k, j]:>10.4g}" if j < d else 10 * " "
            if ends is not None:
                mean += f"  {_interval(ends, (k, j)) if j < d else '':{_INTERVAL_WIDTH}}"
            shapes = (
                _number(values, shape_errors, (k, j, *p)) for p in np.ndindex(values.shape[2:])
            )
            masses = (
                f";  {p[k]:.1%} at {at:.4g}" for (i, at), p in model.point_masses_.items() if i == j
            )
            lines.append(f"  {names[j]:{width}}  {mean}  {',  '.join(shapes)}{''.join(masses)}")
        if len(names) > len(shown):
            lines.append(f"  … and {len(names) - len(shown)} more")
    return Summary("\n".join(lines + _recording(model, names[:d], x, options)))


def profile_clusters(
    model: Any,
    x: Any,
    options: dict[str, Any],
    criteria: Any,
    intervals: ConfidenceIntervals | None,
) -> Summary:
    """Describe a table's components side by side, from the column that separates them most."""
    names, k = model._column_names(), model.n_components_
    table = [["", "separation", *(f"cluster {i}" for i in range(k)), "overall"]]
    table.append(["weight", "", *(f"{weight:.1%}" for weight in model.weights_), ""])
    with jax.enable_x64():
        found = profiles(model.mixture_, _MOST_COLUMNS)
    for j, group in itertools.groupby(found, lambda line: line.column):
        first, *_ = each = sorted(group, key=lambda line: -line.means.max())
        table.append([str(names[j]), f"{first.separation:.2f}"])
        if first.category is None:
            pairs = zip(first.means, first.deviations, strict=True)
            table[-1] += [
                *(f"{_plain(mean, 4)} ({_plain(sd, 2)})" for mean, sd in pairs),
                _plain(first.overall, 4),
            ]
            if intervals is not None:
                ends = (_interval(intervals.means, (i, j)) for i in range(k))
                table.append(["  95% interval", "", *ends])
            continue
        known = model.categories_[names[j]]
        for line in each[:_MOST_CATEGORIES]:
            shares = (f"{share:.0%}" for share in (*line.means, line.overall))
            table.append([f"  {known[line.category]}", "", *shares])
        if len(each) > _MOST_CATEGORIES:
            table.append([f"  … and {len(each) - _MOST_CATEGORIES} more"])
    if n_left := len(names) - len({line.column for line in found}):
        table.append([f"… and {n_left} more"])
    widths = [max(map(len, cells)) for cells in itertools.zip_longest(*table, fillvalue="")]
    rows = (
        "  ".join(
            [label.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=False)]
        ).rstrip()
        for label, *cells in table
    )
    key = f"Dependence: {model.dependence_}. A number is shown as its mean (standard deviation)."
    lines = [*_heading(model, criteria), key, "", *rows, *_recording(model, names, x, options)]
    return Summary("\n".join(lines))


def _plain(value: float, digits: int) -> str:
    """Round to so many significant digits, with an exponent only for the tiny and the huge."""
    return f"{float(f'{value:.{digits}g}'):.9g}"


def _heading(model: Any, criteria: Criteria | None) -> list[str]:
    status = (
        f"{type(model).__name__} with {model.n_components_} component(s): {model.status_.name} "
        f"after {model.n_iter_} iteration(s), log-likelihood {model.log_likelihood_:.2f}"
    )
    lines = [status]
    if model.mixture_.cells.freedom is not None:
        lines.append(
            f"{model.informative_.sum():,} of {len(model.informative_):,} columns are informative."
        )
    if criteria is None:
        return lines
    scores = zip(Criteria._fields[:4], criteria, strict=False)
    return [*lines, "  ".join(f"{name.upper()} {float(value):.2f}" for name, value in scores)]


def _tally_special_values(
    mixture: Mixture, x: Any, options: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Count each column's censored and missing values, in the rows that have weight."""
    mixture, batch, _ = read_points(mixture.replace(masses=None), x, options.get("sample_weight"))
    masks = mixture.family.encoder.special_values(batch.x, mixture.cells)
    if batch.weights is None:
        return {kind: mask.sum(axis=0) for kind, mask in masks.items()}
    counted = are_frequencies(batch.weights, options["weight_kind"])
    repeats = batch.weights if counted else batch.weights > 0
    return {kind: repeats.astype(float) @ mask for kind, mask in masks.items()}


def _recording(model: Any, names: list[str], x: Any, options: dict[str, Any]) -> list[str]:
    """Return a line for each column that is not simply exact and complete."""
    cells, lines, masses = model.mixture_.cells, [], collections.defaultdict(list)
    tallies = {} if x is None else _tally_special_values(model.mixture_, x, options)
    for (j, value), probabilities in list_masses(model.mixture_).items():
        masses[j].append(f"point mass of {model.weights_ @ probabilities:.1%} at {value:.4g}")
    for j, name in enumerate(names):
        notes = [f"{counts[j]:,.0f} {kind}" for kind, counts in tallies.items() if counts[j]]
        notes += masses[j]
        if not cells.varies[j]:
            notes.insert(0, "left out as constant or nearly empty")
        elif cells.step[j] > 0:
            notes.insert(0, f"step {cells.step[j] * cells.span[j]:.4g}")
        if notes:
            lines.append(f"  {name}: {', '.join(notes)}")
    if len(lines) > _MOST_COLUMNS:
        lines[_MOST_COLUMNS:] = [f"  … and {len(lines) - _MOST_COLUMNS} more"]
    return ["", "Recorded values", *lines] if lines else []


def _interval(ends: Any, index: Any) -> str:
    low, high = (end[index] for end in ends)
    return f"{_plain(low, 4)} to {_plain(high, 4)}" if low <= high else "not identified"


def _number(values: np.ndarray, errors: Any, index: Any) -> str:
    text = f"{values[index]:.4g}"
    if errors is None:
        return text
    if not np.isfinite(errors[index]):
        return f"{text} (not identified)"
    return f"{text} ± {errors[index]:.2g}" if errors[index] > 0 else f"{text} (held)"
