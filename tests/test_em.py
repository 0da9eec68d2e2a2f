import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import betajax as bj
from tests.helpers import OLKIN_LIU, SIMPLEX, THREE, draw

MIXTURES = [THREE, OLKIN_LIU, SIMPLEX]


@pytest.mark.slow
@pytest.mark.parametrize("truth", MIXTURES)
@given(seed=st.integers(0, 2**31), rounded=st.booleans())
def test_em_step_never_lowers_the_likelihood(truth, seed, rounded):
    rng = np.random.default_rng(seed)
    x = draw(truth.replace(params=truth.params * 10 ** rng.uniform(-0.5, 3)), 200, seed)
    if rounded:
        x[:2] = np.eye(x.shape[1])[:2]
        x = x.round(2)
    else:
        x = x.clip(1e-9, 1 - 1e-9)
    start = 10 ** rng.uniform(-1.7, 5, truth.params.shape)
    cells = bj.find_cells(x, family=truth.family, resolution=0.01 * rounded)
    mixture, trace = bj.Mixture(truth.family, truth.weights, start, cells), []
    total_shape = 0
    for _ in range(8):
        mixture, info = bj.em_step(mixture, x)
        trace.append(info.log_likelihood)
        total_shape = max(total_shape, float(mixture.params.sum()))
    # A log-density is a difference of terms of a few times the shapes, which a collapse makes huge.
    rounding = 16 * np.finfo(float).eps * total_shape
    assert (np.diff(trace) >= -1e-8 * (1 + np.abs(trace[:-1])) - rounding).all()


@pytest.mark.parametrize("mixture", MIXTURES)
def test_m_step_maximises_the_expected_log_likelihood(mixture):
    x = draw(mixture, 200)
    sums = bj.e_step(mixture, x)
    best = bj.m_step(mixture, sums)
    np.testing.assert_allclose(best.weights, sums.counts / 200)
    slope = jax.grad(lambda p: bj.expected_log_likelihood(best.replace(params=p), sums))(
        best.params
    )
    assert np.abs(slope * best.params).max() < 1e-5


def test_expected_log_likelihood_is_the_appendix_formula():
    x = draw(OLKIN_LIU, 200)
    sums, shares = bj.e_step(OLKIN_LIU, x), np.asarray(bj.responsibilities(OLKIN_LIU, x))
    other = OLKIN_LIU.replace(weights=[0.7, 0.3], params=[[1, 2, 3], [6, 5, 4]])
    a, total = other.params[:, :-1], other.params.sum(axis=1)
    terms = (
        np.log(other.weights)
        + np.log(x) @ (a - 1).T
        - np.log1p(-x) @ (a + 1).T
        + special.gammaln(total)
        - special.gammaln(other.params).sum(axis=1)
        - np.log1p((x / (1 - x)).sum(axis=1, keepdims=True)) * total
    )
    assert bj.expected_log_likelihood(other, sums) == pytest.approx((shares * terms).sum())


def test_statistics_add_across_batches_and_blocks():
    x = draw(THREE, 6400)
    whole, parts = bj.e_step(THREE, x), sum(bj.e_step(THREE, part) for part in np.split(x, 32))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-11), whole, parts)
    assert whole.log_likelihood == pytest.approx(bj.log_likelihood(THREE, x))


def test_priors_give_the_posterior_mode():
    sums = bj.e_step(THREE, draw(THREE, 200))
    mode = bj.m_step(THREE, sums, weight_concentration_prior=11, shape_prior=(2, 0.5))
    np.testing.assert_allclose(mode.weights, (sums.counts + 10) / 230)
    slope = jax.grad(lambda p: bj.expected_log_likelihood(mode.replace(params=p), sums))(
        mode.params
    )
    np.testing.assert_allclose(slope, 0.5 - 2 / mode.params, atol=1e-6)


def test_row_priors_multiply_the_weights():
    x, factors = draw(THREE, 200), np.random.default_rng(0).random((200, 3))
    joint = (
        stats.beta.pdf(x[:, None], *np.moveaxis(THREE.params, -1, 0)).prod(2)
        * THREE.weights
        * factors
    )
    expected = joint / joint.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(bj.responsibilities(THREE, x, row_prior=factors), expected)
    np.testing.assert_allclose(bj.e_step(THREE, x, row_prior=factors).counts, expected.sum(axis=0))


def test_online_steps_approach_the_truth():
    mixture, running = THREE.replace(params=THREE.params**0.5, weights=[1, 1, 1]), None
    for batch in np.split(draw(THREE, 100_000), 500):
        mixture, running = bj.online_step(mixture, running, batch)
    np.testing.assert_allclose(mixture.params, THREE.params, rtol=0.08)
    assert running.counts.sum() == pytest.approx(100_000)


@pytest.mark.parametrize("decay", [-1, 0.5, 1.1, np.nan])
def test_a_decay_that_cannot_converge_is_refused(decay):
    with pytest.raises(ValueError, match=r"decay must be one number in \(0.5, 1\]"):
        bj.online_step(THREE, None, draw(THREE, 200), decay=decay)
