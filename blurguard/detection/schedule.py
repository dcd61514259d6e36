"""The schedule of full-frame detections: the region, resolution and roll angles of each pass."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import cycle
from math import inf
from typing import NamedTuple

import cv2
import numpy as np

from blurguard.detection.detections import (
    CONFIDENT_SCORE,
    HIGH_CONFIDENCE_SCORE,
    NO_DETECTIONS,
    ROLL,
    SCORE,
    suppress_duplicates,
    transform_detections,
)
from blurguard.detection.detector import DIAGONAL_ANGLES_DEGREES, RIGHT_ANGLES_DEGREES, FaceDetector
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.utils.geometry import (
    Array,
    compute_areas,
    compute_box_sizes,
    compute_intersection_area,
    compute_union_box,
)


@dataclass(frozen=True)
class ScheduleConfig:
    """Tunables of `DetectionScheduler` and `ChangeDetector`."""

    # A fine pass runs at full resolution. Even when it is one pass late, its interval is shorter
    # than the history through which the tracker tracks a new face backward.
    fine_interval_seconds: float = 0.85
    coarse_scale: float = 0.5  # of the passes between fine ones
    min_coarse_pixels: int = 300_000  # a smaller region is not downscaled

    # Only the region that has changed is detected again.
    change_cell_px: int = 8  # the smallest relevant face spans a few cells
    min_change_levels: int = 9  # gray levels
    change_margin_px: int = 48  # so that the region contains a face of which only a part moved
    max_region_fraction: float = 0.75  # of the frame; a larger region is not worth cropping
    full_refresh_seconds: float = 2.0  # between fine passes over the entire frame
    redetection_fraction: float = 0.8  # a box with this much inside the region is not reused

    # A coarse pass adds a horizontal band at full resolution, where recent passes had small faces.
    history_passes: int = 4
    min_small_face_px: int = 16
    max_small_face_px: int = 40
    min_band_score: float = 0.45
    band_margin_px: int = 32
    max_band_fraction: float = 0.7  # of the rows; beyond it, the entire region is used

    # Small faces in a crowd score highest when upscaled, so some passes are, where that is cheap.
    confident_score: float = CONFIDENT_SCORE
    min_crowd_faces: int = 2  # confident and small
    upscale_factor: float = 1.4
    max_upscaled_video_pixels: int = 1280 * 720
    max_upscaled_photo_pixels: int = 2_100_000

    # Each pass also tries one roll angle, and the first pass of a shot tries all of them.
    roll_cycle_degrees: tuple[int, ...] = (90, -45, 180, 45, -90, 135, -135)
    min_all_angles_interval_seconds: float = 2.0
    max_rotated_pixels: int = 100_000
    max_first_rotated_pixels: int = 520_000
    min_frame_rotation_score: float = HIGH_CONFIDENCE_SCORE
    min_frame_rotation_faces: int = 2  # at one angle, to conclude that the frame is stored rotated


DEFAULT_SCHEDULE_CONFIG = ScheduleConfig()


class FrameDetections(NamedTuple):
    """The result of one full-frame pass."""

    detections: Array
    rotation_degrees: int  # the roll of most faces; nonzero if the frame is stored rotated


class _RotatedPass(NamedTuple):
    roll_angles: Sequence[int]
    max_pixels: int


class _PassRequest(NamedTuple):
    region: Array
    mirror: bool
    passes_since_fine: int  # 0 for a fine pass
    previous_pass: Future[FrameDetections] | None
    shot_passes: Sequence[Future[FrameDetections]]  # earlier passes in this shot, oldest first
    rotated_passes: Sequence[_RotatedPass]


class ChangeDetector:
    """Finds the region of a frame that has changed since detection last ran on it."""

    def __init__(self, config: ScheduleConfig = DEFAULT_SCHEDULE_CONFIG) -> None:
        self._config = config
        self._reference_cells: Array | None = None
        self._last_full_seconds = -inf
        self._pending_regions: list[Array] = []  # changed, and not yet covered by a fine pass

    def select_region(
        self, image: BrightenedImage, seconds: float, starts_shot: bool, is_fine: bool
    ) -> Array | None:
        """Return the box in which to run detection on `image`, or None if nothing has changed.

        If `is_fine`, the box also covers all changes since the last fine pass.
        """
        max_age_seconds = self._config.full_refresh_seconds
        is_overdue = is_fine and seconds - self._last_full_seconds >= max_age_seconds
        changed_region = self._find_changed_region(image, starts_shot or is_overdue)
        if changed_region is not None:
            self._pending_regions.append(changed_region)
        if not (is_fine and self._pending_regions):
            return changed_region
        region = np.array(compute_union_box(self._pending_regions))
        self._pending_regions = []
        if (region == (0, 0, *image.size)).all():
            self._last_full_seconds = seconds
        return region

    def _find_changed_region(self, image: BrightenedImage, force_full: bool) -> Array | None:
        config, cell_px = self._config, self._config.change_cell_px
        width, height = image.size
        cells = image.to_gray((-(-width // cell_px), -(-height // cell_px)))
        if self._reference_cells is not None and not force_full:
            changed = cv2.absdiff(cells, self._reference_cells) > config.min_change_levels
            x, y, column_count, row_count = cv2.boundingRect(changed.view(np.uint8))
            if not column_count:
                return None
            region = cell_px * np.array([x, y, x + column_count, y + row_count])
            margins = config.change_margin_px * np.array([-1, -1, 1, 1])
            region = np.clip(region + margins, 0, (width, height) * 2)
            if compute_areas(region) < config.max_region_fraction * width * height:
                window = np.s_[y : y + row_count, x : x + column_count]
                self._reference_cells[window] = cells[window]
                return region
        self._reference_cells = cells
        return np.array([0, 0, width, height])


class DetectionScheduler:
    """Plans the full-frame passes of one video, and runs them on an executor.

    Fine passes alternate with cheaper coarse ones. Every second pass is mirrored, which gives a
    static low-confidence face two independent tries.
    """

    def __init__(
        self,
        detector: FaceDetector,
        executor: Executor,
        is_photo: bool = False,
        config: ScheduleConfig = DEFAULT_SCHEDULE_CONFIG,
    ) -> None:
        self._detector = detector
        self._executor = executor
        self._is_photo = is_photo
        self._config = config
        self._change_detector = ChangeDetector(config)
        self._roll_cycle = cycle(config.roll_cycle_degrees)
        self._last_fine_seconds = -inf
        self._last_all_angles_seconds = -inf
        self._recent_passes: deque[Future[FrameDetections]] = deque(maxlen=config.history_passes)
        self._pass_count = 0
        self._passes_since_fine = 0

    def submit_frame(
        self, image: BrightenedImage, seconds: float, starts_shot: bool, force_fine: bool
    ) -> Future[FrameDetections]:
        """Return the future detections of `image`, the frame at `seconds`.

        Frames must be submitted in order. If nothing has changed, the previous future is returned.
        """
        is_due = seconds - self._last_fine_seconds >= self._config.fine_interval_seconds
        is_fine = starts_shot or force_fine or is_due
        if is_fine:
            self._last_fine_seconds, self._passes_since_fine = seconds, 0
        else:
            self._passes_since_fine += 1
        region = self._change_detector.select_region(image, seconds, starts_shot, is_fine)
        if region is None:
            return self._recent_passes[-1]
        previous_pass = self._recent_passes[-1] if self._recent_passes else None
        if starts_shot:
            self._recent_passes.clear()
        request = _PassRequest(
            region,
            mirror=self._pass_count % 2 == 1,
            passes_since_fine=self._passes_since_fine,
            previous_pass=previous_pass,
            shot_passes=list(self._recent_passes),
            rotated_passes=self._select_rotated_passes(seconds, starts_shot),
        )
        self._recent_passes.append(self._executor.submit(self._run_pass, image, request))
        self._pass_count += 1
        return self._recent_passes[-1]

    def _select_rotated_passes(self, seconds: float, starts_shot: bool) -> list[_RotatedPass]:
        config, roll_degrees = self._config, next(self._roll_cycle)
        elapsed_seconds = seconds - self._last_all_angles_seconds
        if not starts_shot or elapsed_seconds < config.min_all_angles_interval_seconds:
            return [_RotatedPass((roll_degrees,), config.max_rotated_pixels)]
        self._last_all_angles_seconds = seconds
        pixels = config.max_rotated_pixels if self._pass_count else config.max_first_rotated_pixels
        return [
            _RotatedPass(RIGHT_ANGLES_DEGREES, pixels),
            _RotatedPass(DIAGONAL_ANGLES_DEGREES, config.max_rotated_pixels),
        ]

    def _run_pass(self, image: BrightenedImage, request: _PassRequest) -> FrameDetections:
        x1, y1, x2, y2 = request.region.tolist()
        crop = image.apply_gamma(image.original[y1:y2, x1:x2])
        rotated = [self._detector.detect_rotated(image, *item) for item in request.rotated_passes]
        upright = transform_detections(self._detect_upright(crop, y1, request), 1, (x1, y1))
        batches = [upright, *rotated]

        previous, previous_degrees = NO_DETECTIONS, 0
        if request.previous_pass:
            previous, previous_degrees = request.previous_pass.result()
        if compute_areas(request.region) < image.size[0] * image.size[1]:
            # Faces that extend outside the region have not moved.
            inside_areas = compute_intersection_area(previous, request.region)
            max_inside_areas = self._config.redetection_fraction * compute_areas(previous)
            batches.append(previous[inside_areas < max_inside_areas])

        detections = suppress_duplicates(np.concatenate(batches))
        if degrees := _estimate_frame_rotation(detections, previous_degrees, self._config):
            at_rotation = self._detector.detect_frame(crop, roll_degrees=degrees)
            batches.append(transform_detections(at_rotation, 1, (x1, y1)))
            detections = suppress_duplicates(np.concatenate(batches))
        return FrameDetections(detections, degrees)

    def _detect_upright(self, crop: Array, crop_top_px: int, request: _PassRequest) -> Array:
        config, mirror = self._config, request.mirror
        height, pixel_count = len(crop), crop.shape[0] * crop.shape[1]
        if self._is_photo:  # there is no later pass, so the augmented one runs now
            scale = config.upscale_factor if pixel_count <= config.max_upscaled_photo_pixels else 1
            unaugmented = self._detector.detect_frame(crop)
            return np.concatenate([unaugmented, self._detect_augmented(crop, scale, True)])
        if not request.passes_since_fine:
            return self._detect_augmented(crop, 1, mirror)

        # The latest pass is skipped where possible, because it may still be running.
        earlier_passes = request.shot_passes[:-1] or request.shot_passes
        history = [future.result().detections for future in earlier_passes]
        should_upscale = (
            request.passes_since_fine == 1
            and pixel_count <= config.max_upscaled_video_pixels
            and any(_is_crowd(detections, config) for detections in history)
        )
        scale = config.upscale_factor if should_upscale else 1
        band = _find_small_face_band(np.concatenate(history), config)
        rows = range(*np.clip(band - crop_top_px, 0, height).tolist())
        if len(rows) > config.max_band_fraction * height or pixel_count < config.min_coarse_pixels:
            return self._detect_augmented(crop, scale, mirror)
        coarse = self._detector.detect_augmented(crop, config.coarse_scale, mirror)
        if len(rows) < config.min_small_face_px:
            return coarse
        in_band = self._detector.detect_band(crop, rows, scale, mirror)
        return np.concatenate([coarse, _drop_upscaling_noise(in_band, scale, config)])

    def _detect_augmented(self, crop: Array, scale: float, mirror: bool) -> Array:
        detections = self._detector.detect_augmented(crop, scale, mirror)
        return _drop_upscaling_noise(detections, scale, self._config)


def _drop_upscaling_noise(detections: Array, scale: float, config: ScheduleConfig) -> Array:
    """Drop the tiny low-confidence detections that upscaling adds; they are not worth tracking."""
    is_large = compute_box_sizes(detections) > config.min_small_face_px
    return detections[(scale == 1) | is_large | (detections[:, SCORE] >= config.confident_score)]


def _is_crowd(detections: Array, config: ScheduleConfig) -> bool:
    sizes = compute_box_sizes(detections[detections[:, SCORE] >= config.confident_score])
    is_small = (sizes > config.min_small_face_px) & (sizes < config.max_small_face_px)
    return np.count_nonzero(is_small) >= config.min_crowd_faces


def _find_small_face_band(detections: Array, config: ScheduleConfig) -> Array:
    """Return the [start, stop) rows of the small faces. Distant heads are at about one height."""
    is_small = compute_box_sizes(detections) < config.max_small_face_px
    small = detections[(detections[:, SCORE] >= config.min_band_score) & is_small]
    if not len(small):
        return np.zeros(2, int)
    margin_px = config.band_margin_px
    return np.array([small[:, 1].min() - margin_px, small[:, 3].max() + margin_px], int)


def _estimate_frame_rotation(
    detections: Array, previous_degrees: int, config: ScheduleConfig
) -> int:
    """Return the multiple of 90 degrees that is nearest to the roll of most high-confidence faces.

    Too few faces, or a tie with `previous_degrees`, leave it at `previous_degrees`.
    """
    roll_angles = detections[detections[:, SCORE] >= config.min_frame_rotation_score, ROLL]
    votes = np.bincount(np.round(roll_angles / 90).astype(int) % 4, minlength=4)
    is_tie = votes.max() == votes[previous_degrees // 90]
    if votes.max() < config.min_frame_rotation_faces or is_tie:
        return previous_degrees
    return 90 * int(votes.argmax())
