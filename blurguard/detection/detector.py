"""Face detection in full frames, in regions of interest (ROIs), and at arbitrary roll angles.

All results are in the format of `detection.detections`, in the pixels of the input image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path

import cv2
import numpy as np

from blurguard.detection.detections import (
    BOX,
    HIGH_CONFIDENCE_SCORE,
    NO_DETECTIONS,
    ROLL,
    SAME_FACE_IOU,
    SCORE,
    find_overlapping_scores,
    mirror_detections,
    rotate_detections,
    suppress_duplicates,
    transform_detections,
)
from blurguard.detection.mediapipe_graphs import get_mediapipe_detector
from blurguard.detection.preprocessing import BrightenedImage, crop_square_at, rotate_image
from blurguard.detection.yunet import INPUT_MULTIPLE_PX, load_yunet
from blurguard.media.frame import downscale
from blurguard.settings import Device
from blurguard.utils.geometry import (
    Array,
    Size,
    compute_box_dimensions,
    compute_box_sizes,
    compute_centers,
    compute_iou,
    fit_size,
    get_image_size,
    scale_size,
)
from blurguard.utils.threads import cache_with_lock

# The networks miss faces beyond about 30 degrees of roll. With 0, these angles cover the circle.
RIGHT_ANGLES_DEGREES = (90, -90, 180)
DIAGONAL_ANGLES_DEGREES = (45, -45, 135, -135)

# A longer image is rotated in tiles.
MAX_ROTATED_ASPECT_RATIO = 12
MIN_ROTATED_TILE_PX = 128


@dataclass(frozen=True)
class DetectorConfig:
    """Tunables of `FaceDetector`."""

    min_score: float = 0.25  # the default threshold: the lowest score worth an ROI detection
    mediapipe_only_score_weight: float = 0.8  # for a face that YuNet does not confirm

    # YuNet is nearly twice as fast on a tile that fits in the CPU cache.
    max_tile_width_px: int = 704
    max_tile_height_px: int = 416
    tile_overlap_px: int = 48
    truncation_margin_px: int = 2  # a box this close to a tile's inner edge is truncated
    truncated_score_weight: float = 0.6

    # An image pyramid finds the faces that are too large for YuNet or that a tile truncates.
    max_yunet_face_px: int = 300
    pyramid_factor: int = 3
    min_pyramid_face_px: int = 12  # in the level's pixels; smaller faces are left to finer levels

    # ROIs are cells of one mosaic, resized to the face size at which YuNet is most accurate.
    roi_cell_px: int = 80
    roi_span_face_sizes: float = 2.6
    max_mosaic_columns: int = 8
    roi_fit_fraction: float = 0.4  # of a box, each way from its center, must be inside the cell

    # Rotated candidates are verified strictly, because many objects resemble a face at some angle.
    min_rotated_candidate_score: float = 0.5
    max_rotated_candidates: int = 12
    rotated_refinement_degrees: tuple[float, ...] = (-22.5, 0, 22.5)
    min_rotated_score: float = HIGH_CONFIDENCE_SCORE
    min_gain_over_upright: float = 0.12  # in score


DEFAULT_DETECTOR_CONFIG = DetectorConfig()


class FaceDetector:
    """YuNet for faces of all sizes, combined with MediaPipe for near faces. Thread-safe.

    Images are (height, width, 3) BGR. A `threshold` of None means `config.min_score`.
    """

    def __init__(
        self,
        model_directory: Path | None,
        device: Device,
        config: DetectorConfig = DEFAULT_DETECTOR_CONFIG,
    ) -> None:
        self._yunet = load_yunet(model_directory, device)
        self._config = config

    def detect_frame(
        self, image: Array, threshold: float | None = None, roll_degrees: float = 0
    ) -> Array:
        """Return all faces in `image` above `threshold` whose roll is near `roll_degrees`."""
        return _detect_at_roll(image, roll_degrees, partial(self._detect_upright, threshold))

    def detect_augmented(
        self, image: Array, scale: float, mirror: bool, threshold: float | None = None
    ) -> Array:
        """Return the upright faces in a copy of `image` resized by `scale`, flipped if `mirror`.

        Each augmentation misses a different set of low-confidence faces.
        """
        return _detect_in_copy(image, scale, mirror, partial(self._detect_upright, threshold))

    def detect_band(self, image: Array, rows: range, scale: float, mirror: bool) -> Array:
        """Return the same as `detect_augmented`, but only small faces entirely within `rows`."""
        detect = partial(self._detect_tiles, threshold=self._config.min_score)
        detections = _detect_in_copy(image[rows.start : rows.stop], scale, mirror, detect)
        detections = transform_detections(detections, 1, (0, rows.start))
        size = get_image_size(image)
        return detections[~_is_truncated(detections, rows, range(size[0]), size, margin_px=0)]

    def detect_rois(
        self,
        image: BrightenedImage,
        boxes: Array,
        threshold: float | None = None,
        roll_angles: Array | None = None,
    ) -> Array:
        """Return the faces at or near `boxes` (N, 4+), from one inference on a mosaic of crops.

        `roll_angles` (N,) gives the expected roll of each face in degrees. It defaults to the roll
        column if `boxes` are detections, and to 0 otherwise.
        """
        if not len(boxes):
            return NO_DETECTIONS
        if roll_angles is None:
            roll_angles = boxes[:, ROLL] if boxes.shape[1] > ROLL else np.zeros(len(boxes))
        config, cell_px = self._config, self._config.roi_cell_px
        spans = np.ceil(config.roi_span_face_sizes * compute_box_sizes(boxes))[:, None]
        origins = np.round(compute_centers(boxes) - spans / 2)
        mosaic = _build_mosaic(image.original, origins, spans, roll_angles, config)
        detections = self._yunet.detect(image.apply_gamma(mosaic), self._get_threshold(threshold))
        if not len(detections):
            return detections

        column_count = mosaic.shape[1] // cell_px
        cells, centers_in_cell = np.divmod(compute_centers(detections), cell_px)
        cell_columns, cell_rows = cells.T
        roi_indexes = (cell_columns + column_count * cell_rows).astype(int)
        # A face that crosses a cell's edge has a wrong box, and its own cell shows all of it.
        half_dimensions = config.roi_fit_fraction * compute_box_dimensions(detections)
        outer_offsets = np.abs(centers_in_cell - cell_px / 2) + half_dimensions
        valid = (outer_offsets.max(axis=1) < cell_px / 2) & (cells.min(axis=1) >= 0)
        valid &= (cell_columns < column_count) & (roi_indexes < len(boxes))

        sources = roi_indexes[valid]
        spans, origins, roll_angles = spans[sources], origins[sources], roll_angles[sources]
        offsets = origins - cells[valid] * spans
        detections = transform_detections(detections[valid], spans / cell_px, offsets)
        if roll_angles.any():
            pivots = origins + spans / 2
            detections = rotate_detections(detections, roll_angles, pivots, pivots)
        return suppress_duplicates(detections)

    def detect_rotated(
        self, image: BrightenedImage, roll_angles: Sequence[float], max_pixels: float
    ) -> Array:
        """Return the high-confidence faces whose roll is near one of `roll_angles`, in degrees.

        Candidates come from a copy of `image` of at most `max_pixels`, and are verified as ROIs.
        """
        config = self._config
        size = fit_size(image.size, max_pixels)
        downscaled = image.apply_gamma(downscale(image.original, size))
        detect = partial(self._yunet.detect, threshold=config.min_rotated_candidate_score)
        per_angle = [_detect_at_roll(downscaled, degrees, detect) for degrees in roll_angles]
        candidates = suppress_duplicates(np.concatenate(per_angle))[: config.max_rotated_candidates]
        if not len(candidates):
            return NO_DETECTIONS
        candidates = transform_detections(candidates, image.size[0] / size[0], (0, 0))
        rois = np.repeat(candidates, len(config.rotated_refinement_degrees), axis=0)
        roi_angles = rois[:, ROLL] + np.tile(config.rotated_refinement_degrees, len(candidates))
        rotated = self.detect_rois(image, rois, config.min_rotated_score, roi_angles)
        upright = self.detect_rois(image, rotated, roll_angles=np.zeros(len(rotated)))
        upright_scores = find_overlapping_scores(rotated, upright)
        return rotated[rotated[:, SCORE] > upright_scores + config.min_gain_over_upright]

    def _get_threshold(self, threshold: float | None) -> float:
        return self._config.min_score if threshold is None else threshold

    def _detect_upright(self, threshold: float | None, image: Array) -> Array:
        config, threshold = self._config, self._get_threshold(threshold)
        height, width = image.shape[:2]
        per_level = [self._detect_tiles(image, threshold)]
        level, scale, min_side_px = image, 1, config.tile_overlap_px
        while min(level.shape[:2]) > min_side_px:
            scale, min_side_px = scale * config.pyramid_factor, config.max_yunet_face_px
            level = downscale(level, (width // scale, height // scale))
            detections = transform_detections(self._yunet.detect(level, threshold), scale, (0, 0))
            is_large = compute_box_sizes(detections) > config.min_pyramid_face_px * scale
            per_level.append(detections[is_large])
        yunet_detections = suppress_duplicates(np.concatenate(per_level))
        return _merge_detectors(yunet_detections, get_mediapipe_detector().detect(image), config)

    def _detect_tiles(self, image: Array, threshold: float) -> Array:
        config, size = self._config, get_image_size(image)
        row_ranges = _split_axis(size[1], config.max_tile_height_px, config.tile_overlap_px)
        column_ranges = _split_axis(size[0], config.max_tile_width_px, config.tile_overlap_px)
        tiles = list(product(row_ranges, column_ranges))
        crops = [image[ys.start : ys.stop, xs.start : xs.stop] for ys, xs in tiles]
        per_tile = []
        for local, (ys, xs) in zip(self._yunet.detect_batch(crops, threshold), tiles, strict=True):
            detections = transform_detections(local, 1, (xs.start, ys.start))
            # A truncated face has a wrong box, which must lose to a complete one in NMS.
            truncated = _is_truncated(detections, ys, xs, size, config.truncation_margin_px)
            detections[truncated, SCORE] *= config.truncated_score_weight
            per_tile.append(detections)
        detections = np.concatenate(per_tile)
        return detections[detections[:, SCORE] >= threshold]


_load = cache_with_lock(FaceDetector)


def load_face_detector(
    model_directory: Path | None,
    device: Device = "auto",
    config: DetectorConfig = DEFAULT_DETECTOR_CONFIG,
) -> FaceDetector:
    """Return the detector for `model_directory` and `device`, shared by all files and threads."""
    return _load(model_directory, device, config)


def _detect_at_roll(image: Array, roll_degrees: float, detect: Callable[[Array], Array]) -> Array:
    if not roll_degrees:
        return detect(image)
    size = get_image_size(image)
    max_tile_px = max(MAX_ROTATED_ASPECT_RATIO * min(size), MIN_ROTATED_TILE_PX)
    if roll_degrees % 90 == 0 or max(size) <= max_tile_px:
        return _detect_in_rotated_copy(image, roll_degrees, detect)
    # A strip's rotated copy would have the square of its length as its area.
    per_tile = []
    for columns, rows in product(*(_split_axis(side, max_tile_px, min(size)) for side in size)):
        tile = image[rows.start : rows.stop, columns.start : columns.stop]
        detections = _detect_in_rotated_copy(tile, roll_degrees, detect)
        per_tile.append(transform_detections(detections, 1, (columns.start, rows.start)))
    return suppress_duplicates(np.concatenate(per_tile))


def _detect_in_rotated_copy(
    image: Array, roll_degrees: float, detect: Callable[[Array], Array]
) -> Array:
    rotated = rotate_image(image, roll_degrees)
    rotated_center = np.divide(get_image_size(rotated), 2)
    image_center = np.divide(get_image_size(image), 2)
    return rotate_detections(detect(rotated), roll_degrees, rotated_center, image_center)


def _detect_in_copy(
    image: Array, scale: float, mirror: bool, detect: Callable[[Array], Array]
) -> Array:
    resized = downscale(image, scale_size(get_image_size(image), scale))
    if mirror:
        detections = mirror_detections(detect(cv2.flip(resized, 1)), resized.shape[1])
    else:
        detections = detect(resized)
    return transform_detections(detections, 1 / scale, (0, 0))


def _build_mosaic(
    image: Array, origins: Array, spans: Array, roll_angles: Array, config: DetectorConfig
) -> Array:
    """Return the square crops at `origins` (N, 2) of side `spans` (N, 1), upright, row by row."""
    cell_px = config.roi_cell_px
    row_count = ceil(len(origins) / config.max_mosaic_columns)
    column_count = ceil(len(origins) / row_count)
    mosaic = np.zeros((row_count, cell_px, column_count, cell_px, 3), np.uint8)
    squares = np.concatenate([origins, spans], axis=1).astype(int).tolist()
    for index, (square, degrees) in enumerate(zip(squares, roll_angles.tolist(), strict=True)):
        row, column = divmod(index, column_count)
        left, top, span_px = square
        crop = crop_square_at(image, left, top, span_px, cell_px)
        if degrees:
            crop = rotate_image(crop, degrees, (cell_px, cell_px))
        mosaic[row, :, column] = crop
    return mosaic.reshape(row_count * cell_px, column_count * cell_px, 3)


def _is_truncated(
    detections: Array, ys: range, xs: range, image_size: Size, margin_px: int
) -> Array:
    """Return which boxes come within `margin_px` of a tile edge that is not an image edge."""
    edges = np.array([xs.start, ys.start, xs.stop, ys.stop])
    is_inner_edge = (edges > 0) & (edges < np.tile(image_size, 2))
    distances = (detections[:, BOX] - edges) * (1, 1, -1, -1)
    return (distances < margin_px)[:, is_inner_edge].any(axis=1)


def _merge_detectors(yunet: Array, mediapipe: Array, config: DetectorConfig) -> Array:
    """Raise YuNet's scores where MediaPipe agrees, and append what only MediaPipe detects."""
    overlaps = compute_iou(yunet[:, None], mediapipe) > SAME_FACE_IOU
    confirming_scores = (overlaps * mediapipe[:, SCORE]).max(axis=1, initial=0)
    confirmed, unconfirmed = yunet.copy(), mediapipe[~overlaps.any(axis=0)]
    confirmed[:, SCORE] = np.maximum(yunet[:, SCORE], confirming_scores)
    unconfirmed[:, SCORE] *= config.mediapipe_only_score_weight
    return np.concatenate([confirmed, unconfirmed])


def _split_axis(length_px: int, max_tile_px: int, overlap_px: int) -> list[range]:
    """Return the minimum number of equal, overlapping ranges that YuNet takes without padding."""
    count = max(ceil((length_px - overlap_px) / (max_tile_px - overlap_px)), 1)
    min_tile_px = (length_px + (count - 1) * overlap_px) / count
    tile_px = min(INPUT_MULTIPLE_PX * ceil(min_tile_px / INPUT_MULTIPLE_PX), length_px)
    starts = np.linspace(0, length_px - tile_px, count).astype(int).tolist()
    return [range(start, start + tile_px) for start in starts]
