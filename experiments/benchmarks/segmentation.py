"""Time `segment` on a 12-megapixel photograph, against `GaussianMixture` with no spatial prior.

Run as `python -m experiments.benchmarks.segmentation`. The Gaussian mixture needs about 3 GB.
"""

import timeit
from collections.abc import Callable

import jax
import numpy as np
import skimage
from PIL import Image
from sklearn.mixture import GaussianMixture

import betajax as bj

N_SEGMENTS = 4


def photograph() -> np.ndarray:
    """Enlarge scikit-image's coffee cup to 3,000 × 4,000 pixels, and add a sensor's noise."""
    pixels = np.asarray(Image.fromarray(skimage.data.coffee()).resize((4000, 3000)))
    noise = np.random.default_rng(0).integers(-4, 5, pixels.shape, np.int16)
    return np.clip(pixels + noise, 0, 255).astype(np.uint8)


def show_time(name: str, call: Callable[[], object]) -> None:
    """Print how long one call takes."""
    print(f"{name}: {timeit.timeit(call, number=1):.1f} s", flush=True)


def main() -> None:
    """Print the three times."""
    image = photograph()
    for name in ("segment, first call", "segment, again"):
        show_time(name, lambda: bj.segment(jax.random.key(0), image, N_SEGMENTS))
    model = GaussianMixture(N_SEGMENTS, random_state=0)
    show_time("GaussianMixture.fit_predict", lambda: model.fit_predict(image.reshape(-1, 3) / 255))


if __name__ == "__main__":
    main()
