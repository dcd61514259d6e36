"""Data association: which detection belongs to which track."""

from collections.abc import Collection

import numpy as np

from blurguard.detection.detections import SAME_FACE_IOU, SCORE
from blurguard.tracking.config import TrackingConfig
from blurguard.tracking.propagation import Prediction, TrackState
from blurguard.utils.geometry import (
    Array,
    compute_areas,
    compute_box_dimensions,
    compute_box_sizes,
    compute_centers,
    compute_intersection_area,
    compute_iou,
    compute_norms,
    make_boxes,
    match_greedy,
)


def associate_detections(
    states: list[TrackState],
    prediction: Prediction,
    detections: Array,
    excluded_indexes: Collection[int],
    config: TrackingConfig,
) -> dict[int, Array]:
    """Return the matched row of `detections` (M, 16), by index into `states`.

    The tracks at `excluded_indexes` are never matched.
    """
    distances, log_size_ratios = _compare_boxes(prediction.boxes, detections)
    growth = min(prediction.elapsed_seconds, config.max_prediction_seconds)
    # A track that was just detected has priority, as has a confident one.
    was_missed = np.array([state.seconds_since_detection > 0 for state in states])[:, None]
    score_deficits = 1 - np.array([state.best_score for state in states])[:, None]
    costs = (
        distances / (config.match_radius_face_sizes + growth)
        + config.log_size_cost * log_size_ratios
        + np.where(was_missed, config.missed_track_cost, 0)
        + config.low_score_cost * (score_deficits + 1 - detections[:, SCORE])
    )
    costs[list(excluded_indexes)] = np.inf
    return {row: detections[column] for row, column in match_greedy(costs, config.max_match_cost)}


def associate_displaced_detections(
    predicted_boxes: Array, detections: Array, config: TrackingConfig
) -> dict[int, Array]:
    """Return the matched row of `detections`, by row of `predicted_boxes`, with a wider radius."""
    distances, log_size_ratios = _compare_boxes(predicted_boxes, detections)
    radius = 2 * config.recovery_offset_face_sizes
    costs = distances / radius + config.recovery_log_size_cost * log_size_ratios
    return {row: detections[column] for row, column in match_greedy(costs, config.max_match_cost)}


def blend_boxes(predicted_boxes: Array, detections: Array) -> Array:
    """Return (N, 4) boxes centered on `detections`, whose size a low score changes only slowly."""
    weights = detections[:, SCORE, None]
    detected, predicted = map(compute_box_dimensions, (detections, predicted_boxes))
    return make_boxes(compute_centers(detections), weights * detected + (1 - weights) * predicted)


def filter_unassigned(detections: Array, assigned: list[Array], config: TrackingConfig) -> Array:
    """Return the `detections` that show none of the faces in the `assigned` detections."""
    if not assigned or not len(detections):
        return detections
    assigned_rows = np.array(assigned)
    is_same = compute_iou(detections[:, None], assigned_rows) > SAME_FACE_IOU
    return detections[~(is_same | _is_nested(detections, assigned_rows, config)).any(axis=1)]


def suppress_nested(detections: Array, config: TrackingConfig) -> Array:
    """Return `detections` without those that lie inside or around a better one."""
    return detections[~_is_nested(detections, detections, config).any(axis=1)]


def _is_nested(detections: Array, others: Array, config: TrackingConfig) -> Array:
    """Return, per pair, whether a detection is a weaker duplicate inside or around the other."""
    smaller_areas = np.minimum(compute_areas(detections)[:, None], compute_areas(others))
    intersections = compute_intersection_area(detections[:, None], others)
    max_scores = np.minimum(others[:, SCORE], config.min_nested_face_score)
    is_weaker = detections[:, None, SCORE] < max_scores
    return (intersections > config.nested_area_fraction * smaller_areas) & is_weaker


def _compare_boxes(boxes: Array, detections: Array) -> tuple[Array, Array]:
    """Return the (N, M) center distances in sizes of `boxes`, and the absolute log size ratios."""
    sizes = compute_box_sizes(boxes)[:, None]
    distances = compute_norms(compute_centers(boxes)[:, None] - compute_centers(detections)) / sizes
    return distances, np.abs(np.log(compute_box_sizes(detections) / sizes))
