import signal

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import betajax as bj
from tests.helpers import (
    KEY,
    OLKIN_LIU,
    SIMPLEX,
    THREE,
    assert_recovers,
    beta_log_prob,
    draw,
    is_finite,
)

X = draw(THREE, 1000)
SIX = np.array([0.1, 0.12, 0.15, 0.8, 0.85, 0.9])


def test_one_component_has_the_known_shapes():
    result = bj.fit(KEY, [0.21, 0.22, 0.23, 0.24, 0.26, 0.29, 0.35], 1)
    np.testing.assert_allclose(result.mixture.params[0, 0], [25.40645, 73.34436], rtol=1e-6)


@pytest.mark.parametrize("shapes", [(2, 5), (0.02, 3), (0.3, 0.4), (1e5, 1e5), (3, 1e5), (2, 1e11)])
def test_one_component_is_scipys_fit(shapes):
    x = np.random.default_rng(1).beta(*shapes, 60)
    found = np.asarray(bj.fit(KEY, x, 1).mixture.params[0, 0])
    if shapes[1] > 1e6:  # SciPy's solver gives up here, where a Beta is a Gamma to ten digits.
        a, _, scale = stats.gamma.fit(x, floc=0)
        np.testing.assert_allclose(found, [a, 1 / scale], rtol=1e-6)
    else:
        np.testing.assert_allclose(found, stats.beta.fit(x, floc=0, fscale=1)[:2], rtol=1e-5)


@pytest.mark.parametrize("truth", [THREE, OLKIN_LIU, SIMPLEX])
def test_fit_recovers_the_mixture_at_a_stationary_point(truth):
    x = draw(truth, 1000)
    result = bj.fit(KEY, x, truth.n_components, family=truth.family, tol=1e-10)
    assert result.status == bj.Status.CONVERGED
    assert_recovers(result.mixture, truth, shapes=0.25, weights=0.04)
    assert result.log_likelihood == pytest.approx(
        float(bj.log_likelihood(result.mixture, x)), abs=1e-8
    )
    assert result.log_likelihood > bj.log_likelihood(truth, x)
    slope = jax.grad(
        lambda free: bj.log_likelihood(bj.constrain(result.mixture, free), x, clean=True)
    )
    assert max(np.abs(leaf).max() for leaf in slope(bj.unconstrain(result.mixture))) < 1e-3
    history = result.history[: result.n_iter]
    assert (np.diff(history) > -1e-8).all()
    assert history[-1] == result.log_likelihood


def test_a_general_optimiser_finds_nothing_better():
    result = bj.fit(KEY, X, 3)

    def loss(v):
        weights = np.exp(v[:3]) / np.exp(v[:3]).sum()
        return -beta_log_prob(
            THREE.replace(weights=weights, params=np.exp(v[3:]).reshape(3, 2, 2)), X
        ).sum()

    start = np.log(np.r_[result.mixture.weights, result.mixture.params.ravel()])
    assert (
        -optimize.minimize(loss, start, method="BFGS", tol=1e-2).fun < result.log_likelihood + 2e-3
    )


def test_extreme_shapes_in_one_mixture():
    truth = THREE.replace(
        params=[[[0.02, 3], [2, 2]], [[1e5, 1e5], [50, 1e5]], [[9, 1], [0.3, 0.9]]]
    )
    result = bj.fit(KEY, draw(truth, 1000), 3)
    assert result.status == bj.Status.CONVERGED
    assert_recovers(result.mixture, truth, shapes=0.3, weights=0.04)


def test_without_acceleration_it_is_textbook_em():
    start = mixture = THREE.replace(params=THREE.params[::-1] ** 0.5, weights=np.ones(3) / 3)
    for _ in range(5):
        mixture, _ = bj.em_step(mixture, X)
    result = bj.fit(KEY, X, 3, init=start, accelerate=False, max_iter=5)
    assert (result.status, result.n_iter) == (bj.Status.MAX_ITER, 5)
    assert_recovers(result.mixture, mixture, shapes=1e-9, weights=1e-9)
    slow, fast = (bj.fit(KEY, X, 3, init=start, accelerate=a) for a in (False, True))
    assert fast.n_iter < slow.n_iter
    assert slow.log_likelihood == pytest.approx(float(fast.log_likelihood), abs=2e-3)


