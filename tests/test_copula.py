import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

import betajax as bj
from betajax.cells import Encoding
from betajax.data.batch import DataFlags
from betajax.families.copula import gaussian, normal_scores, score_tables

Params = bj.CopulaBeta.Params
SHAPES = np.array([[[0.6, 6], [8, 5]], [[12, 5], [4, 9]]])
RHOS = np.array([-0.7, 0.6])
WEIGHTS = np.array([0.4, 0.6])
N_POINTS = 48
STEP = 0.01


def correlations(rhos):
    return np.array([[[1, rho], [rho, 1]] for rho in rhos])


def mixture(shapes=SHAPES, rhos=RHOS, weights=WEIGHTS):
    return bj.Mixture(bj.CopulaBeta(), weights, Params(np.asarray(shapes), correlations(rhos)))


def scipy_scores(shapes, x):
    margins = stats.beta(shapes[..., 0], shapes[..., 1])
    below, above = margins.cdf(x), margins.sf(x)
    return np.where(below < 0.5, special.ndtri(below), -special.ndtri(above))


def scipy_log_prob(model, x):
    terms = []
    for weight, shapes, correlation in zip(model.weights, *model.params, strict=True):
        z = scipy_scores(shapes, x)
        margins = (stats.beta(*shapes.T).logpdf(x) - stats.norm.logpdf(z)).sum(axis=1)
        joint = stats.multivariate_normal(cov=correlation).logpdf(z)
        terms.append(np.log(weight) + margins + joint)
    return special.logsumexp(terms, axis=0)


def scipy_draw(rng, shapes, rho, n):
    z = rng.multivariate_normal([0, 0], correlations([rho])[0], n)
    return stats.beta(*shapes.T).ppf(special.ndtr(z))


# The larger is scored from a table.
@pytest.mark.parametrize("n_points", [N_POINTS, pytest.param(1000, marks=pytest.mark.slow)])
@given(
    st.lists(st.floats(-1, 3), min_size=8, max_size=8),
    st.lists(st.floats(-0.99, 0.99), min_size=2, max_size=2),
)
def test_log_prob_matches_scipy(n_points, exponents, rhos):
    shapes = 10 ** np.reshape(exponents, (2, 2, 2))
    # The second component is wide, so that SciPy's tails do not underflow at the first one's rows.
    shapes[1] = shapes[1].clip(max=5)
    model = mixture(shapes, rhos)
    x = scipy_draw(np.random.default_rng(0), shapes[0], rhos[0], n_points).clip(1e-9, 1 - 1e-9)
    np.testing.assert_allclose(bj.log_prob(model, x), scipy_log_prob(model, x), 1e-9, 1e-9)


def test_density_integrates_to_one():
    nodes, weights = np.polynomial.legendre.leggauss(N_POINTS)
    # Squaring removes the pole at 0, which a shape of ½ gives.
    roots = (nodes + 1) / 2
    x, weights = roots**2, weights * roots
    model = mixture([[[0.5, 6], [8, 3]], [[12, 5], [2, 9]]], [-0.5, 0.6])
    density = np.exp([bj.log_prob(model, np.c_[np.full_like(x, first), x]) for first in x])
    assert weights @ density @ weights == pytest.approx(1, abs=1e-4)


def test_float32_under_jit_and_vmap():
    x = scipy_draw(np.random.default_rng(0), SHAPES[1], RHOS[1], N_POINTS).astype(np.float32)
    models = [mixture(), mixture(rhos=-RHOS)]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves).astype(np.float32), *models)
    with jax.enable_x64(False):
        found = jax.jit(jax.vmap(lambda model: bj.log_prob(model, x, clean=True)))(batch)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, [scipy_log_prob(m, x.astype(float)) for m in models], 0, 1e-4)


def test_scores_far_in_the_tails_and_from_the_table():
    shapes = np.array([[[0.05, 0.1]], [[0.5, 300]], [[7, 4]], [[2000, 900]]])
    x = special.expit(np.r_[-600, -200, np.linspace(-12, 12, 201)])[None]

    encoding = Encoding(mixture().cells, DataFlags())
    grid = score_tables.nodes(x.dtype, encoding.flags)
    points = np.r_[x[0], grid[0]], np.r_[1 - x[0], grid[1]]

    @jax.jit
    def both(shapes, x):
        scores = normal_scores.exact_scores(shapes[:, :, None], *points)
        table = score_tables.tabulate(scores[..., x.size :])
        places = score_tables.locate(x, True, encoding)
        return scores[..., : x.size], score_tables.interpolate(table, places)

    exact, (tabulated, _) = both(shapes, x)
    for column in (0, 1, 2, 60):
        logs = [
            float(mpmath.log(mpmath.betainc(a, b, 0, x[0, column], regularized=True)))
            for a, b in shapes[:, 0]
        ]
        np.testing.assert_allclose(exact[:, 0, column], special.ndtri_exp(logs), 1e-10)
    likely = np.abs(exact) < 5
    np.testing.assert_allclose(tabulated[likely], exact[likely], 0, 1e-5)
    np.testing.assert_allclose(tabulated, exact, 1e-4, 1e-5)


