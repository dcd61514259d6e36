"""Cheap descriptors of one detection: color histograms, sharpness, head pose and mouth motion.

The constants here are not configurable, because the trained models depend on them.
"""

from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np

from blurguard.detection.detections import (
    LEFT_EYE,
    LEFT_MOUTH_CORNER,
    NOSE,
    RIGHT_EYE,
    RIGHT_MOUTH_CORNER,
    ROLL,
    compute_down_vector,
)
from blurguard.detection.preprocessing import CONTRAST_FLOOR_LEVELS, BrightenedImage
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers

ATTRIBUTE_NAMES = ("sharpness", "yaw", "pitch", "mouth_motion", "brightness")
SHARPNESS = ATTRIBUTE_NAMES.index("sharpness")
YAW = ATTRIBUTE_NAMES.index("yaw")
PITCH = ATTRIBUTE_NAMES.index("pitch")
MOUTH_MOTION = ATTRIBUTE_NAMES.index("mouth_motion")
BRIGHTNESS = ATTRIBUTE_NAMES.index("brightness")

HEAD_OFFSET_FACE_SIZES = 0.1  # above the face's center
HEAD_SPAN_FACE_SIZES = 1.2
CHEST_OFFSET_FACE_SIZES = 1.6  # below the face's center
CHEST_SPAN_FACE_SIZES = 1.3
CROP_SIDE_PX = 32
_HEAD_WINDOW = np.s_[:, 4:-4]  # of the head crop
_EYE_WINDOW = np.s_[5:16, 8:24]  # of the face crop
_MOUTH_WINDOW = np.s_[20:29, 8:24]
MOTION_NOISE_FLOOR = 0.05  # in units of the face's contrast

# For Y, Cr and Cb. Most clothing is near gray, so the chroma bins are narrow there.
_BIN_EDGES = ((40, 85, 135, 190), (121, 132, 146), (115, 125, 135))
_BINS_PER_CHANNEL = [len(edges) + 1 for edges in _BIN_EDGES]
COLOR_BIN_COUNT = int(np.prod(_BINS_PER_CHANNEL))


def _build_half_bin_table() -> Array:
    """Return the (1, 256, 3) lookup table from a YCrCb value to its half-bin index."""
    positions = [
        np.interp(
            np.arange(256), [0, *edges, 255], [0.5, *range(1, len(edges) + 1), len(edges) + 0.5]
        )
        for edges in _BIN_EDGES
    ]
    return (np.stack(positions, axis=-1) * 2).astype(np.uint8)[None]


def _build_soft_assignment(bin_count: int) -> Array:
    """Return each half-bin's weight in each bin, so that a color near an edge counts in both."""
    half_bin_centers = (np.arange(2 * bin_count)[:, None] + 0.5) / 2
    weights = np.maximum(1 - np.abs(half_bin_centers - np.arange(bin_count) - 0.5), 0)
    return weights / weights.sum(axis=1, keepdims=True)


_HALF_BIN_TABLE = _build_half_bin_table()
_SOFT_ASSIGNMENT = reduce(np.kron, map(_build_soft_assignment, _BINS_PER_CHANNEL)).astype(
    np.float32
)


@dataclass(frozen=True)
class FaceDescriptor:
    """The appearance of one detection."""

    attributes: Array  # (5,), in the order of ATTRIBUTE_NAMES
    color_histograms: Array  # (2, COLOR_BIN_COUNT): head and chest; zero if outside the frame
    face_patch: Array  # (32, 32) standardized gray, for the next descriptor's mouth motion


def compute_face_descriptor(
    image: BrightenedImage, detection: Array, previous: FaceDescriptor | None
) -> FaceDescriptor:
    """Return the descriptor of `detection` in `image`.

    Mouth motion is measured against `previous`, from the same track, and is NaN without it.
    """
    center, size_px = compute_centers(detection), float(compute_box_sizes(detection))
    down = compute_down_vector(detection[ROLL]) * size_px
    head_center = center - HEAD_OFFSET_FACE_SIZES * down
    head = image.crop(head_center, HEAD_SPAN_FACE_SIZES * size_px, CROP_SIDE_PX)
    chest_center = center + CHEST_OFFSET_FACE_SIZES * down
    chest_histogram = np.zeros(COLOR_BIN_COUNT, np.float32)
    if (chest_center > 0).all() and (chest_center < image.size).all():
        chest = image.crop(chest_center, CHEST_SPAN_FACE_SIZES * size_px, CROP_SIDE_PX // 2)
        chest_histogram = _compute_histogram(chest)
    histograms = np.array([_compute_histogram(head[_HEAD_WINDOW]), chest_histogram])

    # Head pose is the offset of the nose from the centroid of the eyes and mouth corners.
    eye_sum = detection[RIGHT_EYE] + detection[LEFT_EYE]
    centroid = (eye_sum + detection[RIGHT_MOUTH_CORNER] + detection[LEFT_MOUTH_CORNER]) / 4
    yaw, pitch = (detection[NOSE] - centroid) / size_px
    gray = cv2.cvtColor(image.crop(centroid, size_px, CROP_SIDE_PX), cv2.COLOR_BGR2GRAY)
    mean_level, contrast = (float(value[0, 0]) for value in cv2.meanStdDev(gray))
    patch = (gray.astype(np.float32) - mean_level) / (contrast + CONTRAST_FLOOR_LEVELS)
    sharpness = cv2.norm(cv2.Laplacian(patch, -1), cv2.NORM_L1) / patch.size
    mouth_motion = _measure_mouth_motion(previous.face_patch, patch) if previous else np.nan
    attributes = np.array([sharpness, abs(yaw), pitch, mouth_motion, mean_level / 255], np.float32)
    return FaceDescriptor(attributes, histograms, patch)


def compute_color_distance(a: Array, b: Array) -> Array:
    """Return the Hellinger distance, from 0 to 1, between histograms `a` and `b` (..., 2, bins).

    It is averaged over the parts (head, chest) that both show, and broadcasts over leading axes.
    """
    mass_products = a.sum(axis=-1) * b.sum(axis=-1)
    coefficients = np.sqrt(a * b).sum(axis=-1) / np.sqrt(np.maximum(mass_products, 1e-9))
    weights = (mass_products > 0) + 1e-9
    distances = np.sqrt(np.maximum(1 - coefficients, 0))
    return (distances * weights).sum(axis=-1) / weights.sum(axis=-1)


def _measure_mouth_motion(previous_patch: Array, patch: Array) -> float:
    """Return the log ratio of change around the mouth to change around the eyes; high in speech."""
    change = np.abs(patch - previous_patch)
    mouth_change, eye_change = cv2.mean(change[_MOUTH_WINDOW])[0], cv2.mean(change[_EYE_WINDOW])[0]
    return np.log((mouth_change + MOTION_NOISE_FLOOR) / (eye_change + MOTION_NOISE_FLOOR))


def _compute_histogram(crop: Array) -> Array:
    half_bins = cv2.LUT(cv2.cvtColor(crop, cv2.COLOR_BGR2YCrCb), _HALF_BIN_TABLE)
    shape = [2 * count for count in _BINS_PER_CHANNEL]
    ranges = [limit for count in shape for limit in (0, count)]
    counts = cv2.calcHist([half_bins], [0, 1, 2], None, shape, ranges)
    # `@` would wake the BLAS threads, which then spin on cores that other stages need.
    return np.einsum("f,fb->b", counts.ravel(), _SOFT_ASSIGNMENT) / (crop.shape[0] * crop.shape[1])
