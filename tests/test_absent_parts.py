"""Structural zeros in compositions, against sums over their patterns and against simulation."""

import itertools

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score

import betajax as bj
from betajax import plot
from betajax.cells import plain_cells
from betajax.mixture.prediction import predict
from experiments.benchmarks.rounding import record
from tests.helpers import KEY

WIDTH = 0.005
SHAPES = np.array([[6, 0.5, 2, 0.9], [1.5, 8, 0.3, 4]])
ABSENCE = np.array([[0.3, 0.1, 0.5, 0.2], [0.05, 0.4, 0.2, 0.6]])


def with_absence(weights, shapes, absence, **recording):
    edges = np.full((shapes.shape[1], 2), WIDTH)
    piles = np.c_[0 * edges[:, 0], WIDTH * absence.any(axis=0)][:, None]
    cells = plain_cells(shapes.shape[1:], float)._replace(piles=piles, width=edges, reach=edges)
    cells = cells._replace(**recording)
    return bj.Mixture(bj.Dirichlet(), weights, shapes, cells, masses=absence[..., None])


def simulate(rng, shapes, absence, n):
    labels = rng.integers(len(shapes), size=n)
    gammas = rng.gamma(shapes[labels]) * (rng.random((n, shapes.shape[1])) >= absence[labels])
    some = gammas.any(axis=1)
    return gammas[some] / gammas[some].sum(axis=1, keepdims=True), labels[some]


def patterns(absence):
    """Yield the parts that are present, and the probability of that."""
    for present in map(np.array, itertools.product([True, False], repeat=len(absence))):
        if present.any():
            yield present, np.where(present, 1 - absence, absence).prod() / (1 - absence.prod())


def density(row, shapes, absence):
    zero, missing, shares = row == 0, np.isnan(row), row > 0
    total = 0
    for present, probability in patterns(absence):
        if (shares & ~present).any() or (missing.any() and not (missing & present).any()):
            continue
        x, a = row[shares], shapes[shares]
        if missing.any():
            x, a = np.r_[x, 1 - x.sum()], np.r_[a, shapes[missing & present].sum()]
        # Given the sum of the other Gamma variables, the small ones are independent.
        sums = stats.gamma.ppf((np.arange(4000) + 0.5) / 4000, a.sum())[:, None]
        small = special.gammainc(shapes[zero & present], sums * WIDTH / (1 - WIDTH)).prod(axis=1)
        total += probability * small.mean() * (stats.dirichlet.pdf(x, a) if len(a) > 1 else 1)
    return total / WIDTH ** zero.sum()


@pytest.mark.slow
def test_a_row_sums_over_the_parts_that_may_be_absent():
    nan = np.nan
    exact = [[0.4, 0.2, 0.3, 0.1], [0.5, 0, 0.3, 0.2], [0.2, 0.7, 0, 0.1], [nan, 0.3, nan, 0.5]]
    close = [[0.6, 0, 0, 0.4], [0, 0.8, 0, 0.2], [1, 0, 0, 0], [0, 1, 0, 0], [nan, 0, nan, 0.5]]
    x = np.array(exact + close)
    for absence in ABSENCE, ABSENCE * [1, 1, 0, 1]:
        mixture = with_absence([0.4, 0.6], SHAPES, absence)
        each = [[density(row, *both) for both in zip(SHAPES, absence, strict=True)] for row in x]
        expected, found = np.log(each @ mixture.weights), bj.log_prob(mixture, x)
        assert_allclose(found[: len(exact)], expected[: len(exact)], atol=2e-4)
        assert_allclose(found[:-1], expected[:-1], atol=0.02)
        assert_allclose(found, expected, atol=0.1)
    assert_allclose(jax.jit(bj.log_prob)(mixture, x.astype(np.float32)), found, atol=1e-3)


