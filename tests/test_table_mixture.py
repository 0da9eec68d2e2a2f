"""Frames as they come: their kinds of column, the fit, its description, and saved files."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import integrate, special, stats
from sklearn.metrics import adjusted_rand_score

import betajax as bj
from betajax.data.frames import Schema

N = 240


def applicants(seed):
    rng = np.random.default_rng(seed)
    group = rng.random(N) < 0.4
    frame = pd.DataFrame(
        {
            "noise": rng.normal(-500, 20, N),
            "income": rng.gamma(np.where(group, 30, 6), 1000),
            "home": np.where(rng.random(N) < np.where(group, 0.9, 0.1), "owner", "tenant"),
            "married": rng.random(N) < np.where(group, 0.7, 0.4),
        }
    )
    frame.loc[::17, "noise"], frame.loc[::13, "home"] = np.nan, None
    return frame, group


FRAME, GROUP = applicants(0)


def schema(table, kinds=None):
    return Schema.of(table, kinds, most=1000)


def test_each_form_of_a_table_gives_the_same_floats():
    expected = schema(FRAME).encode(FRAME, 99)
    forms = [
        FRAME.convert_dtypes(),
        FRAME.astype({"home": "category"}),
        FRAME.astype(object),
        FRAME.to_numpy(),
        FRAME.convert_dtypes().to_numpy(),
        pl.DataFrame({name: [v if v == v else None for v in FRAME[name]] for name in FRAME}),
    ]
    for table in forms:
        assert schema(table).categories == (None, None, ("owner", "tenant"), (False, True))
        np.testing.assert_array_equal(schema(table).encode(table, 99), expected)
    assert np.isnan(expected).sum() == FRAME.isna().sum().sum()


def test_kinds_override_the_types():
    frame = pd.DataFrame(
        {"code": [3, 1, 2, 3], "text": ["1.5", "2", None, "7"], "flag": [0, 1] * 2}
    )
    assert schema(frame).categories == (None, ("1.5", "2", "7"), (0, 1))
    kinds = {"code": "categorical", "text": "numeric", "flag": "numeric"}
    expected = [[2, 1.5, 0], [0, 2, 1], [1, np.nan, 0], [2, 7, 1]]
    np.testing.assert_array_equal(schema(frame, kinds).encode(frame, 99), expected)
    with pytest.raises(ValueError, match="'cod'"):
        schema(frame, {"cod": "numeric"})


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (np.arange(N)[::-1], "identifiers"),
        ([f"customer {i}" for i in range(N)], "free text"),
        (pd.date_range("2020", periods=N), "dates"),
        ([datetime.date(2020, 1, 1 + i % 3) for i in range(N)], "dates"),
        ([f"2020-01-0{1 + i % 3}" for i in range(N)], "dates"),
    ],
)
def test_a_column_that_cannot_be_clustered_is_named(values, complaint):
    with pytest.raises(ValueError, match=f"Column 'extra' holds .*{complaint}"):
        bj.TableMixture().fit(FRAME.assign(extra=values))


def test_categories_of_another_type_are_not_taken_for_new_ones():
    with pytest.raises(ValueError, match=r"'married' holds .* another type"):
        schema(FRAME).encode(FRAME.astype({"married": str}), 99)


def test_separation_is_the_mutual_information():
    weights, shapes, shares = [0.3, 0.7], [[2, 5], [4, 3]], np.array([[0.9, 0.1], [0.2, 0.8]])
    family = bj.Product(kind=(bj.Categorical(), [0]), size=(bj.Beta(), [1]))
    params = {"kind": shares[:, None], "size": np.array(shapes, float)[:, None]}

    def information(probabilities):
        return weights @ special.rel_entr(probabilities, weights @ probabilities)

    smooth = integrate.quad(lambda x: information(stats.beta.pdf(x, *np.transpose(shapes))), 0, 1)
    expected = np.array([information(shares).sum(), smooth[0]]) / stats.entropy(weights)
    np.testing.assert_allclose(bj.separation(bj.Mixture(family, weights, params)), expected, 0.01)


@pytest.fixture(scope="module")
def model():
    return bj.TableMixture(2, "none", random_state=0).fit(FRAME)


@pytest.mark.slow
def test_a_frame_is_clustered_and_described_in_its_own_terms(model):
    labels = model.predict(FRAME)
    assert adjusted_rand_score(GROUP, labels) > 0.95
    assert list(model.separation()) == ["income", "home", "married", "noise"]
    by_cluster = FRAME.groupby(labels)
    np.testing.assert_allclose(model.means_[:, 1], by_cluster.income.mean(), rtol=0.02)
    owners = FRAME.home.dropna().eq("owner").groupby(pd.Series(labels)).mean()
    np.testing.assert_allclose(model.probabilities_["home"][:, 0], owners, atol=0.02)
    text = model.summary(FRAME)
    assert text.index("income") < text.index("owner") < text.index("noise")
    assert "home: 19 missing" in text
    ticks = bj.plot.heatmap(model, ax=Figure().subplots()).get_yticklabels()
    assert [tick.get_text() for tick in ticks[:2]] == ["income", "home = tenant"]
    drawn = model.sample(2000)[0]
    assert (drawn.home == "owner").mean() == pytest.approx(owners @ model.weights_, abs=0.04)
    assert drawn.income.mean() == pytest.approx(FRAME.income.mean(), rel=0.05)


@pytest.mark.slow
def test_new_values_are_scored_low_and_not_refused(model):
    strange = pd.concat([FRAME[1:2]] * 4).assign(income=[7e3, 7e3, -5e4, 1e9])
    strange.iloc[1, 2] = "houseboat"
    scores = model.score_samples(pd.concat([strange, FRAME]))
    assert np.isfinite(scores).all()
    assert (scores[1:4] < scores[4:].min()).all()
    assert model.predict(pd.concat([strange, FRAME]))[3] == model.means_[:, 1].argmax()


@pytest.mark.slow
def test_a_saved_estimator_answers_as_before(model, tmp_path):
    bj.save(tmp_path / "model.json", model)
    for loaded in bj.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model)):
        assert loaded.get_params() == model.get_params()
        assert loaded.summary(FRAME) == model.summary(FRAME)
        np.testing.assert_array_equal(loaded.score_samples(FRAME), model.score_samples(FRAME))
        with pytest.raises(ValueError, match="feature names"):
            loaded.predict(FRAME.rename(columns={"home": "house"}))


@pytest.mark.slow
@pytest.mark.extended
def test_a_classifier_takes_frames_and_is_saved(tmp_path):
    labels = np.where(GROUP, "rich", "poor")
    # One class has no value in a column, and no row has one in another.
    frame = FRAME.assign(noise=FRAME.noise.where(GROUP), empty=None)
    classifier = bj.MixtureClassifier(bj.TableMixture()).fit(frame, labels)
    poor = classifier.estimators_[0]
    assert poor.means_[0, 0] == pytest.approx(frame.noise.mean(), abs=1)
    assert poor.sample(3)[0]["empty"].isna().all()
    new, group = applicants(1)
    new["empty"] = "now filled"
    assert classifier.score(new, np.where(group, "rich", "poor")) > 0.98
    bj.save(tmp_path / "classifier.json", classifier)
    loaded = bj.load(tmp_path / "classifier.json")
    np.testing.assert_array_equal(loaded.predict_proba(new), classifier.predict_proba(new))
    assert loaded.predict(new).tolist() == classifier.predict(new).tolist()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    ("correlations", "expected"), [((0, 0), "none"), ((0.8, 0.8), "shared"), ((0.8, -0.8), "full")]
)
def test_the_criterion_finds_the_dependence(correlations, expected):
    rng = np.random.default_rng(0)
    x = np.vstack(
        [
            rng.multivariate_normal([8 * k, -5 * k], [[1, rho], [rho, 1]], 120)
            for k, rho in enumerate(correlations)
        ]
    )
    assert bj.TableMixture(2, random_state=0).fit(x).dependence_ == expected


@pytest.mark.slow
@pytest.mark.extended
def test_a_column_of_mostly_zeros_gets_a_point_mass(tmp_path):
    rng = np.random.default_rng(1)
    debt = np.where(rng.random(N) < np.where(GROUP, 0.8, 0.2), 0, rng.gamma(8, 500, N))
    frame = FRAME.assign(debt=debt)
    model = bj.TableMixture("auto", "none", random_state=0).fit(frame)
    assert model.n_components_ == 2
    order = model.means_[:, 1].argsort()
    np.testing.assert_allclose(model.point_masses_["debt", 0][order], [0.2, 0.8], atol=0.1)
    assert (model.sample(2000)[0].debt == 0).mean() == pytest.approx((debt == 0).mean(), abs=0.04)
    assert 0.15 < model.separation()["debt"] < 0.45
    assert model.cdf(frame[:1].assign(debt=0))[0, 4] == pytest.approx((debt == 0).mean(), abs=0.01)
    bj.save(tmp_path / "model.json", model)
    loaded = bj.load(tmp_path / "model.json")
    assert loaded.summary() == model.summary()
    np.testing.assert_array_equal(loaded.selection_.criteria, model.selection_.criteria)
