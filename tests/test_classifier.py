import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn import config_context
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import betajax as bj
from betajax.runtime.compiled import on_compilation

SHAPES = {
    "ill": np.array([[[3, 12], [3, 12]], [[12, 3], [12, 3]]]),
    "well": np.array([[[3, 12], [12, 3]], [[12, 3], [3, 12]]]),
}


def draw(seed, n=1000):
    """Two classes on the diagonals of the unit square, which no line can part."""
    rng = np.random.default_rng(seed)
    pairs = np.concatenate([shapes[rng.integers(2, size=n)] for shapes in SHAPES.values()])
    return rng.beta(pairs[..., 0], pairs[..., 1]), np.repeat(list(SHAPES), n)


def density(X, weights, shapes):
    return stats.beta.pdf(X[:, None], shapes[..., 0], shapes[..., 1]).prod(axis=2) @ weights


def classifier(**options):
    return bj.MixtureClassifier(bj.BetaMixture(2, random_state=0), **options)


@pytest.fixture(scope="module")
def fitted():
    return classifier().fit(*draw(0))


@parametrize_with_checks([bj.MixtureClassifier(GaussianMixture(random_state=0))])
def test_follows_scikit_learn(estimator, check):
    if "sample_weight" in check.func.__name__:
        pytest.skip("GaussianMixture takes no weights")
    check(estimator)


def test_probabilities_are_bayes_rule_on_scipy_densities():
    X, y = draw(0)
    model = classifier(priors=[0.2, 0.8]).fit(X, y)
    joint = np.column_stack([density(X, m.weights_, m.shapes_) for m in model.estimators_])
    joint *= [0.2, 0.8]
    np.testing.assert_allclose(model.predict_joint_log_proba(X), np.log(joint), atol=1e-9)
    np.testing.assert_allclose(
        model.predict_proba(X), joint / joint.sum(axis=1)[:, None], atol=1e-9
    )


def test_nearly_matches_the_true_model(fitted):
    X, y = draw(1)
    ill, well = (density(X, [0.5, 0.5], shapes) for shapes in SHAPES.values())
    assert fitted.classes_.tolist() == ["ill", "well"]
    assert fitted.score(X, y) > np.mean(np.where(ill > well, "ill", "well") == y) - 0.005


def test_one_gaussian_a_class_is_quadratic_discriminant_analysis():
    X, y = (part[:1500] for part in draw(0))
    ours = bj.MixtureClassifier(GaussianMixture(reg_covar=0)).fit(X, y)
    theirs = QuadraticDiscriminantAnalysis().fit(X, y)
    # Versions of scikit-learn differ on whether the covariance divides by n or by n − 1.
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=2e-3)


@pytest.mark.slow
def test_components_by_class():
    model = classifier(n_components={"well": 3}).fit(*draw(0))
    assert [mixture.n_components_ for mixture in model.estimators_] == [2, 3]
    assert model.estimator.n_components == 2


def test_weights_are_frequencies_and_a_weightless_class_is_dropped(fitted):
    X, y = draw(0)
    weights = np.where(y == "ill", 3.0, 1.0)
    X, y, weights = np.vstack([X, [7, np.inf]]), np.append(y, "other"), np.append(weights, 0)
    model = bj.MixtureClassifier(bj.BetaMixture(2, resolution=0, random_state=0))
    model.fit(X, y, sample_weight=weights)
    assert model.classes_.tolist() == ["ill", "well"]
    np.testing.assert_allclose(model.class_prior_, [0.75, 0.25])
    ill, unweighted = model.estimators_[0], fitted.estimators_[0]
    np.testing.assert_allclose(ill.log_likelihood_, 3 * unweighted.log_likelihood_, atol=0.01)


@pytest.mark.slow
def test_weights_are_routed_through_a_pipeline():
    X, y = draw(0)
    weights = np.where(y == "ill", 3, 1)
    with config_context(enable_metadata_routing=True):
        routed = make_pipeline(classifier()).fit(X, y, sample_weight=weights)[-1]
    direct = classifier().fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(routed.class_prior_, [0.75, 0.25])
    assert routed.estimators_[0].log_likelihood_ == direct.estimators_[0].log_likelihood_


def test_a_column_that_is_constant_within_a_class_is_evidence_but_no_veto():
    rng = np.random.default_rng(0)
    flag = np.r_[np.zeros(50), np.arange(50) % 2]
    X = np.column_stack([np.r_[rng.beta(8, 12, 50), rng.beta(12, 8, 50)], flag])
    model = bj.MixtureClassifier(bj.BetaMixture(random_state=0)).fit(X, np.repeat([0, 1], 50))
    unset, is_set = model.predict_joint_log_proba([[0.5, 0], [0.5, 1]])
    # Binary values are Bernoulli: half of class 1 has the flag, and none of the 50 in class 0.
    odds = np.exp(is_set - unset)
    assert 1e-4 < odds[0] < 1 / 50
    assert odds[1] == pytest.approx(1, abs=0.01)
    assert np.exp(unset[0] - model.predict_joint_log_proba([[0.5, np.nan]])[0, 0]) == pytest.approx(
        2, abs=0.04
    )


