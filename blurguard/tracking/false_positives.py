"""The false-positive filter: a logistic model that tells human faces from hands, logos and dogs.

Its features come from all detections of a track, and from the tracks around it.
"""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blurguard.errors import SetupError
from blurguard.features.descriptor import PITCH, SHARPNESS, YAW
from blurguard.features.dinov2 import TOKEN_COLUMNS
from blurguard.runtime.model_store import locate_bundled_model
from blurguard.tracking.scan import Scan
from blurguard.tracking.tracks import FaceTrack
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers, compute_norms
from blurguard.utils.logistic import LogisticModel, sigmoid

logger = logging.getLogger(__name__)

FACE_FILTER_FILE = "faces.json"


@dataclass(frozen=True)
class FalsePositiveConfig:
    """Tunables of `filter_false_positives`."""

    min_human_probability: float = 0.1  # low, because among passers-by it is often one more face
    # For a track that is barely detected, or is on a likelier face's head, where it may be hair.
    min_suspect_human_probability: float = 0.35
    suspect_on_head_fraction: float = 0.5
    suspect_score: float = 0.45
    suspect_face_probability: float = 0.3

    # The rest defines the features. After a change, the model must be trained again.
    size_range_px: tuple[int, int] = (12, 160)  # beyond it, size adds no information
    sharpness_floor: float = 0.05
    flow_floor_face_sizes_per_second: float = 0.1
    certain_face_probability: float = 0.9  # neighbors are the tracks above it
    # Where a neighbor's head and body lie, in its face sizes from its face's center.
    head_radius_face_sizes: float = 0.9
    body_half_width_face_sizes: float = 2.2
    body_bottom_face_sizes: float = 6
    min_on_head_size_ratio: float = 0.5
    min_on_body_size_ratio: float = 0.4
    similar_log_size_ratio: float = 0.5


DEFAULT_FALSE_POSITIVE_CONFIG = FalsePositiveConfig()


class _TrackFeatures(NamedTuple):
    face_logit: float
    max_full_frame_score: float
    mean_full_frame_score: float
    max_score: float
    mean_score: float
    log_detection_count: float
    detected_fraction: float
    is_single_frame: bool
    log_size: float
    yaw: float
    pitch: float
    log_sharpness: float
    log_residual_flow: float


class _NeighborFeatures(NamedTuple):
    on_head_fraction: float
    on_body_fraction: float
    log_similar_size_count: float


# The trained weights depend on this order.
_FEATURE_NAMES = _TrackFeatures._fields + _NeighborFeatures._fields


