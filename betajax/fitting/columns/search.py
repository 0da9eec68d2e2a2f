"""The search of a fit that chooses its columns: a run from each proposed grouping of the rows."""

import functools

import jax
import numpy as np

from betajax.cells import Encoding
from betajax.data.blocks import SINGLE_BLOCK
from betajax.data.devices import Placement
from betajax.fitting.columns import choice
from betajax.fitting.columns.choice import Choice
from betajax.fitting.columns.partitions import Partitions
from betajax.fitting.inputs import Inputs
from betajax.fitting.options import Callback
from betajax.fitting.problem import Problem, encode
from betajax.fitting.search.embedding import embed_rows
from betajax.mixture import Mixture
from betajax.runtime.arrays import take
from betajax.runtime.tracing import AnyArray, to_host

_MOST_STEPS = 40
_LEAST_GAIN, _GAIN_PER_COLUMN = 0.5, 1e-3
"""A run ends when a step shortens the message by fewer nats than these add up to."""
_MOST_RUNS, _RUN_WORK = 4, 4e5
"""So many proposals are run, or as many as have this many components × columns in all."""
_CATCHING_UP = 10
"""A run is abandoned if this multiple of its last gain would not make it the best."""
_UNLIKELY = -60.0
"""The log prior of the components to which a proposal does not assign a row."""


class ColumnSearch:
    """Finds starts for any number of components, on the same rows with the same weights."""

    def __init__(self) -> None:
        self._partitions: Partitions | None = None
        self._unproposed_length: float | None = None
        self._starts: dict[tuple[bytes, bool], Mixture] = {}

    @classmethod
    def if_wanted(cls, inputs: Inputs) -> ColumnSearch | None:
        """Return a new search if the fit is to choose its columns."""
        return cls() if inputs.chooses_columns else None

    def start(self, inputs: Inputs, problem: Problem, callback: Callback | None) -> Mixture:
        """Return the best mixture found, whose cells hold the `freedom` of each column."""
        name = inputs.constraints.active.tobytes(), bool(inputs.thorough)
        if name not in self._starts:
            self._starts[name] = self._search(inputs, problem, callback)
        return self._starts[name]

    def _search(self, inputs: Inputs, problem: Problem, callback: Callback | None) -> Mixture:
        whole = inputs.batch.x.shape[0] <= SINGLE_BLOCK and inputs.placement.mesh is None
        small = problem if whole else encode(_subsample(inputs))
        known: AnyArray = small.blocks.log_priors
        if known is None:
            shape = 1, len(small.active), small.blocks.weights.shape[1]
            known = np.zeros(shape, small.blocks.weights.dtype)
        small = _with_priors(small, np.asarray(known))

        if (init := inputs.init) is not None:
            warm = choice.begin(small)._replace(mixture=small.mixture(init.weights, init.params))
            best = _run(small, warm, np.inf, callback)
        else:
            best = self._best_run(small, bool(inputs.thorough), callback)
        if not whole:
            best = _run(problem, best._replace(length=best.length + np.inf), np.inf, callback)
        return best.mixture

    def _best_run(self, problem: Problem, thorough: bool, callback: Callback | None) -> Choice:
        """Return the best run from a proposal, unless it is no better than equal components."""

        @functools.cache
        def unproposed() -> Choice:
            return _run(problem, choice.begin(problem), np.inf, callback)

        if self._unproposed_length is None:  # It is the same for any number of components.
            self._unproposed_length = float(unproposed().length)
        best, least = None, self._unproposed_length
        size = len(problem.active) * len(problem.encoding.cells.step)
        n_runs = np.clip(int(_RUN_WORK / size), 1, _MOST_RUNS if thorough else 1)
        for log_priors in self._proposals(problem)[:n_runs]:
            proposed = _with_priors(problem, log_priors)
            run = _run(problem, choice.step(proposed, choice.begin(proposed)), least, callback)
            if float(run.length) < least - _LEAST_GAIN:
                best, least = run, float(run.length)
        return best or unproposed()

    def _proposals(self, problem: Problem) -> list[np.ndarray]:
        """Return log priors, (1, K, B), that assign the rows and agree with any labels."""
        k, blocks = int(problem.active.sum()), problem.blocks
        weights, known = np.asarray(blocks.weights), np.asarray(blocks.log_priors)
        rows = np.flatnonzero(weights[0])
        if not 1 < k <= len(rows):
            return []
        if self._partitions is None:
            points = np.asarray(embed_rows(problem))
            self._partitions = Partitions(points.T[rows], weights[0, rows])
        proposals = []
        for labels in self._partitions.propose(k):
            log_priors = known + known.dtype.type(_UNLIKELY)
            log_priors[0, _in_order_of(known[0, :k][:, rows], labels), rows] -= _UNLIKELY
            proposals.append(log_priors)
        return proposals


def averaged(inputs: Inputs, problem: Problem) -> Problem:
    """Return the problem with the mean log-density over each cell, whose M-step is exact.

    A table of levels would cost tens of integrals for every column and component.
    """
    cells, flags = inputs.encoding
    if not jax.tree.leaves(flags):
        return problem
    return encode(inputs._replace(encoding=Encoding(cells, flags.with_levels(None))))


def _in_order_of(log_priors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Renumber the groups so that they agree best with the rows' priors, (K, N)."""
    if not log_priors.any():
        return labels
    from scipy.optimize import linear_sum_assignment  # Slow to import, and rarely needed.

    agreement = (labels == np.arange(len(log_priors))[:, None]) @ np.exp(log_priors).T
    return linear_sum_assignment(agreement, maximize=True)[1][labels]


def _with_priors(problem: Problem, log_priors: AnyArray) -> Problem:
    return problem._replace(blocks=problem.blocks._replace(log_priors=log_priors))


def _subsample(inputs: Inputs) -> Inputs:
    """Return the inputs for one block of evenly spaced rows."""
    batch, (cells, flags) = to_host(inputs.batch), inputs.encoding
    rows = np.flatnonzero(batch.weights)
    batch = take(batch, rows[:: -(-len(rows) // SINGLE_BLOCK)])
    return inputs._replace(
        batch=batch.padded(inputs.family.encoder.padding),
        placement=Placement(),
        encoding=Encoding(cells, flags.with_levels(None)),
    )


def _run(problem: Problem, run: Choice, target: float, callback: Callback | None) -> Choice:
    """Take steps while they shorten the message, and while it may yet fall below the `target`."""
    before = float(run.length)
    for _ in range(_MOST_STEPS):
        run = choice.step(problem, run)
        length = float(run.length)
        if callback is not None:
            callback(1, -length + float(problem.offset))
        gain, before = before - length, length
        if (
            not gain > _LEAST_GAIN + _GAIN_PER_COLUMN * run.mixture.n_columns
            or length - _CATCHING_UP * gain > target
        ):
            break
    return run
