"""The classifier's features that depend on one person's tracks alone.

Gains and offsets bring a feature to about unit scale, and floors keep its logarithm finite. The
trained weights depend on every constant and feature name here, so they are part of the model
format and not tunables.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blurguard.features.descriptor import MOUTH_MOTION, SHARPNESS, YAW
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.tracking.tracks import FaceTrack
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers, interpolate

FeatureColumns = dict[str, Array]  # columns of equal length, by feature name

# The thesis's window of 100 frames in each direction.
PATH_OFFSETS_SECONDS = np.array([-3.2, -1.6, -0.6, 0, 0.6, 1.6, 3.2])
PATH_CENTER_INDEX = len(PATH_OFFSETS_SECONDS) // 2
PATH_FEATURES = tuple(
    f"{component} at {offset:+} s"
    for offset in PATH_OFFSETS_SECONDS
    for component in ("x", "y", "size", "lost")
)
MEAN_RADIUS_SECONDS = 4.0  # of the moving averages
POSITION_GAIN = 4
LOG_SIZE_OFFSET = -2.7
MIN_DETECTED_FRACTION = 0.01

HALF_SAMPLE_SECONDS = 0.05  # for which a detection stays valid
MAX_DURATION_SECONDS = 12  # a longer time on screen, or a longer shot, adds no information
DURATION_FLOOR_SECONDS = 0.3

SHORT_SPEED_RADIUS_SECONDS = 0.2
LONG_SPEED_RADIUS_SECONDS = 1.6
MIN_SPEED_WINDOW_SECONDS = 0.2
SPEED_FLOOR_SIDES_PER_SECOND = 0.03  # the camera cannot be said to follow anything slower
SPEED_GAIN = 20
GROWTH_GAIN = 4
CAMERA_FOLLOWING_GAIN = 2

SHARPNESS_FLOOR = 0.05
LOG_SHARPNESS_OFFSET = -1
YAW_GAIN = 8
MOUTH_MOTION_GAIN = 3
MOUTH_MOTION_PRIOR_COUNT = 4  # motionless pseudo-observations, so that a few samples prove little
RESIDUAL_FLOW_FLOOR_FACE_SIZES_PER_SECOND = 0.2
DEFAULT_RESIDUAL_FLOW_FACE_SIZES_PER_SECOND = 0.8


class ScanAxes:
    """The time axis of a scan in seconds, and its frame size in frame sides.

    A frame side is the square root of the frame's area.
    """

    def __init__(self, scan: Scan) -> None:
        self.seconds = (scan.pts - scan.pts[0]) * scan.seconds_per_pts
        self.frame_side_px = float(np.sqrt(scan.size[0] * scan.size[1]))
        self.frame_size_sides = np.divide(scan.size, self.frame_side_px)
        self.shot_first_indexes = np.searchsorted(scan.pts, [scan.pts[0], *scan.cuts])
        self.shot_last_indexes = np.append(self.shot_first_indexes[1:], len(scan.pts)) - 1


class FrameIndexes(NamedTuple):
    """The sampled frames in which a person appears, once each."""

    in_scan: Array  # indexes into `Scan.pts`
    in_tracks: Array  # indexes into the result of `_concatenate_detected_ranges`


def find_frame_indexes(tracks: LinkedTracks, scan: Scan) -> FrameIndexes:
    """Return the sampled frames of `scan` between each track's first and last detection."""
    all_pts = _concatenate_detected_ranges(tracks, lambda track: track.pts)
    pts, first_occurrences = np.unique(all_pts, return_index=True)
    return FrameIndexes(np.searchsorted(scan.pts, pts), first_occurrences)


def _concatenate_detected_ranges(
    tracks: LinkedTracks, get_series: Callable[[FaceTrack], Array]
) -> Array:
    """Concatenate `get_series(track)` from each track's first detection to its last."""
    slices = []
    for track in tracks:
        first, last = track.detected_index_range
        slices.append(get_series(track)[first : last + 1])
    return np.concatenate(slices)


class _Speeds(NamedTuple):
    on_screen: Array  # pixels per second, as are the next two
    against_background: Array
    camera: Array
    growth: Array  # log size per second


