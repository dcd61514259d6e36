"""Tracklet linking: joins the tracks of one person within a shot, by motion and appearance."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from blurguard.features.descriptor import compute_color_distance
from blurguard.features.embedding import FaceEmbedder
from blurguard.reid.similarity import (
    DEFAULT_SIMILARITY_CONFIG,
    Appearance,
    SimilarityConfig,
    compute_similarity,
)
from blurguard.tracking.cooccurrence import (
    LinkedTracks,
    TrackIntervalIndex,
    is_cooccurring,
    is_duplicate_track,
)
from blurguard.tracking.scan import Scan
from blurguard.tracking.tracks import END_HISTOGRAM, MEAN_HISTOGRAM, START_HISTOGRAM, FaceTrack
from blurguard.utils.geometry import Array, as_float32, compute_box_sizes, compute_centers

Element = TypeVar("Element", bound=Hashable)


@dataclass(frozen=True)
class LinkingConfig:
    """Tunables of `link_tracks`. A link's score is the similarity logit plus the logits below."""

    max_gap_seconds: float = 3.0
    velocity_window_samples: int = 6  # over which the velocity at a track's end is measured
    # The gate: how far a face may move, and its log size change, while it is undetected.
    gate_face_sizes_per_second: float = 2.5
    max_gate_face_sizes: float = 4
    gate_log_size: float = 0.45
    gate_log_size_per_second: float = 0.15
    continuation_logit: float = 3.0  # for a track that starts exactly where another ended
    gate_cost_logit: float = 2.0  # subtracted in full at the boundary of the gate
    gap_cost_logit_per_second: float = 0.25
    duplicate_logit: float = 3.0  # for simultaneous tracks of one head
    max_color_distance: float = 0.36  # above this, another person has taken the position
    max_endpoint_color_distance: float = 0.25  # below this, `endpoint_color_logit` is added
    endpoint_color_logit: float = 0.7
    similarity: SimilarityConfig = DEFAULT_SIMILARITY_CONFIG


DEFAULT_LINKING_CONFIG = LinkingConfig()


class DisjointSet(Generic[Element]):
    """Union-find whose subsets are lists in merge order, so that ties break reproducibly.

    scipy's `DisjointSet` returns unordered subsets, and importing it takes about half a second.
    """

    def __init__(self, elements: Iterable[Element]) -> None:
        self._subsets = {element: [element] for element in elements}

    def __contains__(self, element: Element) -> bool:
        return element in self._subsets

    def get_subset(self, element: Element) -> list[Element]:
        """Return the subset that holds `element`: one list object for all of its members."""
        return self._subsets[element]

    def merge(self, first: Element, second: Element) -> None:
        """Append the subset of `second` to the subset of `first`, which must be another."""
        target, source = self._subsets[first], self._subsets[second]
        target += source
        self._subsets |= dict.fromkeys(source, target)

    def list_subsets(self) -> list[list[Element]]:
        """Return every subset, in the insertion order of its first member."""
        return [subset for element, subset in self._subsets.items() if subset[0] == element]


class _Link(NamedTuple):
    """A candidate link between two indexes into `Scan.tracks`."""

    logit: float
    earlier_index: int
    later_index: int


class _Endpoints(NamedTuple):
    """The first or the last detection of each of N tracks."""

    pts: Array  # (N,)
    centers: Array  # (N, 2) pixels
    compensated_centers: Array  # (N, 2) pixels, with the camera's pan removed
    velocities: Array  # (N, 2) pixels per second
    sizes: Array  # (N,) pixels


def link_tracks(
    scan: Scan,
    face_embedder: FaceEmbedder | None = None,
    config: LinkingConfig = DEFAULT_LINKING_CONFIG,
) -> list[LinkedTracks]:
    """Return the tracks of `scan` grouped by person, in the order of `scan.tracks`.

    Links are accepted greedily, highest score first, unless they would put a person at two
    positions at once. `face_embedder` enables the comparison of face embeddings.
    """
    appearances = [
        Appearance.from_tracks([track], scan, config.similarity) for track in scan.tracks
    ]
    links = []
    for link in (*_iter_continuation_links(scan, config), *_iter_duplicate_links(scan, config)):
        earlier, later = appearances[link.earlier_index], appearances[link.later_index]
        similarity = compute_similarity(earlier, later, face_embedder, config.similarity)
        links.append(link._replace(logit=link.logit + similarity))

    def get_tracks(indexes: Iterable[int]) -> LinkedTracks:
        return [scan.tracks[index] for index in indexes]

    groups = DisjointSet(range(len(scan.tracks)))
    for logit, earlier_index, later_index in sorted(links, reverse=True):
        earlier_group, later_group = map(groups.get_subset, (earlier_index, later_index))
        if (
            logit > 0
            and earlier_group is not later_group
            and not is_cooccurring(get_tracks(earlier_group), get_tracks(later_group))
        ):
            groups.merge(earlier_index, later_index)
    return [get_tracks(group) for group in sorted(sorted(group) for group in groups.list_subsets())]


def sort_tracks(tracks: Iterable[FaceTrack]) -> LinkedTracks:
    """Return `tracks` in the order of their first pts. Ties keep their order."""
    return sorted(tracks, key=lambda track: int(track.pts[0]))


