"""Descriptors of a person's head and clothes: color blobs, and a banded color descriptor.

Blobs are maximally stable color regions (MSCR), and propose where a person may be. The color
descriptor verifies a proposal. It holds a few quantiles of each Lab channel for each band of an
upper-body crop, so the distance between two is a sum of earth mover's distances.

Cast files depend on the crop's geometry, and `models/calibration.json` on both descriptors.
"""

import cv2
import numpy as np

from blurguard.detection.preprocessing import crop_square
from blurguard.utils.geometry import Array, compute_centers

# A blob's columns: Lab color (3), log size, covariance (xx, yy, xy), x, y.
BLOB_COLUMN_COUNT = 9
BLOB_APPEARANCE_COLUMNS = slice(0, 7)
BLOB_POSITION_COLUMNS = slice(7, 9)
BLOB_LOG_SIZE_COLUMN = 3
BLOB_Y_COLUMN = 8
_BLOB_MIRRORED_COLUMNS = [6, 7]  # the xy covariance and x change sign in a horizontal flip
_NO_BLOBS = np.zeros((0, BLOB_COLUMN_COUNT), np.float32)
_MIN_IMAGE_SIDE_PX = 8  # a smaller image has no blobs
_PIXEL_VARIANCE = 0.1  # added on each axis, so that a blob one pixel thick still has a shape

CROP_SIDE_FACE_SIZES = 4.0
CROP_SIDE_PX = 80
CROP_OFFSET_FACE_SIZES = 0.8  # the crop's center is this far below the face's center

_BANDS_FACE_SIZES = np.array(  # x1, y1, x2, y2 from the face's center
    [
        (-0.4, -0.75, 0.4, -0.35),  # hair
        (-0.35, -0.3, 0.35, 0.45),  # face
        (-0.65, -0.5, 0.65, 0.6),  # whole head
        (-0.6, 0.7, 0.6, 1.3),  # collar
        (-0.9, 1.2, 0.9, 1.9),  # shoulders
        (-0.7, 1.9, 0.7, 2.7),  # chest
    ]
)
FACE_BAND_INDEX = 1
_BANDS_PX = np.round(
    (_BANDS_FACE_SIZES + CROP_SIDE_FACE_SIZES / 2 - np.tile((0, CROP_OFFSET_FACE_SIZES), 2))
    * CROP_SIDE_PX
    / CROP_SIDE_FACE_SIZES
).astype(int)
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_LAB_CHANNEL_WEIGHTS = np.array([1, 3, 3]) / 3
_LAB_NEUTRAL_CHROMA = 128
_MISSING_BANDS_EXPONENT = 0.3  # how fast a distance grows as fewer bands are visible


def detect_blobs(image: Array) -> Array:
    """Return the (N, 9) float32 blobs of the BGR `image`, in its pixels.

    Each blob's covariance is normalized to a trace of 1.
    """
    if min(image.shape[:2]) < _MIN_IMAGE_SIDE_PX:
        return _NO_BLOBS
    # OpenCV's defaults blur edges so much that a small person yields only a few regions.
    max_area = image.shape[0] * image.shape[1] // 2
    detector = cv2.MSER_create(
        min_area=10, max_area=max_area, min_margin=0.002, edge_blur_size=0, area_threshold=1.05
    )
    regions, _ = detector.detectRegions(image)
    if not len(regions):
        return _NO_BLOBS
    areas = np.array([len(region) for region in regions])
    x, y = np.concatenate(regions).T
    lab_image = cv2.cvtColor(image, cv2.COLOR_BGR2Lab)
    samples = np.column_stack([lab_image[y, x], x, y, x * x, y * y, x * y])
    means = np.add.reduceat(samples, np.cumsum(areas) - areas, dtype=float) / areas[:, None]
    *color, mean_x, mean_y, mean_xx, mean_yy, mean_xy = means.T
    variance_x = mean_xx - mean_x * mean_x + _PIXEL_VARIANCE
    variance_y = mean_yy - mean_y * mean_y + _PIXEL_VARIANCE
    covariance_xy = mean_xy - mean_x * mean_y
    shape = [term / (variance_x + variance_y) for term in (variance_x, variance_y, covariance_xy)]
    columns = [*color, np.log(areas) / 2, *shape, mean_x + 0.5, mean_y + 0.5]
    return np.column_stack(columns).astype(np.float32)