class PersonTrajectory:
    """One person's time series, at the sampled frames that their tracks cover."""

    def __init__(self, tracks: LinkedTracks, scan: Scan, axes: ScanAxes) -> None:
        self._frame_indexes, rows = find_frame_indexes(tracks, scan)
        self._seconds = axes.seconds[self._frame_indexes]
        boxes = _concatenate_detected_ranges(tracks, lambda track: track.boxes)[rows]
        self._scores = _concatenate_detected_ranges(tracks, lambda track: track.scores)[rows]
        self._flow = _concatenate_detected_ranges(tracks, lambda track: track.residual_flow)[rows]
        self._attributes = np.concatenate([track.attributes for track in tracks]).astype(float)
        self._face_probability = max(track.face_probability for track in tracks)
        shot_index = scan.get_shot_index(tracks[0])
        self._shot_bounds_seconds = axes.seconds[
            [axes.shot_first_indexes[shot_index], axes.shot_last_indexes[shot_index]]
        ]
        centers = compute_centers(boxes)
        self._sizes_px, self._frame_side_px = compute_box_sizes(boxes), axes.frame_side_px
        # Fractions of the frame, from its center.
        self._x, self._y = (centers / np.array(scan.size) - 0.5).T
        self._log_size = np.log(self._sizes_px / self._frame_side_px)
        # The cumulative displacement of the background at the position of the face.
        camera_motion = scan.camera_motion[self._frame_indexes]
        linear_part, translation = camera_motion[:, :, :2], camera_motion[:, :, 2]
        background_shift = np.cumsum(
            np.einsum("nij,nj->ni", linear_part, centers) + translation - centers, axis=0
        )
        self._motion_state = np.column_stack([centers, background_shift, np.log(self._sizes_px)])

    def compute_features(self, is_selected: Array) -> tuple[Array, FeatureColumns]:
        """Return the indexes of the selected frames that show the person, and the features there.

        `is_selected` has one boolean for each sampled frame of the scan.
        """
        rows = np.flatnonzero(is_selected[self._frame_indexes])
        seconds = self._seconds[rows]
        mean_abs_x, mean_log_size, detected_fraction, mean_score = self._compute_moving_means(
            seconds, np.abs(self._x), self._log_size, self._scores > 0, self._scores
        )
        (mean_flow,) = self._compute_moving_means(
            seconds, self._flow, default=DEFAULT_RESIDUAL_FLOW_FACE_SIZES_PER_SECOND
        )
        constant_features = {
            **self._compute_duration_features(),
            **self._compute_attribute_features(),
            "faceness": self._face_probability,
        }
        return self._frame_indexes[rows], {
            **self._compute_path_features(seconds),
            **self._compute_speed_features(seconds),
            **{name: np.full(len(seconds), value) for name, value in constant_features.items()},
            "off centre": np.abs(self._x[rows]) * POSITION_GAIN,
            "below centre": self._y[rows] * POSITION_GAIN,
            "usual off centre": mean_abs_x * POSITION_GAIN,
            "usual size": mean_log_size - LOG_SIZE_OFFSET,
            "share seen": detected_fraction,
            "score when seen": mean_score / np.maximum(detected_fraction, MIN_DETECTED_FRACTION),
            "unrest": np.log(mean_flow + RESIDUAL_FLOW_FLOOR_FACE_SIZES_PER_SECOND),
            # Inputs of the relative features, not of the network.
            "x": self._x[rows],
            "y": self._y[rows],
            "log size": self._log_size[rows],
        }

    def _compute_moving_means(self, seconds: Array, *series: Array, default: float = 0) -> Array:
        """Return a row per series: its mean around each of `seconds`, over its finite values."""
        values = np.column_stack(series)
        is_finite = np.isfinite(values)
        start = np.searchsorted(self._seconds, seconds - MEAN_RADIUS_SECONDS)
        stop = np.searchsorted(self._seconds, seconds + MEAN_RADIUS_SECONDS, side="right")
        terms = np.hstack([np.where(is_finite, values, 0), is_finite])
        totals = np.cumsum(np.vstack([np.zeros_like(terms[:1]), terms]), axis=0, dtype=float)
        sums, counts = np.hsplit(totals[stop] - totals[start], 2)
        return np.where(counts > 0, sums / np.maximum(counts, 1), default).T

    def _compute_path_features(self, seconds: Array) -> FeatureColumns:
        """Return the thesis's motion feature. Past its ends the path is held, and flagged lost."""
        window_seconds = seconds + PATH_OFFSETS_SECONDS[:, None]
        state = np.column_stack([self._x, self._y, self._log_size])
        x, y, log_size = interpolate(self._seconds, state, window_seconds).transpose(2, 0, 1)
        x = np.where(x[PATH_CENTER_INDEX] < 0, -x, x)  # invariant to a horizontal flip
        x, y = _to_window_offsets(x) * POSITION_GAIN, _to_window_offsets(y) * POSITION_GAIN
        size = _to_window_offsets(log_size)
        size[PATH_CENTER_INDEX] -= LOG_SIZE_OFFSET
        # A track that ends with its shot is not lost.
        clipped_seconds = np.clip(window_seconds, *self._shot_bounds_seconds)
        is_lost = (clipped_seconds < self._seconds[0] - HALF_SAMPLE_SECONDS) | (
            clipped_seconds > self._seconds[-1] + HALF_SAMPLE_SECONDS
        )
        columns = (
            component[offset_index]
            for offset_index in range(len(PATH_OFFSETS_SECONDS))
            for component in (x, y, size, is_lost)
        )
        return dict(zip(PATH_FEATURES, columns, strict=True))

    def _compute_duration_features(self) -> dict[str, float]:
        visible_seconds = min(np.ptp(self._seconds), MAX_DURATION_SECONDS)
        shot_seconds = min(np.ptp(self._shot_bounds_seconds), MAX_DURATION_SECONDS)
        return {
            "stay": np.log(visible_seconds + DURATION_FLOOR_SECONDS),
            "share of shot": (visible_seconds + HALF_SAMPLE_SECONDS)
            / (shot_seconds + HALF_SAMPLE_SECONDS),
            "shot length": np.log(shot_seconds + DURATION_FLOOR_SECONDS),
            "is still": float(shot_seconds == 0),
        }

    def _measure_speeds(self, seconds: Array, radius_seconds: float) -> _Speeds:
        start, stop = (
            np.clip(seconds + offset, *self._seconds[[0, -1]])
            for offset in (-radius_seconds, radius_seconds)
        )
        before = interpolate(self._seconds, self._motion_state, start)
        after = interpolate(self._seconds, self._motion_state, stop)
        rates = (after - before) / np.maximum(stop - start, MIN_SPEED_WINDOW_SECONDS)[:, None]
        face_x, face_y, background_x, background_y, growth = rates.T
        velocities = [
            (face_x, face_y),
            (face_x - background_x, face_y - background_y),
            (background_x, background_y),
        ]
        on_screen, against_background, camera = np.linalg.norm(velocities, axis=1)
        return _Speeds(on_screen, against_background, camera, np.abs(growth))

    def _compute_speed_features(self, seconds: Array) -> FeatureColumns:
        short_term = self._measure_speeds(self._seconds, SHORT_SPEED_RADIUS_SECONDS)
        long_term = self._measure_speeds(seconds, LONG_SPEED_RADIUS_SECONDS)
        person_jitter, camera_jitter = self._compute_moving_means(
            seconds, short_term.against_background, short_term.camera
        )
        size_px, side_px = np.interp(seconds, self._seconds, self._sizes_px), self._frame_side_px
        # The camera follows someone who moves less on screen than against the background.
        speed_difference = long_term.against_background - long_term.on_screen
        speed_sum = (
            long_term.against_background
            + long_term.on_screen
            + SPEED_FLOOR_SIDES_PER_SECOND * side_px
        )
        return {
            "restlessness": np.log1p(person_jitter / size_px),
            "speed in scene": np.log1p(long_term.against_background / size_px),
            "speed on screen": np.log1p(SPEED_GAIN * long_term.on_screen / side_px),
            "growth": GROWTH_GAIN * long_term.growth,
            "followed": CAMERA_FOLLOWING_GAIN * (speed_difference / speed_sum),
            "camera speed": np.log1p(SPEED_GAIN * long_term.camera / side_px),
            "camera shake": np.log1p(SPEED_GAIN * camera_jitter / side_px),
        }

    def _compute_attribute_features(self) -> dict[str, float]:
        sharpness, yaw, mouth_motion = (
            self._attributes[:, column] for column in (SHARPNESS, YAW, MOUTH_MOTION)
        )
        mouth_motion = mouth_motion[np.isfinite(mouth_motion)]
        mouth_sample_count = len(mouth_motion) + MOUTH_MOTION_PRIOR_COUNT
        return {
            "sharpness": np.log(sharpness.mean() + SHARPNESS_FLOOR) - LOG_SHARPNESS_OFFSET,
            "turn": YAW_GAIN * yaw.mean(),
            "mouth": MOUTH_MOTION_GAIN * mouth_motion.sum() / mouth_sample_count,
        }


def _to_window_offsets(values: Array) -> Array:
    """Return the rows of `values` relative to the center row, which itself stays absolute."""
    offsets = values - values[PATH_CENTER_INDEX]
    offsets[PATH_CENTER_INDEX] = values[PATH_CENTER_INDEX]
    return offsets
