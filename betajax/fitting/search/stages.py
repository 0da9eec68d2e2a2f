"""The search from beginning to end: on one summary, and on a larger one if doubt remains."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.data.blocks import SINGLE_BLOCK
from betajax.fitting.em_state import EMState, initial_state, transfer
from betajax.fitting.inputs import Inputs
from betajax.fitting.options import Callback
from betajax.fitting.problem import Problem
from betajax.fitting.search.annealing import allowed_effort
from betajax.fitting.search.embedding import embed
from betajax.fitting.search.relabelling import match_labels
from betajax.fitting.search.schedule import Budget, Proposal, Tally, Trial
from betajax.fitting.search.summary import subsample_sizes, summarise
from betajax.fitting.search.trials import SearchState, Stage, continuing, run_trials
from betajax.fitting.settings import SEARCH
from betajax.fitting.stopping import StopState
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, only_if


def search(key: Array, inputs: Inputs, problem: Problem, callback: Callback | None) -> EMState:
    """Return the best run found, ready to be finished on `problem`."""

    def on_summary(size: int | None, earlier: EMState | None) -> tuple[EMState, AnyArray]:
        prepared = _set_up(key, inputs, problem, earlier, size=size)
        summary, thinning, stage, state = inputs.placement.local(prepared)
        state = run_trials(problem if summary is None else summary, stage, state, callback)
        if summary is None:
            return state.best, np.False_
        return _leave_summary(summary, thinning, state, inputs.thorough)

    first, *larger = subsample_sizes(problem, inputs.batch)
    found, in_doubt = on_summary(first, None)
    if not larger:
        return found
    # A component that the subsample can spare may belong to a cluster that only more rows show.
    return only_if(in_doubt, lambda: on_summary(larger[0], found)[0], found)


@program
def _set_up(
    key: Array, inputs: Inputs, problem: Problem, earlier: EMState | None, *, size: int | None
) -> tuple[Problem | None, Array, Stage, SearchState]:
    """Return the summary if one is needed, its thinning, and a search that is about to begin."""
    rule = inputs.rule
    keys = jax.random.split(key, (2, 3))
    summary_key, embedding_key, trial_key = keys[0] if earlier is None else keys[1]
    summary, thinning = summarise(summary_key, problem, inputs.batch, size)
    searched = problem if summary is None else summary
    if summary is not None:
        rough = jnp.maximum(rule.tol, SEARCH.subsample_tol)
        fine = SEARCH.faithful_tol_factor * rule.tol
        rule = rule._replace(tol=jnp.where(thinning > 1, rough, fine))

    blank = _blank_run(searched, inputs.blank_history)
    budget = _budget(inputs, searched, blank, thinning, binned=summary is not None and size is None)
    state = SearchState(blank, blank, jnp.int32(Trial.FRESH), Proposal(), Tally(), jnp.int32(0))
    if earlier is not None:
        state = continuing(state, transfer(earlier, 1 / thinning))
        budget = budget._replace(n_init=jnp.int32(0))
    embedding = embed(embedding_key, searched)
    return summary, thinning, Stage(trial_key, embedding, budget, rule), state


def _blank_run(summary: Problem, history: Array) -> EMState:
    """Return a run that has stopped without a pass, so that any other replaces it."""
    sets = jnp.zeros((len(summary.active), summary.blocks.weights.size), history.dtype)
    params = jax.eval_shape(summary.start, sets)
    origin = jax.tree.map(jnp.zeros_like, jax.eval_shape(summary.family.to_coordinates, params))
    run = initial_state(summary, sets[:, 0] + 1, summary.family.from_coordinates(origin), history)
    return run._replace(stop=StopState(stopped=np.True_))


def _budget(
    inputs: Inputs, summary: Problem, run: EMState, thinning: Array, binned: bool
) -> Budget:
    """Return the budget of a search, which grows with K and with how cheap its trials are."""
    n_rows, size = (
        jnp.maximum(inputs.merged_rows, inputs.batch.x.shape[0]),
        summary.blocks.weights.size,
    )
    # A few merged rows are as cheap and as faithful as bins.
    like_bins = binned | ((inputs.merged_rows > 0) & (size <= SEARCH.n_bins[-1][1]))
    k, (least, most) = summary.active.sum(dtype=jnp.int32), SEARCH.patience_range
    on_bins = jnp.sqrt(n_rows / SEARCH.cheap_rows).clip(*SEARCH.binned_patience)
    scale = jnp.where(like_bins, on_bins, min(SEARCH.cheap_rows / size, 1) ** 0.5)
    patience = jnp.minimum(SEARCH.patience_per_component * k, most).astype(jnp.float32) * scale
    annealing_effort = allowed_effort(summary, run, k)
    # Where annealing is used, it finds what swaps and fresh starts cannot.
    patience = jnp.where(annealing_effort > 0, least, jnp.maximum(patience, least))
    patience = jnp.where(inputs.thorough, jnp.int32(patience), 1)
    n_init, many_rows = jnp.where(k > 1, inputs.n_init, 1), like_bins & (n_rows > SINGLE_BLOCK)
    progress = jnp.where(thinning > 1, SEARCH.subsample_progress, SEARCH.progress)
    allowance = n_init + SEARCH.trials_per_component * k
    return Budget(
        n_init=n_init,
        patience=patience,
        progress=progress.astype(thinning.dtype),
        confirmations=jnp.where(
            many_rows, np.int32(SEARCH.binned_confirmations), SEARCH.confirmations
        ),
        max_trials=allowance + 2 * patience,
        annealing_effort=annealing_effort,
        max_annealed_trials=allowance + SEARCH.max_annealed_trials,
    )


@program
def _leave_summary(
    summary: Problem, thinning: Array, state: SearchState, thorough: Array
) -> tuple[EMState, Array]:
    """Move the best run to all the data. It is in doubt unless a swap was declined there."""
    best = state.best
    if summary.blocks.log_priors is not None:
        # The labels weigh so little in a subsample that a run may have drifted from them.
        mixture = best.iterate.mixture
        ordered = match_labels(summary, mixture.weights, mixture.params)
        best = initial_state(summary, *ordered, best.history)
    in_doubt = (state.tally.declined == 0) & thorough & (summary.active.sum() > 1)
    return transfer(best, thinning), in_doubt
