"""Parameters that are held, or that the data cannot determine, do no harm to the others."""

import numpy as np
import pandas as pd
import pytest
from scipy import differentiate, stats
from sklearn.metrics import adjusted_rand_score

import betajax as bj
from tests.helpers import KEY, SIMPLEX, THREE, beta_log_prob, draw

pytestmark = pytest.mark.slow

NULL_AND_SIGNAL = bj.Mixture(bj.Beta(), [0.5, 0.5], [[[1, 1]], [[0.3, 20]]])


def count_parameters(scores, n):
    return float((scores.bic - scores.aic) / (np.log(n) - 2))


@pytest.mark.parametrize("n_seen", [1, 2, 3, 5, 8, 20])
def test_a_nearly_empty_column_leaves_the_clusters_to_the_others(n_seen):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        classes = rng.integers(2, size=2000)
        complete = rng.beta(*np.array([[3, 12], [12, 3]])[classes].T[..., None], (2000, 4))
        x = complete.copy()
        x[n_seen:, 3] = np.nan
        chosen = bj.select(KEY, x, range(1, 5))
        assert (chosen.n_components, chosen.best.status) == (2, bj.Status.CONVERGED)
        found = bj.responsibilities(chosen.best.mixture, complete).argmax(axis=1)
        assert adjusted_rand_score(classes, found) > 0.95


def test_a_new_value_in_a_constant_column_is_an_anomaly():
    x = np.c_[draw(THREE, 1000), np.full(1000, 0.2)]
    mixture, changed = bj.fit(KEY, x, 3).mixture, x.copy()
    changed[:, 2] = 0.99
    assert bj.log_prob(mixture, changed).max() < bj.log_prob(mixture, x).min() - 100
    np.testing.assert_allclose(*(bj.responsibilities(mixture, rows) for rows in (changed, x)))


def test_a_part_that_was_always_zero_is_an_anomaly():
    x = np.c_[draw(SIMPLEX, 1000), np.zeros(1000)]
    mixture, changed = bj.fit(KEY, x, 2, family=bj.Dirichlet()).mixture, 0.03 * x + [0, 0, 0, 0.97]
    assert bj.log_prob(mixture, changed).max() < bj.log_prob(mixture, x).min() - 100
    np.testing.assert_allclose(*(bj.responsibilities(mixture, rows) for rows in (changed, x)))


def test_errors_and_criteria_leave_out_a_fixed_component():
    rng = np.random.default_rng(0)
    p = np.r_[rng.random(4000), rng.beta(0.25, 12, 1000)][:, None]
    model = bj.BetaMixture(2, init=NULL_AND_SIGNAL, fixed=[True, False], tol=1e-8).fit(p)

    def log_likelihood(point):
        null, a, b = point[..., None]
        return np.log(null + (1 - null) * stats.beta.pdf(p[:, 0], a, b)).sum(axis=-1)

    point = np.r_[model.weights_[0], model.shapes_[1, 0]]
    hessian = differentiate.hessian(log_likelihood, point, initial_step=0.01, maxiter=2, order=4)
    errors = model.standard_errors(p)
    expected = np.sqrt(np.diag(np.linalg.inv(-hessian.ddf)))
    np.testing.assert_allclose([errors.weights[0], *errors.params[1, 0]], expected, rtol=1e-3)
    assert not errors.params[0].any()
    assert count_parameters(model.criteria(p), 5000) == pytest.approx(3)
    assert "1 (held)" in model.summary(p)


def test_the_null_share_of_real_p_values(data_dir):
    p, fixed = pd.read_csv(data_dir / "proportions/hedenfalk_pvalues.csv")["p"], [True, False]
    mixture = bj.fit(KEY, p, 2, init=NULL_AND_SIGNAL, fixed=fixed).mixture
    assert bj.standard_errors(mixture, p, fixed=fixed).weights[0] == pytest.approx(0.02, abs=0.005)
    assert count_parameters(bj.criteria(mixture, p, fixed=fixed), len(p)) == pytest.approx(3)


def test_labelled_rows_give_the_binomial_error_of_a_weight(data_dir):
    table = pd.read_csv(data_dir / "proportions/ReadingSkills.csv")
    x, labels = table[["accuracy"]], (table["dyslexia"] == "yes").astype(int)
    errors = bj.BetaMixture(2).fit(x, labels=labels).standard_errors(x)
    np.testing.assert_allclose(errors.weights, np.sqrt(19 * 25 / 44**3), rtol=1e-3)


