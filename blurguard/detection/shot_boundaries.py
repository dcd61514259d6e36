"""Shot boundary detection that distinguishes cuts from fast motion."""

from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from blurguard.detection.preprocessing import CONTRAST_FLOOR_LEVELS
from blurguard.utils.geometry import Array, Size


@dataclass(frozen=True)
class ShotBoundaryConfig:
    """Tunables of `ShotBoundaryDetector`.

    A difference is the mean absolute difference of two thumbnails, each standardized to zero mean
    and unit contrast. Unrelated images differ by about 1.1.
    """

    thumbnail_size: Size = (64, 36)
    # The threshold is `spike_ratio` times the largest recent difference, within these bounds.
    min_threshold: float = 0.3
    max_threshold: float = 0.85
    spike_ratio: float = 2.5
    history_frames: int = 5
    initial_threshold_divisor: float = 1.5  # of `max_threshold`, until a difference is measured
    # The threshold after a cut, relative to that cut's difference. One shot with much motion often
    # follows another, but two consecutive cuts are more likely a burst of motion.
    after_cut_ratio: float = 0.5
    after_two_cuts_ratio: float = 1.5
    max_pan_residual_fraction: float = 0.6  # of the difference, after compensating a translation
    fastest_pan_frames: int = 3  # to cross the image


DEFAULT_SHOT_BOUNDARY_CONFIG = ShotBoundaryConfig()


class ShotBoundaryDetector:
    """Detects a cut as a change of structure, not brightness, far above the shot's recent rate."""

    def __init__(self, config: ShotBoundaryConfig = DEFAULT_SHOT_BOUNDARY_CONFIG) -> None:
        self._config = config
        self._previous: Array | None = None
        self._recent_differences: deque[float] = deque(maxlen=config.history_frames)
        self._previous_was_cut = False

    def detect_boundary(self, thumbnail: Array) -> bool:
        """Return whether the next frame, given as a grayscale `thumbnail`, starts a shot."""
        mean, deviation = (float(value[0, 0]) for value in cv2.meanStdDev(thumbnail))
        current = (thumbnail.astype(np.float32) - mean) / (deviation + CONTRAST_FLOOR_LEVELS)
        previous, self._previous = self._previous, current
        if previous is None:
            return True
        config = self._config
        difference = cv2.norm(current, previous, cv2.NORM_L1) / current.size
        is_cut = difference > self._compute_threshold() and (
            _measure_pan_residual(previous, current, config.fastest_pan_frames)
            > config.max_pan_residual_fraction * difference
        )
        if is_cut:
            was_cut = self._previous_was_cut
            ratio = config.after_two_cuts_ratio if was_cut else config.after_cut_ratio
            difference = ratio * difference / config.spike_ratio
        self._recent_differences.append(difference)
        self._previous_was_cut = is_cut
        return is_cut

    def _compute_threshold(self) -> float:
        config = self._config
        initial = config.max_threshold / config.spike_ratio / config.initial_threshold_divisor
        baseline = max(self._recent_differences, default=initial)
        return min(max(config.min_threshold, config.spike_ratio * baseline), config.max_threshold)


def _measure_pan_residual(previous: Array, current: Array, fastest_pan_frames: int) -> float:
    """Return the difference that remains after alignment, or infinity if no pan is that fast."""
    (dx, dy), _ = cv2.phaseCorrelate(previous, current)
    height, width = current.shape
    if not (abs(dx) < width / fastest_pan_frames and abs(dy) < height / fastest_pan_frames):
        return np.inf
    translation = np.array([[1, 0, dx], [0, 1, dy]])
    aligned = cv2.warpAffine(previous, translation, (width, height), borderValue=np.nan)
    return float(np.nanmean(np.abs(aligned - current)))
