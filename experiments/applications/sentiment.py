"""Tell positive sentences from negative ones, in reviews of phones, films and restaurants.

Run as `python -m experiments.applications.sentiment [data folder]`.
"""

import csv
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import MultinomialNB
from tqdm import tqdm

import betajax as bj
from experiments import report

CORPORA = {"Amazon": "amazon_cells", "IMDb": "imdb", "Yelp": "yelp"}
N_WORDS = 1500
"""Every training fold has more words than this, so all folds share their compiled programs."""
COUNTS, TF_IDF, SCORES = "word counts", "TF-IDF", "word scores"
N_FOLDS = 5
CANDIDATES = range(1, 5)

Corpus = tuple[np.ndarray, np.ndarray]


class Method(NamedTuple):
    """A classifier on one kind of features, built from any one of its settings."""

    name: str
    features: str
    build: Callable[[Any], Any]
    settings: tuple[float, ...]


def per_class(estimator: Callable[..., Any], **options: Any) -> Any:
    """Return a seeded classifier with one such mixture a class."""
    return bj.MixtureClassifier(estimator(random_state=0, **options))


def smoothed(estimator: Callable[..., Any], **options: Any) -> Callable[[float], Any]:
    """Let the setting be the shape of the prior, which acts like a count added to every word."""
    return lambda count: per_class(estimator, shape_prior=(count, 1.0), tol=0.1, **options)


def ridged(estimator: Callable[..., Any]) -> Callable[[float], Any]:
    """Let the setting be what is added to every variance."""
    return lambda ridge: per_class(estimator, reg_covar=ridge)


def sized(estimator: Callable[..., Any], **options: Any) -> Callable[[int], Any]:
    """Let the setting be the number of components a class."""
    return lambda k: per_class(estimator, n_components=k, **options)


DIAGONAL = functools.partial(GaussianMixture, covariance_type="diag")
ADDED_COUNTS, RIDGES = (0.3, 1.0, 3.0), (1e-4, 1e-3, 1e-2)
# Many sentences score exactly ½. Both kinds of mixture are kept from collapsing there.
STEP: dict[str, Any] = {"resolution": 0.01, "tol": 0.1}
RIDGE: dict[str, Any] = {"reg_covar": 0.01**2 / 12}
METHODS = [
    Method("DirichletMultinomial", COUNTS, smoothed(bj.DirichletMultinomialMixture), ADDED_COUNTS),
    Method("Multinomial naive Bayes", COUNTS, lambda a: MultinomialNB(alpha=a), ADDED_COUNTS),
    Method("Beta", TF_IDF, smoothed(bj.BetaMixture, resolution=0), ADDED_COUNTS),
    Method("Gaussian diagonal", TF_IDF, ridged(DIAGONAL), RIDGES),
    Method("Gaussian full", TF_IDF, ridged(GaussianMixture), RIDGES),
    Method("Beta", SCORES, sized(bj.BetaMixture, **STEP), (2,)),
    Method("MultivariateBeta", SCORES, sized(bj.MultivariateBetaMixture, **STEP), (2,)),
    Method("CopulaBeta", SCORES, sized(bj.CopulaBetaMixture, **STEP), (2,)),
    Method("Gaussian diagonal", SCORES, sized(DIAGONAL, **RIDGE), (2,)),
    Method("Gaussian full", SCORES, sized(GaussianMixture, **RIDGE), (2,)),
]
CLUSTERERS: dict[str, Callable[..., Any]] = {
    "Beta": functools.partial(bj.BetaMixture, **STEP),
    "MultivariateBeta": functools.partial(bj.MultivariateBetaMixture, **STEP),
    "Gaussian diagonal": functools.partial(DIAGONAL, **RIDGE),
    "Gaussian full": functools.partial(GaussianMixture, **RIDGE),
    "k-means": KMeans,
}


def read_corpus(name: str, data: Path | None) -> Corpus:
    """Return the sentences and their labels, 1 for positive."""
    path = report.data_path(f"sentiment/{name}_labelled.txt", data)
    # The sentences hold quotation marks that do not pair up.
    table = pd.read_csv(path, sep="\t", header=None, quoting=csv.QUOTE_NONE).dropna(how="all")
    if table.shape[1] != 2 or table[0].isna().any() or not table[1].isin([0, 1]).all():
        raise ValueError(f"Each line of {path} must hold a sentence, a tab, and 0 or 1.")
    return table[0].to_numpy(str), table[1].to_numpy(int)