def rescale_blobs(blobs: Array, origin: Array | tuple[float, float], unit: float) -> Array:
    """Return `blobs` with positions measured from `origin`, and lengths in multiples of `unit`."""
    rescaled = blobs.copy()
    rescaled[:, BLOB_POSITION_COLUMNS] = (blobs[:, BLOB_POSITION_COLUMNS] - origin) / unit
    rescaled[:, BLOB_LOG_SIZE_COLUMN] -= np.log(unit)
    return rescaled


def mirror_blobs(blobs: Array) -> Array:
    """Return `blobs` flipped horizontally about x = 0."""
    mirrored = blobs.copy()
    mirrored[:, _BLOB_MIRRORED_COLUMNS] *= -1
    return mirrored


def crop_upper_body(image: Array, face_center: Array, face_size_px: float) -> Array:
    """Return the square head-and-shoulders crop of `image` for the face at `face_center`."""
    crop_center = face_center + np.array([0, CROP_OFFSET_FACE_SIZES * face_size_px])
    return crop_square(image, crop_center, CROP_SIDE_FACE_SIZES * face_size_px, CROP_SIDE_PX)


def compute_color_descriptor(
    upper_body: Array, margins_face_sizes: tuple[float, float] = (np.inf, np.inf)
) -> Array:
    """Return the (bands, quantiles, 3) Lab descriptor of the BGR crop `upper_body`.

    `margins_face_sizes` are the distances from the face's center to the top and the bottom of the
    source image. A band whose center lies beyond them is NaN.
    """
    lab_image = cv2.cvtColor(upper_body, cv2.COLOR_BGR2Lab)
    top_margin, bottom_margin = margins_face_sizes
    descriptor = np.full((len(_BANDS_PX), len(_QUANTILES), 3), np.nan, np.float32)
    band_centers = compute_centers(_BANDS_FACE_SIZES)
    for band, (x1, y1, x2, y2) in enumerate(_BANDS_PX.tolist()):
        if -top_margin < band_centers[band, 1] < bottom_margin:
            pixels = np.sort(lab_image[y1:y2, x1:x2].reshape(-1, 3), axis=0, kind="stable")
            descriptor[band] = pixels[(_QUANTILES * len(pixels)).astype(int)]
    return descriptor


def compute_descriptor_distance(first: Array, second: Array) -> Array:
    """Return the distance in Lab levels between the color descriptors `first` and `second`.

    It covers the bands visible in both, is infinite without any, and broadcasts over leading axes.
    """
    band_distances = (np.abs(first - second).mean(axis=-2) * _LAB_CHANNEL_WEIGHTS).sum(axis=-1)
    is_visible = np.isfinite(band_distances)
    band_count = np.maximum(is_visible.sum(axis=-1), 1)
    mean_distance = np.where(is_visible, band_distances, 0).sum(axis=-1) / band_count
    # Fewer bands are more likely to agree by coincidence.
    penalty = (len(_BANDS_PX) / band_count) ** _MISSING_BANDS_EXPONENT
    return np.where(is_visible.any(axis=-1), mean_distance * penalty, np.inf)


def is_grayscale(color_descriptors: Array, max_chroma_levels: float) -> bool:
    """Return whether the mean chroma of `color_descriptors` is below `max_chroma_levels`."""
    chroma = np.abs(color_descriptors[..., 1:] - _LAB_NEUTRAL_CHROMA)
    return bool(np.nansum(chroma) < max_chroma_levels * np.isfinite(chroma).sum())
