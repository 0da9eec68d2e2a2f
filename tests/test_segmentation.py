import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from scipy.special import softmax
from skimage.color import rgb2lab
from skimage.measure import block_reduce

import betajax as bj
from betajax.segmentation import (
    FEATURE_STEP,
    mean_field,
    patch_features,
    pixel_labels,
    potts_prior,
    smooth,
)

KEY = jax.random.key(0)
MARGIN = 4 * FEATURE_STEP


def scene(zoom=1):
    """A bright disc on a dark ground, beside a grey band."""
    y, x = np.mgrid[: 32 * zoom, : 32 * zoom] / zoom
    return np.where(np.hypot(x - 11, y - 16) < 7.3, 2, x > 21.4)


def segment(image, **options):
    # The default for colour, `CopulaBeta`, takes too long to compile here. One test has it.
    return bj.segment(KEY, image, 3, **{"family": bj.Beta(), "max_patches": 1024} | options)


def influence(guide, radius):
    """The weight between every two sites, from the lengths of the two paths with one bend."""
    down, across = (np.linalg.norm(np.diff(guide, axis=axis), axis=2) for axis in (0, 1))
    mean = np.mean([*down.flat, *across.flat])
    down, across = (0.2 + 0.8 * change / mean for change in (down, across))
    sites = list(np.ndindex(guide.shape[:2]))
    weights = np.zeros((len(sites), len(sites)))
    for i, j in np.argwhere(~np.eye(len(sites), dtype=bool)):
        (y, x), (v, u) = sites[i], sites[j]
        rows, columns = slice(*sorted((y, v))), slice(*sorted((x, u)))
        lengths = [down[rows, a].sum() + across[b, columns].sum() for a, b in [(x, v), (u, y)]]
        weights[i, j] = np.exp(-np.array(lengths) / radius).mean()
    return weights / weights.sum(axis=1, keepdims=True), weights


def test_prior_and_mean_field_match_sums_over_all_pairs():
    guide, evidence = np.random.default_rng(0).normal(size=(2, 4, 5, 3))
    shares, _ = influence(guide, 2)
    options = {"guide": guide, "strength": 4, "radius": 2}
    current = softmax(evidence.reshape(20, 3), axis=1)
    prior = potts_prior(current.reshape(4, 5, 3), **options)
    np.testing.assert_allclose(prior.reshape(20, 3), softmax(4 * shares @ current, axis=1))
    for _ in range(3):
        current = softmax(evidence.reshape(20, 3) + 4 * shares @ current, axis=1)
    traced = jax.jit(lambda values: mean_field(values, n_sweeps=3, **options))
    np.testing.assert_allclose(traced(evidence).reshape(20, 3), current)


def test_smoothing_matches_a_sum_over_all_pairs():
    values = np.random.default_rng(0).normal(size=(4, 5, 3))
    weights = influence(values, 1.5)[1] + np.eye(20)
    expected = weights @ values.reshape(20, 3) / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(smooth(values).reshape(20, 3), expected)


def test_without_a_guide_votes_fall_with_city_block_distance():
    probabilities = softmax(np.random.default_rng(0).normal(size=(4, 5, 3)), axis=2)
    weights = np.exp(-np.add.outer(np.arange(4), np.arange(5)) / 3).ravel()[1:]
    votes = np.average(probabilities.reshape(20, 3)[1:], axis=0, weights=weights)
    np.testing.assert_allclose(potts_prior(probabilities)[0, 0], softmax(10 * votes))


def test_features_are_the_cielab_of_patch_means():
    image = np.random.default_rng(0).random((12, 18, 3))
    image[:3, :3], image[-3:, -3:] = 0, 1
    lab = rgb2lab(block_reduce(image, (3, 3, 1), np.mean)) / [100, 256, 256] + [0, 0.5, 0.5]
    features = patch_features(image, texture=False, max_patches=24)
    np.testing.assert_allclose(features, MARGIN + (1 - 2 * MARGIN) * lab, atol=0.6 * FEATURE_STEP)


