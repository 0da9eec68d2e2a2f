"""Cluster, model and classify labelled frames with `TableMixture` and with its peers.

Every tool has one setting for all the tables. `TableMixture` gets each frame as it comes.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tqdm import tqdm

import betajax as bj
from experiments import report
from experiments.applications import peers
from experiments.applications.frames import Table

N_FOLDS, N_SEEDS = 5, 3
MAX_COMPONENTS = 6

CLUSTERING = "Clustering: adjusted Rand index"
LIKELIHOOD = "Held-out log-likelihood per row and column"
ACCURACY = "Classification: accuracy"

type Results = dict[str, dict[str, list[float]]]
"""One table's values by measure and model: one for each fold or seed."""
type Finding = tuple[str, str, float]
"""A measure, a model and a value."""
type Step = Callable[[Table], Iterator[Finding]]


def table_mixture(frame: pd.DataFrame, n_clusters: int, seed: int) -> np.ndarray:
    """Cluster with the default settings."""
    return bj.TableMixture(n_clusters, random_state=seed).fit_predict(frame)


def cluster(table: Table, tools: Mapping[str, peers.Clusterer] | None = None) -> Iterator[Finding]:
    """Cluster the whole table into as many groups as it has classes."""
    for name, tool in (tools or {"TableMixture": table_mixture} | peers.installed()).items():
        for seed in range(N_SEEDS):
            labels = tool(table.x, len(np.unique(table.y)), seed)
            yield CLUSTERING, name, adjusted_rand_score(table.y, labels)


def dither(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Spread values over the median gap of their column, so that no model gains from ties."""
    steps = np.array([np.median(np.diff(np.unique(column))) for column in x.T])
    return x + steps * rng.uniform(-0.5, 0.5, x.shape)


def score_held_out(table: Table) -> Iterator[Finding]:
    """Fit each half of a numeric table, with K and the dependence chosen, and score the other."""
    x = dither(table.x.to_numpy(float), np.random.default_rng(0))
    x = StandardScaler().fit_transform(x)  # Or the Gaussians' floor on variances would matter.
    for train, test in KFold(2, shuffle=True, random_state=0).split(x):
        gaussians = (
            GaussianMixture(k, covariance_type=kind, n_init=peers.N_INIT, random_state=0)
            for k in range(1, MAX_COMPONENTS + 1)
            for kind in ("diag", "tied", "full")
        )
        ours = bj.TableMixture("auto", max_components=MAX_COMPONENTS, random_state=0)
        models = {
            "TableMixture": ours.fit(x[train]),
            "Gaussian, by BIC": min(gaussians, key=lambda g: g.fit(x[train]).bic(x[train])),
        }
        for name, model in models.items():
            yield LIKELIHOOD, name, model.score(x[test]) / x.shape[1]


def logistic_regression() -> Pipeline:
    """Return it behind the usual preprocessing."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    return make_pipeline(columns, LogisticRegression(max_iter=1000))


def classify(table: Table) -> Iterator[Finding]:
    """Cross-validate one component per class, and logistic regression."""
    models = {
        "TableMixture": bj.MixtureClassifier(bj.TableMixture(random_state=0)),
        "logistic regression": logistic_regression(),
    }
    x, y = table
    for train, test in StratifiedKFold(N_FOLDS, shuffle=True, random_state=0).split(x, y):
        for name, model in models.items():
            yield ACCURACY, name, model.fit(x.iloc[train], y[train]).score(x.iloc[test], y[test])


def collect(findings: Iterable[Finding]) -> Results:
    """Run the fits. One that warns is named, and scored like the others."""
    results: Results = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        for measure, model, value in findings:
            results.setdefault(measure, {}).setdefault(model, []).append(value)
            for warning in caught:
                tqdm.write(f"{model}: {warning.message}")
            caught.clear()
    return results


def format_tables(results: Mapping[str, Results]) -> list[str]:
    """Return a Markdown table of means for each measure, with a row for each data set."""
    tables = []
    for measure, models in next(iter(results.values())).items():
        means = np.array([[*map(np.mean, found[measure].values())] for found in results.values()])
        rows = zip([*results, "mean"], [*means.tolist(), means.mean(axis=0).tolist()], strict=True)
        tables.append(report.table(measure, ["table", *models], ([k, *v] for k, v in rows)))
    return tables


def draw(results: Mapping[str, Results]) -> Figure:
    """Plot each model's mean and standard deviation, with a panel for each measure."""
    measures = [*next(iter(results.values()))]
    figure = Figure(figsize=(2 + 4.5 * len(measures), 3 + len(results) / 3), layout="constrained")
    panels = figure.subplots(1, len(measures), squeeze=False)[0]
    for axes, measure in zip(panels, measures, strict=True):
        models = [*next(iter(results.values()))[measure]]
        for place, model in enumerate(models):
            values = np.array([found[measure][model] for found in results.values()])
            heights = np.arange(len(results)) + 0.7 * ((place + 0.5) / len(models) - 0.5)
            axes.errorbar(values.mean(1), heights, xerr=values.std(1, ddof=1), fmt="o", label=model)
        axes.set_yticks(range(len(results)), [*results])
        axes.set_title(measure)
        axes.invert_yaxis()
        axes.legend(fontsize="small")
    return figure


def compare(
    name: str, tables: Mapping[str, Table], steps: Sequence[Step] = (cluster, classify)
) -> None:
    """Run the comparisons on every table, and write results/`name`.md and .png."""
    results = {}
    for title, table in tables.items():
        findings = (finding for step in steps for finding in step(table))
        results[title] = collect(tqdm(findings, desc=title, unit=" scores"))
    report.write_tables(name, *format_tables(results))
    report.write_figure(name, draw(results))
