"""Differences of mixtures, effective sample sizes and states."""

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import betajax as bj
from betajax.conjugate import effective_sample_size
from tests.helpers import SIMPLEX, THREE

shapes = st.floats(-0.5, 6).map(np.exp)


def betas(weights, pairs, **options):
    return bj.Mixture(bj.Beta(), weights, np.array(pairs, float)[:, None], **options)


PRIOR = betas([0.8, 0.2], [[20, 60], [2, 2]])


@given(shapes, shapes, shapes, shapes, st.floats(0.01, 0.99))
def test_the_difference_agrees_with_quadrature(a, b, c, e, share):
    d = special.betaincinv(a, b, share) - 2 * c / (c + e) + 0.5
    first, second = betas([1], [[a, b]]), betas([1], [[c, e]], bounds=(-0.5, 1.5))

    def height(u):
        return special.betainc(a, b, np.clip(d + 2 * special.betaincinv(c, e, u) - 0.5, 0, 1))

    marks = special.betaincinv(a, b, [0, 1e-6, 0.01, 0.5, 0.99, 1 - 1e-6, 1])
    cuts = np.r_[0, special.betainc(c, e, np.clip((marks - d + 0.5) / 2, 0, 1)), 1]
    truth = np.nansum(integrate.tanhsinh(height, cuts[:-1], cuts[1:], atol=1e-9).integral)
    assert_allclose(bj.difference_cdf(first, second, d), truth, atol=1e-6)


@pytest.mark.parametrize("pair", [(1e-4, 30), (30, 1e-3), (0.01, 0.01), (1e7, 1e7)])
def test_either_of_two_equal_variables_is_as_likely_to_be_larger(pair):
    assert_allclose(bj.difference_cdf(betas([1], [pair]), betas([1], [pair]), 0.0), 0.5, 1e-6)


@pytest.mark.slow
def test_quantiles_and_their_derivatives():
    other, p = betas([1], [[0.5, 4]]), np.array([0, 0.025, 0.5, 1])
    found = bj.difference_ppf(PRIOR, other, p)
    assert_allclose(bj.difference_cdf(PRIOR, other, found), p, atol=1e-12)
    assert_array_equal(found[::3], [-1, 1])
    slope = jax.grad(lambda m: bj.difference_ppf(PRIOR, m, p)[2])(other).params[0, 0, 0]
    moved = [bj.difference_ppf(PRIOR, betas([1], [[a, 4]]), p)[2] for a in (0.4999, 0.5001)]
    assert_allclose(slope, np.diff(moved)[0] / 2e-4, 1e-5)


def test_point_masses_make_jumps():
    cells = PRIOR.cells._replace(piles=np.array([[[0, 0.01]]]))
    first, second = (betas([1], [[1, 1]], cells=cells, masses=[[[p]]]) for p in (0.3, 0.5))
    # At 0: both piled, the first alone, and half of the rest but for the second's pile.
    truth = [0.15 * 0.5 + 0.35 / 8, 0.15 + 0.175, 0.3 + 0.175, 0.3 + 0.35 * 0.5 + 0.35 * 7 / 8]
    assert_allclose(bj.difference_cdf(first, second, [-0.5, -1e-12, 0, 0.5]), truth, 1e-8)
    with pytest.raises(ValueError, match="point mass"):
        effective_sample_size(first, "elir")


@pytest.mark.parametrize(
    ("weights", "pairs"),
    [
        ([0.8, 0.2], [[20, 60], [2, 2]]),
        ([0.8, 0.2], [[11, 32], [1, 1]]),
        ([0.3, 0.7], [[1.2, 9], [400, 300]]),
    ],
)
def test_elir_agrees_with_its_definition(weights, pairs):
    def height(p):
        terms = [
            w * p ** (a - 1) * (1 - p) ** (b - 1) / mpmath.beta(a, b)
            for w, (a, b) in zip(weights, pairs, strict=True)
        ]
        scores = [(a - 1) / p - (b - 1) / (1 - p) for a, b in pairs]
        bends = [(a - 1) / p**2 + (b - 1) / (1 - p) ** 2 for a, b in pairs]
        second = mpmath.fdot(terms, [s**2 - bend for s, bend in zip(scores, bends, strict=True)])
        return (mpmath.fdot(terms, scores) ** 2 / sum(terms) - second) * p * (1 - p)

    with mpmath.workdps(40):
        truth = float(mpmath.quad(height, mpmath.linspace(0, 1, 11)))
    assert_allclose(effective_sample_size(betas(weights, pairs), "elir"), truth, 1e-6)


def test_bad_arguments_are_named():
    low = betas([0.8, 0.2], [[20, 60], [0.5, 0.5]])
    for call, message in [
        (lambda: effective_sample_size(low, "elir"), "diverges"),
        (lambda: effective_sample_size(SIMPLEX, "elir"), "two classes"),
        (lambda: effective_sample_size(PRIOR, "morita"), "method"),
        (lambda: bj.difference_cdf(PRIOR, THREE, 0), "one column"),
        (lambda: bj.difference_ppf(PRIOR, PRIOR, 95), r"\[0, 1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.isnan(jax.jit(lambda prior: effective_sample_size(prior, "elir"))(low))


def test_a_mixture_of_counts_is_a_prior():
    counted = bj.Mixture(bj.BetaBinomial(), PRIOR.weights, PRIOR.params)
    posterior = bj.conjugate.update_mixture(counted, successes=3, trials=10)
    evidence = PRIOR.weights * stats.betabinom.pmf(3, 10, *PRIOR.params[:, 0].T)
    assert posterior.family == bj.Beta()
    assert_allclose(posterior.weights, evidence / evidence.sum())


def test_states_rise_with_the_value_where_the_likeliest_component_does_not():
    mixture = betas([0.3, 0.4, 0.3, 0], [[80, 20], [2, 2], [3, 40], [5, 5]])
    x = np.array([0, 0.05, 0.5, 0.8, 0.95, 1, np.nan])
    assert bj.responsibilities(mixture, x[4:5]).argmax() == 1
    assert_array_equal(bj.states(mixture, x), [0, 0, 1, 2, 2, 2, -1])
    hidden = betas([0.99, 0.01], [[2, 2], [6, 4]])
    assert np.isnan(bj.thresholds(hidden)).all()
    assert_array_equal(bj.states(hidden, [[0.59], [0.61]]), [[0], [1]])
    rows = np.random.default_rng(0).random((50, 2))
    cut = [np.digitize(rows[:, j], bj.thresholds(THREE, column=j)) for j in range(2)]
    assert_array_equal(bj.states(THREE, rows), np.transpose(cut))