def test_censored_scores_against_normal_probabilities():
    rho, depths, inner = 0.6, np.array([[[-1, -0.5], [-0.8, -1.5]]]), 0.7
    # Enough rows to be worked through in chunks: none, one, one and two censored, and one missing.
    sides = np.tile([[0.0, -1, 0, -1, gaussian.ABSENT], [0, 0, 1, -1, 0]], 300)

    @jax.jit
    def evaluate(correlation):
        edges = gaussian.Edges(depths, np.zeros_like(depths), np.zeros((1, 2)))
        scores = jnp.full((1, *sides.shape), inner)
        dependence = gaussian.invert(correlation)
        return gaussian.censored_log_copula(dependence, edges, scores, jnp.array(sides))

    found = np.reshape(evaluate(correlations([rho])), (-1, 5))
    joint = stats.multivariate_normal(cov=correlations([rho])[0])
    given_inner = stats.norm(rho * inner, np.sqrt(1 - rho**2))
    exact = [
        joint.logpdf([inner, inner]) - 2 * stats.norm.logpdf(inner),
        given_inner.logcdf(-1),
        given_inner.logsf(1.5),
    ]
    np.testing.assert_allclose(found[:, :3], np.tile(exact, (300, 1)), 1e-12)

    limits, spread = depths[0, :, 0], given_inner.std()
    centres = rho * stats.truncnorm(-40, limits).mean()[::-1]
    cut = stats.truncnorm(-40, (limits - centres) / spread, centres, spread)
    bound = joint.logpdf(cut.mean()) + (cut.entropy() - cut.var() / (2 * spread**2)).sum()
    np.testing.assert_allclose(found[:, 3], bound, 1e-10)
    assert bound < np.log(joint.cdf(limits))
    np.testing.assert_allclose(found[:, 4], 0, atol=1e-12)


def test_samples_and_covariance():
    x, labels = map(np.asarray, bj.sample(jax.random.key(0), mixture(), 8000))
    for k, shapes in enumerate(SHAPES):
        z = scipy_scores(shapes, x[labels == k])
        assert stats.kstest(z, "norm").pvalue.min() > 0.01
        assert np.corrcoef(z.T)[0, 1] == pytest.approx(RHOS[k], abs=0.03)

    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    weights /= weights.sum()
    product = 0
    for weight, (first, second), rho in zip(WEIGHTS, SHAPES, RHOS, strict=True):
        partners = rho * nodes[:, None] + np.sqrt(1 - rho**2) * nodes
        u, v = (special.ndtr(z.clip(-8, 8)) for z in (nodes, partners))
        product += (
            weight * (weights * stats.beta.ppf(u, *first)) @ stats.beta.ppf(v, *second) @ weights
        )
    means = WEIGHTS @ (SHAPES[..., 0] / SHAPES.sum(axis=-1))
    assert bj.covariance(mixture())[0, 1] == pytest.approx(product - means.prod(), rel=1e-7)


@pytest.fixture(scope="module")
def parts():
    rng = np.random.default_rng(1)
    return [scipy_draw(rng, SHAPES[k], RHOS[k], n) for k, n in enumerate((400, 600))]


@pytest.fixture(scope="module")
def rounded(parts):
    return np.c_[np.round(np.vstack(parts) / STEP) * STEP, np.full(1000, 0.3)]


@pytest.fixture(scope="module")
def fitted(rounded):
    return bj.CopulaBetaMixture(2, random_state=0).fit(rounded)


