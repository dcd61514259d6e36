"""The input of the DNN-CRF: the features of every face, twice per second.

Positions are fractions of the frame, sizes are fractions of its side, and times are seconds, so
no feature depends on resolution, aspect ratio or frame rate, or changes under a horizontal flip.
`track_features` computes the features of one person. This module adds those that compare a face
with the others on screen, and orders the columns. As there, the trained weights depend on every
constant and feature name.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from blurguard.classification.track_features import (
    PATH_FEATURES,
    POSITION_GAIN,
    FeatureColumns,
    PersonTrajectory,
    ScanAxes,
    find_frame_indexes,
)
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.utils.geometry import Array

SAMPLE_INTERVAL_SECONDS = 0.5

MIN_CONFIDENT_NEIGHBOR_WEIGHT = 0.4  # a neighbor's weight is its squared face probability
SELF_WEIGHT = 0.3  # of a face in the mean of its neighbors, which a lone face would otherwise lack
SIZE_GAIN = 1.5
HEIGHT_GAIN = 6
SHARPNESS_GAIN = 2
AREA_GAIN = 2

# A neighbor's log size minus that of the face itself.
LOG_SIZE_RATIO_RANGE = (-1.5, 2)  # beyond these the ratio makes no difference
SMALLER_LOG_SIZE_RATIO = -0.35
LARGER_LOG_SIZE_RATIO = 0.2
SOFT_COUNT_STEEPNESS = 12  # of the sigmoids at those two ratios
SIMILAR_LOG_SIZE_RATIO = 0.25

DISTANCE_RANGE_FACE_SIZES = (0.5, 15)  # to the nearest neighbor
CLOSE_DISTANCE_FACE_SIZES = 3
LOG_DISTANCE_OFFSET = 1.5

# The columns, in the order that the trained weights expect. `evaluate` ablates each group.
MOTION_GROUPS = {
    "path": PATH_FEATURES,
    "place": ("off centre", "below centre", "usual off centre", "usual size"),
    "time on screen": ("stay", "share of shot", "shot length", "is still"),
    "own motion": ("restlessness", "speed in scene", "speed on screen", "growth"),
    "camera follows": ("followed", "camera speed", "camera shake"),
    "size against others": (
        "others",
        "largest other",
        "outsized by",
        "size over others",
        "larger others",
        "others of like size",
        "smaller others",
        "share of face area",
    ),
    "place against others": (
        "more central others",
        "further out than others",
        "lower than others",
        "nearest other",
        "close others",
    ),
}
APPEARANCE_GROUPS = {
    "detector confidence": ("share seen", "score when seen", "faceness"),
    "sharpness": ("sharpness", "sharper than others"),
    "head direction": ("turn",),
    "mouth movement": ("mouth",),
    "body movement": ("unrest", "more unrest than others"),
}
MOTION_FEATURES = [name for group in MOTION_GROUPS.values() for name in group]
APPEARANCE_FEATURES = [name for group in APPEARANCE_GROUPS.values() for name in group]
MOTION_FEATURE_COUNT = len(MOTION_FEATURES)
APPEARANCE_FEATURE_COUNT = len(APPEARANCE_FEATURES)


def _compute_column_slices(groups: dict[str, tuple[str, ...]]) -> dict[str, slice]:
    bounds = pairwise(accumulate(map(len, groups.values()), initial=0))
    return {name: slice(start, stop) for name, (start, stop) in zip(groups, bounds, strict=True)}


MOTION_COLUMNS = _compute_column_slices(MOTION_GROUPS)
APPEARANCE_COLUMNS = _compute_column_slices(APPEARANCE_GROUPS)


@dataclass(frozen=True)
class FeatureSample:
    """The features of the N faces that are on screen at `pts`."""

    pts: int
    person_indexes: Array  # (N,)
    motion: Array  # (N, MOTION_FEATURE_COUNT) float32
    appearance: Array  # (N, APPEARANCE_FEATURE_COUNT) float32


def iter_feature_samples(scan: Scan, people: list[LinkedTracks]) -> Iterator[FeatureSample]:
    """Yield the feature samples of `scan` in time order. Each of `people` is in at least one."""
    axes = ScanAxes(scan)
    is_selected = _select_frames(
        axes, (find_frame_indexes(tracks, scan).in_scan for tracks in people)
    )
    # Feature rows by frame index and person index. Only the people on screen are held, because a
    # long video has tens of thousands.
    pending_rows: defaultdict[int, dict[int, Array]] = defaultdict(dict)
    column_names: list[str] = []  # of the pending rows; the same for every person

    def flush_samples(before_pts: float) -> Iterator[FeatureSample]:
        for frame_index in sorted(index for index in pending_rows if scan.pts[index] < before_pts):
            person_indexes, rows = zip(*sorted(pending_rows.pop(frame_index).items()), strict=True)
            features = dict(zip(column_names, np.array(rows).T, strict=True))
            features |= _compute_relative_features(features, axes.frame_size_sides)
            yield FeatureSample(
                int(scan.pts[frame_index]),
                np.array(person_indexes),
                _stack_columns(features, MOTION_FEATURES),
                _stack_columns(features, APPEARANCE_FEATURES),
            )

    start_pts = np.array([min(track.pts[0] for track in tracks) for tracks in people])
    for person_index in np.argsort(start_pts).tolist():
        yield from flush_samples(start_pts[person_index])
        frame_indexes, person_features = PersonTrajectory(
            people[person_index], scan, axes
        ).compute_features(is_selected)
        column_names = list(person_features)
        person_rows = _stack_columns(person_features, column_names)
        for frame_index, row in zip(frame_indexes.tolist(), person_rows, strict=True):
            pending_rows[frame_index][person_index] = row
    yield from flush_samples(np.inf)


def _stack_columns(features: FeatureColumns, names: list[str]) -> Array:
    """Return a C-contiguous float32 matrix with one column for each of `names`."""
    return np.array([features[name] for name in names], np.float32).T.copy()


def _select_frames(axes: ScanAxes, frame_indexes_by_person: Iterable[Array]) -> Array:
    """Return a mask of sampled frames: a regular grid, plus one for each person whom it misses."""
    grid_seconds = np.arange(SAMPLE_INTERVAL_SECONDS / 2, axes.seconds[-1], SAMPLE_INTERVAL_SECONDS)
    is_selected = np.zeros(len(axes.seconds), bool)
    is_selected[np.searchsorted(axes.seconds, grid_seconds)] = True
    for frame_indexes in frame_indexes_by_person:
        if not is_selected[frame_indexes].any():
            is_selected[frame_indexes[len(frame_indexes) // 2]] = True
    return is_selected


class _Neighbors:
    """For each of N faces, the other faces, weighted so that doubtful detections count little."""

    def __init__(self, face_probabilities: Array) -> None:
        self._weights = face_probabilities**2 * (1 - np.eye(len(face_probabilities)))
        self.is_confident = self._weights > MIN_CONFIDENT_NEIGHBOR_WEIGHT  # (N, N)
        self.total_weight = self._weights.sum(axis=1)

    def accumulate(self, pair_values: Array) -> Array:
        """Return the weighted sum of each row of the (N, N) `pair_values`."""
        return (self._weights * pair_values).sum(axis=1)

    def count_positive(self, pair_values: Array) -> Array:
        """Return a soft, weighted count of the positive entries in each row of `pair_values`."""
        return (self._weights / (1 + np.exp(-SOFT_COUNT_STEEPNESS * pair_values))).sum(axis=1)

    def compute_excess(self, values: Array) -> Array:
        """Return each of the (N,) `values` minus the weighted mean over that face's neighbors."""
        weighted_sum = self._weights @ values + SELF_WEIGHT * values
        return values - weighted_sum / (self.total_weight + SELF_WEIGHT)