def word_scores(counts: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Describe `rows` by their words' positivity in `counts`: pooled, highest and lowest."""
    negative, positive = MultinomialNB().fit(counts, labels).feature_log_prob_
    log_odds = (rows > 0) * (positive - negative)
    return expit(
        np.column_stack([log_odds.sum(axis=1) / 2, log_odds.max(axis=1), log_odds.min(axis=1)])
    )


def describe(
    sentences: np.ndarray, labels: np.ndarray, unseen: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each kind of features, for the training sentences and for the unseen ones."""
    vectoriser = CountVectorizer(max_features=N_WORDS).fit(sentences)
    train, test = (vectoriser.transform(part).toarray() for part in (sentences, unseen))
    tf_idf = TfidfTransformer().fit(train)
    # A sentence is scored by other sentences' labels, or its training scores would be too good.
    scores = np.empty((len(train), 3))
    for others, own in StratifiedKFold(10).split(train, labels):
        scores[own] = word_scores(train[others], labels[others], train[own])
    return {
        COUNTS: (train, test),
        TF_IDF: (tf_idf.transform(train).toarray(), tf_idf.transform(test).toarray()),
        SCORES: (scores, word_scores(train, labels, test)),
    }


def score_fold(corpus: Corpus, fold: int) -> list[list[float]]:
    """Return the accuracy of each method at each of its settings."""
    sentences, labels = corpus
    folds = StratifiedKFold(N_FOLDS, shuffle=True, random_state=0)
    train, test = list(folds.split(sentences, labels))[fold]
    features = describe(sentences[train], labels[train], sentences[test])

    def accuracy(method: Method, setting: float) -> float:
        seen, unseen = features[method.features]
        return method.build(setting).fit(seen, labels[train]).score(unseen, labels[test])

    return [[accuracy(method, setting) for setting in method.settings] for method in METHODS]


def cross_validate(corpora: list[Corpus]) -> list[np.ndarray]:
    """Return each method's accuracies, (corpora, folds, settings)."""
    jobs = [(corpus, fold) for corpus in corpora for fold in range(N_FOLDS)]
    by_fold = [score_fold(*job) for job in tqdm(jobs, desc="Classifying")]
    return [np.reshape(rows, (len(corpora), N_FOLDS, -1)) for rows in zip(*by_fold, strict=True)]


def tuned_elsewhere(accuracies: np.ndarray) -> np.ndarray:
    """Return each corpus's accuracies, (corpora, folds), at the setting best on the others."""
    totals = accuracies.sum(axis=1)
    best = (totals.sum(axis=0) - totals).argmax(axis=1)
    return accuracies[np.arange(len(best)), :, best]


def cluster(corpus: Corpus) -> dict[str, object]:
    """Return the ARI of two clusters found without the labels, and the K of each criterion."""
    sentences, labels = corpus
    counts = CountVectorizer(max_features=N_WORDS).fit_transform(sentences)
    family, key = bj.DirichletMultinomial(), jax.random.key(0)
    chosen = bj.select(key, counts, CANDIDATES, family=family, shape_prior=(0.1, 0.1), tol=1.0)
    halves = bj.responsibilities(chosen.fits[CANDIDATES.index(2)].mixture, counts)
    clusters = {f"DirichletMultinomial, {COUNTS}": np.argmax(halves, axis=1)}
    topics = TruncatedSVD(10, random_state=0).fit_transform(
        TfidfTransformer().fit_transform(counts)
    )
    for name, build in CLUSTERERS.items():
        # The coordinates of a unit vector lie between −1 and 1.
        clusters[f"{name}, 10 topics"] = build(2, random_state=0).fit_predict((1 + topics) / 2)
    results: dict[str, object] = {
        f"ARI of {name}": adjusted_rand_score(labels, found) for name, found in clusters.items()
    }
    for name in ("mml", "bic", "aic", "icl"):
        k = CANDIDATES[int(np.argmin(getattr(chosen.criteria, name)))]
        results[f"K of DirichletMultinomial by {name.upper()}, from 1 to {CANDIDATES[-1]}"] = k
    return results


def draw(accuracies: list[np.ndarray]) -> Figure:
    """Show every fold's accuracy, and their mean."""
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    panels = figure.subplots(1, len(CORPORA), sharex=True, sharey=True)
    for c, (title, axes) in enumerate(zip(CORPORA, panels, strict=True)):
        for row, (method, folds) in enumerate(zip(METHODS, accuracies, strict=True)):
            colour = f"C{[COUNTS, TF_IDF, SCORES].index(method.features)}"
            axes.plot(folds[c], [row] * N_FOLDS, ".", color=colour, alpha=0.5)
            axes.plot(folds[c].mean(), row, "D", color=colour)
        axes.set(title=title, xlabel="Accuracy of each fold, and their mean")
        axes.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(range(len(METHODS)), [f"{m.name}, {m.features}" for m in METHODS])
    panels[0].invert_yaxis()
    return figure


def main(data: Path | None = None) -> None:
    """Classify and cluster the three corpora, and write the tables and the figure."""
    corpora = [read_corpus(name, data) for name in CORPORA.values()]
    accuracies = [tuned_elsewhere(table) for table in cross_validate(corpora)]
    with jax.enable_x64(True):
        clusters = [cluster(corpus) for corpus in tqdm(corpora, desc="Clustering")]
    classified = report.table(
        f"Accuracy over {N_FOLDS} folds",
        ["Features", "Method", *CORPORA, "Mean"],
        (
            [method.features, method.name, *map(report.spread, folds), folds.mean()]
            for method, folds in zip(METHODS, accuracies, strict=True)
        ),
    )
    rows = ([name, *(found[name] for found in clusters)] for name in clusters[0])
    clustered = report.table("Clustering without the labels", ["", *CORPORA], rows)
    report.write_tables("sentiment", classified, clustered)
    report.write_figure("sentiment", draw(accuracies))


if __name__ == "__main__":
    report.run(main, __doc__)