@pytest.mark.slow
def test_fit_with_ties_edges_and_a_constant_column(fitted, rounded, parts):
    assert (rounded[:, 0] == 0).sum() > 30
    assert fitted.converged_

    def build(free):
        weights = special.expit([free[0], -free[0]])
        return mixture(np.exp(free[3:]).reshape(2, 2, 2), np.tanh(free[1:3]), weights)

    # The reference is SciPy's maximum of the likelihood of the values before rounding.
    x, truth = np.vstack(parts), np.r_[-0.4, np.arctanh(RHOS), np.log(SHAPES).ravel()]
    best = build(
        optimize.minimize(lambda v: -scipy_log_prob(build(v), x).mean(), truth, tol=1e-3).x
    )
    np.testing.assert_allclose(fitted.weights_, best.weights, atol=0.005)
    np.testing.assert_allclose(fitted.shapes_[:, :2], best.params.shapes, rtol=0.05)
    np.testing.assert_allclose(fitted.correlations_[:, :2, :2], best.params.correlation, atol=0.02)
    np.testing.assert_array_equal(fitted.correlations_[:, 2], [[0, 0, 1]] * 2)
    np.testing.assert_allclose(fitted.means_[:, 2], 0.3, rtol=1e-5)


@pytest.mark.slow
def test_log_likelihood_integrates_over_the_edge_cell(fitted, rounded):
    shapes, correlation = fitted.mixture_.params
    model = mixture(shapes[:, :2], correlation[:, 0, 1], fitted.weights_)
    at_edge = rounded[:, 0] == 0
    inner, others = rounded[~at_edge, :2], rounded[at_edge, 1]
    assert np.all((inner > 0) & (inner < 1))

    def density(share):
        x = np.c_[np.full_like(others, share**4 * STEP / 2), others]
        return 4 * share**3 * np.exp(scipy_log_prob(model, x))

    expected = (
        scipy_log_prob(model, inner).sum() + np.log(integrate.quad_vec(density, 0, 1)[0]).sum()
    )
    assert fitted.log_likelihood_ == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_shrinkage_keeps_few_rows_and_equal_columns_sound(rounded):
    x = rounded[:, [0, 0, 1]]
    few = np.zeros(len(x))
    few[np.r_[np.flatnonzero(x[:, 0] == 0)[:2], :6, -6:0]] = 1
    # Equal columns have a singular matrix, which many rows may approach but not reach.
    for weights, least in [(None, 1e-6), (few, 1e-4)]:
        model = bj.CopulaBetaMixture(2, resolution=STEP, random_state=0).fit(
            x, sample_weight=weights
        )
        assert model.converged_
        assert np.linalg.eigvalsh(model.correlations_).min() > least
        assert model.correlations_[:, 0, 1].min() > 0.5


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        (SHAPES, "CopulaBeta.Params"),
        (Params(SHAPES, np.eye(2)), r"shape \(2, 2, 2\)"),
        (Params(-SHAPES, correlations(RHOS)), "positive"),
        (Params(SHAPES, 2 * correlations(RHOS)), "ones on its diagonal"),
        (Params(SHAPES, correlations([0.5, 1.2])), "positive definite"),
    ],
)
def test_bad_parameters_are_refused(params, complaint):
    with pytest.raises(ValueError, match=complaint):
        bj.Mixture(bj.CopulaBeta(), WEIGHTS, params)


def test_negative_shrinkage_is_refused():
    with pytest.raises(ValueError, match="shrinkage"):
        bj.CopulaBeta(-1)


def test_save_and_load(tmp_path):
    bj.save(tmp_path / "copula.json", mixture())
    loaded = bj.load(tmp_path / "copula.json")
    assert loaded.family == bj.CopulaBeta()
    jax.tree.map(np.testing.assert_array_equal, loaded.params, mixture().params)


