"""From pixels to the features of square patches, and from the patches' labels back to pixels.

Only this file touches every pixel, and it does so one row of patches at a time.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from betajax.data.arguments import check_count

MAX_PATCHES = 2**14
FEATURE_STEP = 2.0**-10
"""Features are rounded to this step, so that no component can collapse onto a flat region."""

# Linear sRGB to CIE XYZ, with each row divided by the D65 white point.
_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_XYZ /= _XYZ.sum(axis=1, keepdims=True)
_MARGIN = 4 * FEATURE_STEP
_CONTRAST_CAP = 2.5
_EVEN_RATIO = 2.75
"""White noise puts the deciles of contrast 1.95 times apart, and a few edges somewhat more."""


def patch_features(
    image: ArrayLike, *, texture: bool = True, max_patches: int = MAX_PATCHES
) -> np.ndarray:
    """Describe each square patch of an image by numbers strictly between 0 and 1.

    The patches' mean values are stretched to the full range, so the dtype and the exposure do not
    matter. The features are the grey level or the CIELAB colour, and then the local contrast.

    Parameters
    ----------
    image : array_like, shape (H, W), (H, W, 1) or (H, W, 3)
        Grey or sRGB values: integers or finite floats, on any scale.
    texture : bool, default True
        Include the local contrast: the spread of lightness over 3 × 3 patches, edges aside.
        It is constant, and so takes no part in a fit, if the whole image is about equally rough.
    max_patches : int, default 16,384
        Patches are the smallest squares of which there are at most this many.

    Returns
    -------
    ndarray, shape (h, w, d)
        Multiples of `FEATURE_STEP`, with d from 1 (grey, no texture) to 4.
    """
    pixels = as_image(image)
    means, _ = _patch_moments(pixels, _patch_side(pixels, max_patches))
    features = (means - means.min()) / (np.ptp(means) or 1)
    if features.shape[2] == 3:
        features = _unit_lab(features)
    if texture:
        features = np.dstack([features, _contrast(features[..., 0])])
    return np.round((_MARGIN + (1 - 2 * _MARGIN) * features) / FEATURE_STEP) * FEATURE_STEP


def pixel_labels(
    image: ArrayLike, labels: ArrayLike, *, max_patches: int = MAX_PATCHES
) -> np.ndarray:
    """Give each pixel the label of a nearby patch that resembles it.

    Of its own patch and the eight around it, a pixel takes the one that is nearest in place and
    colour together, so borders follow the image's edges rather than the grid.

    Parameters
    ----------
    image, max_patches
        As they were given to `patch_features`.
    labels : array_like of int, shape (h, w)
        One label a patch.

    Returns
    -------
    ndarray of int32, shape (H, W)
    """
    pixels, coarse = as_image(image), np.array(labels, np.int32)
    side = _patch_side(pixels, max_patches)
    if coarse.shape != (expected := _grid_shape(pixels, side)):
        raise ValueError(f"labels must have shape {expected}, one a patch; got {coarse.shape}.")
    if side == 1:
        return coarse
    means, variances = _patch_moments(pixels, side)
    # Where the pixels are noisy their colour says little, and place decides.
    noise = max(float(np.median(variances)), (FEATURE_STEP * np.ptp(means)) ** 2) or 1.0
    places = (np.arange(side) + 0.5) / side - 0.5
    offsets = (places[:, None] - [-1, 0, 1]) ** 2
    distances = 2 * (offsets[:, None, :, None] + offsets[:, None]).reshape(side, side, 9)

    choices, colours = _neighbourhoods(coarse), _neighbourhoods(means)
    result = np.empty(pixels.shape[:2], np.int32)
    for row in range(len(coarse)):
        strip = np.repeat(coarse[row], side * side).reshape(-1, side, side)
        border = np.ptp(choices[row], axis=-1) > 0
        own = means[row, border]
        values = _patch_row(pixels, row, side)[border] - own[:, None, None]
        others = colours[row, border] - own[..., None]
        # The squared distance in colour, less the pixel's own square, which all nine share.
        mismatch = (others**2).sum(axis=1)[:, None, None] / 2 - values @ others[:, None]
        nearest = (mismatch / noise + distances).argmin(axis=-1)
        strip[border] = np.take_along_axis(choices[row, border][:, None], nearest, axis=-1)
        target = result[row * side : (row + 1) * side]
        target[:] = strip.swapaxes(0, 1).reshape(side, -1)[: len(target), : target.shape[1]]
    return result


def as_image(image: ArrayLike) -> np.ndarray:
    """Return the image as (H, W, 1) or (H, W, 3) without copying it, or raise `ValueError`."""
    pixels = np.asarray(image)
    if pixels.ndim < 2 or pixels.shape[2:] not in [(), (1,), (3,)] or pixels.size == 0:
        raise ValueError(
            f"image must have shape (height, width) or (height, width, 3); got {pixels.shape}. "
            "Put the channels last, and drop an alpha channel with image[..., :3]."
        )
    if not np.can_cast(pixels.dtype, np.float64):
        raise ValueError(f"image must hold integers or floats; got {pixels.dtype}.")
    return np.atleast_3d(pixels)


def _grid_shape(pixels: np.ndarray, side: int) -> tuple[int, ...]:
    return tuple(-(-length // side) for length in pixels.shape[:2])


def _patch_side(pixels: np.ndarray, max_patches: int) -> int:
    most = check_count("max_patches", max_patches, 1)
    side = max(math.isqrt(pixels[..., 0].size // most), 1)
    while math.prod(_grid_shape(pixels, side)) > most:
        side += 1
    return side


def _patch_row(pixels: np.ndarray, row: int, side: int) -> np.ndarray:
    """Return one row of patches, (w, side, side, C), with the last pixels repeated to fill it."""
    strip = pixels[row * side : (row + 1) * side]
    strip = np.pad(strip, [(0, side - len(strip)), (0, -strip.shape[1] % side), (0, 0)], "edge")
    return strip.reshape(side, -1, side, strip.shape[2]).swapaxes(0, 1).astype(float, order="C")


def _patch_moments(pixels: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each patch's mean and variance, (h, w, C), or raise `ValueError` if not finite."""
    means, variances = np.empty((2, *_grid_shape(pixels, side), pixels.shape[2]))
    shares = np.full(side * side, side**-2)
    for row in range(len(means)):
        values = _patch_row(pixels, row, side).reshape(means.shape[1], side * side, -1)
        if not np.isfinite(values).all():
            y, x, _ = np.argwhere(~np.isfinite(pixels[row * side : (row + 1) * side]))[0]
            raise ValueError(f"image is not finite at row {row * side + y}, column {x}.")
        means[row] = shares @ values
        variances[row] = shares @ (values - means[row, :, None]) ** 2
    return means, variances


