"""Point masses and fractions, against SciPy and against simulation."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn.metrics import adjusted_rand_score

import betajax as bj
from betajax.cells import plain_cells
from betajax.cells.piles import has_edge_pile
from betajax.fitting import solve
from tests.helpers import KEY

SHAPES = np.array([[[2.0, 5], [0.7, 3]], [[9, 2], [4, 4]]])
MASSES = np.array([[[0.2, 0.1], [0.3, 0]], [[0.05, 0.0], [0.1, 0]]])
PILES = np.array([[[0, 0.005], [0.3, 0.01]], [[1, 0.005], [0, 0]]])
EDGES = np.full((2, 2), 0.005)
CELLS = plain_cells((2,), float, (0, 100))._replace(piles=PILES, width=EDGES, reach=EDGES)
PILED = bj.Mixture(bj.Beta(), [0.4, 0.6], SHAPES, CELLS, masses=MASSES)
REST = 1 - MASSES.sum(axis=-1)


def piles_in(x, **options):
    cells = bj.find_cells(x, **options)
    return [] if cells.piles is None else sorted(cells.piles[cells.has_pile, 0])


def two_clusters_with_zeros(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=(2000, 1))
    x = rng.beta(np.where(labels, 8, 3), np.where(labels, 3, 8), (2000, 4))
    return np.where(rng.random(x.shape) < 0.2, 0, x), labels[:, 0]


@pytest.fixture(scope="module")
def heaped():
    rng = np.random.default_rng(0)
    return np.choose(
        rng.choice(3, 3000, p=[0.1, 0.1, 0.8]), [0, 0.5, rng.beta(0.9, 2, 3000).round(2)]
    )


@pytest.fixture
def models_fitted(monkeypatch):
    """Whether each model that was fitted had masses."""
    seen, original = [], solve.reach_maximum

    def reach_maximum(key, inputs, *rest):
        seen.append(inputs.encoding.cells.piles is not None)
        return original(key, inputs, *rest)

    monkeypatch.setattr(solve, "reach_maximum", reach_maximum)
    return seen


@given(st.integers(0, 2**31), st.sampled_from([4, 10, 100, 255]), st.sampled_from([200, 20_000]))
def test_a_beta_that_is_merely_rounded_has_no_pile(seed, n_steps, n):
    rng = np.random.default_rng(seed)
    assert (
        piles_in((rng.beta(*10 ** rng.uniform(-0.5, 1.4, 2), n) * n_steps).round() / n_steps) == []
    )


@given(st.integers(0, 2**31), st.sampled_from([0, 0.5, 1]), st.sampled_from([2, 3, 15]))
def test_a_pile_is_found_on_any_fine_scale(seed, value, decimals):
    rng = np.random.default_rng(seed)
    x = rng.beta(*rng.uniform(1, 12, (2, 2))[:, rng.integers(2, size=3000)]).round(decimals)
    assert value in piles_in(np.where(rng.random(3000) < 0.15, value, x))


@given(st.integers(0, 2**31), st.sampled_from([3, 10, 50]), st.sampled_from([50, 500]))
def test_copies_of_rows_make_no_pile(seed, most, n):
    rng = np.random.default_rng(seed)
    assert piles_in(rng.beta(2, 3, (n, 2)), sample_weight=rng.integers(most + 1, size=n)) == []


@given(st.integers(0, 2**31), st.sampled_from([1, 1.5, 3]), st.sampled_from([0, 0.5]))
def test_heavy_tailed_weights_make_no_pile_and_hide_none(seed, index, value):
    rng = np.random.default_rng(seed)
    x, weights = rng.beta(2, 3, 1000), np.floor(1 + rng.pareto(index, 1000))
    assert piles_in(x, sample_weight=weights) == []
    x[:100] = value
    assert piles_in(x, sample_weight=weights) == [value]


def test_a_table_of_frequencies_keeps_its_heaps():
    x = np.r_[np.arange(1, 20) / 20, np.random.default_rng(0).beta(2, 2, 1000)]
    assert_allclose(piles_in(x, sample_weight=np.r_[[40] * 19, [1] * 1000]), x[:19])


def test_the_oxides_that_glass_may_lack_are_piles(data_dir):
    oxides = np.loadtxt(data_dir / "general" / "glass.data", delimiter=",")[:, 2:10]
    for family in bj.Beta(), bj.Dirichlet():
        cells = bj.find_cells(oxides, family=family, bounds=(0, 100))
        assert_array_equal(cells.has_pile.any(axis=1), (oxides == 0).any(axis=0))


def test_a_heavy_relative_weight_makes_no_pile():
    x, weights = np.random.default_rng(0).beta(2, 3, 500), np.r_[100.5, np.ones(499)]
    assert piles_in(x, sample_weight=weights) == []
    assert piles_in(x, sample_weight=weights.round()) == [x[0]]


def test_a_pile_has_its_mass_and_the_betas_share_of_its_cell():
    (a, b), (c, e) = SHAPES.transpose(1, 2, 0)
    first = [
        REST[:, 0] * stats.beta.pdf(0.31, a, b),
        (MASSES[:, 0, 0] + REST[:, 0] * stats.beta.cdf(0.005, a, b)) / 0.005,
        (MASSES[:, 0, 1] + REST[:, 0] * np.diff(stats.beta.cdf([[0.295], [0.305]], a, b).T).T[0])
        / 0.01,
    ]
    second = [
        REST[:, 1] * stats.beta.cdf(0.005, c, e) / 0.005,
        (MASSES[:, 1, 0] + REST[:, 1] * stats.beta.sf(0.995, c, e)) / 0.005,
        [100, 100],
    ]
    expected = np.log(np.multiply(first, second) @ PILED.weights / 100**2)
    x = np.array([[31, 0], [0, 100], [30, np.nan]])
    assert_allclose(bj.log_prob(PILED, x), expected, atol=1e-6)
    assert_allclose(jax.jit(bj.log_prob)(PILED, x.astype(np.float32)), expected, atol=1e-3)


@pytest.mark.slow
def test_tails_quantiles_moments_and_draws_include_the_masses():
    x = np.array([-1, 0, 12, 29.9, 30, 64, 99, 100])[:, None]
    smooth = stats.beta.cdf(x[..., None] / 100, *SHAPES.T) * REST.T
    piled = ((x[..., None, None] >= 100 * PILES[:, None, :, 0]) * MASSES.swapaxes(0, 1)).sum(-1)
    expected = (smooth + piled) @ PILED.weights
    assert_allclose(bj.cdf(PILED, x), expected, atol=1e-12)
    assert_allclose(bj.sf(PILED, x), 1 - expected, atol=1e-12)
    assert_allclose(bj.ppf(PILED, expected[2:7]), np.tile(x[2:7], 2), rtol=1e-7)
    on_piles = [[0, 0], [0.05, 0.9], [expected[4, 0] - 0.02, 0.99], [1, 1]]
    assert_allclose(bj.ppf(PILED, on_piles), [[0, 0], [0, 100], [30, 100], [100, 100]])

    draws = np.asarray(bj.sample(KEY, PILED, 400_000)[0])
    assert_allclose((draws[:, None] <= x).mean(axis=0), expected, atol=0.004)
    assert_allclose(bj.mean(PILED), draws.mean(axis=0), rtol=0.005)
    assert_allclose(bj.covariance(PILED), np.cov(draws.T), rtol=0.03)


def test_masses_are_checked_saved_and_free_to_optimise(tmp_path):
    bj.save(tmp_path / "piled.json", PILED)
    jax.tree.map(assert_array_equal, bj.load(tmp_path / "piled.json"), PILED)
    assert_allclose(bj.constrain(PILED, bj.unconstrain(PILED)).masses, MASSES, atol=1e-12)
    for masses, fault in [
        (4 * MASSES, "more than 1"),
        (MASSES[:1], "shape"),
        (MASSES + 0.1, "no pile"),
    ]:
        with pytest.raises(ValueError, match=fault):
            PILED.replace(masses=masses)


def test_a_prior_with_a_mass_is_updated_as_a_spike_and_a_slab():
    prior = bj.Mixture(bj.Beta(), [1.0], [[[2, 5]]], CELLS.columns([0]), masses=MASSES[:1, :1])
    evidence = [0.7 * stats.betabinom.pmf(0, 4, 2, 5), 0.2, 0.1 * 0.7**4]
    posterior = bj.conjugate.update_mixture(prior, successes=0, trials=4)
    assert_allclose(posterior.weights, evidence / np.sum(evidence), rtol=1e-6)


@pytest.mark.slow
def test_the_fit_and_its_errors_match_a_direct_maximisation(heaped):
    values, counts = np.unique(heaped, return_counts=True)

    def loss(free):
        shares = special.softmax([*free[2:], 0])
        ends = stats.beta.cdf(values + np.array([[-0.005], [0.005]]), *np.exp(free[:2]))
        cells = shares[2] * np.diff(ends, axis=0)[0] + shares[:2] @ [values == 0, values == 0.5]
        return -counts @ np.log(cells)

    best = optimize.minimize(loss, np.zeros(4))
    mixture = bj.fit(KEY, heaped, 1).mixture
    order = mixture.cells.piles[0, :, 0].argsort()
    assert_allclose(mixture.params.ravel(), np.exp(best.x[:2]), rtol=1e-3)
    assert_allclose(mixture.masses[0, 0, order], special.softmax([*best.x[2:], 0])[:2], rtol=2e-3)
    slopes = [lambda v, i=i: optimize.approx_fprime(v, loss, 1e-4)[i] for i in range(4)]
    covariance = np.linalg.inv([optimize.approx_fprime(best.x, slope, 1e-4) for slope in slopes])
    errors = np.exp(best.x[:2]) * np.diag(covariance)[:2] ** 0.5
    assert_allclose(bj.standard_errors(mixture, heaped).params.ravel(), errors, rtol=0.01)
    scores = bj.criteria(mixture, heaped)
    assert scores.bic - scores.aic == pytest.approx(4 * (np.log(3000) - 2))


@pytest.mark.slow
def test_a_traced_fit_reports_a_pile_that_it_cannot_model():
    rng = np.random.default_rng(0)
    plain, censored = rng.beta(5, 5, 3000), rng.beta(0.4, 8, 3000).round(2)
    moved = rng.random(3000) < 0.2
    piled = np.where(moved, 0, plain), np.where(moved, 1, rng.beta(2, 2, 3000).round(2))
    traced = jax.jit(lambda x, weights: bj.fit(KEY, x, 1, sample_weight=weights).status)
    statuses = [traced(x, np.ones(3000)) for x in (plain, censored, *piled)]
    assert statuses == [bj.Status.CONVERGED] * 2 + [bj.Status.NEEDS_CELLS] * 2
    assert traced(piled[0], 1.0 * ~moved) == bj.Status.CONVERGED


@given(st.floats(0.3, 20), st.floats(0.3, 20), st.sampled_from([50, 100, 255, 10**9]))
def test_one_rounded_beta_shows_no_pile_at_a_bound(a, b, n_steps):
    x = (np.random.default_rng(0).beta(a, b, (5000, 1)) * n_steps).round() / n_steps
    assert not has_edge_pile(x, np.ones(len(x)), bj.find_cells(x)).any()


@pytest.mark.slow
def test_every_way_to_fit_gives_the_masses(heaped):
    expected, cells = bj.fit(KEY, heaped, 1), bj.find_cells(heaped)
    assert expected.log_likelihood == pytest.approx(bj.log_likelihood(expected.mixture, heaped))
    traced = jax.jit(lambda x, cells: bj.fit(KEY, x, 1, cells=cells).mixture)
    assert not traced(np.random.default_rng(1).beta(0.9, 2, 3000).round(2), cells).masses.any()
    for mixture in [
        traced(heaped, cells),
        bj.fit(KEY, bj.Chunks(np.split(heaped, 3)), 1).mixture,
        bj.em_step(expected.mixture, heaped)[0],
        bj.m_step(expected.mixture, expected.statistics),
    ]:
        assert_allclose(mixture.masses, expected.mixture.masses, rtol=2e-3)
        assert_allclose(mixture.params, expected.mixture.params, rtol=2e-3)
    assert bj.fit(KEY, heaped, 1, point_masses=False).mixture.masses is None
    assert bj.fit(KEY, heaped, 2).mixture.masses is None


@pytest.mark.slow
def test_structural_zeros_use_up_no_components():
    x, labels = two_clusters_with_zeros(0)
    model = bj.BetaMixture("auto", random_state=0).fit(x)
    assert model.n_components_ == 2
    assert adjusted_rand_score(labels, model.predict(x)) > 0.97
    assert list(model.point_masses_) == [(j, 0) for j in range(4)]
    assert_allclose(list(model.point_masses_.values()), 0.2, atol=0.04)
    assert_allclose(model.weights_ @ model.means_, x.mean(axis=0), atol=0.002)
    assert f"point mass of {(x[:, 0] == 0).mean():.1%} at 0" in model.summary()


@pytest.mark.slow
def test_a_pile_in_a_column_without_clusters_does_not_take_a_given_component():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(2000, 1))
    x = rng.beta(np.where(labels, 7, 4), np.where(labels, 4, 7), (2000, 4)).round(1)
    x[:, 0] = np.where(rng.random(2000) < 0.4, 0, rng.beta(9, 9, 2000).round(1))
    model = bj.BetaMixture(2, random_state=0).fit(x)
    assert list(model.point_masses_) == [(0, 0)]
    assert adjusted_rand_score(labels[:, 0], model.predict(x)) > 0.75


@pytest.mark.slow
def test_the_peaks_of_clusters_on_a_coarse_scale_get_no_masses():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(2000, 1))
    x = rng.beta(np.where(labels, 20, 5), np.where(labels, 5, 20), (2000, 4)).round(1)
    assert piles_in(x) == []
    assert bj.BetaMixture(2, random_state=0).fit(x).point_masses_ == {}
    x[rng.random(2000) < 0.2, 1] = 0
    assert list(bj.BetaMixture(2, random_state=0).fit(x).point_masses_) == [(1, 0)]


@pytest.mark.slow
def test_a_sweep_fits_only_the_models_that_may_win(models_fitted, heaped):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(2000, 1))
    x = rng.beta(np.where(labels, 20, 5), np.where(labels, 5, 20), (2000, 4)).round(1)
    assert bj.select(KEY, x, [1, 2]).n_components == 2
    assert models_fitted == [False, False]
    models_fitted.clear()
    bj.fit(KEY, np.where(rng.random(3000) < 0.2, 0.5, heaped), 1)
    assert models_fitted == [True]


@pytest.mark.slow
@pytest.mark.extended
def test_a_mass_wins_over_a_second_component_that_imitates_it():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = (6 * rng.beta(3, 3, 1000)).round() / 6 * (rng.random(1000) > 0.08)
        chosen = bj.select(KEY, x, [1, 2, 3])
        assert chosen.n_components == 1
        assert chosen.best.mixture.masses.sum() == pytest.approx(0.08, abs=0.03)


@pytest.mark.slow
@pytest.mark.extended
def test_the_copula_keeps_its_shapes_and_correlation_beside_piles():
    rng = np.random.default_rng(0)
    scores = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 4000)
    x = stats.beta.ppf(stats.norm.cdf(scores), *SHAPES[1].T)
    x = np.where(rng.random(x.shape) < [0.1, 0.25], [0, 0.5], x)
    mixture = bj.fit(KEY, x, 1, family=bj.CopulaBeta()).mixture
    shapes, correlations = mixture.params
    assert mixture.cells.piles[mixture.cells.has_pile, 0].tolist() == [0, 0.5]
    assert_allclose(mixture.masses.sum(axis=-1), [[0.1, 0.25]], atol=0.02)
    assert_allclose(shapes, SHAPES[1:], rtol=0.07)
    assert correlations[0, 0, 1] == pytest.approx(0.7, abs=0.025)


@pytest.mark.slow
def test_dependent_columns_keep_their_shapes_beside_a_pile():
    truth = bj.Mixture(bj.MultivariateBeta(), [1.0], [[3, 5, 2]])
    x = np.asarray(bj.sample(KEY, truth, 200_000)[0]).round(1)
    x[np.random.default_rng(0).random(x.shape) < [0.1, 0.25]] = 1
    mixture = bj.fit(KEY, x, 1, family=truth.family).mixture
    assert_allclose(mixture.masses.sum(axis=-1), [[0.1, 0.25]], atol=0.005)
    assert_allclose(mixture.params, truth.params, rtol=0.02)


@pytest.mark.slow
def test_a_piled_value_in_the_copula_comes_from_its_mass_or_depends_on_the_others():
    params = bj.CopulaBeta.Params(SHAPES[:1], [[[1, 0.7], [0.7, 1]]])
    smooth = bj.Mixture(bj.CopulaBeta(), [1.0], params, CELLS)
    ways = np.array([[0, 100], [0, np.nan], [np.nan, 100], [0, 40], [np.nan, 40]])
    both, first, second, beside, alone = np.exp(bj.log_prob(smooth, ways))
    (p, q), (rest_p, rest_q) = MASSES[0, :, 0] / 0.5, REST[0]
    expected = [
        p * q + p * rest_q * second + rest_p * q * first + rest_p * rest_q * both,
        rest_q * (p * alone + rest_p * beside),
    ]
    found = bj.log_prob(smooth.replace(masses=MASSES[:1]), ways[[0, 3]])
    assert_allclose(found, np.log(expected), atol=1e-6)


@pytest.mark.slow
def test_no_component_stands_for_one_investment(data_dir):
    invest = pd.read_csv(data_dir / "proportions" / "LossAversion.csv")[["invest"]]
    model = bj.BetaMixture("auto", random_state=0).fit(invest)
    assert stats.beta.std(*model.shapes_[:, 0].T).min() > 0.03
    assert {(0, 0.5), (0, 1)} <= model.point_masses_.keys()


@pytest.mark.slow
def test_fractions_with_varying_denominators_are_few_clusters():
    for seed, shapes in enumerate([(2, 3), (6, 2)]):
        rng = np.random.default_rng(seed)
        trials = rng.integers(3, 15, (2000, 1))
        x = rng.binomial(trials, rng.beta(*shapes, (2000, 1))) / trials
        with pytest.warns(UserWarning, match="Column 0 holds fractions.*BetaBinomialMixture"):
            model = bj.BetaMixture("auto", random_state=0).fit(x)
        assert model.n_components_ <= 2
        assert model.score(x) == pytest.approx(model.lower_bound_)


@given(st.integers(0, 2**31), st.integers(13, 1000))
def test_an_even_grid_is_not_taken_for_fractions(seed, n_steps):
    rng = np.random.default_rng(seed)
    x = (rng.beta(*10 ** rng.uniform(0, 3, 2), 2000) * n_steps).round() / n_steps
    assert bj.find_cells(x).coarsened is None


def test_values_near_simple_fractions_by_chance_or_on_one_grid_are_left_alone():
    rng = np.random.default_rng(0)
    near_a_bound = rng.normal(0.029, 0.001, 2000).round(4)
    one_denominator = (rng.binomial(36, rng.beta(2, 2, 2000)) / 36).round(3)
    assert bj.find_cells(np.c_[near_a_bound, one_denominator]).coarsened is None
    trials = rng.integers(3, 15, 2000)
    with_a_stray = np.r_[rng.binomial(trials, 0.4) / trials, 0.4123]
    assert bj.find_cells(with_a_stray).coarsened.tolist() == [6]


@pytest.mark.parametrize("shapes", [(1.5, 160), (0.8, 90), (3, 400), (160, 1.5), (1, 50)])
def test_a_narrow_beta_beside_a_bound_has_no_pile(shapes):
    for seed in range(5):
        x = np.random.default_rng(seed).beta(*shapes, 2000).round(2)
        assert bj.find_cells(x).piles is None
