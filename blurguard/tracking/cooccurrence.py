"""Co-occurrence of tracks: which are on screen together, and which are duplicates of one head."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from blurguard.tracking.tracks import FaceTrack
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers, compute_norms

LinkedTracks = list[FaceTrack]  # one person's tracks, sorted by first pts


@dataclass(frozen=True)
class CooccurrenceConfig:
    """Tunables of the pairwise tests. Distances are between centers, in sizes of the larger box."""

    same_head_face_sizes: float = 0.6
    different_head_face_sizes: float = 0.9
    max_size_ratio: float = 2.2  # boxes that differ more count as infinitely far apart
    min_joint_detections: int = 2
    distinct_face_probability: float = 0.5  # both tracks must exceed it to prove two people
    min_duplicate_frames: int = 2  # sampled
    duplicate_frame_fraction: float = 0.8
    certain_face_probability: float = 0.9  # two such tracks, detected at once, are no duplicates


DEFAULT_COOCCURRENCE_CONFIG = CooccurrenceConfig()


def get_pts_range(tracks: LinkedTracks) -> tuple[int, int]:
    """Return the first and last pts of `tracks`."""
    return int(tracks[0].pts[0]), max(int(track.pts[-1]) for track in tracks)


def compute_median_face_size(tracks: LinkedTracks) -> float:
    """Return the median size of all boxes in `tracks`, in analysis pixels."""
    return float(np.median(np.concatenate([compute_box_sizes(track.boxes) for track in tracks])))


class TrackIntervalIndex:
    """The pts range of each of `people`, widened by `margin_pts` at both ends."""

    def __init__(self, people: Iterable[LinkedTracks], margin_pts: float = 0) -> None:
        ranges = np.reshape([get_pts_range(tracks) for tracks in people], (-1, 2))
        self._first_pts, self._last_pts = (ranges + np.array([-margin_pts, margin_pts])).T

    def find_overlapping(self, tracks: LinkedTracks) -> list[int]:
        """Return the indexes of the people whose range overlaps that of `tracks`."""
        first_pts, last_pts = get_pts_range(tracks)
        overlaps = (self._first_pts <= last_pts) & (self._last_pts >= first_pts)
        return np.flatnonzero(overlaps).tolist()


def is_cooccurring(
    a: LinkedTracks, b: LinkedTracks, *, config: CooccurrenceConfig = DEFAULT_COOCCURRENCE_CONFIG
) -> bool:
    """Return whether `a` and `b` are ever in view at once and apart, which forbids linking them."""
    return any(
        (_measure_distances(x, y, _get_unpadded_pts, config) > config.same_head_face_sizes).any()
        for x, y in _iter_concurrent_pairs(a, b)
    )


def is_distinct_pair(
    a: LinkedTracks, b: LinkedTracks, *, config: CooccurrenceConfig = DEFAULT_COOCCURRENCE_CONFIG
) -> bool:
    """Return whether `a` and `b` are certainly two people: two faces detected at once and apart."""
    for x, y in _iter_concurrent_pairs(a, b):
        distances = _measure_distances(x, y, _get_detected_pts, config)
        apart_count = (distances > config.different_head_face_sizes).sum()
        are_faces = min(x.face_probability, y.face_probability) > config.distinct_face_probability
        if are_faces and apart_count >= min(config.min_joint_detections, len(x.pts)):
            return True
    return False


def is_duplicate_track(
    x: FaceTrack, y: FaceTrack, *, config: CooccurrenceConfig = DEFAULT_COOCCURRENCE_CONFIG
) -> bool:
    """Return whether `x` and `y` track the same head for as long as both exist."""
    distances = _measure_distances(x, y, lambda track: track.pts, config)
    if len(distances) < config.min_duplicate_frames:
        return False
    close_count = np.count_nonzero(distances < config.same_head_face_sizes)
    if close_count <= config.duplicate_frame_fraction * len(distances):
        return False
    # Two certain faces that are detected at once are two people, however close they are.
    are_certain = min(x.face_probability, y.face_probability) > config.certain_face_probability
    joint_count = len(np.intersect1d(_get_detected_pts(x), _get_detected_pts(y)))
    return not are_certain or joint_count <= config.min_joint_detections


def _iter_concurrent_pairs(
    a: LinkedTracks, b: LinkedTracks
) -> Iterator[tuple[FaceTrack, FaceTrack]]:
    return ((x, y) for x, y in product(a, b) if x.pts[0] <= y.pts[-1] and y.pts[0] <= x.pts[-1])


def _get_detected_pts(track: FaceTrack) -> Array:
    return track.pts[track.scores > 0]


def _get_unpadded_pts(track: FaceTrack) -> Array:
    first, last = track.detected_index_range
    return track.pts[first : last + 1]


def _measure_distances(
    x: FaceTrack, y: FaceTrack, select_pts: Callable[[FaceTrack], Array], config: CooccurrenceConfig
) -> Array:
    """Return the distance between `x` and `y` at each pts that `select_pts` gives for both."""
    pts = np.intersect1d(select_pts(x), select_pts(y), assume_unique=True)
    x_boxes, y_boxes = (track.boxes[track.pts.searchsorted(pts)] for track in (x, y))
    smaller, larger = np.sort([compute_box_sizes(x_boxes), compute_box_sizes(y_boxes)], axis=0)
    distances = compute_norms(compute_centers(x_boxes) - compute_centers(y_boxes)) / larger
    return np.where(larger > config.max_size_ratio * smaller, np.inf, distances)