@pytest.mark.slow
def test_moments_tails_quantiles_and_draws_include_the_absent_parts():
    mixture = with_absence([0.4, 0.6], SHAPES, ABSENCE)
    x = np.array([-0.1, 0, 0.02, 0.3, 0.8, 0.999, 1])[:, None]
    mean, products, below = 0, 0, 0
    for weight, shapes, absence in zip(mixture.weights, SHAPES, ABSENCE, strict=True):
        for present, probability in patterns(absence):
            a, share = shapes * present, weight * probability
            mean += share * a / a.sum()
            products += share * (np.outer(a, a) + np.diag(a)) / (a.sum() * (a.sum() + 1))
            smooth = stats.beta.cdf(x, a, a.sum() - a) if present.sum() > 1 else x >= 1
            below += share * np.where(present, smooth, x >= 0)
    assert_allclose(bj.mean(mixture), mean, rtol=1e-8)
    assert_allclose(bj.covariance(mixture), products - np.outer(mean, mean), atol=1e-8)
    assert_allclose(bj.cdf(mixture, x), below, atol=1e-10)
    assert_allclose(bj.ppf(mixture, below[3:5]), np.tile(x[3:5], 4), rtol=1e-6)

    draws = np.asarray(bj.sample(KEY, mixture, 200_000)[0])
    assert_allclose(draws.sum(axis=1), 1)
    assert_allclose((draws[:, None] <= x).mean(axis=0), below, atol=0.004)
    assert_allclose(np.cov(draws.T), bj.covariance(mixture), atol=0.001)


@pytest.mark.slow
@pytest.mark.extended
def test_the_margins_of_many_parts_are_close_to_simulation():
    rng = np.random.default_rng(0)
    shapes, absence = 10 ** rng.uniform(-0.5, 1.7, (1, 20)), rng.uniform(0, 0.8, (1, 20))
    draws = simulate(rng, shapes, absence, 400_000)[0]
    x = np.quantile(draws, np.linspace(0.02, 0.98, 13), axis=0)
    found = bj.cdf(with_absence([1.0], shapes, absence), x)
    assert_allclose(found, [(draws <= row).mean(axis=0) for row in x], atol=0.004)


@pytest.mark.slow
def test_a_histogram_draws_the_margin_and_cuts_it_where_the_components_cross():
    mixture = with_absence([0.4, 0.6], SHAPES, ABSENCE)
    ax = plot.histogram(mixture, ax=Figure().subplots())
    lines = {line.get_label(): line.get_xydata().T for line in ax.lines}

    def margin(x, k):
        return mixture.weights[k] * sum(
            probability * stats.beta.pdf(x, SHAPES[k, 0], SHAPES[k, 1:] @ present[1:])
            for present, probability in patterns(ABSENCE[k])
            if present[0] and present[1:].any()
        )

    x, curve = lines["component 1"]
    assert_allclose(curve, margin(x, 1), rtol=1e-6)
    cut = lines["threshold"][0, 0]
    assert margin(cut, 0) == pytest.approx(margin(cut, 1))
    absent = (ABSENCE[:, 0] - ABSENCE.prod(axis=1)) / (1 - ABSENCE.prod(axis=1))
    assert ax.texts[0].get_text() == f"{100 * mixture.weights @ absent:.2g}%"
    assert [text.xy[0] for text in ax.texts] == [0, 1]


def test_only_zeros_are_piles_and_they_are_saved(tmp_path):
    x = simulate(np.random.default_rng(0), SHAPES[:1, :2] + 3, np.full((1, 2), 0.2), 2000)[0]
    cells = bj.find_cells(x, family=bj.Dirichlet())
    assert cells.has_pile.tolist() == [[True], [True]]
    assert not cells.piles[..., 0].any()
    mixture = with_absence([0.4, 0.6], SHAPES, ABSENCE)
    bj.save(tmp_path / "absent.json", mixture)
    jax.tree.map(assert_array_equal, bj.load(tmp_path / "absent.json"), mixture)
    with pytest.raises(ValueError, match="cannot have masses on these piles"):
        with_absence([0.4, 0.6], SHAPES, ABSENCE, piles=mixture.cells.piles + 0.5)