@pytest.mark.slow
def test_online_steps_settle_on_strong_correlations():
    family = bj.CopulaBeta()
    truth = bj.Mixture(family, [1.0], family.Params([[[2, 5], [4, 4]]], [[[1, -0.8], [-0.8, 1]]]))
    mixture = truth.replace(params=family.Params([[[2, 2], [2, 2]]], [np.eye(2)]))
    running = None
    for batch in np.split(np.asarray(bj.sample(jax.random.key(0), truth, 40_000)[0]), 200):
        mixture, running = bj.online_step(mixture, running, batch)
    np.testing.assert_allclose(mixture.params.shapes, truth.params.shapes, rtol=0.06)
    np.testing.assert_allclose(mixture.params.correlation, truth.params.correlation, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_table_of_levels_gives_the_statistics_of_the_grid(dtype):
    x = np.round(255 * scipy_draw(np.random.default_rng(0), SHAPES[0], RHOS[0], 5000)) / 255
    x = x.astype(dtype)
    model = mixture().replace(cells=bj.find_cells(x))
    assert model.family.encoder.find_flags(x, model.cells) == DataFlags(
        True, False, True, few_levels=True, wide=True
    )
    nudged = np.r_[x, [[0.5, 0.5]]].astype(dtype)
    assert not model.family.encoder.find_flags(nudged, model.cells).few_levels

    levels = bj.e_step(model, x)
    grid = bj.e_step(model, nudged, sample_weight=np.arange(len(nudged)) < len(x))
    for found, expected in zip(*map(jax.tree.leaves, (levels, grid)), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_large_8_bit_data_keeps_its_weights_with_its_rows():
    rng = np.random.default_rng(0)
    x = np.vstack([scipy_draw(rng, *pair, 10_000) for pair in zip(SHAPES, RHOS, strict=True)])
    x, weights = np.round(255 * x) / 255, np.repeat([2.0, 3.0], 10_000)
    result = bj.fit(jax.random.key(0), x, 2, family=bj.CopulaBeta(), sample_weight=weights)
    np.testing.assert_allclose(result.mixture.weights, WEIGHTS, atol=0.003)
    np.testing.assert_allclose(result.mixture.params.shapes, SHAPES, rtol=0.05)
    np.testing.assert_allclose(result.mixture.params.correlation[:, 0, 1], RHOS, atol=0.02)
    expected = bj.log_likelihood(result.mixture, x, weights)
    np.testing.assert_allclose(result.log_likelihood, expected, 1e-10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_normal_tail_and_its_derivatives_hold_everywhere(dtype):
    z = np.linspace(-30, 12, 841, dtype=dtype)
    slope = jax.grad(lambda z: normal_scores.normal_tail(z)[1].sum())
    (logs, ratios), (slopes, bends) = jax.jit(
        lambda z: (normal_scores.normal_tail(z), jax.jvp(slope, (z,), (jnp.ones_like(z),)))
    )(z)
    z, tolerance = z.astype(float), 300 * np.finfo(dtype).eps
    expected = np.exp(stats.norm.logpdf(z) - special.log_ndtr(z))
    np.testing.assert_allclose(logs, special.log_ndtr(z), tolerance, tolerance)
    np.testing.assert_allclose(ratios, expected, 10 * tolerance, tolerance)
    np.testing.assert_allclose(slopes, -expected * (z + expected), 0, 1e-3)
    assert np.isfinite(bends).all()


@pytest.mark.slow
def test_float32_fits_edge_values_as_float64_does():
    rng = np.random.default_rng(0)
    shapes = np.array([[[0.6, 6], [5, 0.7]], [[8, 4], [0.5, 0.5]]])
    x = np.vstack([scipy_draw(rng, *pair, 2000) for pair in zip(shapes, RHOS, strict=True)])
    x = np.round(255 * x) / 255
    single, double = (
        bj.CopulaBetaMixture(2, random_state=0).fit(x.astype(dtype)) for dtype in ("f4", "f8")
    )
    assert single.converged_
    np.testing.assert_allclose(single.shapes_, double.shapes_, rtol=0.01)
    np.testing.assert_allclose(single.correlations_, double.correlations_, atol=0.005)


@pytest.mark.parametrize(
    ("shrinkage", "options"),
    [(0.25, {"shape_prior": (2, 1)}), pytest.param(50, {}, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_em_steps_rise_to_the_penalised_optimum(shrinkage, options):
    x, key = scipy_draw(np.random.default_rng(0), SHAPES[1], 0.8, 200), jax.random.key(0)
    family = bj.CopulaBeta(shrinkage)
    best = bj.fit(key, x, 1, family=family, tol=1e-9, **options).mixture
    margins = [stats.beta.fit(column, floc=0, fscale=1)[:2] for column in x.T]
    stepped = mixture([margins], [0.8], [1.0]).replace(family=family)
    assert not np.allclose(stepped.params.shapes, best.params.shapes, rtol=0.05)
    for _ in range(100):
        stepped = bj.em_step(stepped, x, **options)[0]
    np.testing.assert_allclose(stepped.params.shapes, best.params.shapes, rtol=1e-3)
    np.testing.assert_allclose(stepped.params.correlation, best.params.correlation, atol=1e-3)


@pytest.mark.slow
def test_an_online_step_obeys_the_prior_on_the_weights():
    x = scipy_draw(np.random.default_rng(0), SHAPES[1], 0.6, 200)
    stepped, running = bj.online_step(mixture(), None, x, weight_concentration_prior=1000)
    np.testing.assert_allclose(stepped.weights, (running.counts + 999) / (200 + 2 * 999))
