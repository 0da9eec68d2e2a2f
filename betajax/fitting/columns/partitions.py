"""Groups of rows from which to start on a table whose columns are mostly noise.

EM cannot move a row whose own values have shaped its component in thousands of columns, and have
helped to choose those columns. Here each row is judged by a model that was fitted without it. The
model takes the embedding for normal, so it has a closed form and needs no compilation. Nothing is
drawn at random, so every key gives the same answer.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

_FOLDS, _SWEEPS = 6, 8
_MOST_AXES = 34
_SPARE_GROUPS, _MOST_PAIRS = 5, 21
"""Merging begins with so many more groups, and weighs so many of the nearest pairs."""
_CLIP = 4.0
"""The standard deviations beyond which a value counts no further."""
_PRIOR_ROWS = 3.0
"""A group's variance is pulled towards that within all the groups by so many rows."""
_SPREAD_PRICE = 3.0
"""The nats that a variance costs."""
_WORK = 3e7
"""About so many values × starts are refined, beyond the two best starts."""


class _Model(NamedTuple):
    """What some rows say about K groups. Arrays are (K, D) or (D,)."""

    means: np.ndarray
    variances: np.ndarray
    relevance: np.ndarray  # The probability that each coordinate tells the groups apart.
    evidence: float


class Partitions:
    """Proposes groups for the rows of `points`, (N, D), which have positive `weights`, (N,)."""

    def __init__(self, points: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights.astype(np.float32)
        self.shares = self.weights / self.weights.sum()
        points = np.array(points, np.float32, order="C")
        for _ in range(2):
            points -= self.shares @ points
            points /= np.sqrt(self.shares @ points**2) + 1e-20
            points.clip(-_CLIP, _CLIP, out=points)
        self.points, self.squares = points, points**2
        # A value stands for a cell as wide as the mean gap, so that ties earn a group little.
        ordered = np.sort(points, axis=0)
        n_gaps = (ordered[1:] > ordered[:-1]).sum(axis=0, dtype=np.float32).clip(1)
        self.blur = ((ordered[-1] - ordered[0]) / n_gaps) ** 2 / 12 + 1e-4

    def propose(self, n_groups: int) -> list[np.ndarray]:
        """Return different ways to label the rows, (N,), the most promising first."""
        found: dict[bytes, tuple[float, np.ndarray]] = {}

        def is_new(labels: np.ndarray) -> bool:
            _, firsts, places = np.unique(labels, return_index=True, return_inverse=True)
            name = firsts[places].tobytes()
            if len(firsts) < n_groups or name in found:
                return False
            found[name] = self._model(*self._add_up(labels, n_groups)).evidence, labels
            return True

        def ranked() -> list[np.ndarray]:
            return [labels for _, labels in sorted(found.values(), key=lambda entry: -entry[0])]

        for axes in self._axes:
            for n_axes in {n_groups - 1, n_groups + 2, 2 * n_groups + 8}:
                is_new(_cut_tree(axes[:, :n_axes], n_groups))
        for axes in self._axes[:2]:
            is_new(self._merge(_cut_tree(axes, n_groups + _SPARE_GROUPS), n_groups))
        results = []
        for labels in ranked()[: 2 + int(_WORK / self.points.size)]:
            path = [labels]
            while len(path) <= _SWEEPS and is_new(moved := self._sweep(path[-1], n_groups)):
                path.append(moved)
            results.append(next(each for each in ranked() if any(each is step for step in path)))
        return [each for each in ranked() if any(each is result for result in results)]

    @functools.cached_property
    def _axes(self) -> list[np.ndarray]:
        """Return the principal components of three views of the coordinates.

        The second plays down outliers. The third has only the coordinates that are nearest to two
        points, which show groups that too few coordinates have for the first two to find them.
        """
        moment = functools.partial(np.einsum, "i,ij,ij->j", self.shares, self.squares)
        skewness, kurtosis = moment(self.points), moment(self.squares)
        varying = np.where(kurtosis > 0, kurtosis - skewness**2 + 24 * self.blur, np.inf)
        fewest = np.argsort(varying)[: 2 + int(len(varying) ** 0.5 / 2)]
        views = self.points, self.points / kurtosis.clip(1) ** 2, self.points[:, fewest]
        return [*map(_principal_components, views)]

    def _add_up(
        self, labels: np.ndarray, n_groups: int, rows: slice = slice(None)
    ) -> list[np.ndarray]:
        """Return each group's weight among some `rows`, its sums and its sums of squares."""
        members = (labels[rows] == np.arange(n_groups)[:, None]) * self.weights[rows]
        counts = members.sum(axis=1, keepdims=True)
        return [counts, members @ self.points[rows], members @ self.squares[rows]]

    def _model(self, counts: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> _Model:
        """Weigh a mean for each group, and perhaps a variance, against one normal distribution."""
        counts, n, extra = counts.clip(0), counts.sum(), len(counts) - 1
        means = sums / (counts + 1e-3)
        scatter = (squares - sums * means).clip(0) + counts * self.blur
        whole = (squares.sum(axis=0) / n - (sums.sum(axis=0) / n) ** 2).clip(0) + self.blur
        within = scatter.sum(axis=0) / n
        own = (scatter + _PRIOR_ROWS * within) / (counts + _PRIOR_ROWS)
        price = (np.log1p(counts).sum() - np.log1p(n)) / 2
        by_means = (n - 1 - extra) / 2 * np.log(whole / within) - price
        by_spreads = counts[:, 0] @ np.log(within / own) / 2 - extra * _SPREAD_PRICE
        gains = (by_means + by_spreads.clip(0)).clip(-40)

        share = 0.1
        for _ in range(4):
            relevance = expit(gains + float(logit(share)))
            share = (float(relevance.sum()) + 0.5) / (len(gains) + 1)
        evidence = np.maximum(gains + np.log(share), np.log1p(-share)).sum(dtype=float)
        evidence -= np.log(np.maximum(relevance, 1 - relevance)).sum()
        evidence += (counts * np.log(counts / n + 1e-30)).sum()
        variances = np.where(by_spreads > 0, own, within) + within / (counts + within)
        return _Model(means, variances, relevance, evidence)

    def _merge(self, labels: np.ndarray, n_groups: int) -> np.ndarray:
        """Join groups, two at a time. Unlike Ward's method, this allows for unequal spreads."""
        parts = self._add_up(labels, labels.max() + 1)
        while (size := len(parts[0])) > n_groups:
            places = np.arange(size)
            pairs = [*itertools.combinations(places, 2)]
            if len(pairs) > _MOST_PAIRS:
                means = parts[1] / parts[0]
                products = means @ means.T
                pairs.sort(key=lambda p: products[p, p].sum() - 2 * products[p])
            targets = [
                np.where(places == j, i, places - (places > j)) for i, j in pairs[:_MOST_PAIRS]
            ]
            joins = ((target == places[:-1, None]).astype(np.float32) for target in targets)
            evidence = [self._model(*(join @ part for part in parts)).evidence for join in joins]
            target = targets[np.argmax(evidence)]
            labels, parts = target[labels], [(target == places[:-1, None]) @ part for part in parts]
        return labels

    def _sweep(self, labels: np.ndarray, n_groups: int) -> np.ndarray:
        """Move each fold of the rows to the groups that the other rows predict for them."""
        labels, totals = labels.copy(), self._add_up(labels, n_groups)
        # With few rows every one counts, so only one is left out at a time.
        n_folds = len(labels) if len(labels) <= 4 * _FOLDS else _FOLDS
        for fold in range(n_folds):
            rows = slice(fold, None, n_folds)
            rest = [*map(np.subtract, totals, self._add_up(labels, n_groups, rows), strict=True)]
            means, variances, relevance, _ = self._model(*rest)
            precisions = relevance / variances
            scores = (
                self.points[rows] @ (precisions * means).T - self.squares[rows] @ precisions.T / 2
            )
            scores -= ((precisions * means**2).sum(axis=1) + np.log(variances) @ relevance) / 2
            labels[rows] = (scores + np.log(rest[0][:, 0].clip(0) + 0.5)).argmax(axis=1)
            totals = [*map(np.add, rest, self._add_up(labels, n_groups, rows), strict=True)]
        return labels


def _principal_components(points: np.ndarray) -> np.ndarray:
    """Return the rows' scores on the leading axes, from the smaller of the two Gram matrices."""
    wide = len(points) < points.shape[1]
    variances, axes = np.linalg.eigh(points @ points.T if wide else points.T @ points)
    leading = slice(-1, -_MOST_AXES - 1, -1)
    axes = axes[:, leading]
    return axes * np.sqrt(variances[leading].clip(0)) if wide else points @ axes


def _cut_tree(points: np.ndarray, n_groups: int) -> np.ndarray:
    """Return the groups of Ward's method."""
    from scipy.cluster.hierarchy import fcluster, ward  # Slow to import, and rarely needed.

    return fcluster(ward(np.asarray(points, float)), n_groups, "maxclust") - 1
