"""Estimated bounds, and the tails beyond them."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import integrate, stats

import betajax as bj
from tests.helpers import KEY

RNG = np.random.default_rng(0)
N = 2000
COLUMNS = {
    "two normals": np.r_[RNG.normal(-20, 1, N // 2), RNG.normal(-8, 1, N // 2)],
    "gamma": 1000 + RNG.gamma(2, 3, N),
    "uniform": RNG.uniform(10, 50, N),
    "zeros": np.where(RNG.random(N) < 0.3, 0, RNG.gamma(3, 2, N)),
    "scale": RNG.integers(1, 6, N),
    "shares": RNG.beta(1.5, 1.5, N),
}


def test_bounds_are_near_only_where_the_data_shows_them():
    cells = bj.find_cells(np.column_stack([*COLUMNS.values()]), bounds="data")
    normals, gamma, uniform, zeros, scale, shares = cells.bounds
    assert normals[0] < -35 < 5 < normals[1]
    assert gamma[0] == pytest.approx(1000, abs=0.3)
    assert gamma[1] > 1040
    np.testing.assert_allclose(uniform, [10, 50], atol=0.3)
    assert zeros[0] == 0
    assert (*scale, *shares) == (1, 5, 0, 1)


@given(
    arrays(
        np.float64,
        st.tuples(st.integers(1, 40), st.integers(1, 3)),
        elements=st.floats(-1e9, 1e9).map(lambda v: round(v, 6)) | st.just(np.nan),
    )
)
def test_any_table_gets_finite_bounds_that_hold_it(x):
    cells = bj.find_cells(x, bounds="data")
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(cells))
    assert not ((x < cells.bounds[:, 0]) | (x > cells.bounds[:, 1])).any()


@pytest.mark.parametrize("name", ["gamma", "zeros"])
def test_the_density_integrates_to_one_and_falls_beyond_the_bounds(name):
    cells = bj.find_cells(COLUMNS[name][:100], bounds="data")._replace(piles=None)
    mixture = bj.Mixture(bj.Beta(), [0.5, 0.5], [[[0.6, 9]], [[3, 0.8]]], cells)
    (low, high), (first, last) = cells.bounds[0], cells.width[0] * cells.span
    outside = np.geomspace(1e-12, 1e4, 4000) * (high - low)
    inside = np.linspace(0, 1, 4000) ** 4 * (1 - 1e-9) + 1e-10
    pieces = [low - outside[::-1], high + outside]
    for start, end in [(low, low + first), (low + first, high - last), (high - last, high)]:
        pieces.append(start + (end - start) * inside)
    scores = [np.asarray(bj.log_prob(mixture, x)) for x in pieces]
    total = sum(integrate.trapezoid(np.exp(s), x) for s, x in zip(scores, pieces, strict=True))
    assert total == pytest.approx(1, abs=1e-4)
    assert (np.diff(scores[0]) >= 0).all()
    assert (np.diff(scores[1]) <= 0).all()
    assert scores[1][-1] < -35


@pytest.mark.slow
def test_a_fit_comes_close_to_the_true_density_of_new_values():
    truth, rng = stats.gamma(2, 1000, 3), np.random.default_rng(1)
    model = bj.BetaMixture(bounds="data").fit(truth.rvs((1000, 1), rng))
    new = truth.rvs((20_000, 1), rng)
    assert model.score(new) == pytest.approx(truth.logpdf(new).mean(), abs=0.01)
    assert model.score([[990]]) < -10
    with pytest.raises(ValueError, match="infinite"):
        model.score([[np.inf]])


def test_bounds_are_not_estimated_where_they_cannot_be():
    x = np.array([[0.2, 0.8], [0.5, 0.5]])
    with pytest.raises(ValueError, match="needs columns of measurements"):
        bj.fit(KEY, x, 1, family=bj.Dirichlet(), bounds="data")
    with pytest.raises(ValueError, match="find_cells"):
        jax.jit(lambda x: bj.fit(KEY, x, 1, bounds="data"))(x)
    with pytest.raises(ValueError, match='numbers or "data"'):
        bj.fit(KEY, x, 1, bounds="auto")


def test_the_weak_prior_has_a_mode_on_a_scale_of_nearly_one_value():
    x = np.r_[np.zeros(480), 0.5, 0.5, 4, 6]
    assert np.exp(bj.find_cells(x, bounds="data").mean_logs).sum() < 1
