"""`fit` inside other programs: vmap, scan, grad, and a user's own family."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import betajax as bj
from betajax.runtime import compiled
from betajax.runtime.arrays import take
from tests.helpers import KEY, ROUNDED, THREE, assert_recovers, draw

TWO = bj.Mixture(bj.Beta(), [0.4, 0.6], [[[2, 9]], [[8, 3]]])


@pytest.mark.slow
def test_each_member_of_a_batch_is_fitted_as_if_alone():
    x = np.stack([draw(TWO, 128, seed)[:, 0] for seed in range(6)])
    weights = np.ones_like(x)
    x[1, 5], weights[2, 100:], x[2, 100:] = 1.5, 0, np.inf
    x[3], x[4], weights[5] = draw(ROUNDED, 128)[:, 0].round(1), 0.3, 0

    def fit(x, weights):
        # A traced search does not know the rounded member's levels, so it comes by another path.
        return bj.fit(KEY, x, 2, sample_weight=weights, tol=1e-14)

    batch = jax.jit(jax.vmap(fit))(x, weights)
    assert batch.status.tolist() == [0, bj.Status.INVALID_INPUT, 0, 0, bj.Status.DEGENERATE, 3]
    assert np.isnan(batch.mixture.params[1]).all()
    for member in (0, 2, 3):
        alone = fit(x[member], weights[member])
        found = jax.tree.map(lambda leaf, member=member: leaf[member], batch)
        assert_recovers(found.mixture, alone.mixture, shapes=1e-6, weights=1e-7)
        chex.assert_trees_all_close(found.mixture.cells, alone.mixture.cells)
        assert found.log_likelihood == pytest.approx(float(alone.log_likelihood))


@pytest.mark.slow
def test_a_scan_of_warm_starts_survives_bad_batches():
    batches = np.stack([draw(TWO, 500, seed) for seed in range(5)]).astype(np.float32)
    batches[1, 0], batches[3] = -1, 0.5

    @chex.assert_max_traces(n=1)
    def step(mixture, x):
        result = bj.fit(KEY, x, 2, init=mixture, clean=True)
        return result.mixture, result

    with jax.enable_x64(False):
        program = jax.jit(lambda batches: jax.lax.scan(step, TWO, batches)[1])
        results = program(batches)
        assert "callback" not in program.lower(batches).as_text()
    assert results.status.tolist() == [0, bj.Status.INVALID_INPUT, 0, bj.Status.DEGENERATE, 0]
    np.testing.assert_allclose(results.mixture.params[::2], [TWO.params] * 3, rtol=0.35)


@pytest.mark.slow
def test_gradients_through_a_fit_match_finite_differences():
    x = np.append(draw(TWO, 126), [0, 1])
    weights = np.random.default_rng(0).uniform(0.5, 1.5, 128)
    cells = bj.find_cells(x)

    def outcome(x, weights):
        result = bj.fit(KEY, x, 2, sample_weight=weights, cells=cells, tol=1e-14)
        return (
            result.mixture.weights[0]
            + jnp.log(result.mixture.params).sum()
            + result.log_likelihood / 9
        )

    slopes = jax.grad(outcome, (0, 1))(x, weights)
    moves = np.random.default_rng(1).normal(size=(2, 128)) * [x * (1 - x), weights]
    for slope, (dx, dw) in zip(slopes, [(1e-4 * moves[0], 0), (0, 1e-4 * moves[1])], strict=True):
        difference = (outcome(x + dx, weights + dw) - outcome(x - dx, weights - dw)) / 2
        assert slope @ (dx + dw) == pytest.approx(float(difference), rel=1e-5)


def test_samples_are_differentiable_in_the_shapes():
    def mean(shapes):
        return bj.sample(KEY, bj.Mixture(bj.Beta(), [1], shapes), 20_000)[0].mean()

    np.testing.assert_allclose(
        jax.grad(mean)(jnp.array([[[2.0, 6.0]]])), [[[6 / 64, -2 / 64]]], rtol=0.02
    )


@pytest.mark.slow
def test_optax_trains_a_mixture_to_the_same_optimum():
    x, optimizer = draw(TWO, 128), optax.adam(0.05)

    def step(state, _):
        free, memory = state
        slope = jax.grad(lambda free: -bj.log_likelihood(bj.constrain(TWO, free), x, clean=True))(
            free
        )
        with jax.numpy_dtype_promotion("standard"):  # Adam's own code needs it.
            updates, memory = optimizer.update(slope, memory)
        return (optax.apply_updates(free, updates), memory), None

    free = bj.unconstrain(TWO)
    (free, _), _ = jax.lax.scan(step, (free, optimizer.init(free)), length=600)
    assert_recovers(
        bj.constrain(TWO, free), bj.fit(KEY, x, 2, tol=1e-9).mixture, shapes=2e-3, weights=1e-3
    )


def test_standard_errors_cover_the_truth():
    covered = []
    for seed in range(300):
        x = draw(THREE, 1000, seed)
        found = bj.fit(KEY, x, 3, init=THREE).mixture
        errors = bj.standard_errors(found, x)
        distances = np.r_[
            (found.weights - THREE.weights) / errors.weights,
            ((found.params - THREE.params) / errors.params).ravel(),
        ]
        covered.append(np.abs(distances) < 1.96)
    assert 0.93 < np.mean(covered) < 0.97
    with pytest.raises(ValueError, match="limited to"):
        bj.standard_errors(
            bj.Mixture(bj.Beta(), [1], np.ones((1, 1001, 2))), np.full((1, 1001), 0.5)
        )


@pytest.mark.slow
def test_a_traced_label_that_names_no_component_is_invalid_input():
    x, labels = draw(TWO, 128), np.full((2, 128), -1)
    labels[:, 0] = 1, 2
    results = jax.vmap(lambda labels: bj.fit(KEY, x, 2, labels=labels))(labels)
    assert results.status.tolist() == [bj.Status.CONVERGED, bj.Status.INVALID_INPUT]


@pytest.mark.slow
def test_a_bare_vmap_uses_threads_and_gives_each_member_its_own_fit(monkeypatch):
    batch = np.stack([draw(THREE, 400, seed) for seed in range(4)])
    batch[1, :9, 0], batch[2, :40, 1], batch[3, 0, 0] = 0, np.nan, 7
    keys, pools = jax.random.split(KEY, 4), []
    monkeypatch.setattr(compiled, "count_cores", lambda: pools.append(1) or 3)
    fit_all = jax.vmap(lambda key, x: bj.fit(key, x, 3, tol=1e-8))
    results, in_turn = fit_all(keys, batch), jax.jit(fit_all)(keys, batch)
    assert len(pools) == 1
    assert results.status.tolist() == in_turn.status.tolist() == [0, 0, 0, bj.Status.INVALID_INPUT]
    np.testing.assert_allclose(results.mixture.params, in_turn.mixture.params, rtol=1e-4)
    alone = [bj.log_likelihood(take(results.mixture, i), batch[i]) for i in range(3)]
    np.testing.assert_allclose(results.log_likelihood[:3], alone)


@pytest.mark.slow
def test_the_gradient_of_a_batch_of_fits_matches_a_finite_difference():
    batch = np.random.default_rng(0).beta(2, 3, (2, 60))

    def total(x):
        return jax.vmap(lambda v: bj.fit(KEY, v, 1, tol=1e-12))(x).mixture.params.sum()

    nudge = 1e-5 * (np.arange(120).reshape(2, 60) == 70)
    expected = (total(batch + nudge) - total(batch - nudge)) / 2e-5
    assert jax.grad(total)(batch)[1, 10] == pytest.approx(float(expected), rel=1e-3)
