"""Segment photographs, and compare the segments with those that people drew.

Run as `python -m experiments.applications.segmentation [data folder]`. Without the Berkeley images
it scores only the labelled images that come with scikit-image.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import skimage
from matplotlib.figure import Figure
from scipy.io import loadmat
from scipy.special import entr, softmax
from scipy.stats import multivariate_normal
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture
from tqdm import tqdm

import betajax as bj
from betajax.segmentation import patch_features, pixel_labels, potts_prior, smooth
from experiments import report

N_SEGMENTS = 4
N_SWEEPS = 20
N_PIXELS = 20_000
"""The models of raw pixels are fitted to a sample of this size, and then label every pixel."""
TUNING = {"3096", "12084", "38092", "62096", "106024", "119082", "227092", "253027"}
"""The images on which the features and the prior were chosen."""
CANDIDATES = range(2, 17, 2)
DEFAULT = "CopulaBeta, patches, prior (segment)"
PLAIN = "Gaussian full, RGB pixels"
PEER = "Gaussian full, patches, prior"


class Picture(NamedTuple):
    """An image, its true segmentations, and the number of segments to ask for."""

    name: str
    pixels: np.ndarray
    truths: list[np.ndarray]
    n_segments: int = N_SEGMENTS


def berkeley_pictures(data: Path | None) -> list[Picture]:
    """Read the images of BSDS500 that are in the data folder, with their human segmentations."""
    pictures = []
    for path in sorted(report.data_path("images", data).glob("*.jpg")):
        people = loadmat(path.with_suffix(".mat"))["groundTruth"][0]
        truths = [person["Segmentation"][0, 0] for person in people]
        pictures.append(Picture(path.stem, skimage.io.imread(path), truths))
    return pictures


def bundled_pictures() -> list[Picture]:
    """Add noise to scikit-image's horse, a silhouette whose segments are therefore known."""
    truth = skimage.data.horse().astype(int)
    noise = np.random.default_rng(0).normal(size=(*truth.shape, 3))
    colours = np.array([[0.45, 0.35, 0.3], [0.45, 0.5, 0.35]])[truth]
    return [
        Picture(
            f"horse, noise {sd}",
            np.rint(255 * np.clip(colours + sd * noise, 0, 1)).astype(np.uint8),
            [truth],
            2,
        )
        for sd in (0.1, 0.3)
    ]


def on_pixels(make_model: Callable, picture: Picture, seed: int) -> np.ndarray:
    """Cluster the RGB values with no regard to their places."""
    x = picture.pixels.reshape(-1, 3) / 255
    sample = np.random.default_rng(seed).choice(x, N_PIXELS)
    model = make_model(picture.n_segments, random_state=seed).fit(sample)
    return model.predict(x).reshape(picture.pixels.shape[:2])


def ours(picture: Picture, seed: int, **options: object) -> np.ndarray:
    """Call `betajax.segment`."""
    call: Callable = bj.segment
    return call(jax.random.key(seed), picture.pixels, picture.n_segments, **options)


def gaussian_with_prior(covariance_type: str, picture: Picture, seed: int) -> np.ndarray:
    """Take every step that `betajax.segment` takes, with Gaussian components."""
    features = patch_features(picture.pixels)
    height, width, d = features.shape
    x, start = features.reshape(-1, d), np.asarray(smooth(features), float).reshape(-1, d)
    model = GaussianMixture(
        picture.n_segments, covariance_type=covariance_type, n_init=2, random_state=seed
    )
    members = model.fit(start).predict_proba(start)
    kept = np.ones((d, d)) if covariance_type == "full" else np.eye(d)

    def log_joint(shares: np.ndarray) -> np.ndarray:
        shares = shares + 1e-12
        covariance = kept * np.cov(x.T, aweights=shares, ddof=0) + model.reg_covar * np.eye(d)
        density = multivariate_normal(np.average(x, axis=0, weights=shares), covariance)
        return density.logpdf(x) + np.log(shares.mean()) / 2

    for _ in range(N_SWEEPS):
        prior = np.asarray(potts_prior(members.reshape(height, width, -1), guide=features))
        joint = np.column_stack([log_joint(shares) for shares in members.T])
        members = softmax(joint + np.log(prior).reshape(joint.shape), axis=1)
    return pixel_labels(picture.pixels, members.argmax(axis=1).reshape(height, width))


METHODS: dict[str, Callable[[Picture, int], np.ndarray]] = {
    DEFAULT: ours,
    "Beta, patches, prior": functools.partial(ours, family=bj.Beta()),
    "MultivariateBeta, patches, prior": functools.partial(ours, family=bj.MultivariateBeta()),
    PEER: functools.partial(gaussian_with_prior, "full"),
    "Gaussian diagonal, patches, prior": functools.partial(gaussian_with_prior, "diag"),
    "CopulaBeta, patches": functools.partial(ours, strength=0),
    PLAIN: functools.partial(on_pixels, GaussianMixture),
    "Gaussian diagonal, RGB pixels": functools.partial(
        on_pixels, functools.partial(GaussianMixture, covariance_type="diag")
    ),
    "k-means, RGB pixels": functools.partial(on_pixels, KMeans),
}