def _compute_relative_features(features: FeatureColumns, frame_size_sides: Array) -> FeatureColumns:
    """Return the features that compare faces. `features` has a row for each face of one sample."""
    neighbors = _Neighbors(features["faceness"])
    return {
        **_compute_relative_sizes(features["log size"], neighbors),
        **_compute_relative_positions(features, frame_size_sides, neighbors),
        "sharper than others": SHARPNESS_GAIN * neighbors.compute_excess(features["sharpness"]),
        "more unrest than others": neighbors.compute_excess(features["unrest"]),
    }


def _compute_relative_sizes(log_size: Array, neighbors: _Neighbors) -> FeatureColumns:
    log_ratios = log_size - log_size[:, None]
    max_log_ratio = np.where(neighbors.is_confident, log_ratios, LOG_SIZE_RATIO_RANGE[0]).max(
        axis=1
    )
    size_similarity = np.exp(-((log_ratios / SIMILAR_LOG_SIZE_RATIO) ** 2))
    return {
        "others": np.log1p(neighbors.total_weight),
        "largest other": np.clip(max_log_ratio, *LOG_SIZE_RATIO_RANGE) * SIZE_GAIN,
        "outsized by": np.maximum(max_log_ratio, 0) * SIZE_GAIN,
        "size over others": neighbors.compute_excess(log_size) * SIZE_GAIN,
        "larger others": np.log1p(neighbors.count_positive(log_ratios - LARGER_LOG_SIZE_RATIO)),
        "others of like size": np.log1p(neighbors.accumulate(size_similarity)),
        "smaller others": np.log1p(neighbors.count_positive(SMALLER_LOG_SIZE_RATIO - log_ratios)),
        "share of face area": AREA_GAIN / (1 + neighbors.accumulate(np.exp(2 * log_ratios))),
    }


def _compute_relative_positions(
    features: FeatureColumns, frame_size_sides: Array, neighbors: _Neighbors
) -> FeatureColumns:
    x, y, size = features["x"], features["y"], np.exp(features["log size"])
    abs_x, centers = np.abs(x), np.column_stack([x, y]) * frame_size_sides
    distances = np.linalg.norm(centers - centers[:, None], axis=-1) / size[:, None]
    min_distance = np.where(neighbors.is_confident, distances, DISTANCE_RANGE_FACE_SIZES[1]).min(1)
    proximity = np.exp(-((distances / CLOSE_DISTANCE_FACE_SIZES) ** 2))
    return {
        "more central others": np.log1p(neighbors.accumulate(abs_x < abs_x[:, None])),
        "further out than others": neighbors.compute_excess(abs_x) * POSITION_GAIN,
        "lower than others": neighbors.compute_excess(y) * HEIGHT_GAIN,
        "nearest other": np.log(min_distance.clip(*DISTANCE_RANGE_FACE_SIZES))
        - LOG_DISTANCE_OFFSET,
        "close others": np.log1p(neighbors.accumulate(proximity)),
    }
