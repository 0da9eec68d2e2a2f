"""`segment`: EM on an image's patches, with each patch's neighbours as its prior."""

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import check_count, check_key
from betajax.data.blocks import pad_rows, padded_size
from betajax.em.steps import em_step
from betajax.families import Beta, CopulaBeta
from betajax.families.protocols import Family, check_family
from betajax.fitting.fit import find_cells, fit_with
from betajax.fitting.options import FitOptions
from betajax.mixture.density import responsibilities
from betajax.segmentation.patches import FEATURE_STEP, MAX_PATCHES, patch_features, pixel_labels
from betajax.segmentation.potts import N_SWEEPS, RADIUS, STRENGTH, check_prior, potts_prior, smooth

_TOL_PER_PATCH, _START_PATCHES = 1e-3, 4096
"""The plain fit is only a start, so a short search on a sample of the patches will do."""


def segment(
    key: Array,
    image: ArrayLike,
    n_segments: int,
    *,
    family: Family | None = None,
    strength: float = STRENGTH,
    radius: float = RADIUS,
    n_sweeps: int = N_SWEEPS,
    texture: bool = True,
    max_patches: int = MAX_PATCHES,
) -> np.ndarray:
    """Divide an image into segments of similar colour and texture.

    A mixture is fitted to the `smooth`ed `patch_features`, refined on the features themselves by EM
    under `potts_prior`, and carried back to the pixels by `pixel_labels`. It computes in float64,
    and does not work under `jit`.

    Parameters
    ----------
    key : PRNG key
    image : array_like, shape (H, W), (H, W, 1) or (H, W, 3)
        Grey or sRGB values: integers or finite floats, on any scale.
    n_segments : int
        The number of components, K. A segment need not be connected, and the prior may empty one.
    family : Family, optional
        By default ``CopulaBeta()``, or ``Beta()`` if there is only one feature.
    strength, radius
        As for `potts_prior`, with the radius in patches. ``strength=0`` gives the plain mixture.
    n_sweeps : int, default 20
        The number of EM steps under the prior.
    texture, max_patches
        As for `patch_features`. For small or thin objects, turn `texture` off and raise
        `max_patches`.

    Returns
    -------
    ndarray of int32, shape (H, W)
        Labels from 0, for the darkest segment, up to at most K − 1, with none skipped.

    Raises
    ------
    ValueError
        If the image is misshapen or not finite, or an option is out of range.
    """
    check_key(key)
    n_segments = check_count("n_segments", n_segments, 1)
    n_sweeps = check_count("n_sweeps", n_sweeps, 0)
    features = patch_features(image, texture=texture, max_patches=max_patches)
    check_prior(strength, radius, features.dtype)
    if family is None:
        family = CopulaBeta() if features.shape[2] > 1 else Beta()
    # The features lie on no grid. Their step is a blur that keeps a flat region's component wide.
    family = check_family(family).averaged()
    with jax.enable_x64(True):
        labels = _label_patches(key, features, n_segments, family, strength, radius, n_sweeps)
    return pixel_labels(image, _darkest_first(labels, features[..., 0]), max_patches=max_patches)


def _label_patches(
    key: Array,
    features: np.ndarray,
    n_segments: int,
    family: Family,
    strength: float,
    radius: float,
    n_sweeps: int,
) -> np.ndarray:
    """Return the likeliest component of each patch, (h, w)."""
    height, width, _ = features.shape
    n = height * width

    def as_rows(grid: ArrayLike, fill: float = 0.5) -> np.ndarray:
        # Rows of weight zero let images of similar sizes share the compiled steps.
        return pad_rows(np.asarray(grid).reshape(n, -1), padded_size(n), fill)

    def as_grid(rows: Array) -> np.ndarray:
        return np.asarray(rows)[:n].reshape(height, width, n_segments)

    x, weights = as_rows(features), as_rows(np.ones(n), 0)[:, 0]
    start = as_rows(smooth(features, radius=radius / 2)) if strength else x
    cells = find_cells(x, family=family, sample_weight=weights, resolution=FEATURE_STEP)
    some = start[np.sort(np.random.default_rng(0).permutation(n)[:_START_PATCHES])]
    tol = _TOL_PER_PATCH * len(some)
    options = FitOptions(family=family, cells=cells, point_masses=False, tol=tol, thorough=False)
    mixture = fit_with(key, some, n_segments, options).mixture
    # An even prior lets this call share its compiled program with those below.
    prior = np.ones((len(x), n_segments))
    probabilities = as_grid(responsibilities(mixture, start, row_prior=prior))
    for _ in range(n_sweeps if strength else 0):
        prior = as_rows(
            potts_prior(probabilities, guide=features, strength=strength, radius=radius)
        )
        mixture, _ = em_step(mixture, x, sample_weight=weights, row_prior=prior)
        # The votes favour large segments too. At full weight, those would swallow noisy small ones.
        mixture = mixture.replace(weights=np.sqrt(np.asarray(mixture.weights)))
        probabilities = as_grid(responsibilities(mixture, x, row_prior=prior))
    return probabilities.argmax(axis=-1)


def _darkest_first(labels: np.ndarray, lightness: np.ndarray) -> np.ndarray:
    """Renumber the labels in use by their mean lightness."""
    _, codes, counts = np.unique(labels.ravel(), return_inverse=True, return_counts=True)
    means = np.bincount(codes, lightness.ravel()) / counts
    return means.argsort().argsort()[codes].reshape(labels.shape)
