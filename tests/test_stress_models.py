"""Categories, products, point masses, regressions and tables, on the stress test's hard data.

A fit that is marked converged must be finite, bounded and at a maximum, and be saved exactly.
"""

import functools
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

import betajax as bj
from betajax.cells import plain_cells
from tests.helpers import KEY
from tests.test_stress import CASES, ROWS, hard_data, weight_of_one_row

pytestmark = [pytest.mark.slow, pytest.mark.extended]
seeds = given(seed=st.integers(0, 2**31))

PRODUCT = bj.Product(
    kind=(bj.Categorical(), [0]), reads=(bj.Binomial(), [1, 2]), score=(bj.Beta(), [3, 4])
)


def codes(d, seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(rng.integers(1, 9), 10 ** rng.uniform(-1, 1)), (3, d))
    x = (rng.random((ROWS, d, 1)) > shares.cumsum(axis=-1)[rng.integers(3, size=ROWS)]).sum(axis=-1)
    return np.where(rng.random(x.shape) < rng.choice([0, 0.05, 0.6]), np.nan, x)


def with_piles(d):
    edges = np.full((d, 2), 1e-3)
    return plain_cells((d,), float)._replace(
        width=edges, reach=edges, piles=np.tile([[0, 1e-3]], (d, 1, 1))
    )


def hard_rows(name, seed):
    x, weights = hard_data(bj.Beta(), float, 2, seed)
    if name == "Binomial":
        x = hard_data(bj.BetaBinomial(), float, 3, seed)[0]
    elif name == "Categorical":
        x = codes(3, seed)
    elif name == "Product":
        x = np.c_[codes(1, seed), hard_data(bj.BetaBinomial(), float, 1, seed)[0][:, 0], x]
    elif name == "absent parts":
        rng = np.random.default_rng(seed)
        x = np.nan_to_num(hard_data(bj.Dirichlet(), float, 3, seed)[0])
        x *= rng.random(x.shape) > rng.choice([0, 0.1, 0.6])
        x[~x.any(axis=1)] = 1
        x /= x.sum(axis=1, keepdims=True)
    return x, weights


MODELS = {
    "Binomial": {"family": bj.Binomial()},
    "Categorical": {"family": bj.Categorical()},
    "Product": {"family": PRODUCT},
    "point masses": {"cells": with_piles(2)},
    "absent parts": {"family": bj.Dirichlet(), "cells": with_piles(3)},
}


@functools.partial(jax.jit, static_argnames="name")
def fit_twice(x, weights, name):
    """Return a fit, and the log-likelihood that another step of EM reaches."""
    result = bj.fit(KEY, x, 2, sample_weight=weights, **MODELS[name])

    def step(mixture, _):
        mixture, info = bj.em_step(mixture, x, sample_weight=weights)
        return mixture, info.log_likelihood

    return result, jax.lax.scan(step, result.mixture, length=2)[1]


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@pytest.fixture(scope="module")
def reload(tmp_path_factory):
    def save_and_load(model):
        bj.save(path := tmp_path_factory.mktemp("stress") / "model.json", model)
        return bj.load(path)

    return save_and_load


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=CASES)
@seeds
def test_a_mixture_is_finite_true_and_saved_exactly(name, reload, seed):
    x, weights = hard_rows(name, seed)
    assume(weights.any())
    result, again = fit_twice(x, weights, name)
    assert is_finite((result.mixture, result.log_likelihood))
    jax.tree.map(assert_array_equal, reload(result.mixture), result.mixture)
    if result.status == bj.Status.CONVERGED:
        assert result.mixture.weights.min() * weights.sum() > 0.02 * weight_of_one_row(weights)
        assert max(leaf.max() for leaf in jax.tree.leaves(result.mixture.params)) <= 1e15
        # The weak priors of masses and categories trade a little likelihood in each step.
        assert again[1] - again[0] < 0.5 * weight_of_one_row(weights) + 1e-9 * abs(again[0])