@pytest.mark.parametrize("n_seen", [(0, 500), (2, 500), (3, 4)])
@pytest.mark.slow
def test_a_column_that_a_class_lacks_is_no_evidence(n_seen):
    rng, y = np.random.default_rng(0), np.arange(1000) % 2
    complete = np.c_[rng.beta(4 + 4 * y, 8 - 4 * y), rng.beta(5, 5, 1000)]
    X = complete.copy()
    X[np.arange(1000) // 2 >= np.array(n_seen)[y], 1] = np.nan
    model = bj.MixtureClassifier(bj.BetaMixture()).fit(X, y)
    without = model.predict_proba(np.c_[complete[:, 0], np.full(1000, np.nan)])
    np.testing.assert_allclose(model.predict_proba(complete), without, atol=0.01)


def test_sparse_counts_with_a_word_that_one_class_never_uses():
    rng = np.random.default_rng(0)
    chances = np.r_[rng.dirichlet([2, 1, 1, 1e-9], 40), rng.dirichlet([1, 1, 2, 1], 40)]
    X, y = rng.multinomial(6, chances), np.repeat([0, 1], 40)
    model = bj.MixtureClassifier(bj.DirichletMultinomialMixture(random_state=0))
    joint = model.fit(sparse.csr_array(X), y).predict_joint_log_proba(sparse.csr_array(X))
    for column, mixture in zip(joint.T, model.estimators_, strict=True):
        expected = stats.dirichlet_multinomial.logpmf(X, mixture.shapes_[0], 6) + np.log(0.5)
        np.testing.assert_allclose(column, expected, atol=1e-9)
    assert model.estimators_[0].shapes_[0, 3] > 1e-4


def test_frames_name_the_row_and_column_at_fault(fitted):
    X, y = draw(0)
    frame = pd.DataFrame(X, columns=["rate", "share"])
    model = classifier().fit(frame, pd.Series(y, dtype="category"))
    np.testing.assert_array_equal(model.predict(frame), fitted.predict(X))
    frame.loc[1500, "share"] = 3.5
    for call in (model.predict, lambda table: model.fit(table, y)):
        with pytest.raises(ValueError, match=r"Row 1500, column 'share' holds 3\.5"):
            call(frame)


def test_a_failed_fit_changes_nothing(fitted):
    X, y = draw(1)
    model = pickle.loads(pickle.dumps(fitted)).set_params(n_components={"y": 0})
    with pytest.raises(ValueError, match="while fitting class 'y'"):
        model.fit(X, np.where(y == "ill", "x", "y"))
    assert model.classes_.tolist() == ["ill", "well"]
    np.testing.assert_array_equal(model.predict_proba(X), fitted.predict_proba(X))


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (classifier(priors=[0.5, 0.6]), {}, ValueError, "priors must be 2 probabilities"),
        (classifier(n_components={"sick": 2}), {}, ValueError, "must be among"),
        (classifier(), {"sample_weight": -np.ones(20)}, ValueError, "negative"),
        (bj.MixtureClassifier(LogisticRegression()), {}, TypeError, "score_samples"),
        (
            bj.MixtureClassifier(GaussianMixture()),
            {"sample_weight": np.ones(20)},
            ValueError,
            "GaussianMixture does not take sample_weight",
        ),
    ],
)
def test_refuses_bad_arguments(model, options, error, message):
    X, y = draw(0, 10)
    with pytest.raises(error, match=message):
        model.fit(X, y, **options)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.slow
def test_classes_of_unlike_sizes_share_their_programs(monkeypatch):
    monkeypatch.setenv("BETAJAX_CACHE_DIR", "off")
    rng, y = np.random.default_rng(0), np.repeat([0, 1, 2], [1000, 200, 30])
    X = rng.beta(2.0 + y[:, None], 3, (len(y), 2))
    model, compiled = bj.MixtureClassifier(bj.BetaMixture(random_state=0)), []
    model.fit(rng.beta(2, 3, (2000, 2)), np.repeat([0, 1], 1000))
    with on_compilation(lambda: compiled.append(1)):
        model.fit(X, y)
    assert not compiled
    for label, estimator in enumerate(model.estimators_):
        expected = [stats.beta.fit(column, floc=0, fscale=1)[:2] for column in X[y == label].T]
        np.testing.assert_allclose(estimator.shapes_[0], expected, rtol=1e-4)


def test_predict_takes_the_first_of_the_likeliest_classes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2)) + np.repeat([[0, 0], [2, 0], [0, 2]], 20, axis=0)
    # The last class repeats the rows of the second, so the two tie everywhere.
    X, y = np.r_[x, x[20:40]], np.repeat(list("abcd"), 20)
    model = bj.MixtureClassifier(GaussianMixture(random_state=0)).fit(X, y)
    expected = model.classes_[model.predict_joint_log_proba(X).argmax(axis=1)]
    assert set(expected) == set("abc")
    np.testing.assert_array_equal(model.predict(X), expected)
