"""Data as it comes: edges, rounding, gaps, constant columns and float32."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.metrics import adjusted_rand_score

import betajax as bj
from tests.helpers import KEY, ROUNDED, THREE, assert_recovers, beta_log_prob, draw, is_finite

N = 200_000
U_SHAPED = bj.Mixture(bj.Beta(), [0.3, 0.3, 0.4], [[[0.25, 6]], [[12, 9]], [[14, 0.3]]])


def padded(x, n=N):
    """Give `x` the shape of the other tests, by rows that have no weight."""
    weights = np.r_[np.ones(len(x)), np.zeros(n - len(x))]
    return {"x": np.r_[np.ravel(x), np.full(n - len(x), 9.0)], "sample_weight": weights}


@pytest.mark.parametrize("truth", [ROUNDED, U_SHAPED])
@pytest.mark.parametrize("levels", [100, 255, 1000])
@pytest.mark.slow
def test_rounded_mixtures_are_recovered(truth, levels):
    x = (draw(truth, N) * levels).round() / levels
    result = bj.fit(KEY, x, 3)
    assert result.status == bj.Status.CONVERGED
    assert_recovers(result.mixture, truth, shapes=0.06, weights=0.01)
    assert result.mixture.cells.step[0] == pytest.approx(1 / levels)
    assert result.log_likelihood == pytest.approx(float(bj.log_likelihood(result.mixture, x)))


@pytest.mark.parametrize("stray", [0.001, 0.123456])
@pytest.mark.slow
def test_one_stray_value_changes_nothing(stray):
    x = draw(ROUNDED, 20_000).round(2)
    without, with_it = (bj.fit(KEY, n_components=3, **padded(v)) for v in (x, np.append(x, stray)))
    assert_recovers(with_it.mixture, without.mixture, shapes=0.01, weights=1e-3)


def test_edges_have_their_cells_mean_density_and_criteria_use_cell_probabilities():
    x = draw(ROUNDED, N).round(2)
    mixture = ROUNDED.replace(cells=bj.find_cells(x))
    a, b = ROUNDED.params[:, 0].T
    low, high = (x - 0.005).clip(0, 1), (x + 0.005).clip(0, 1)
    densities = (
        (stats.beta.cdf(high, a, b) - stats.beta.cdf(low, a, b))
        @ ROUNDED.weights
        / (high - low)[:, 0]
    )
    edges = (x[:, 0] == 0) | (x[:, 0] == 1)
    np.testing.assert_allclose(bj.log_prob(mixture, x)[edges], np.log(densities[edges]), rtol=1e-10)
    assert bj.criteria(mixture, x).aic == pytest.approx(16 - 2 * np.log(densities).sum(), abs=0.01)


@pytest.mark.slow
class TestChoosingK:
    @staticmethod
    def choose(x):
        data = padded(x, 20_000)
        return bj.BetaMixture("auto", random_state=0).fit(
            data["x"][:, None], None, data["sample_weight"]
        )

    def test_ties_and_edges_get_no_components(self):
        assert self.choose(np.random.default_rng(0).beta(1.5, 60, 2000).round(2)).n_components_ == 1
        assert self.choose(draw(ROUNDED, 20_000).round(2)).n_components_ == 3

    @pytest.mark.parametrize("limit", [1e-4, 1e-6])
    def test_the_users_own_clipping_is_undone(self, limit):
        truth = bj.Mixture(bj.Beta(), [0.5, 0.5], [[[0.15, 8]], [[8, 0.2]]])
        x = draw(truth, 3000)
        model = self.choose(x.clip(limit, 1 - limit))
        assert model.n_components_ == 2
        # Clipping aside, the sample itself is 25% from the truth in one shape.
        unclipped = [
            stats.beta.fit(v, floc=0, fscale=1)[:2]
            for v in (x[x < 0.5], x[x > 0.5].clip(0, 1 - 1e-16))
        ]
        np.testing.assert_allclose(model.shapes_[:, 0], unclipped, rtol=0.08)


@pytest.mark.slow
def test_a_pile_of_zeros_is_one_cell():
    x = np.r_[np.zeros(30), np.random.default_rng(0).beta(20, 20, 70)]
    for seed in range(3):
        mixture = bj.fit(jax.random.key(seed), x, 2).mixture
        near, at = bj.log_prob(mixture, [1e-9, 0])
        assert near == at
        in_cell = stats.beta.cdf(x[x > 0].min() / 2, *np.asarray(mixture.params)[:, 0].T)
        np.testing.assert_allclose(in_cell * np.asarray(mixture.weights), [0.3, 0], atol=0.01)


@pytest.mark.slow
def test_small_cases_with_edges_and_ties():
    def fit(x, k):  # One compiled shape for all of them.
        return bj.fit(KEY, np.r_[x, np.zeros(64 - len(x))], k, sample_weight=np.arange(64) < len(x))

    result = fit([0, 0.2, 0.5, 0.7, 1], 1)
    assert is_finite(result)
    assert np.isfinite(bj.log_prob(result.mixture, [0, 1])).all()
    assert bj.mean(result.mixture)[0] == pytest.approx(0.48, abs=0.03)

    a, b = fit([0] * 7 + [1] * 3, 1).mixture.params[0, 0]
    assert stats.beta.cdf(0.5, a, b) == pytest.approx(0.7, abs=1e-3)
    assert fit([0.0] * 5, 1).status == bj.Status.DEGENERATE

    result = fit([0.5] * 6 + [0.1, 0.12, 0.15], 2)
    assert result.status == bj.Status.CONVERGED
    shapes = result.mixture.params[:, 0]
    np.testing.assert_allclose(shapes[:, 0] / shapes.sum(axis=1), [0.123, 0.5], atol=0.005)


def test_bounds_give_the_shapes_of_the_rescaled_data():
    x = np.array([12, 35, 48, 51, 97])
    own, unit = bj.fit(KEY, x, 1, bounds=(0, 100)), bj.fit(KEY, x / 100, 1)
    np.testing.assert_allclose(own.mixture.params, unit.mixture.params)
    assert own.log_likelihood == pytest.approx(unit.log_likelihood - 5 * np.log(100))


@pytest.mark.parametrize(
    ("values", "width", "reach"),
    [
        ([0, 0.3, 0.6], [0.15, 0.2], [0.15, 0]),
        ([-1e-17, 0.3, 1 + 2e-16], [0.15, 0.35], [0.15, 0.35]),
        ([0.2, 0.6, 1 - 3e-14], [0.1, 0.2], [0, 0.2]),
        ([1e-300, 1e-20, 0.5], [5e-301, 0.25], [0, 0]),
        ([1e-4, 1e-4, 3e-4, 0.5], [2e-4, 0.25], [2e-4, 0]),
    ],
)
def test_edge_cells(values, width, reach):
    cells = bj.find_cells(values)
    np.testing.assert_allclose([cells.width[0], cells.reach[0]], [width, reach], rtol=1e-9)


@pytest.mark.parametrize(
    "truth",
    [
        bj.Mixture(bj.Dirichlet(), [0.5, 0.5], [[0.3, 6, 0.6], [5, 0.4, 3]]),
        bj.Mixture(bj.MultivariateBeta(), [0.5, 0.5], [[0.4, 3, 6], [9, 0.5, 4]]),
    ],
)
@pytest.mark.slow
def test_rounded_zeros_in_the_other_families(truth):
    x = draw(truth, 4000).round(2)
    assert (x == 0).any(axis=1).mean() > 0.15
    result = bj.fit(KEY, x, 2, family=truth.family)
    assert result.status == bj.Status.CONVERGED
    assert_recovers(result.mixture, truth, shapes=0.1, weights=0.02)


@pytest.mark.slow
def test_rounded_zeros_get_no_dirichlet_component():
    x = np.random.default_rng(0).dirichlet([1.5, 60, 100], 2000).round(2)
    model = bj.DirichletMixture("auto", random_state=0).fit(x)
    assert (model.n_components_, model.point_masses_) == (1, {})


def test_one_zero_has_the_exact_dirichlet_cell_probability():
    alpha, cells = (
        [0.5, 3, 4],
        bj.find_cells([[0, 0.4, 0.6], [0.2, 0.3, 0.5]], family=bj.Dirichlet()),
    )

    def density(u):
        return stats.dirichlet.pdf([u, 0.4 * (1 - u), 0.6 * (1 - u)], alpha) * (1 - u)

    found = bj.log_prob(bj.Mixture(bj.Dirichlet(), [1], [alpha], cells), [[0, 0.4, 0.6]])[0]
    assert found == pytest.approx(np.log(integrate.quad(density, 0, 0.1)[0] / 0.1))


@pytest.mark.slow
def test_multivariate_beta_treats_the_edges_of_one_column_like_beta():
    x = np.array([0, 0.1, 0.1, 0.2, 0.2, 0.3, 0.9, 0.9, 1, 1, 1, 0])
    cells = bj.find_cells(x, resolution=0)
    beta = bj.e_step(bj.Mixture(bj.Beta(), [1], [[[0.7, 0.4]]], cells), x)
    other = bj.e_step(bj.Mixture(bj.MultivariateBeta(), [1], [[0.7, 0.4]], cells), x)
    assert other.log_likelihood == pytest.approx(float(beta.log_likelihood))
    np.testing.assert_allclose(other.sums.parts, beta.sums.parts)


@pytest.mark.parametrize(
    "x",
    [
        [[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0.1, 0.6, 0.3]],
        [[0.25, 0.25, 0.5], [0.25, 0.6, 0.15], [0.25, 0.4, 0.35]],
    ],
)
def test_small_compositions(x):
    result = bj.fit(KEY, x, 1, family=bj.Dirichlet())
    assert is_finite(result)
    assert result.status == bj.Status.CONVERGED


@pytest.mark.slow
def test_gaps_and_constant_columns_are_left_out():
    x = draw(THREE, 4000)
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    x[-1] = np.nan
    wide = np.c_[np.full(4000, 0.3), x, np.full(4000, np.nan), np.zeros(4000)]
    result = bj.fit(KEY, wide, 3)
    assert result.status == bj.Status.CONVERGED
    found = bj.Mixture(bj.Beta(), result.mixture.weights, result.mixture.params[:, 1:3])
    assert_recovers(found, THREE, shapes=0.15, weights=0.03)
    np.testing.assert_allclose(bj.mean(result.mixture)[::4], [0.3, 0], atol=1e-6)
    np.testing.assert_allclose(
        bj.log_prob(result.mixture, wide), beta_log_prob(found, x), atol=1e-10
    )
    np.testing.assert_allclose(bj.responsibilities(result.mixture, wide)[-1], found.weights)


@pytest.mark.slow
def test_a_two_valued_column_does_not_collapse_the_fit():
    x = np.c_[draw(THREE, 4000), np.where(np.arange(4000) == 7, 0.6, 0.5)]
    result = bj.fit(KEY, x, 3)
    assert result.status == bj.Status.CONVERGED
    np.testing.assert_allclose(result.mixture.weights, THREE.weights, atol=0.03)


@pytest.mark.slow
def test_few_informative_columns_among_thousands():
    rng = np.random.default_rng(0)
    labels, means = rng.integers(3, size=200), np.tile(rng.uniform(0.2, 0.8, 5000), (3, 1))
    means[:, :250] += rng.normal(0, 0.08, (3, 250)).clip(-0.15, 0.15)
    x = rng.beta(15 * means[labels], 15 * (1 - means[labels]))
    assert adjusted_rand_score(labels, bj.BetaMixture(3, random_state=0).fit_predict(x)) == 1


@pytest.mark.slow
def test_twelve_arrays_of_thousands_of_probes_fit_with_their_gaps(data_dir):
    table = pd.read_csv(data_dir / "methylation/melon_betas.csv", index_col=0).T
    model = bj.BetaMixture(2, random_state=0).fit(table)
    assert model.converged_
    assert model.log_likelihood_ == pytest.approx(
        beta_log_prob(model.mixture_, table.to_numpy()).sum()
    )


class TestFloat32:
    @pytest.mark.slow
    def test_large_concentrations_end_where_float64_does(self):
        truth = bj.Mixture(bj.Beta(), [0.3, 0.3, 0.4], [[[2, 20]], [[5000, 5000]], [[8000, 2000]]])
        x = draw(truth, N).astype(np.float32)
        result = bj.fit(KEY, x, 3)
        assert (result.status, result.mixture.params.dtype) == (bj.Status.CONVERGED, np.float32)
        exact = truth
        for _ in range(10):
            exact, _ = bj.em_step(exact, x.astype(float))
        assert_recovers(result.mixture, exact, shapes=np.sqrt(2 / 60_000), weights=1e-4)

    def test_values_that_differ_in_the_last_digits(self):
        data = padded([0.7001, 0.7002, 0.7003, 0.7004], 64)
        result = bj.fit(KEY, data["x"].astype(np.float32), 1, sample_weight=data["sample_weight"])
        assert is_finite(result)
        assert bj.mean(result.mixture)[0] == pytest.approx(0.70025, abs=1e-6)

    @pytest.mark.slow
    def test_a_long_run_on_ties_gives_no_nan(self):
        x = np.float32([0.3] * 20 + [0.6, 0.7, 0.8])
        assert is_finite(bj.fit(KEY, x, 3, tol=0, max_iter=2000))