def _neighbourhoods(grid: np.ndarray) -> np.ndarray:
    """Add a last axis that holds the 3 × 3 sites around each site of `grid`, (h, w, ...)."""
    padded = np.pad(grid, [(1, 1), (1, 1)] + [(0, 0)] * (grid.ndim - 2), "edge")
    return sliding_window_view(padded, (3, 3), axis=(0, 1)).reshape(*grid.shape, 9)


def _contrast(lightness: np.ndarray) -> np.ndarray:
    """Return the local contrast, in [0, 1]."""
    spread = 2 * _neighbourhoods(lightness).std(axis=-1)
    # An edge has a calm patch beside it, and a texture has none. Uncapped, edges become a segment.
    contrast = np.minimum(spread, _CONTRAST_CAP * _neighbourhoods(spread).min(axis=-1))
    # Even noise, or none, is no texture, and a fit would divide the image by its chance
    # variation.
    calm, busy = np.quantile(contrast, [0.1, 0.9])
    return contrast if busy > _EVEN_RATIO * calm + FEATURE_STEP else np.zeros_like(contrast)


def _unit_lab(rgb: np.ndarray) -> np.ndarray:
    """Convert sRGB in [0, 1] to (L*/100, ½ + a*/256, ½ + b*/256)."""
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = linear @ _XYZ.T
    roots = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz * (29 / 6) ** 2 / 3 + 4 / 29)
    x, y, z = np.moveaxis(roots, -1, 0)
    return np.dstack([1.16 * y - 0.16, 0.5 + 500 / 256 * (x - y), 0.5 + 200 / 256 * (y - z)])
