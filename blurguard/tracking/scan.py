"""The scan: one pass over the media that collects all that later stages need about its faces."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from blurguard.detection.preprocessing import compute_analysis_size
from blurguard.media.frame import MediaSource, TimeRange
from blurguard.media.segments import SegmentIndex
from blurguard.progress import FractionCallback, discard_progress
from blurguard.tracking.config import DEFAULT_SCAN_CONFIG, ModelBundle, ScanConfig, TimelapseConfig
from blurguard.tracking.sampling import ScanSegment, split_scan_segments
from blurguard.tracking.segments import SegmentResult, merge_segments, scan_segment
from blurguard.tracking.tracks import FaceTrack
from blurguard.utils.geometry import Array, Size, compute_areas, compute_intersection_area
from blurguard.utils.intervals import ShotIntervals

logger = logging.getLogger(__name__)

# Yields one result per segment, in order.
SegmentRunner = Callable[
    [list[ScanSegment], FractionCallback], Generator[SegmentResult, None, None]
]


@dataclass(frozen=True)
class Scan:
    """The face tracks, shots and camera motion of one media source, over N sampled frames."""

    size: Size  # the analysis size, in whose pixels all boxes are given
    seconds_per_pts: float
    frame_count: int  # decoded
    pts: Array  # (N,)
    camera_motion: Array  # (N, 2, 3): the background's transform since the previous sampled frame
    cuts: Array  # the first pts of each shot except the first
    tracks: list[FaceTrack]
    is_panorama: bool = False  # 360 degrees; tracks may extend beyond the right edge
    is_rotated: bool = False  # most faces are sideways or upside down
    timelapse_ranges: Sequence[TimeRange] = ()  # where detection ran on every frame
    inference_count: int = 0  # of the context encoder and the face embedder

    @cached_property
    def shots(self) -> ShotIntervals:
        """The pts range of each shot."""
        return ShotIntervals(int(self.pts[0]), self.cuts.tolist(), int(self.pts[-1]))

    def is_timelapse_at(self, pts: int) -> bool:
        """Return whether `pts` lies in one of `timelapse_ranges`."""
        return any(first <= pts <= last for first, last in self.timelapse_ranges)

    def get_shot_index(self, track: FaceTrack) -> int:
        """Return the index of the shot that contains `track`."""
        return self.shots.get_index(int(track.pts[0]))


def scan_video(
    media: MediaSource,
    models: ModelBundle,
    report: FractionCallback = discard_progress,
    segment_index: SegmentIndex | None = None,
    run_segments: SegmentRunner | None = None,
    config: ScanConfig = DEFAULT_SCAN_CONFIG,
) -> Scan:
    """Return the scan of the video or photo `media`, with its tracks sorted by first pts.

    With a `segment_index`, the video is scanned in segments. `run_segments` replaces the default
    of scanning them one by one in this process; it must call `scan_segment` with the same `config`.
    `report` receives the completed fraction.
    """

    def run_locally(
        segments: list[ScanSegment], report: FractionCallback
    ) -> Generator[SegmentResult, None, None]:
        return (scan_segment(media, models, report, segment, config) for segment in segments)

    run_segments = run_segments or run_locally
    split_range = partial(
        split_scan_segments,
        start_pts=segment_index.segment_start_pts if segment_index else [],
        seconds_per_pts=float(media.time_base),
        config=config,
    )
    full_range = TimeRange(*segment_index.frame_pts[[0, -1]].tolist()) if segment_index else None
    segments = split_range(full_range)
    logger.info(
        "scanning %d segment(s); context encoder %s, face embedder %s",
        len(segments),
        "available" if models.context_encoder else "unavailable",
        "available" if models.face_embedder else "unavailable",
    )
    with closing(run_segments(segments, report)) as results:
        scan = _build_scan(merge_segments(results, media, models, False, config), media, config)

    if scan.timelapse_ranges:
        logger.info("rescanning every frame of %d timelapse range(s)", len(scan.timelapse_ranges))
    groups = [split_range(time_range, every_frame=True) for time_range in scan.timelapse_ranges]
    segments = [segment for group in groups for segment in group]
    with closing(run_segments(segments, lambda _: report(1))) as results:
        for group in groups:
            rescan = merge_segments(islice(results, len(group)), media, models, True, config)
            scan = _apply_rescan(scan, rescan, config.timelapse)

    tracks = scan.tracks
    if scan.is_panorama:
        logger.info("the left and right edges are continuous; treating the media as a panorama")
        tracks = _drop_seam_duplicates(tracks, scan.size[0], config.seam_duplicate_area_fraction)
    return replace(scan, tracks=sorted(tracks, key=lambda track: int(track.pts[0])))


def find_timelapse_ranges(
    jump_counts: Array, seconds_per_pts: float, config: TimelapseConfig
) -> list[TimeRange]:
    """Return the ranges in which many stable tracks jump or vanish between sampled frames.

    `jump_counts` has rows of (pts, stable tracks, those that jumped or vanished), sorted by pts.
    """
    pts, *count_columns = jump_counts.T
    radius_pts = round(config.window_radius_seconds / seconds_per_pts)
    starts = np.searchsorted(pts, pts - radius_pts)
    stops = np.searchsorted(pts, pts + radius_pts, "right")
    prefix_sums = (np.append(0, np.cumsum(column)) for column in count_columns)
    track_totals, jump_totals = (sums[stops] - sums[starts] for sums in prefix_sums)
    conditions = [
        (jump_totals >= min_count) & (jump_totals >= min_fraction * track_totals)
        for min_count, min_fraction in config.jump_thresholds
    ]
    ranges: list[TimeRange] = []
    for center_pts in pts[np.any(conditions, axis=0)].tolist():
        first_pts = center_pts - radius_pts
        if ranges and first_pts <= ranges[-1].last_pts:
            first_pts = ranges.pop().first_pts
        ranges.append(TimeRange(first_pts, center_pts + radius_pts))
    return ranges


def _build_scan(result: SegmentResult, media: MediaSource, config: ScanConfig) -> Scan:
    seconds_per_pts, counts = float(media.time_base), result.counts
    timelapse_ranges = find_timelapse_ranges(result.jump_counts, seconds_per_pts, config.timelapse)
    return Scan(
        compute_analysis_size(media),
        seconds_per_pts,
        counts.frames,
        result.pts,
        result.camera_motion,
        np.array(result.cuts, int),
        result.tracks,
        is_panorama=2 * counts.panorama_samples > len(result.pts),
        is_rotated=2 * counts.rotated_passes > counts.full_frame_passes,
        timelapse_ranges=timelapse_ranges,
        inference_count=counts.inferences,
    )


def _apply_rescan(scan: Scan, rescan: SegmentResult, config: TimelapseConfig) -> Scan:
    """Return `scan` with the range of `rescan` replaced, except for steadily detected tracks."""
    first_pts, last_pts = rescan.pts[[0, -1]]

    def should_keep(track: FaceTrack) -> bool:
        is_inside = first_pts <= track.pts[0] and track.pts[-1] <= last_pts
        return not is_inside or (track.scores > 0).mean() > config.steady_detection_fraction

    start, stop = np.searchsorted(scan.pts, [first_pts, last_pts + 1])
    motion = scan.camera_motion
    return replace(
        scan,
        pts=np.concatenate([scan.pts[:start], rescan.pts, scan.pts[stop:]]),
        camera_motion=np.concatenate([motion[:start], rescan.camera_motion, motion[stop:]]),
        tracks=[*filter(should_keep, scan.tracks), *rescan.tracks],
        inference_count=scan.inference_count + rescan.counts.inferences,
    )


def _drop_seam_duplicates(
    tracks: list[FaceTrack], width_px: int, min_area_fraction: float
) -> list[FaceTrack]:
    """Drop partial faces at a panorama's left edge that are tracked whole at its right edge."""
    crossing_tracks = [track for track in tracks if track.boxes[:, 2].max() > width_px]

    def is_duplicate(track: FaceTrack, crossing: FaceTrack) -> bool:
        if track is crossing or track.pts[0] < crossing.pts[0] or track.pts[-1] > crossing.pts[-1]:
            return False
        wrapped_boxes = crossing.interpolate_boxes(track.pts) - (width_px, 0, width_px, 0)
        intersections = compute_intersection_area(track.boxes, wrapped_boxes)
        return bool((intersections > min_area_fraction * compute_areas(track.boxes)).all())

    return [
        track
        for track in tracks
        if not any(is_duplicate(track, crossing) for crossing in crossing_tracks)
    ]