def load_face_filter(model_directory: Path | None) -> LogisticModel:
    """Return the filter model from `model_directory`, or the bundled one.

    Raises `SetupError` if the file is invalid.
    """
    path = locate_bundled_model(FACE_FILTER_FILE, model_directory)
    try:
        return LogisticModel.from_json(json.loads(path.read_bytes()))
    except (ValueError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is not a valid face check model for this version") from error


def filter_false_positives(
    scan: Scan, model: LogisticModel, config: FalsePositiveConfig = DEFAULT_FALSE_POSITIVE_CONFIG
) -> list[FaceTrack]:
    """Return copies of the tracks of `scan` that `model` accepts, with `human_probability` set."""
    if not scan.tracks:
        return []
    features = compute_filter_features(scan, config)
    tokens = [get_context_tokens(track) for track in scan.tracks]
    probabilities = sigmoid(model.compute_logits(features, tokens))
    on_head_fractions = features[:, _FEATURE_NAMES.index("on_head_fraction")]
    is_barely_detected = [
        track.scores.max() < config.suspect_score
        and track.face_probability < config.suspect_face_probability
        for track in scan.tracks
    ]
    thresholds = np.where(
        (on_head_fractions > config.suspect_on_head_fraction) | is_barely_detected,
        config.min_suspect_human_probability,
        config.min_human_probability,
    )
    rows = zip(scan.tracks, probabilities.tolist(), thresholds, strict=True)
    accepted = [
        replace(track, human_probability=probability)
        for track, probability, threshold in rows
        if probability > threshold
    ]
    logger.debug("the false-positive filter kept %d of %d tracks", len(accepted), len(scan.tracks))
    return accepted


def compute_filter_features(
    scan: Scan, config: FalsePositiveConfig = DEFAULT_FALSE_POSITIVE_CONFIG
) -> Array:
    """Return the (track count, 16) float32 feature matrix for the tracks of `scan`."""
    neighbors = _NeighborIndex(scan.tracks, config)
    rows = [
        (*_compute_track_features(track, config), *neighbors.compute_features(index))
        for index, track in enumerate(scan.tracks)
    ]
    return np.array(rows, np.float32)


def get_context_tokens(track: FaceTrack) -> Array | None:
    """Return the face and body tokens of `track`, or None if it has no context features."""
    return None if track.context_features is None else track.context_features[TOKEN_COLUMNS]


def _compute_track_features(track: FaceTrack, config: FalsePositiveConfig) -> _TrackFeatures:
    scores = track.scores[track.scores > 0]
    face_probability = np.clip(track.face_probability, 0.001, 0.999)
    attributes = track.attributes.astype(float).mean(axis=0)
    flows = track.residual_flow[np.isfinite(track.residual_flow)]
    flow_floor = config.flow_floor_face_sizes_per_second
    return _TrackFeatures(
        face_logit=np.log(face_probability / (1 - face_probability)),
        max_full_frame_score=track.full_frame_scores[0],
        mean_full_frame_score=track.full_frame_scores[1],
        max_score=scores.max(),
        mean_score=scores.mean(),
        log_detection_count=np.log(len(scores)),
        detected_fraction=len(scores) / len(track.scores),
        is_single_frame=len(track.pts) == 1,
        log_size=np.log(np.clip(np.median(compute_box_sizes(track.boxes)), *config.size_range_px)),
        yaw=attributes[YAW],
        pitch=attributes[PITCH],
        log_sharpness=np.log(attributes[SHARPNESS] + config.sharpness_floor),
        log_residual_flow=np.log(flows.mean() + flow_floor) if len(flows) else 0,
    )


class _NeighborIndex:
    """The boxes of all tracks that are certainly faces, sorted by pts."""

    def __init__(self, tracks: list[FaceTrack], config: FalsePositiveConfig) -> None:
        self._tracks = tracks
        self._config = config
        self._face_probabilities = np.array([track.face_probability for track in tracks])
        indexes = np.flatnonzero(self._face_probabilities > config.certain_face_probability)
        certain = [tracks[index] for index in indexes]
        pts = np.concatenate([np.zeros(0, int), *(track.pts for track in certain)])
        boxes = np.concatenate([np.zeros((0, 4), np.float32), *(track.boxes for track in certain)])
        track_indexes = np.repeat(indexes.astype(np.int32), [len(track.pts) for track in certain])
        order = np.argsort(pts, kind="stable")
        self._pts, self._boxes, self._track_indexes = pts[order], boxes[order], track_indexes[order]

    def compute_features(self, track_index: int) -> _NeighborFeatures:
        track, config = self._tracks[track_index], self._config
        pts = track.pts[track.scores > 0]
        starts, stops = self._pts.searchsorted(pts), self._pts.searchsorted(pts, "right")
        # One pair for each detection of the track and each certain face in the same frame.
        detection_rows = np.repeat(np.arange(len(pts)), stops - starts)
        row_offsets = stops - np.cumsum(stops - starts)
        neighbor_rows = np.arange(len(detection_rows)) + row_offsets[detection_rows]
        boxes = track.boxes[track.scores > 0][detection_rows]
        neighbor_boxes = self._boxes[neighbor_rows]
        neighbor_indexes = self._track_indexes[neighbor_rows]

        neighbor_sizes = compute_box_sizes(neighbor_boxes)
        offsets = compute_centers(boxes) - compute_centers(neighbor_boxes)
        offsets = offsets / neighbor_sizes[:, None]
        dx, dy = offsets.T
        size_ratios = compute_box_sizes(boxes) / neighbor_sizes
        is_likelier = self._face_probabilities[neighbor_indexes] > track.face_probability
        is_on_head = (
            is_likelier
            & (compute_norms(offsets) < config.head_radius_face_sizes)
            & (size_ratios > config.min_on_head_size_ratio)
        )
        is_on_body = (
            is_likelier
            & (np.abs(dx) < config.body_half_width_face_sizes)
            & (dy > config.head_radius_face_sizes)
            & (dy < config.body_bottom_face_sizes)
            & (size_ratios > config.min_on_body_size_ratio)
        )
        is_similar = np.abs(np.log(size_ratios)) < config.similar_log_size_ratio
        similar_count = (is_similar & (neighbor_indexes != track_index)).sum()
        return _NeighborFeatures(
            on_head_fraction=len(np.unique(detection_rows[is_on_head])) / len(pts),
            on_body_fraction=len(np.unique(detection_rows[is_on_body])) / len(pts),
            log_similar_size_count=float(np.log1p(similar_count / len(pts))),
        )
