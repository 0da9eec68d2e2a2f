"""Time `segment` on six-megapixel photographs, against `GaussianMixture` with no spatial prior.

Run as `python -m experiments.benchmarks.segmentation`.
"""

from functools import partial
from timeit import timeit

import jax
import numpy as np
import skimage
from PIL import Image
from sklearn.mixture import GaussianMixture

import betajax as bj
from experiments import report
from experiments.benchmarks.timing import forget_programs

N_SEGMENTS = 4
PHOTOGRAPHS = "astronaut", "chelsea", "rocket"
"""These come with scikit-image, and `segment` was tuned on none of them."""


def photograph(name: str) -> np.ndarray:
    """Enlarge a photograph to 2,000 × 3,000 pixels, and add a sensor's noise."""
    pixels = np.asarray(Image.fromarray(getattr(skimage.data, name)()).resize((3000, 2000)))
    noise = np.random.default_rng(0).integers(-4, 5, pixels.shape, np.int16)
    return np.clip(pixels + noise, 0, 255).astype(np.uint8)


def main() -> None:
    """Print the seconds of two calls of `segment`, and of the peer. The first call compiles."""
    forget_programs()
    rows, model = [], GaussianMixture(N_SEGMENTS, random_state=0)
    for name in PHOTOGRAPHS:
        image = photograph(name)
        ours = partial(bj.segment, jax.random.key(0), image, N_SEGMENTS)
        theirs = partial(model.fit_predict, image.reshape(-1, 3) / 255)
        rows.append([name, *(f"{timeit(call, number=1):.1f}" for call in (ours, ours, theirs))])
    print(report.table("Seconds", ["photograph", "`segment`", "again", "`GaussianMixture`"], rows))


if __name__ == "__main__":
    main()