def test_labels_do_not_depend_on_the_seed():
    for seed in range(4):
        mixture = bj.fit(jax.random.key(seed), SIX, 2).mixture
        assert bj.responsibilities(mixture, SIX).argmax(axis=1).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "params", [np.ones((2, 1, 2)), [[[1, 1]], [[1.001, 1]]], np.full((2, 1, 2), np.nan)]
)
def test_a_useless_start_is_replaced(params):
    result = bj.fit(KEY, SIX, 2, init=bj.Mixture(bj.Beta(), [0.5, 0.5], params))
    assert result.status == bj.Status.CONVERGED
    assert result.log_likelihood == pytest.approx(bj.fit(KEY, SIX, 2).log_likelihood)


def test_a_warm_start_is_judged_on_the_new_data_and_keeps_its_order():
    x = np.array([0.1, 0.12, 0.2, 0.7, 0.8, 0.85])
    first = bj.fit(KEY, x, 2).mixture
    result = bj.fit(KEY, 1 - x, 2, init=first.replace(params=first.params[::-1]))
    assert result.status == bj.Status.CONVERGED
    np.testing.assert_allclose(result.mixture.params, first.params[..., ::-1], rtol=1e-3)


def test_an_unfinished_fit_describes_the_run_it_returns():
    result = bj.fit(KEY, X, 3, n_init=10, max_iter=2)
    assert (result.status, result.n_iter) == (bj.Status.MAX_ITER, 2)
    assert result.log_likelihood == pytest.approx(bj.log_likelihood(result.mixture, X))


@pytest.mark.parametrize(("x", "k"), [([0.3] * 5, 1), ([0.3] * 5, 2), ([0.4], 2), ([0.2, 0.7], 2)])
def test_too_few_distinct_rows_are_degenerate_but_finite(x, k):
    result = bj.fit(KEY, x, k)
    assert result.status == bj.Status.DEGENERATE
    assert is_finite(result)


@pytest.mark.slow
def test_a_component_that_adds_nothing_is_degenerate():
    for key in jax.random.split(KEY, 100):
        result = bj.fit(key, [0.02, 0.03, 0.05, 0.06, 0.93, 0.95, 0.97], 3)
        assert result.status == bj.Status.DEGENERATE
    chunks = bj.Chunks([np.array([0.02, 0.03, 0.05, 0.06, 0.93, 0.95, 0.97])])
    assert bj.fit(KEY, chunks, 3).status == bj.Status.DEGENERATE


def test_the_statistics_are_those_of_an_e_step_at_the_result():
    result = bj.fit(KEY, X, 3)
    chex.assert_trees_all_close(result.statistics, bj.e_step(result.mixture, X), rtol=1e-9)


@pytest.mark.slow
def test_known_labels_fix_the_order():
    labels = np.full(1000, -1)
    shares = np.asarray(bj.responsibilities(THREE, X))
    for label, component in enumerate([2, 0, 1]):
        labels[np.argsort(-shares[:, component])[:5]] = label
    found = bj.fit(KEY, X, 3, labels=labels).mixture
    np.testing.assert_allclose(found.params, THREE.params[[2, 0, 1]], rtol=0.25)


def test_same_seed_same_bits_and_no_second_compilation():
    first, compiled = bj.fit(KEY, X, 3), []

    def listen(event, duration, **_):
        compiled.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        again = bj.fit(KEY, X, 3)
        bj.fit(KEY, draw(THREE, 990, 1), 3, tol=1e-5, n_init=3, max_iter=50)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == []
    np.testing.assert_array_equal(first.mixture.params, again.mixture.params)


def test_ctrl_c_interrupts_and_leaves_the_estimator_as_it_was():
    model = bj.BetaMixture(3, random_state=0).fit(X)
    before = model.shapes_.copy()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.set_params(n_init=10**6).fit(1 - X)
    finally:
        signal.signal(signal.SIGALRM, previous)
    np.testing.assert_array_equal(model.shapes_, before)


def test_methylation_column_reaches_the_best_known_likelihood(data_dir):
    x = pd.read_csv(data_dir / "methylation/betaclust_pca_methylation.csv")["FFPE_benign_1"]
    for seed in range(5):
        result = bj.fit(jax.random.key(seed), x, 3)
        assert beta_log_prob(result.mixture, x.to_numpy()[:, None]).sum() >= 976.4
