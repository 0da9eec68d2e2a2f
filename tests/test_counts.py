import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import betajax as bj
from tests.helpers import KEY, assert_recovers, is_finite

COUNTS, PAIRS = bj.DirichletMultinomial(), bj.BetaBinomial()
TRUTH = bj.Mixture(COUNTS, [0.4, 0.6], [[1, 6, 0.3, 2], [8, 2, 3, 0.5]])


def draw_counts(mixture, totals):
    rng = np.random.default_rng(0)
    gammas = rng.gamma(mixture.params[rng.choice(2, len(totals), p=mixture.weights)])
    return rng.multinomial(totals, gammas / gammas.sum(axis=-1, keepdims=True))


def scipy_log_prob(mixture, x):
    parts = [
        stats.dirichlet_multinomial.logpmf(x, a, x.sum(axis=1)) for a in np.asarray(mixture.params)
    ]
    return np.logaddexp.reduce(np.log(mixture.weights)[:, None] + parts)


def test_probabilities_match_scipy_dense_and_sparse():
    x = np.array([[0, 0, 0, 0], [3, 1, 0, 0], [0, 2, 5, 900], [1, 1, 1, 1], [7, 0, 1, 2]])
    for table in x, sparse.csc_matrix(x):
        np.testing.assert_allclose(bj.log_prob(TRUTH, table), scipy_log_prob(TRUTH, x), atol=1e-11)
    mixture = bj.Mixture(PAIRS, [1], [[[2, 3], [1e9, 3e9]]])
    expected = stats.betabinom.logpmf(x[:, 0], x[:, :2].sum(1), 2, 3)
    expected += stats.binom.logpmf(x[:, 2], x[:, 2:].sum(1), 0.25)
    np.testing.assert_allclose(bj.log_prob(mixture, x.reshape(5, 2, 2)), expected, atol=1e-4)


def test_samples_have_their_totals_and_the_right_distribution():
    totals = np.r_[0, np.full(9999, 12)]
    x = np.asarray(bj.sample(KEY, TRUTH, 10_000, total_count=totals)[0])
    np.testing.assert_array_equal(x.sum(axis=1), totals)
    expected = stats.betabinom.pmf(np.arange(13)[:, None], 12, [1, 8], [8.3, 5.5]) @ TRUTH.weights
    assert stats.chisquare(np.bincount(x[1:, 0].astype(int)), 9999 * expected).pvalue > 0.001
    with pytest.raises(ValueError, match="total_count"):
        bj.sample(KEY, TRUTH, 3)


def test_fit_with_unequal_totals_and_an_empty_column():
    x = draw_counts(TRUTH, np.random.default_rng(1).integers(0, 200, 3000))
    result = bj.fit(KEY, np.c_[x, np.zeros(3000)], 2, family=COUNTS)
    assert result.status == bj.Status.CONVERGED
    found = bj.Mixture(COUNTS, result.mixture.weights, result.mixture.params[:, :4])
    assert_recovers(found, TRUTH, shapes=0.15, weights=0.03)
    assert result.log_likelihood == pytest.approx(scipy_log_prob(found, x).sum(), abs=0.05)
    assert (np.diff(result.history[: result.n_iter]) > -1e-7).all()


def test_no_overdispersion_gives_finite_shapes_and_the_multinomial_likelihood():
    x = np.repeat([[10, 20, 30, 20, 20], [40, 10, 10, 20, 20]], 1500, axis=0)
    result = bj.fit(KEY, x, 2, family=COUNTS)
    assert is_finite(result)
    assert result.status == bj.Status.CONVERGED
    limit = 1500 * sum(
        stats.multinomial.logpmf(row, 100, row / 100) + np.log(0.5) for row in x[::1500]
    )
    assert result.log_likelihood > limit - 0.05


@pytest.mark.slow
def test_large_totals_reach_the_optimum_and_keep_their_digits_in_float32():
    successes = np.random.default_rng(0).binomial(100_000, 0.3, 4000)
    x = np.c_[successes, 100_000 - successes]
    binomial = stats.binom.logpmf(successes, 100_000, successes.mean() / 100_000).sum()
    assert bj.fit(KEY, x, 2, family=PAIRS).log_likelihood > binomial - 0.1
    found = bj.log_prob(bj.Mixture(PAIRS, [1], [[[3, 7]]]), np.float32(100 * x))
    np.testing.assert_allclose(
        found, stats.betabinom.logpmf(100 * successes, 10**7, 3, 7), rtol=1e-5
    )


@pytest.mark.slow
def test_beta_binomial_estimator_on_a_frame():
    truth = bj.Mixture(PAIRS, [0.3, 0.7], [[[2, 20]], [[12, 6]]])
    x = draw_counts(truth, np.random.default_rng(1).integers(1, 80, (4000, 1)))
    model = bj.BetaBinomialMixture(2, random_state=0).fit(
        pd.DataFrame(x[:, 0], columns=["yes", "no"])
    )
    assert_recovers(model.mixture_, truth, shapes=0.2, weights=0.02)
    assert model.sample(3, total_count=[0, 5, 9])[0].sum(axis=(1, 2)).tolist() == [0, 5, 9]


@pytest.mark.slow
def test_twins_beats_the_published_fit_and_laplace_chooses_four(data_dir):
    x = pd.read_csv(data_dir / "counts/Twins.csv", index_col=0).to_numpy().T
    table = pd.read_csv(data_dir / "counts/Twins_published_k4.csv").to_numpy()
    published = bj.Mixture(COUNTS, table[:, 1] / table[:, 1].sum(), table[:, 2:])
    assert bj.criteria(published, x).laplace == pytest.approx(38781.10, abs=0.02)

    model = bj.DirichletMultinomialMixture(4, random_state=0).fit(sparse.csr_array(x))
    assert scipy_log_prob(model.mixture_, x).sum() >= scipy_log_prob(published, x).sum()
    chosen = bj.select(KEY, x, range(1, 8), family=COUNTS, criterion="laplace")
    assert chosen.n_components == 4
    assert chosen.criteria.laplace[0] == pytest.approx(39227.36, abs=0.02)


def test_events_out_of_trials(data_dir):
    rats = pd.read_csv(data_dir / "counts/rat-tumors.csv", comment="#")
    model = bj.BetaBinomialMixture().fit(rats[["y"]], trials=rats["K"])
    assert model.means_.item() == pytest.approx(0.142, abs=1e-3)
    expected = stats.betabinom.logpmf(rats["y"], rats["K"], *model.shapes_[0, 0])
    np.testing.assert_allclose(model.score_samples(rats[["y"]], trials=rats["K"]), expected)
    with pytest.raises(ValueError, match="give trials= here too"):
        model.predict(rats[["y"]])


@pytest.mark.parametrize(
    ("trials", "complaint"), [([5, 5], "Row 1, column 0 has more"), ([9] * 3, "trials has shape")]
)
def test_bad_trials_are_named(trials, complaint):
    with pytest.raises(ValueError, match=complaint):
        bj.BetaBinomialMixture().fit([[2], [7]], trials=trials)