def test_the_likelihood_of_a_labelled_fit_counts_each_row_in_its_own_component():
    x, labels = draw(THREE, 1000), np.arange(1000) % 4 - 1
    result = bj.fit(KEY, x, 3, labels=labels)
    weights, (a, b) = np.asarray(result.mixture.weights), np.moveaxis(result.mixture.params, -1, 0)
    own = np.log(weights[labels]) + stats.beta.logpdf(x, a[labels], b[labels]).sum(axis=1)
    expected = np.where(labels < 0, beta_log_prob(result.mixture, x), own).sum()
    assert result.log_likelihood == pytest.approx(expected)
    assert bj.log_likelihood(result.mixture, x, labels=labels) == pytest.approx(expected)


def test_binomial_clones_have_errors_on_their_weights():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        depth = rng.integers(300, 600, 1000)
        variants = rng.binomial(depth, rng.choice([0.05, 0.2, 0.35, 0.5], 1000))
        x = np.c_[variants, depth - variants]
        mixture = bj.fit(KEY, x, 4, family=bj.BetaBinomial()).mixture
        expected = np.sqrt(mixture.weights * (1 - mixture.weights) / 1000)
        np.testing.assert_allclose(bj.standard_errors(mixture, x).weights, expected, rtol=0.1)


def test_yes_no_items_count_as_in_a_latent_class_model():
    rng = np.random.default_rng(0)
    chances = np.array([[0.9] * 6, [0.9] * 3 + [0.1] * 3, [0.1] * 6])
    yes = rng.random((300, 6)) < chances[rng.integers(3, size=300)]
    x = np.stack([yes, ~yes], axis=-1).astype(float)
    chosen = bj.select(KEY, x, range(1, 5), family=bj.BetaBinomial())
    assert chosen.n_components == 3
    assert count_parameters(bj.criteria(chosen.best.mixture, x), 300) == pytest.approx(20)
    errors = bj.standard_errors(chosen.best.mixture, x)
    assert ((errors.weights > 0.025) & (errors.weights < 0.04)).all()


@pytest.mark.parametrize("values", [[0.5, 0.5], [0, 0], [0.3, 0.31], [0.5, 0.5001, 0.5002]])
def test_a_few_close_values_do_not_make_ordinary_rows_anomalies(values):
    complete = np.c_[draw(THREE, 1000), np.random.default_rng(1).random(1000)]
    x = complete.copy()
    x[:, 2] = np.r_[values, np.full(1000 - len(values), np.nan)]
    result = bj.fit(KEY, x, 3)
    assert result.status == bj.Status.CONVERGED
    assert bj.mean(result.mixture)[2] == pytest.approx(np.mean(values), abs=1e-5)
    expected = beta_log_prob(bj.fit(KEY, x[:, :2], 3).mixture, x[:, :2])
    np.testing.assert_allclose(bj.log_prob(result.mixture, complete), expected, atol=0.05)


@pytest.mark.parametrize("n_seen", [1, 3, 8])
def test_a_column_with_trials_in_a_few_rows_leaves_the_clusters_to_the_others(n_seen):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        classes = rng.integers(2, size=500)
        shares = rng.beta(*np.array([[3, 12], [12, 3]])[classes].T[..., None], (500, 4))
        successes = rng.binomial(1000, shares)
        complete = np.stack([successes, 1000 - successes], axis=-1)
        x = complete.copy()
        x[n_seen:, 3] = 0
        mixture = bj.fit(KEY, x, 2, family=bj.BetaBinomial()).mixture
        found = bj.responsibilities(mixture, complete).argmax(axis=1)
        assert adjusted_rand_score(classes, found) > 0.95


@pytest.mark.parametrize("criterion", ["mml", "bic", "laplace"])
def test_classes_that_were_never_counted_cost_nothing(criterion):
    rng, family = np.random.default_rng(0), bj.DirichletMultinomial()
    shapes = np.tile([[8, 4, 4, 4, 2], [2, 4, 4, 4, 8]], (100, 1))
    x = np.c_[[rng.multinomial(50, rng.dirichlet(a)) for a in shapes], np.zeros((200, 100))]
    chosen = bj.select(KEY, x, [1, 2, 3], family=family, criterion=criterion)
    assert chosen.n_components == 2
    assert count_parameters(bj.criteria(chosen.best.mixture, x), 200) == pytest.approx(11)
