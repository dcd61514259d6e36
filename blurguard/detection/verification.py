"""The verification pass, which detects faces in every frame of a rendered output.

It uses scales, mirroring and roll angles that differ from those of the analysis, so that the two
do not miss the same faces.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from blurguard.detection.detections import (
    NO_DETECTIONS,
    SCORE,
    find_overlapping_scores,
    suppress_duplicates,
)
from blurguard.detection.detector import DIAGONAL_ANGLES_DEGREES, RIGHT_ANGLES_DEGREES, FaceDetector
from blurguard.detection.preprocessing import (
    BrightenedImage,
    compute_analysis_size,
    crop_square,
    is_panorama,
    pad_panorama,
)
from blurguard.media.frame import Frame, Frames, MediaSource
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers, compute_fit_scale
from blurguard.utils.threads import run_in_parallel


@dataclass(frozen=True)
class VerificationPassConfig:
    """Tunables of `detect_visible_faces`. Successive frames cycle through scales and angles."""

    min_score: float = 0.5  # of the full-frame detection, and of its mean with the ROI detection
    min_detail_levels: float = 2.5  # a detector finds a face in a blur, but a viewer cannot
    scales: tuple[float, ...] = (1.5, 0.7, 1.2, 0.5)  # the analysis uses 1
    max_upscaled_pixels: int = 2_100_000
    roll_angles_degrees: tuple[int, ...] = (*RIGHT_ANGLES_DEGREES, *DIAGONAL_ANGLES_DEGREES)
    max_rotated_pixels: int = 330_000
    photo_scale_count: int = 2  # a photo gets this many of the scales, and all angles


DEFAULT_VERIFICATION_PASS_CONFIG = VerificationPassConfig()


def detect_visible_faces(
    media: MediaSource,
    detector: FaceDetector,
    should_check: Callable[[float], bool],
    config: VerificationPassConfig = DEFAULT_VERIFICATION_PASS_CONFIG,
) -> Iterator[tuple[float, Array]]:
    """Yield (seconds from the start, detections in analysis pixels) for each frame of `media`.

    The detections are empty for a frame where `should_check(seconds)` is false.
    """
    size, is_photo = compute_analysis_size(media), not media.duration_seconds

    def check_frame(frame: Frame, index: int, seconds: float) -> tuple[float, Array]:
        if not should_check(seconds):
            return seconds, NO_DETECTIONS
        image = frame.to_bgr(size)
        if is_panorama(image):
            image = pad_panorama(image, wrap=True)
        variants = range(len(config.roll_angles_degrees)) if is_photo else range(index, index + 1)
        detections = _detect_variants(BrightenedImage(image), detector, variants, config)
        return seconds, detections[detections[:, 0] < size[0]]

    def iter_tasks(frames: Frames) -> Iterator[Callable[[], tuple[float, Array]]]:
        first_pts = None
        for index, frame in enumerate(frames):
            first_pts = frame.pts if first_pts is None else first_pts
            seconds = float((frame.pts - first_pts) * media.time_base)
            yield partial(check_frame, frame, index, seconds)

    with closing(media.iter_frames()) as frames:
        yield from run_in_parallel(iter_tasks(frames))


def _detect_variants(
    image: BrightenedImage, detector: FaceDetector, variants: range, config: VerificationPassConfig
) -> Array:
    """Return the verified detections for `variants`, which index the scale and angle cycles."""
    pixels = image.apply_gamma(image.original)
    upright = [
        _detect_upright(pixels, detector, variant, config)
        for variant in variants[: config.photo_scale_count]
    ]
    angle_cycle = config.roll_angles_degrees
    roll_angles = [angle_cycle[variant % len(angle_cycle)] for variant in variants]
    rotated = detector.detect_rotated(image, roll_angles, config.max_rotated_pixels)
    detections = suppress_duplicates(np.concatenate([*upright, rotated]))
    has_detail = [_measure_detail(pixels, row) > config.min_detail_levels for row in detections]
    detections = detections[has_detail]
    roi_scores = find_overlapping_scores(detections, detector.detect_rois(image, detections))
    detections[:, SCORE] = (detections[:, SCORE] + roi_scores) / 2
    return detections[detections[:, SCORE] >= config.min_score]


def _detect_upright(
    image: Array, detector: FaceDetector, variant: int, config: VerificationPassConfig
) -> Array:
    height, width = image.shape[:2]
    cycle_index, scale_index = divmod(variant, len(config.scales))
    scale = config.scales[scale_index]
    if scale > 1:
        fit_scale = compute_fit_scale((scale * width, scale * height), config.max_upscaled_pixels)
        scale = max(scale * fit_scale, 1)
    return detector.detect_augmented(image, scale, cycle_index % 2 == 0, config.min_score)


def _measure_detail(image: Array, detection: Array) -> float:
    """Return the band-pass contrast of the inner face at the scale of eyes and mouth, in levels."""
    crop = crop_square(image, compute_centers(detection), float(compute_box_sizes(detection)), 32)
    gray = cv2.cvtColor(crop, cv2.COLOR_BGR2GRAY).astype(np.float32)
    band_pass = cv2.GaussianBlur(gray, (0, 0), 0.8) - cv2.GaussianBlur(gray, (0, 0), 2)
    return float(band_pass[7:25, 8:24].std())
