"""Published fits of R's betareg, DirichletReg, corncob and aod, and tables with exact zeros."""

import numpy as np
import pandas as pd
import pytest

import betajax as bj

pytestmark = pytest.mark.slow
EXACT = {"resolution": 0, "point_masses": False}


def check(model, log_likelihood, mean, precision, errors=None):
    """The tolerances are the last printed digits."""
    found = model.result_.coefficients
    assert model.converged_
    assert model.log_likelihood_ == pytest.approx(log_likelihood, abs=1e-3)
    np.testing.assert_allclose(found.mean[0], mean, atol=1e-4)
    np.testing.assert_allclose(found.precision[0], precision, atol=1e-3)
    if errors is not None:
        own = np.r_[model.standard_errors_.mean.ravel(), model.standard_errors_.precision[0]]
        np.testing.assert_allclose(own[: len(errors)], errors, atol=6e-4)


def test_gasoline_yield(data_dir):
    table = pd.read_csv(data_dir / "proportions/GasolineYield.csv")
    model = bj.BetaRegression(mean="C(batch, contr.treatment(10)) + temp", **EXACT)
    batches = [1.7277289, 1.3225969, 1.5723099, 1.0597141, 1.1337518, 1.0401618, 0.5436922]
    mean = [-6.1595710, *batches, 0.4959007, 0.3857930, 0.0109669]
    check(model.fit(table, table["yield"]), 84.798, mean, [6.08741])


def test_food_expenditure(data_dir):
    table = pd.read_csv(data_dir / "regression/FoodExpenditure.csv")
    model = bj.BetaRegression(**EXACT).fit(table[["income", "persons"]], table.food / table.income)
    check(model, 45.33351, [-0.622548, -0.012299, 0.118462], [np.log(35.61)])


@pytest.mark.parametrize(
    ("link", "reached"), [("probit", 49.080), ("cloglog", 49.359), ("loglog", 48.867)]
)
def test_food_expenditure_with_other_links(data_dir, link, reached):
    table = pd.read_csv(data_dir / "regression/FoodExpenditure.csv")
    model = bj.BetaRegression(mean="income + persons", precision="persons", link=link, **EXACT)
    assert model.fit(table, table.food / table.income).log_likelihood_ == pytest.approx(
        reached, abs=1e-3
    )


def test_reading_skills(data_dir):
    table = pd.read_csv(data_dir / "proportions/ReadingSkills.csv")
    table["dyslexia"] = np.where(table.dyslexia == "yes", 1, -1)
    model = bj.BetaRegression(mean="dyslexia * iq", precision="dyslexia + iq", **EXACT)
    errors = [0.151, 0.151, 0.167, 0.173, 0.227, 0.294, 0.460]
    mean, precision = [1.1232, -0.7416, 0.4864, -0.5813], [3.3044, 1.7466, 1.2291]
    check(model.fit(table, table.accuracy), 65.90186, mean, precision, errors)


def test_arctic_lake(data_dir):
    table = pd.read_csv(data_dir / "proportions/ArcticLake.csv")
    y = table[["sand", "silt", "clay"]]
    model = bj.DirichletRegression(**EXACT).fit(table[["depth"]], y.div(y.sum(axis=1), axis=0))
    mean = [[-0.8417742, 0.0392719], [-2.2756881, 0.0562365]]
    check(model, 77.739128, mean, [2.6269313], [0.217669, 0.005545, 0.251782, 0.005886, 0.162269])
    assert "Log of the mean of clay over that of sand" in model.summary()
    np.testing.assert_allclose(model.predict(table[["depth"]]).sum(axis=1), 1)


def test_blood_samples(data_dir):
    table = pd.read_csv(data_dir / "proportions/BloodSamples.csv").dropna(subset="Disease")
    y = table[["Globulin.A", "Albumin", "Pre.Albumin", "Globulin.B"]]
    model = bj.DirichletRegression(**EXACT).fit(table[["Disease"]], y.div(y.sum(axis=1), axis=0))
    check(model, 151.928, [[1.11639, -0.07002], [0.5490, -0.1276], [0.4863, 0.1819]], [4.2227])


def test_soil_phyla(data_dir):
    table = pd.read_csv(data_dir / "regression/soil_phyla.csv")
    model = bj.BetaBinomialRegression(mean="C(DayAmdmt)", precision="C(DayAmdmt)")
    model.fit(table, table.Proteobacteria, trials=table.M)
    check(
        model,
        -286.53322,
        [-0.44595, -0.16791],
        [5.3077, 1.3518],
        [0.03604, 0.04067, 0.3537, 0.5029],
    )


def test_lirat_and_orob2(data_dir):
    table = pd.read_csv(data_dir / "regression/lirat.csv")
    model = bj.BetaBinomialRegression(mean="C(grp)").fit(table, table.R, trials=table.N)
    mean, errors = [1.34583, -3.11432, -3.86798, -3.92250], [0.2481, 0.5020, 0.8087, 0.6680, 0.3298]
    check(model, -93.45675, mean, [1.14591], errors)
    table = pd.read_csv(data_dir / "regression/orob2.csv")
    model = bj.BetaBinomialRegression(mean="seed * root").fit(table, table.y, trials=table.n)
    check(
        model,
        -53.76676,
        [-0.44456, -0.09739, 0.52214, 0.79792],
        [4.3808],
        [0.218, 0.274, 0.297, 0.378],
    )
