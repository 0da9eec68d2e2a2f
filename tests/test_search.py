"""The search for the best maximum, against fits that start at the truth."""

import jax
import numpy as np
import pytest

import betajax as bj
from experiments.benchmarks.problems import Design, random_problem
from experiments.benchmarks.reliability import shortfall
from tests.helpers import KEY, THREE, draw

pytestmark = pytest.mark.slow

BACKGROUND = bj.Mixture(bj.Beta(), [0.3, 0.2, 0.5], [[[6, 14]], [[1, 1]], [[7, 3]]])


@pytest.mark.parametrize("d", [3, 20])
def test_default_fit_does_as_well_as_one_started_at_the_truth(d):
    design = Design(bj.Beta(), "1% weight", 2000, d, 8 if d == 20 else 5)
    assert np.mean([shortfall(seed, design) < 0.1 for seed in range(40)]) >= 0.95


@pytest.mark.parametrize("kind", ["wide", "U and J", "nested"])
def test_components_of_unlike_widths_are_found(kind):
    design = Design(bj.Beta(), kind, 10_000, 1, 3)
    assert max(shortfall(seed, design) for seed in range(30)) < 1


def test_a_wide_background_is_found_with_every_key():
    for seed in range(8):
        x = draw(BACKGROUND, 10_000, seed)
        guided = bj.fit(KEY, x, 3, init=BACKGROUND).log_likelihood
        for key in jax.random.split(KEY, 5):
            assert bj.fit(key, x, 3).log_likelihood > guided - 0.1


def test_a_wide_background_is_one_component():
    for seed in range(8):
        assert bj.select(KEY, draw(BACKGROUND, 10_000, seed), range(1, 7)).n_components == 3


def test_ten_counts_in_three_hundred_classes():
    design = Design(bj.DirichletMultinomial(), "sparse", 500, 300, 5)
    assert random_problem(0, design)[1].sum(axis=1).tolist() == [10] * 500
    assert shortfall(0, design) < 0.1


def test_twelve_labels_among_many_rows_fix_the_order():
    rng, order = np.random.default_rng(0), [2, 0, 1]
    classes = rng.integers(3, size=100_000)
    x = rng.beta(*np.moveaxis(THREE.params[order][classes], -1, 0))
    labels = np.full(len(x), -1)
    for label in range(3):
        labels[rng.choice(np.flatnonzero(classes == label), 4)] = label
    for key in jax.random.split(KEY, 10):
        found = bj.fit(key, x, 3, labels=labels).mixture
        np.testing.assert_allclose(found.params, THREE.params[order], rtol=0.1)


def test_two_tails_are_not_taken_for_distinct_components():
    assert shortfall(145, Design(bj.Beta(), "nested", 10_000, 1, 3)) < 0.1


def test_labels_overrule_the_order_of_a_warm_start():
    x = draw(THREE, 1000)
    classes = np.asarray(bj.responsibilities(THREE, x)).argmax(axis=1)
    labels = np.where(np.arange(1000) < 30, (classes + 1) % 3, -1)
    found = bj.fit(KEY, x, 3, init=THREE, labels=labels).mixture
    unlabelled = np.asarray(bj.fit(KEY, x, 3).mixture.params)
    np.testing.assert_allclose(found.params, unlabelled[[2, 0, 1]], rtol=0.05)