def agreement(truth: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    """Return the Rand index, its adjusted form, and the variation of information in bits."""
    counts = skimage.metrics.contingency_table(truth, labels).toarray()
    parts = (counts, counts.sum(axis=0), counts.sum(axis=1))
    both, ours, theirs = ((c * (c - 1)).sum() / (truth.size * (truth.size - 1)) for c in parts)
    joint, *margins = (entr(c / truth.size).sum() / np.log(2) for c in parts)
    adjusted = (both - ours * theirs) / ((ours + theirs) / 2 - ours * theirs)
    return 1 + 2 * both - ours - theirs, adjusted, 2 * joint - sum(margins)


def score_table(title: str, scores: dict[str, np.ndarray]) -> str:
    """Tabulate each method's scores, (images, 3), and its paired difference from `segment`."""
    rows = []
    for name, values in scores.items():
        gaps = values[:, 1] - scores[DEFAULT][:, 1]
        error = gaps.std(ddof=min(len(gaps) - 1, 1)) / np.sqrt(len(gaps))
        gap = "" if name == DEFAULT else f"{gaps.mean():+.3f} ({error:.3f})"
        rows.append([name, *map(report.spread, values.T), gap])
    header = [
        "Method",
        "Rand index",
        "ARI",
        "Variation of information",
        "ARI less segment's (s.e.)",
    ]
    return report.table(title, header, rows)


def criteria_table(pictures: list[Picture]) -> str:
    """Tabulate the number of Beta components that each criterion picks for the patches."""
    names = ["mml", "bic", "aic", "icl"]
    rows = []
    for picture in tqdm(pictures, desc="Criteria"):
        features = patch_features(picture.pixels, max_patches=1024)
        x = features.reshape(-1, features.shape[2])
        step = bj.segmentation.FEATURE_STEP
        table = bj.select(jax.random.key(0), x, CANDIDATES, resolution=step, tol=0.1).criteria
        drawn = np.median([len(np.unique(truth)) for truth in picture.truths])
        chosen = [CANDIDATES[int(np.argmin(getattr(table, name)))] for name in names]
        rows.append([picture.name, f"{drawn:g}", *chosen])
    title = f"K chosen from {CANDIDATES[0]}, {CANDIDATES[1]}, … {CANDIDATES[-1]}, on 1,000 patches"
    return report.table(title, ["Image", "True segments (median)", *map(str.upper, names)], rows)


def draw(pictures: list[Picture], labels: dict[str, list[np.ndarray]]) -> Figure:
    """Show each picture beside its first true segmentation and three methods' segments."""
    shown = [DEFAULT, PEER, PLAIN]
    figure = Figure(figsize=(15, 2.1 * len(pictures) + 0.3), layout="constrained")
    grid = figure.subplots(len(pictures), 2 + len(shown), squeeze=False)
    for index, (picture, row) in enumerate(zip(pictures, grid, strict=True)):
        row[0].imshow(picture.pixels)
        maps = [picture.truths[0], *(labels[name][index] for name in shown)]
        for axes, segments in zip(row[1:], maps, strict=True):
            axes.imshow(segments % 10, cmap="tab10", vmin=0, vmax=9, interpolation="nearest")
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, title in zip(grid[0], ["Image", "Ground truth", *shown], strict=True):
        axes.set_title(title, fontsize=10)
    return figure


def main(data: Path | None = None) -> None:
    """Score every method on every picture, and write the tables and the figure."""
    try:
        berkeley = berkeley_pictures(data)
    except report.MissingDataError as error:
        print(error)
        berkeley = []
    groups = {
        "Held-out BSDS images": [p for p in berkeley if p.name not in TUNING],
        "BSDS images used for tuning": [p for p in berkeley if p.name in TUNING],
        "scikit-image's horse in noise": bundled_pictures(),
    }
    groups = {title: pictures for title, pictures in groups.items() if pictures}
    tables: list[str] = []
    for title, pictures in groups.items():
        labels: dict[str, list[np.ndarray]] = {name: [] for name in METHODS}
        scores: dict[str, list[np.ndarray]] = {name: [] for name in METHODS}
        for seed, picture in enumerate(tqdm(pictures, desc=title)):
            for name, method in METHODS.items():
                labels[name].append(found := method(picture, seed))
                scores[name].append(np.mean([agreement(t, found) for t in picture.truths], axis=0))
        if not tables:
            report.write_figure("segmentation", draw(pictures[:6], labels))
        heading = f"{title}: {len(pictures)} images, K = {pictures[0].n_segments}"
        tables.append(score_table(heading, {name: np.array(s) for name, s in scores.items()}))
    report.write_tables("segmentation", *tables, criteria_table(next(iter(groups.values()))[:4]))


if __name__ == "__main__":
    report.run(main, __doc__)