def _iter_duplicate_links(scan: Scan, config: LinkingConfig) -> Iterator[_Link]:
    """Yield a link for each pair of tracks that follow one head at the same time."""
    interval_index = TrackIntervalIndex([track] for track in scan.tracks)
    bounds = [(track.boxes[:, :2].min(0), track.boxes[:, 2:].max(0)) for track in scan.tracks]
    top_left, bottom_right = np.reshape(bounds, (-1, 2, 2)).transpose(1, 0, 2)
    for index, track in enumerate(scan.tracks):
        concurrent = np.array(interval_index.find_overlapping([track]))
        overlaps = (top_left[concurrent] < bottom_right[index]) & (
            bottom_right[concurrent] > top_left[index]
        )
        for other_index in concurrent[overlaps.all(axis=1) & (concurrent > index)].tolist():
            if is_duplicate_track(track, scan.tracks[other_index]):
                yield _Link(config.duplicate_logit, index, other_index)


def _collect_endpoints(scan: Scan, config: LinkingConfig, at_end: bool) -> _Endpoints:
    track_count, window = len(scan.tracks), config.velocity_window_samples
    pts = np.empty(track_count, np.int64)
    boxes, velocities = np.empty((track_count, 4)), np.empty((track_count, 2))
    for row, track in enumerate(scan.tracks):
        first, last = track.detected_index_range
        endpoint = last if at_end else first
        inner = max(last - window, first) if at_end else min(first + window, last)
        pts[row], boxes[row] = track.pts[endpoint], track.boxes[endpoint]
        seconds = (track.pts[inner] - track.pts[endpoint]) * scan.seconds_per_pts or 1
        velocities[row] = compute_centers(track.boxes[inner] - track.boxes[endpoint]) / seconds
    centers, frame_center = compute_centers(boxes), np.divide(scan.size, 2)
    camera_pan = np.cumsum(scan.camera_motion @ (*frame_center, 1) - frame_center, axis=0)
    compensated_centers = centers - camera_pan[np.searchsorted(scan.pts, pts)]
    return _Endpoints(pts, centers, compensated_centers, velocities, compute_box_sizes(boxes))


def _iter_continuation_links(scan: Scan, config: LinkingConfig) -> Iterator[_Link]:
    """Yield a link for each track that starts within the gate of another's end, in one shot."""
    if not scan.tracks:
        return
    starts = _collect_endpoints(scan, config, at_end=False)
    ends = _collect_endpoints(scan, config, at_end=True)
    shot_indexes = np.array([scan.get_shot_index(track) for track in scan.tracks])
    start_order = np.argsort(starts.pts)
    sorted_start_pts = starts.pts[start_order]
    max_gap_pts = config.max_gap_seconds / scan.seconds_per_pts
    for index, end_pts in enumerate(ends.pts.tolist()):
        window = slice(*np.searchsorted(sorted_start_pts, [end_pts, end_pts + max_gap_pts]))
        successors = start_order[window]
        successors = successors[
            (shot_indexes[successors] == shot_indexes[index])
            & (starts.pts[successors] > starts.pts[index])
        ]
        gap_seconds = (starts.pts[successors] - end_pts) * scan.seconds_per_pts
        gate_costs = _compute_gate_costs(ends, index, starts, successors, gap_seconds, config)
        for row in np.flatnonzero(gate_costs < 1).tolist():
            endpoint_distance, mean_distance = _compute_color_distances(
                scan.tracks[index], scan.tracks[successors[row]]
            )
            if min(endpoint_distance, mean_distance) > config.max_color_distance:
                continue
            endpoints_match = endpoint_distance < config.max_endpoint_color_distance
            bonus = config.endpoint_color_logit if endpoints_match else 0
            cost = (
                config.gate_cost_logit * gate_costs[row]
                + config.gap_cost_logit_per_second * gap_seconds[row]
            )
            logit = float(config.continuation_logit + bonus - cost)
            yield _Link(logit, index, int(successors[row]))


def _compute_gate_costs(
    ends: _Endpoints,
    index: int,
    starts: _Endpoints,
    successors: Array,
    gap_seconds: Array,
    config: LinkingConfig,
) -> Array:
    """Return the cost from the end of track `index` to each successor: below 1 within the gate."""
    # Three motion models: the camera follows the person, the person stands still while the camera
    # moves, or the person keeps their velocity. The smallest residual counts.
    displacement = starts.centers[successors] - ends.centers[index]
    compensated = starts.compensated_centers[successors] - ends.compensated_centers[index]
    predicted = (starts.velocities[successors] + ends.velocities[index]) / 2 * gap_seconds[:, None]
    residuals = np.stack([displacement, compensated, displacement - predicted])
    gate_radius = ends.sizes[index] * np.minimum(
        1 + config.gate_face_sizes_per_second * gap_seconds, config.max_gate_face_sizes
    )
    distance = np.linalg.norm(residuals, axis=-1).min(axis=0) / gate_radius
    size_change = np.log(starts.sizes[successors] / ends.sizes[index]) / (
        config.gate_log_size + config.gate_log_size_per_second * gap_seconds
    )
    return 0.5 * distance**2 + 0.5 * size_change**2


def _compute_color_distances(earlier: FaceTrack, later: FaceTrack) -> Array:
    """Return two color distances: between the adjacent ends, and between the whole tracks."""
    return compute_color_distance(
        as_float32(earlier.color_histograms[[END_HISTOGRAM, MEAN_HISTOGRAM]]),
        as_float32(later.color_histograms[[START_HISTOGRAM, MEAN_HISTOGRAM]]),
    )
