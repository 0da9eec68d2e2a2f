"""Regressions against SciPy, finite differences and simulated truths."""

import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import optimize, special, stats
from sklearn.exceptions import ConvergenceWarning

import betajax as bj
from betajax.data.frames import read_covariates
from betajax.estimators.regression.formulas import Code, read_formula
from betajax.estimators.regression.terms import mentions
from betajax.families.regression import links
from betajax.inference.regression.inputs import orthonormal_basis
from tests.helpers import KEY

slow = pytest.mark.slow
N = 240
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"dose": RNG.normal(size=N), "group": RNG.choice(["a", "b"], N)})
X = np.c_[np.ones(N), FRAME.dose, FRAME.group == "b"]
MEANS = special.expit(X @ [-0.5, 0.8, 0.6])
Y = RNG.beta(20 * MEANS, 20 * (1 - MEANS))
INVERSES = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "loglog": lambda eta: np.exp(-np.exp(-eta)),
}


def shapes(free, design=X, offset=0):
    means = special.expit(design @ free[:-1] + offset)
    return np.exp(free[-1]) * means, np.exp(free[-1]) * (1 - means)


def estimates(result):
    return np.r_[result.coefficients.mean[0], result.coefficients.precision[0]]


@pytest.fixture(scope="module")
def model():
    return bj.BetaRegression(random_state=0).fit(FRAME, Y)


@pytest.mark.parametrize("link", links.LINKS)
def test_links(link):
    eta = np.linspace(-3, 3, 7)
    means = links.to_means(link, eta[None, None], paired=True)[0]
    np.testing.assert_allclose(means, [INVERSES[link](eta), 1 - INVERSES[link](eta)], atol=1e-14)
    np.testing.assert_allclose(links.to_predictors(link, means, True)[0], eta, atol=1e-6)


@given(st.lists(st.integers(-6, 6), min_size=3, max_size=3), st.sampled_from([0, 2020, 1e6]))
def test_any_scales_and_origins_give_an_orthonormal_design(powers, origin):
    design = (X + np.array([0, origin, 0])) * 10.0 ** np.array(powers)
    turned = design @ orthonormal_basis("mean", design, np.full(N, 1 / N))
    np.testing.assert_allclose(turned.T @ turned / N, np.eye(3), atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "saved"),
    [
        ("dose * group + I(dose**2) + np.exp(-dose / 2)", True),
        ("0 + C(group, contr.treatment('b')):abs(`a b`) + C(`a b`)", True),
        ("C(group, contr.sum) + poly(dose, 2)", False),
    ],
)
def test_formulas_become_plain_terms_where_they_can(formula, saved):
    columns, levels = read_covariates(FRAME.assign(**{"a b": np.arange(N) % 3}))
    design = read_formula(formula, columns, levels, N)
    assert isinstance(design, Code) != saved
    few = {name: values[:3] for name, values in columns.items()}
    np.testing.assert_allclose(design.matrix(few, 3), design.matrix(columns, N)[:3])
    with pytest.raises(ValueError, match="level 'c'"):
        design.matrix(few | {"group": np.array([*"abc"], object)}, 3)