def test_a_prior_with_absent_parts_is_updated_pattern_by_pattern():
    prior, counts = with_absence([1.0], SHAPES[:1], ABSENCE[:1]), np.array([3, 0, 1, 0])
    evidence, mean = 0, 0
    for present, probability in patterns(ABSENCE[0]):
        if not counts[~present].any():
            share = probability * stats.dirichlet_multinomial.pmf(
                counts[present], SHAPES[0, present], counts.sum()
            )
            shapes = (SHAPES[0] + counts) * present
            evidence, mean = evidence + share, mean + share * shapes / shapes.sum()
    posterior = bj.conjugate.update_mixture(prior, counts)
    means = posterior.params / posterior.params.sum(axis=1, keepdims=True)
    assert_allclose(posterior.weights @ means, mean / evidence, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_structural_zeros_neither_drag_the_shapes_nor_use_up_components():
    shapes = np.array([[12, 3, 6, 0.6], [2, 14, 6, 0.6]])
    absence = np.array([[0, 0.3, 0.2, 0], [0, 0.1, 0.4, 0]])
    x, labels = simulate(np.random.default_rng(0), shapes, absence, 4000)
    model = bj.DirichletMixture("auto", max_components=3, random_state=0).fit(x.round(2))
    assert model.n_components_ == 2
    assert adjusted_rand_score(labels, model.predict(x.round(2))) > 0.85
    assert list(model.point_masses_) == [(1, 0), (2, 0)]
    assert_allclose(list(model.point_masses_.values()), absence[::-1, 1:3].T, atol=0.03)
    assert_allclose(model.mixture_.params, shapes[::-1], rtol=0.1)
    assert_allclose(model.weights_ @ model.means_, x.mean(axis=0), atol=0.005)


@pytest.mark.slow
@pytest.mark.extended
def test_the_cells_of_a_coarse_grid_have_the_probabilities_of_simulation():
    draws = simulate(np.random.default_rng(0), SHAPES, ABSENCE, 2_000_000)[0]
    rows, counts = np.unique(
        (5 * draws).round().astype(int) @ 6 ** np.arange(4), return_counts=True
    )
    rows = (rows[:, None] // 6 ** np.arange(4) % 6 / 5)[common := counts > 20_000]
    mixture = with_absence(
        [0.5, 0.5], SHAPES, ABSENCE, step=np.full(4, 0.2), grid=np.array([5.0, 0])
    )
    found = [bj.log_likelihood(mixture, row[None]) for row in rows]
    errors = abs(found - np.log(5**3 * counts[common] / len(draws)))
    assert errors.max() < 0.1
    assert errors.mean() < 0.02


@pytest.mark.slow
@pytest.mark.extended
def test_a_remainder_from_rounding_is_not_taken_for_a_missing_share():
    rng, shapes, absence = np.random.default_rng(0), np.array([[30, 8, 15, 20]]), ABSENCE[:1]
    x = simulate(rng, shapes, absence, 4000)[0].round(2)
    x[rng.random(x.shape) < 0.15] = np.nan
    mixture = bj.fit(KEY, x, 1, family=bj.Dirichlet()).mixture
    assert_allclose(mixture.params, shapes, rtol=0.06)
    assert_allclose(mixture.masses[..., 0], absence, atol=0.03)


def common_rows(recorded, least):
    """Return the rows that occur so often, and the logarithms of their shares."""
    codes = np.nan_to_num(recorded) @ np.random.default_rng(0).random(recorded.shape[1])
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    return recorded[firsts[counts > least]], np.log(counts[counts > least] / len(recorded))


@pytest.mark.slow
@pytest.mark.parametrize("n_missing", [0, 3])
def test_any_number_of_parts_on_a_coarse_grid_may_be_absent(n_missing):
    rng, d = np.random.default_rng(0), 10
    shapes, absence = 10 ** rng.uniform(-0.3, 1, (1, d)), rng.uniform(0.6, 0.9, (1, d))
    recorded = (5 * simulate(rng, shapes, absence, 1_000_000)[0]).round() / 5
    recorded[:, :n_missing] = np.nan
    rows, expected = common_rows(recorded, 3000)
    mixture = with_absence([1.0], shapes, absence, step=np.full(d, 0.2), grid=np.array([5.0, 0]))
    errors = abs(
        predict(mixture, rows, "evidence") - expected - np.log(5) * (d - max(n_missing, 1))
    )
    assert len(rows) > 30
    assert errors.max() < 0.1
    assert errors.mean() < 0.025


@pytest.mark.slow
def test_the_cells_of_a_grid_add_up_to_one_however_narrow_the_component():
    rows = np.array([row for row in itertools.product(range(11), repeat=4) if sum(row) == 10]) / 10
    rng, totals = np.random.default_rng(1), []
    for concentration in np.logspace(0, 3.6, 40):
        shapes, absence = concentration * rng.dirichlet(np.full(4, 1.5), 1), rng.random((1, 4))
        mixture = with_absence(
            [1.0], shapes, absence, step=np.full(4, 0.1), grid=np.array([10.0, 1])
        )
        totals.append(np.exp(predict(mixture, rows, "evidence")).sum() / 10**3)
    # A fit would seek out any excess.
    assert max(totals) < 1.03
    assert np.median(abs(np.subtract(totals, 1))) < 0.001


def beside_a_score(composition, score_masses):
    """Return a product of the composition, and a Beta column with a pile at 1."""
    family = bj.Product(score=(bj.Beta(), [0]), shares=(bj.Dirichlet(), [1, 2, 3, 4]))
    cells = jax.tree.map(lambda leaf: np.concatenate([leaf[:1], leaf]), composition.cells)
    cells.piles[0, 0, 0] = 1
    params = {"score": np.array([[[2.0, 9]], [[8, 3]]]), "shares": composition.params}
    masses = np.hstack([np.reshape(score_masses, (2, 1, 1)), composition.masses])
    return bj.Mixture(family, composition.weights, params, cells, masses=masses)


@pytest.mark.slow
def test_a_composition_in_a_product_answers_as_it_does_alone():
    alone = with_absence([0.4, 0.6], SHAPES, ABSENCE)
    product = beside_a_score(alone, [0.1, 0.3])
    shares = np.array([[0.4, 0.2, 0.3, 0.1], [0.5, 0, 0.3, 0.2], [0, 0.8, 0, 0.2]])
    found = bj.log_prob(product, np.c_[np.full(3, np.nan), shares])
    assert_allclose(found, bj.log_prob(alone, shares))
    assert_allclose(
        bj.mean(product),
        np.r_[0.4 * (0.1 + 0.9 * 2 / 11) + 0.6 * (0.3 + 0.7 * 8 / 11), bj.mean(alone)],
    )
    assert_allclose(bj.covariance(product)[1:, 1:], bj.covariance(alone))

    draws, x = np.asarray(bj.sample(KEY, product, 200_000)[0]), np.array([[0], [0.3], [0.999]])
    assert_allclose(draws[:, 1:].sum(axis=1), 1)
    assert_allclose((draws[:, None] <= x).mean(axis=0), bj.cdf(product, x), atol=0.004)
    assert_allclose(np.cov(draws.T), bj.covariance(product), atol=0.001)


@pytest.mark.slow
@pytest.mark.extended
def test_a_product_finds_the_absent_parts_of_its_composition(tmp_path):
    shapes = np.array([[12, 3, 6, 4], [2, 14, 6, 4]])
    absence = np.array([[0, 0.3, 0.2, 0], [0, 0.1, 0.4, 0]])
    rng = np.random.default_rng(0)
    shares, labels = simulate(rng, shapes, absence, 4000)
    score = rng.beta(2 + 6 * labels, 9 - 6 * labels)
    x = np.c_[np.where(rng.random(len(score)) < 0.2, 1, score), shares]
    family = bj.Product(score=(bj.Beta(), [0]), shares=(bj.Dirichlet(), [1, 2, 3, 4]))
    result = bj.fit(KEY, x, 2, family=family)
    assert result.status == bj.Status.CONVERGED
    assert_allclose(result.mixture.params["shares"], shapes, rtol=0.1)
    assert_allclose(result.mixture.masses[..., 0], np.c_[[0.2, 0.2], absence], atol=0.03)
    assert np.isfinite(bj.criteria(result.mixture, x).mml)
    bj.save(tmp_path / "product.json", result.mixture)
    jax.tree.map(assert_array_equal, bj.load(tmp_path / "product.json"), result.mixture)


@pytest.mark.slow
@pytest.mark.extended
def test_a_part_that_passes_for_a_beta_on_its_own_still_gets_its_mass():
    rng = np.random.default_rng(3)
    shapes, absence = rng.uniform(2, 8, (1, 12)), rng.uniform(0.3, 0.7, (1, 12))
    x = record(simulate(rng, shapes, absence, 600)[0], 20, keep_sums=True)
    assert not bj.find_cells(x, family=bj.Dirichlet()).has_pile.all()
    mixture = bj.fit(KEY, x, 1, family=bj.Dirichlet()).mixture
    assert_allclose(mixture.masses[..., 0], absence, atol=0.06)
    assert_allclose(mixture.params, shapes, rtol=0.2)