def hard_regression(family, seed):
    """Return a response with a design of any scale, which may predict it almost exactly."""
    rng = np.random.default_rng(seed)
    z = np.c_[rng.standard_t(rng.choice([2, 30]), ROWS), rng.random(ROWS) < rng.uniform(0.05, 0.5)]
    mean = expit(rng.normal(0, 2) + z @ rng.normal(0, 10 ** rng.uniform(-1, 1), 2)).clip(
        1e-9, 1 - 1e-9
    )
    shares = (
        np.c_[mean, 1 - mean] if family != bj.Dirichlet() else np.c_[mean, 1 - mean, 0.5 + 0 * mean]
    )
    parts = rng.gamma(shares * 10 ** rng.uniform(-0.5, 5)) + 1e-300
    y = parts / parts.sum(axis=1, keepdims=True)
    if family == bj.BetaBinomial():
        y = rng.multinomial(rng.integers(0, 10 ** rng.integers(1, 5), ROWS), y)
    elif family == bj.Beta():
        y = y[:, 0].round(rng.choice([1, 2, 15]))
    design = np.c_[np.ones(ROWS), z * 10 ** rng.uniform(-4, 4, 2) + rng.choice([0, 2000])]
    return y.astype(float), design


@functools.partial(jax.jit, static_argnames=("k", "family"))
def regress(y, design, k, family):
    return bj.regress(KEY, y, design, k, family)


@pytest.mark.parametrize(
    ("family", "k"), [(bj.Beta(), 1), (bj.Beta(), 2), (bj.BetaBinomial(), 1), (bj.Dirichlet(), 1)]
)
@settings(max_examples=CASES)
@seeds
def test_a_regression_that_has_converged_has_bounded_predictors(family, k, seed):
    y, design = hard_regression(family, seed)
    result = regress(y, design, k, family)
    if result.status == bj.Status.INVALID_INPUT:
        with pytest.raises(ValueError, match="collinear"):
            bj.regress(KEY, y, design, k, family)
        return
    assert is_finite((result.coefficients, result.log_likelihood))
    if result.status == bj.Status.CONVERGED:
        assert np.median(abs(np.asarray(result.coefficients.mean) @ design.T), axis=-1).max() < 100


@settings(max_examples=CASES // 4)
@seeds
def test_a_table_is_finite_and_saved_exactly(reload, seed):
    rng = np.random.default_rng(seed)
    values = hard_data(bj.Beta(), float, 2, seed)[0] * 10 ** rng.uniform(-6, 9) + rng.normal(0, 100)
    frame = pd.DataFrame(values, columns=["a", "b"])
    frame["kind"] = pd.Series(codes(1, seed)[:, 0]).map("=level {}".format, na_action="ignore")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = bj.TableMixture(2, "none", random_state=0).fit(frame)
    scores = model.score_samples(frame)
    assert is_finite((model.mixture_, scores))
    assert_array_equal(reload(model).score_samples(frame), scores)


@settings(max_examples=CASES // 2)
@seeds
def test_chosen_columns_are_finite_and_saved_exactly(reload, seed):
    rng = np.random.default_rng(seed)
    means = rng.beta(0.5, 0.5, (3, 60)).clip(1e-3, 1 - 1e-3)
    means = np.where(rng.random(60) < rng.choice([0, 0.1, 1]), means, means[:1])
    means, precision = means[rng.integers(3, size=rng.integers(4, 30))], 10 ** rng.uniform(0, 5)
    x = rng.beta(precision * means, precision * (1 - means)).round(rng.choice([2, 15]))
    x[rng.random(x.shape) < rng.choice([0, 0.1])] = np.nan
    result = bj.fit(KEY, x, 2, select_columns=True)
    assert is_finite((result.mixture, result.log_likelihood))
    jax.tree.map(assert_array_equal, reload(result.mixture), result.mixture)
