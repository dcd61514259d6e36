"""Scans one segment of the media, and merges the results of overlapping segments.

A short video is one segment.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from blurguard.detection.detections import SAME_FACE_IOU
from blurguard.detection.preprocessing import compute_analysis_size
from blurguard.errors import MediaError
from blurguard.media.frame import MediaSource
from blurguard.progress import FractionCallback
from blurguard.tracking.camera_motion import IDENTITY_TRANSFORM
from blurguard.tracking.config import DEFAULT_SCAN_CONFIG, ModelBundle, ScanConfig
from blurguard.tracking.feature_extraction import FeatureSampler, TrackRecorder
from blurguard.tracking.finalization import finalize_tracklet
from blurguard.tracking.roi_detection import RoiDetector
from blurguard.tracking.sampling import SampledFrame, ScanSegment, sample_frames
from blurguard.tracking.tracker import Tracker, TrackerOutput, TrackUpdater
from blurguard.tracking.tracks import FaceTrack, Tracklet, merge_tracklets
from blurguard.utils.geometry import Array, compute_iou, match_greedy
from blurguard.utils.threads import get_core_count, prefetch

_Finalizer = Callable[[Iterable[Tracklet]], list[FaceTrack]]


class SegmentCounts(NamedTuple):
    """Counters that add up across segments."""

    frames: int  # decoded before the next segment starts
    panorama_samples: int
    full_frame_passes: int
    rotated_passes: int
    inferences: int


@dataclass(frozen=True)
class SegmentResult:
    """The result of scanning a segment with N sampled frames. It can be pickled."""

    pts: Array  # (N,)
    camera_motion: Array  # (N, 2, 3)
    cuts: list[int]
    jump_counts: Array  # rows of (pts, stable tracks, those that jumped or vanished)
    tracks: list[FaceTrack]
    boundary_tracklets: list[Tracklet]  # not finalized, because a neighbor may continue them
    counts: SegmentCounts


def scan_segment(
    media: MediaSource,
    models: ModelBundle,
    report: FractionCallback,
    segment: ScanSegment,
    config: ScanConfig = DEFAULT_SCAN_CONFIG,
) -> SegmentResult:
    """Return the tracks and camera motion in `segment` of `media`, with progress to `report`.

    Raises `MediaError` if no frame of the segment decodes.
    """
    tracker = _create_tracker(models, segment.every_frame, config)
    finalize = partial(_finalize_tracklets, media, models, segment.every_frame, config)
    builder = _SegmentResultBuilder(segment, finalize)
    time_range, sampling = segment.time_range, config.sampling
    if time_range:
        duration_pts: float = time_range.last_pts - time_range.first_pts
    else:
        duration_pts = media.duration_seconds / media.time_base
    # One more thread than cores, because a pass may block on the result of an earlier one.
    detection_threads = min(get_core_count() + 1, sampling.max_detection_threads)
    feature_threads = min(get_core_count(), sampling.max_feature_threads)
    frame_budget = sampling.prefetch_pixels / np.prod(compute_analysis_size(media))
    depth = int(np.clip(frame_budget, sampling.min_prefetch_frames, sampling.max_prefetch_frames))

    with (
        ThreadPoolExecutor(detection_threads) as detection_executor,
        ThreadPoolExecutor(feature_threads) as feature_executor,
    ):
        feature_sampler = FeatureSampler(
            models.context_encoder, models.face_embedder, feature_executor, config.features
        )
        frames = sample_frames(media, models.face_detector, detection_executor, segment, config)
        with closing(prefetch(frames, depth)) as prefetched_frames:
            for frame in prefetched_frames:
                output = tracker.update(frame)
                if frame.full_frame_pass:
                    degrees = frame.full_frame_pass.result().rotation_degrees
                    feature_sampler.sample_frame(frame, *tracker.get_detected_tracks(), degrees)
                builder.add_frame(frame, output)
                report(builder.elapsed_pts / (duration_pts or 1))
        return builder.build(tracker.finish(), feature_sampler.inference_count)


def merge_segments(
    results: Iterable[SegmentResult],
    media: MediaSource,
    models: ModelBundle,
    every_frame: bool,
    config: ScanConfig = DEFAULT_SCAN_CONFIG,
) -> SegmentResult:
    """Return one result, with all tracks finalized, from the consecutive `results` of `media`.

    In an overlap the earlier segment prevails, because it has tracked its faces for longer.
    """
    finalize = partial(_finalize_tracklets, media, models, every_frame, config)
    merged = reduce(partial(_merge_pair, finalize, float(media.time_base)), results)
    tracks = merged.tracks + finalize(merged.boundary_tracklets)
    return replace(merged, tracks=tracks, boundary_tracklets=[])


class _SegmentResultBuilder:
    """Accumulates per-frame values, and finalizes each tracklet as early as possible."""

    def __init__(self, segment: ScanSegment, finalize: _Finalizer) -> None:
        self._segment = segment
        self._finalize = finalize
        self._pts = array("q")
        self._camera_motion = array("f")
        self._jump_counts = array("q")
        self._shot_starts: list[int] = []
        self._pending: deque[Tracklet] = deque()  # ended, possibly with inferences still running
        self._tracks: list[FaceTrack] = []
        self._boundary_tracklets: list[Tracklet] = []
        self._frame_count = self._panorama_count = self._pass_count = self._rotated_count = 0

    @property
    def elapsed_pts(self) -> int:
        return self._pts[-1] - self._pts[0]

    def add_frame(self, frame: SampledFrame, output: TrackerOutput) -> None:
        self._pts.append(frame.pts)
        self._camera_motion.extend(frame.motion.camera_transform.ravel().tolist())
        if frame.starts_shot:
            self._shot_starts.append(frame.pts)
        if output.stable_count:
            self._jump_counts.extend((frame.pts, output.stable_count, output.jump_count))
        if frame.pts <= self._segment.next_start_pts:
            self._frame_count = frame.decoded_count - (frame.pts == self._segment.next_start_pts)
        self._panorama_count += frame.is_panorama
        if frame.full_frame_pass:
            self._pass_count += 1
            self._rotated_count += bool(frame.full_frame_pass.result().rotation_degrees)

        self._pending.extend(output.ended_tracklets)
        while self._pending and all(future.done() for future in self._pending[0].inferences):
            self._add_tracklet(self._pending.popleft())

    def build(self, live_tracklets: list[Tracklet], inference_count: int) -> SegmentResult:
        if not self._pts:
            time_range = self._segment.time_range
            location = " from pts {} to {}".format(*time_range) if time_range else ""
            raise MediaError(f"has no decodable frame{location}")
        for tracklet in (*self._pending, *live_tracklets):
            self._add_tracklet(tracklet)
        return SegmentResult(
            np.array(self._pts),
            np.array(self._camera_motion).reshape(-1, 2, 3),
            self._shot_starts[1:],
            np.array(self._jump_counts).reshape(-1, 3),
            self._tracks,
            self._boundary_tracklets,
            SegmentCounts(
                frames=self._frame_count,
                panorama_samples=self._panorama_count,
                full_frame_passes=self._pass_count,
                rotated_passes=self._rotated_count,
                inferences=inference_count,
            ),
        )

    def _add_tracklet(self, tracklet: Tracklet) -> None:
        if self._segment.overlaps_neighbor(min(tracklet.pts), max(tracklet.pts)):
            self._boundary_tracklets.append(tracklet.to_picklable())
        else:
            self._tracks += self._finalize([tracklet])


def _create_tracker(models: ModelBundle, every_frame: bool, config: ScanConfig) -> Tracker:
    tracking = config.tracking
    if every_frame:  # in a timelapse, a face that is missed does not return to its predicted box
        tracking = replace(tracking, timeout_seconds=0, short_timeout_seconds=0)
    roi_detector = RoiDetector(models.face_detector, tracking)
    recorder = TrackRecorder(models.observer, config.features)
    return Tracker(TrackUpdater(roi_detector, recorder, tracking), tracking)


def _finalize_tracklets(
    media: MediaSource,
    models: ModelBundle,
    every_frame: bool,
    config: ScanConfig,
    tracklets: Iterable[Tracklet],
) -> list[FaceTrack]:
    seconds_per_pts, width = float(media.time_base), compute_analysis_size(media)[0]
    padding_seconds = None if every_frame else config.tracking.padding_seconds
    return [
        track
        for tracklet in tracklets
        for track in finalize_tracklet(
            tracklet, seconds_per_pts, padding_seconds, models.observer, config.finalization
        )
        # A face that stays in a panorama's padding is also tracked at the left edge.
        if track.boxes[:, 0].min() < width
    ]


def _merge_pair(
    finalize: _Finalizer, seconds_per_pts: float, earlier: SegmentResult, later: SegmentResult
) -> SegmentResult:
    start_pts, end_pts = int(later.pts[0]), int(earlier.pts[-1])  # of the overlap
    ended = [item for item in earlier.boundary_tracklets if max(item.pts) < start_pts]
    live = [item for item in earlier.boundary_tracklets if max(item.pts) >= start_pts]
    is_new = ~np.isin(later.pts, earlier.pts[earlier.pts >= start_pts])
    new_pts = later.pts[is_new]
    # The earlier segment accounts for all camera motion up to the end of the overlap.
    is_after_overlap = (new_pts > end_pts)[:, None, None]
    new_motion = np.where(is_after_overlap, later.camera_motion[is_new], IDENTITY_TRANSFORM)
    motion = np.concatenate([earlier.camera_motion, new_motion], dtype=earlier.camera_motion.dtype)
    pts = np.append(earlier.pts, new_pts)
    order = np.argsort(pts, kind="stable")
    new_jump_counts = later.jump_counts[later.jump_counts[:, 0] > end_pts]
    return SegmentResult(
        pts[order],
        motion[order],
        earlier.cuts + [cut for cut in later.cuts if cut > end_pts],
        np.concatenate([earlier.jump_counts, new_jump_counts]),
        earlier.tracks + finalize(ended) + later.tracks,
        _stitch_tracklets(live, later.boundary_tracklets, start_pts, end_pts, seconds_per_pts),
        SegmentCounts(*(a + b for a, b in zip(earlier.counts, later.counts, strict=True))),
    )


def _stitch_tracklets(
    earlier: list[Tracklet],
    later: list[Tracklet],
    start_pts: int,
    end_pts: int,
    seconds_per_pts: float,
) -> list[Tracklet]:
    """Return both lists together, with the pairs that coincide in the overlap merged into one."""
    pts = np.array(sorted({t for item in earlier for t in item.pts if start_pts <= t <= end_pts}))
    earlier_boxes, later_boxes = (
        np.reshape([item.get_detected_boxes(pts) for item in side], (len(side), len(pts), 4))
        for side in (earlier, later)
    )
    ious = compute_iou(earlier_boxes[:, None], later_boxes)  # NaN where either has no detection
    mean_ious = np.nansum(ious, axis=2) / np.maximum(np.isfinite(ious).sum(axis=2), 1)
    matches = dict(match_greedy(1 - mean_ious, 1 - SAME_FACE_IOU))
    continued = [
        merge_tracklets(item, later[matches[row]], seconds_per_pts) if row in matches else item
        for row, item in enumerate(earlier)
    ]
    # After its cold start, the later segment may lose and redetect a face within the overlap.
    ends_in_overlap = np.array([max(item.pts) for item in later]) < end_pts
    is_duplicate = (mean_ious > SAME_FACE_IOU).any(axis=0) & ends_in_overlap
    consumed = {*matches.values(), *np.flatnonzero(is_duplicate).tolist()}
    return continued + [item for column, item in enumerate(later) if column not in consumed]