@pytest.mark.parametrize(
    ("frame", "options", "complaint"),
    [
        (FRAME.assign(twice=2 * FRAME.dose), {}, r"\['dose', 'twice'\].*collinear"),
        (FRAME.assign(same=3.0), {}, r"\['Intercept', 'same'\].*collinear"),
        (FRAME.assign(dose=FRAME.dose.mask(FRAME.index == 7)), {}, "Row 7, column 'dose'"),
        (FRAME.assign(name=FRAME.index.astype(str)), {}, "more coefficients than rows"),
        (FRAME, {"mean": "weight"}, "weight"),
        (FRAME, {"mean": "y ~ dose"}, "right-hand side"),
        (FRAME, {"link": "log"}, "link must be"),
        (FRAME, {"bounds": (0, 0.5)}, "outside"),
    ],
)
def test_bad_input_is_named(frame, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        bj.BetaRegression(**options).fit(frame, Y)


@slow
def test_the_maximum_and_its_errors(model):
    best = optimize.minimize(lambda f: -stats.beta.logpdf(Y, *shapes(f)).sum(), np.zeros(4))
    np.testing.assert_allclose(estimates(model.result_), best.x, atol=1e-4)
    assert model.log_likelihood_ == pytest.approx(-best.fun)
    assert model.criteria_.bic == pytest.approx(2 * best.fun + 4 * np.log(N))
    assert (model.terms_, model.coef_.shape) == (["dose", "group[T.b]"], (1, 2))
    np.testing.assert_allclose(
        model.standard_errors_.mean[0], np.diag(best.hess_inv)[:3] ** 0.5, 0.1
    )
    assert "group[T.b]" in model.summary()


@slow
def test_units_and_forms_do_not_matter(model):
    scaled = bj.BetaRegression(bounds=(0, 100)).fit(X[:, 1:] * [1e-6, 1e6], 100 * Y)
    np.testing.assert_allclose(scaled.coef_ * [1e-6, 1e6], model.coef_, 1e-6)
    np.testing.assert_allclose(scaled.predict(X[:, 1:] * [1e-6, 1e6]), 100 * model.predict(FRAME))
    from_polars = bj.BetaRegression(mean="dose + group").fit(pl.DataFrame(FRAME.to_dict("list")), Y)
    np.testing.assert_allclose(from_polars.coef_, model.coef_)


@slow
def test_predictions(model):
    truth = stats.beta(*shapes(estimates(model.result_)))
    np.testing.assert_allclose(model.predict(FRAME), truth.mean())
    np.testing.assert_allclose(model.predict_quantiles(FRAME, [0.9])[:, 0], truth.ppf(0.9))
    np.testing.assert_allclose(model.residuals(FRAME, Y), special.ndtri(truth.cdf(Y)), atol=1e-6)
    assert stats.kstest(truth.cdf(model.sample(FRAME)), "uniform").pvalue > 0.01
    assert len(bj.plot.residuals(model, FRAME, Y, ax=Figure().subplots()).lines) == 2
    with pytest.raises(ValueError, match="level 'c'"):
        model.predict(FRAME.assign(group="c"))


@slow
def test_weights_offsets_and_ridge():
    weights, offset = np.arange(N) % 3, 0.3 * np.sin(np.arange(N))

    def loss(free):
        penalty = 50 * np.diag(np.cov(X.T, fweights=weights, ddof=0)) @ free[:3] ** 2 / 2
        return penalty - weights @ stats.beta.logpdf(Y, *shapes(free, offset=offset))

    spoilt = np.where(weights[:, None] > 0, X, np.nan)
    result = bj.regress(KEY, Y, spoilt, sample_weight=weights, offset=offset, ridge=50)
    np.testing.assert_allclose(estimates(result), optimize.minimize(loss, np.zeros(4)).x, atol=1e-4)


@slow
def test_saving_runs_no_text(tmp_path):
    path, fitted = (
        tmp_path / "model.json",
        bj.BetaRegression(mean="exp(dose) + group").fit(FRAME, Y),
    )
    bj.save(path, fitted)
    document = json.loads(path.read_text())
    document["parameters"]["mean"] = f"I(open('{tmp_path}/ran', 'w'))"
    path.write_text(json.dumps(document))
    loaded = bj.load(path)
    np.testing.assert_array_equal(loaded.predict(FRAME), fitted.predict(FRAME))
    assert loaded.summary() == fitted.summary()
    assert not (tmp_path / "ran").exists()
    path.write_text(path.read_text().replace('"exp"', '"load"'))
    with pytest.raises(ValueError, match="unknown transform"):
        bj.load(path).predict(FRAME)
    with pytest.raises(ValueError, match="cannot be saved"):
        bj.save(path, bj.BetaRegression(mean="scale(dose) + group").fit(FRAME, Y))


@slow
def test_rounded_values_count_with_their_cells():
    y = Y.round(1)

    def loss(free):
        ends = stats.beta.cdf([y - 0.05, y + 0.05], *shapes(free))
        return -np.log(np.diff(ends, axis=0)).sum()

    result = bj.regress(KEY, y, X, point_masses=False)
    np.testing.assert_allclose(
        estimates(result), optimize.minimize(loss, [0, 0, 0, 2]).x, atol=1e-3
    )


@slow
def test_structural_zeros_follow_the_covariates():
    absent = np.random.default_rng(1).random(N) < special.expit(X @ [-1.5, -1.2, 0])
    fitted = bj.BetaRegression().fit(FRAME, np.where(absent, 0, Y))
    np.testing.assert_allclose(fitted.result_.coefficients.masses[0, 0], [-1.5, -1.2, 0], atol=0.6)
    np.testing.assert_allclose(fitted.coef_[0], [0.8, 0.6], atol=0.15)
    assert fitted.predict(FRAME).mean() == pytest.approx((Y * ~absent).mean(), abs=0.01)


@slow
def test_counts_separation_and_batches():
    trials = np.random.default_rng(2).integers(5, 40, N)
    successes = np.random.default_rng(3).binomial(trials, Y)
    fitted = bj.BetaBinomialRegression().fit(FRAME, successes, trials=trials)
    a, b = shapes(estimates(fitted.result_))
    assert fitted.log_likelihood_ == pytest.approx(
        stats.betabinom.logpmf(successes, trials, a, b).sum()
    )
    np.testing.assert_allclose(fitted.predict(FRAME, trials=trials), trials * a / (a + b))
    separated = successes * (FRAME.group == "a").to_numpy()
    with pytest.warns(ConvergenceWarning, match="separation"):
        bj.BetaBinomialRegression().fit(FRAME, separated, trials=trials)

    y = np.array([np.c_[s, trials - s] for s in (successes, separated, -successes)], float)
    batch = jax.jit(jax.vmap(lambda y: bj.regress(KEY, y, X, family=bj.BetaBinomial())))(y)
    assert batch.status.tolist() == [
        bj.Status.CONVERGED,
        bj.Status.SEPARATED,
        bj.Status.INVALID_INPUT,
    ]
    np.testing.assert_allclose(batch.coefficients.mean[0, 0, 1:], fitted.coef_[0], 1e-4)


@slow
def test_gradients_match_finite_differences():
    def slope(y, x):
        return bj.regress(KEY, y, x, clean=True, tol=1e-12).coefficients.mean[0, 1]

    by_y, by_x = jax.jit(jax.grad(slope, (0, 1)))(Y, X)
    dy, dx = (1e-5 * np.random.default_rng(4).normal(size=each.shape) for each in (Y, X))
    change = (slope(Y + dy, X + dx) - slope(Y - dy, X - dx)) / 2
    assert float((by_y * dy).sum() + (by_x * dx).sum()) == pytest.approx(float(change), rel=1e-3)


@slow
def test_crossing_lines_with_weights_that_follow_a_covariate():
    rng = np.random.default_rng(5)
    x, w = rng.normal(size=(2, 500))
    rising = rng.random(500) < special.expit(1.5 * w)
    means = special.expit(np.where(rising, 0.1 + x, -0.1 - x))
    table, y = np.c_[x, w], rng.beta(40 * means, 40 * (1 - means))
    fitted = bj.BetaRegression("auto", mean="x0", weights="x1", random_state=0).fit(table, y)
    np.testing.assert_allclose(fitted.coef_, [[-1], [1]], atol=0.1)
    np.testing.assert_allclose(fitted.result_.coefficients.mixing, [[0, 0], [0, 1.5]], atol=0.4)
    mean, precision, mixing, _ = fitted.result_.coefficients
    weights = special.softmax(mixing @ [np.ones(500), w], axis=0)
    each = (
        shapes(np.r_[pair], np.c_[np.ones(500), x]) for pair in zip(mean, precision, strict=True)
    )
    joint = weights * [stats.beta.pdf(y, *pair) for pair in each]
    assert fitted.log_likelihood_ == pytest.approx(np.log(joint.sum(axis=0)).sum())
    np.testing.assert_allclose(fitted.responsibilities(table, y).T, joint / joint.sum(0), atol=1e-9)
    assert (fitted.standard_errors_.mixing[1] > 0.05).all()


@slow
def test_latent_class_regression():
    rng = np.random.default_rng(6)
    design = np.c_[np.ones(1000), rng.normal(size=1000)]
    classes = rng.random(1000) < special.expit(design @ [0.5, 2])
    answers = rng.random((1000, 4)) < np.where(classes, 0.8, 0.2)[:, None]
    result = bj.regress(KEY, answers, None, 2, bj.Categorical(), mixing=design)
    np.testing.assert_allclose(abs(result.coefficients.mixing[1]), [0.5, 2], atol=0.4)
    np.testing.assert_allclose(np.sort(result.params[..., 1].mean(axis=1)), [0.2, 0.8], atol=0.04)
    by_row = jax.vmap(bj.log_prob)(result.mixtures(None, mixing=design), 1.0 * answers[:, None])
    assert by_row.sum() == pytest.approx(result.log_likelihood)


@slow
def test_a_frame_as_it_comes(model):
    bands = pd.cut((FRAME.group == "b") * 1.0, 2)
    frame = FRAME.assign(group=bands, y=Y, day=pd.date_range("2020-01-01", periods=N))
    fitted = bj.BetaRegression(mean="dose + group").fit(frame, Y)
    np.testing.assert_allclose(fitted.predict(frame.drop(columns="y")), model.predict(FRAME))
    with pytest.raises(ValueError, match=r"term 'log\(dose\)' is nan"):
        bj.BetaRegression(mean="log(dose)").fit(frame.assign(dose=-1.0), Y)


@slow
def test_a_covariate_may_separate_groups_of_components():
    rng = np.random.default_rng(0)
    z, other = rng.normal(size=(2, 400))
    means = np.array([0.1, 0.35, 0.65, 0.9])[2 * (z > 0) + rng.integers(2, size=400)]
    y = rng.beta(150 * means, 150 * (1 - means))
    for covariate, status in (z, bj.Status.SEPARATED), (z + other, bj.Status.CONVERGED):
        assert bj.regress(KEY, y, None, 4, mixing=np.c_[np.ones(400), covariate]).status == status


@pytest.mark.parametrize(
    ("formula", "used"),
    [
        ("sepal.length", ["sepal.length"]),
        ("`age group` + sepal", ["sepal", "age group"]),
        ("I(age.clip(0)) + np.log(length)", ["length", "age"]),
    ],
)
def test_a_formula_uses_only_whole_names(formula, used):
    names = ["sepal", "length", "sepal.length", "age", "age group"]
    assert [name for name in names if mentions(formula, name)] == used


def test_the_base_level_of_a_polars_column_does_not_depend_on_the_order_of_the_rows():
    frame = pl.DataFrame({"group": ["z", "a", "m"]}, schema={"group": pl.Categorical})
    assert read_covariates(frame)[1] == {"group": ("a", "m", "z")}


@pytest.mark.slow
def test_columns_go_by_position_if_one_table_has_no_names():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 2))
    y, frame = rng.beta(np.exp(1 + x[:, 0]), 3), pd.DataFrame(x, columns=["x1", "dose"])
    for fitted, asked in (frame, x), (x, frame):
        model = bj.BetaRegression().fit(fitted, y)
        with pytest.warns(UserWarning, match="feature names"):
            np.testing.assert_array_equal(model.predict(asked), model.predict(fitted))


@pytest.mark.slow
@pytest.mark.extended
def test_precise_compositions_in_whole_percentages_keep_their_precision():
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(2000), rng.normal(size=2000)]
    means = np.exp(design @ [[0, 0.2, -0.3], [0, 0.3, 0.1]])
    parts = rng.gamma(20_000 * means / means.sum(axis=1, keepdims=True))
    y = (parts / parts.sum(axis=1, keepdims=True)).round(2)
    result = bj.regress(jax.random.key(0), y, design, family=bj.Dirichlet())
    assert result.cells.grid[0] == 100
    assert np.exp(result.coefficients.precision[0, 0]) == pytest.approx(20_000, rel=0.1)
