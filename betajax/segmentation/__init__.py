"""Image segmentation: a mixture over patches of an image, under a spatial prior."""

from betajax.segmentation.patches import FEATURE_STEP, patch_features, pixel_labels
from betajax.segmentation.potts import mean_field, potts_prior, smooth
from betajax.segmentation.spatial_em import segment

__all__ = [
    "FEATURE_STEP",
    "mean_field",
    "patch_features",
    "pixel_labels",
    "potts_prior",
    "segment",
    "smooth",
]