def test_features_ignore_dtype_and_exposure():
    image = np.random.default_rng(0).integers(256, size=(21, 17, 3), dtype=np.uint8)
    expected = patch_features(image, max_patches=50)
    for other in (image / 255, image.astype(np.uint16) * 257, image.astype(np.float32) - 300):
        np.testing.assert_array_equal(patch_features(other, max_patches=50), expected)


@pytest.mark.slow
def test_the_prior_recovers_segments_from_noise():
    truth = scene()
    images = 0.3 + 0.2 * truth + np.random.default_rng(0).normal(0, 0.1, (6, *truth.shape))
    # No rule that looks at one pixel beats the cuts half-way between the true levels by much.
    assert np.mean(np.digitize(images, [0.4, 0.6]) == truth) < 0.85
    assert np.mean([segment(image) == truth for image in images]) > 0.95
    assert np.mean(segment(images[0], strength=0) == truth) < 0.85


@pytest.mark.parametrize("zoom", [1, 7])
def test_clean_borders_are_found_to_the_pixel(zoom):
    truth = scene(zoom)
    labels = segment((60 + 50 * truth).astype(np.uint8))
    assert labels.dtype == np.int32
    assert np.mean(labels != truth) < 0.002


@pytest.mark.slow
def test_texture_parts_regions_of_one_mean():
    rough = np.arange(32) >= 16
    image = 0.5 + np.random.default_rng(0).normal(size=(32, 32)) * np.where(rough, 0.15, 0.01)
    image[:8] = 0.05 + image[:8] / 100
    labels = segment(image)[10:]
    assert np.mean((labels == labels[-1, 0]) != rough) > 0.93


@pytest.mark.slow
def test_colours_of_one_grey_level_with_the_defaults_and_x64_off():
    truth = scene()
    image = np.array([[0.3, 0.3, 0.9], [0.8, 0.3, 0.4], [0.3, 0.8, 0.4]])[truth]
    image += np.random.default_rng(0).normal(0, 0.1, image.shape)
    with jax.enable_x64(False):
        labels = bj.segment(KEY, image.astype(np.float32), 3)
    assert np.mean(labels == truth) > 0.99


def test_a_flat_image_is_one_segment():
    np.testing.assert_array_equal(segment(np.full((32, 32), 7)), 0)


def test_memory_is_the_labels_and_a_strip():
    truth = scene(40)[:1270, :1233]
    image = np.dstack([(60 + 50 * truth).astype(np.uint8)] * 3)
    tracemalloc.start()
    lightness = patch_features(image)[..., 0]
    labels = pixel_labels(image, np.digitize(lightness, [0.25, 0.75]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.mean(labels != truth) < 0.001
    assert peak < labels.nbytes + 8e6


def test_needs_neither_scikit_learn_nor_scikit_image():
    code = (
        "import sys, betajax; betajax.segment; assert not {'sklearn', 'skimage'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: segment(np.zeros(9)), "must have shape"),
        (lambda: segment(np.zeros((0, 9))), "must have shape"),
        (lambda: segment(np.zeros((9, 9, 4))), "alpha channel"),
        (lambda: segment(np.zeros((9, 9), complex)), "integers or floats"),
        (lambda: segment([[0, 1], [np.nan, 1]]), "row 1, column 0"),
        (lambda: segment(np.eye(9), strength=-1), "strength"),
        (lambda: segment(np.eye(9), radius=0), "radius"),
        (lambda: segment(np.eye(9), max_patches=0), "max_patches"),
        (lambda: bj.segment(KEY, np.eye(9), 0), "n_segments"),
        (lambda: pixel_labels(np.eye(9), np.zeros((3, 3))), "one a patch"),
        (lambda: mean_field(np.zeros((9, 2))), "must have shape"),
        (lambda: mean_field(np.full((3, 3, 2), np.nan)), "no NaN"),
        (lambda: potts_prior(np.ones((3, 3, 2)), guide=np.ones((3, 4, 1))), "guide"),
    ],
)
def test_refuses_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
