"""Tracks people who must stay hidden with the actor detector, where their face is not visible."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from blurguard.media.frame import Frame, MediaSource, iter_frames_at
from blurguard.recognition.actor_detector import (
    DEFAULT_ACTOR_DETECTOR_CONFIG,
    ActorDetection,
    ActorDetectorConfig,
    ActorQuery,
    apply_position_prior,
    assign_detections,
    detect_actors,
    measure_displacement,
)
from blurguard.recognition.gallery import AppearanceGallery
from blurguard.reid.candidate import BoxPath
from blurguard.tracking.scan import Scan
from blurguard.tracking.tracks import FaceTrack
from blurguard.utils.geometry import (
    Array,
    compute_box_dimensions,
    compute_box_sizes,
    compute_centers,
    compute_iou,
    interpolate,
    make_boxes,
)
from blurguard.utils.threads import run_in_parallel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ActorTrackingConfig:
    """Tunables of `track_actors`."""

    sample_interval_seconds: float = 0.4
    # Temporal padding. Just over half an interval, so that no frame falls between two paths.
    padding_interval_fraction: float = 0.6
    # A tracklet needs one detection with this score, unless it adjoins a detection of the face.
    min_tracklet_logit: float = 0.5
    max_displacement_face_sizes: float = 3  # between consecutive samples
    max_subject_iou: float = 0.15  # a detection that overlaps a subject's face more is dropped
    box_scale_ratio: float = 1.25  # windows are coarse, so the head's box is enlarged
    # The face sizes to search are these percentiles of the matched faces, times these ratios.
    face_size_percentiles: tuple[float, float] = (5, 95)
    face_size_ratios: tuple[float, float] = (0.75, 1.3)
    # Without a matched face, they are these fractions of the frame's shorter side.
    default_face_size_fractions: tuple[float, float] = (0.05, 0.25)
    detector: ActorDetectorConfig = DEFAULT_ACTOR_DETECTOR_CONFIG


DEFAULT_ACTOR_TRACKING_CONFIG = ActorTrackingConfig()


class TrackingTarget(NamedTuple):
    """A known person, with the face tracks that are already matched to them."""

    gallery: AppearanceGallery
    face_tracks: list[FaceTrack]


class _Sample(NamedTuple):
    pts: int
    detection: ActorDetection | None  # a box from a face track has an infinite score


def track_actors(
    media: MediaSource,
    scan: Scan,
    targets: list[TrackingTarget],
    subject_tracks: list[FaceTrack],
    config: ActorTrackingConfig = DEFAULT_ACTOR_TRACKING_CONFIG,
) -> list[list[BoxPath]]:
    """Return, for each of `targets`, the paths of their head where no face track covers it.

    Decodes only the frames of `media` in which some target's face is missing. `subject_tracks`
    are the faces in `scan` that are known to be other people's.
    """
    queries = [_build_query(target, scan, config) for target in targets]
    face_boxes_by_pts = {
        pts: [_find_face_box(target.face_tracks, pts) for target in targets]
        for pts in _select_sample_pts(scan, config)
    }
    search_pts = [
        pts for pts, boxes in face_boxes_by_pts.items() if any(box is None for box in boxes)
    ]
    logger.info("searching %d frames for %d hidden people", len(search_pts), len(targets))

    def search_frame(pts: int, frame: Frame) -> dict[int, list[ActorDetection]]:
        indexes = [index for index, box in enumerate(face_boxes_by_pts[pts]) if box is None]
        image, missing_queries = frame.to_bgr(scan.size), [queries[index] for index in indexes]
        detections = detect_actors(image, missing_queries, config.detector)
        return dict(zip(indexes, detections, strict=True))

    histories: list[list[_Sample]] = [[] for _ in targets]
    with (
        closing(iter_frames_at(media, search_pts)) as frames,
        closing(
            run_in_parallel(partial(search_frame, pts, frame) for pts, frame in frames)
        ) as search_results,
    ):
        for pts, face_boxes in face_boxes_by_pts.items():
            detections: dict[int, ActorDetection | None] = {
                index: ActorDetection(box, np.inf)
                for index, box in enumerate(face_boxes)
                if box is not None
            }
            if len(detections) < len(targets):
                subject_boxes = _collect_face_boxes(subject_tracks, pts)
                detections |= _associate(next(search_results), histories, subject_boxes, config)
            for index, detection in detections.items():
                histories[index].append(_Sample(pts, detection))
    return [list(_iter_paths(history, scan, config)) for history in histories]


def _build_query(target: TrackingTarget, scan: Scan, config: ActorTrackingConfig) -> ActorQuery:
    if target.face_tracks:
        sizes = np.concatenate([compute_box_sizes(track.boxes) for track in target.face_tracks])
        size_range = np.percentile(sizes, config.face_size_percentiles) * config.face_size_ratios
    else:
        size_range = np.multiply(config.default_face_size_fractions, min(scan.size))
    return ActorQuery(target.gallery, (size_range[0], size_range[1]))


def _select_sample_pts(scan: Scan, config: ActorTrackingConfig) -> list[int]:
    interval_pts = config.sample_interval_seconds / scan.seconds_per_pts
    grid_pts = [*np.arange(scan.pts[0], scan.pts[-1], interval_pts), scan.pts[-1]]
    return scan.pts[np.unique(np.searchsorted(scan.pts, grid_pts))].tolist()


def _find_face_box(tracks: Sequence[FaceTrack], pts: int) -> Array | None:
    """Return the box at `pts` of the first of `tracks` whose detections span it."""
    for track in tracks:
        first_pts, last_pts = track.pts[list(track.detected_index_range)]
        if first_pts <= pts <= last_pts:
            return track.interpolate_boxes(pts)
    return None


def _collect_face_boxes(tracks: Sequence[FaceTrack], pts: int) -> Array:
    """Return the (N, 4) boxes at `pts` of all `tracks` whose detections span it."""
    boxes = [box for track in tracks if (box := _find_face_box([track], pts)) is not None]
    return np.array(boxes).reshape(-1, 4)


def _associate(
    detections_by_target: dict[int, list[ActorDetection]],
    histories: list[list[_Sample]],
    subject_boxes: Array,
    config: ActorTrackingConfig,
) -> dict[int, ActorDetection | None]:
    """Return at most one detection for each target index, and none on `subject_boxes`."""
    candidates = []
    for index, detections in detections_by_target.items():
        previous = histories[index][-1].detection if histories[index] else None
        allowed = [
            detection
            for detection in detections
            if not (compute_iou(detection.box, subject_boxes) > config.max_subject_iou).any()
        ]
        previous_box = previous.box if previous else None
        candidates.append(apply_position_prior(allowed, previous_box, config.detector))
    assigned = assign_detections(candidates, config.detector)
    return dict(zip(detections_by_target, assigned, strict=True))


def _iter_paths(
    history: list[_Sample], scan: Scan, config: ActorTrackingConfig
) -> Iterator[BoxPath]:
    """Yield a padded path for each part of a confident tracklet that the actor detector found."""
    padding_seconds = config.padding_interval_fraction * config.sample_interval_seconds
    padding_pts = round(padding_seconds / scan.seconds_per_pts)
    for tracklet in _split_into_tracklets(history, scan, config):
        scores = [detection.score for detection in tracklet.values()]
        is_actor_detection = np.isfinite(scores)
        if max(scores) < config.min_tracklet_logit or not is_actor_detection.any():
            continue
        # Each part includes the adjacent face boxes, so that its path joins the face track.
        indexes = np.flatnonzero(np.convolve(is_actor_detection, np.ones(3))[1:-1])
        samples = list(tracklet.items())
        for part in np.split(indexes, np.flatnonzero(np.diff(indexes) > 1) + 1):
            pts = np.array([samples[index][0] for index in part])
            boxes = np.array([samples[index][1].box for index in part])
            shot_start, shot_end = scan.shots.get_bounds(int(pts[0]))
            padded_pts = np.unique(
                [max(pts[0] - padding_pts, shot_start), *pts, min(pts[-1] + padding_pts, shot_end)]
            )
            boxes = interpolate(pts, boxes, padded_pts)
            dimensions = compute_box_dimensions(boxes) * config.box_scale_ratio
            yield padded_pts, make_boxes(compute_centers(boxes), dimensions)


def _split_into_tracklets(
    history: list[_Sample], scan: Scan, config: ActorTrackingConfig
) -> list[dict[int, ActorDetection]]:
    """Return detections by pts, split at each miss, cut or position jump."""
    tracklets: list[dict[int, ActorDetection]] = []
    previous_pts, previous = 0, None
    for pts, detection in history:
        if detection:
            is_continuation = (
                previous is not None
                and measure_displacement(previous.box, detection.box)
                < config.max_displacement_face_sizes
                and scan.shots.get_bounds(pts) == scan.shots.get_bounds(previous_pts)
            )
            if not is_continuation:
                tracklets.append({})
            tracklets[-1][pts] = detection
        previous_pts, previous = pts, detection
    return tracklets
