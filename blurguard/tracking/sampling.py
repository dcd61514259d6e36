"""Selects the frames to analyze, by elapsed time and around cuts, and divides them in segments."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import dataclass
from math import inf

from blurguard.detection.detections import NO_DETECTIONS
from blurguard.detection.detector import FaceDetector
from blurguard.detection.preprocessing import (
    BrightenedImage,
    compute_analysis_size,
    has_panorama_aspect,
    is_panorama,
    pad_panorama,
)
from blurguard.detection.schedule import DetectionScheduler, FrameDetections
from blurguard.detection.shot_boundaries import ShotBoundaryConfig, ShotBoundaryDetector
from blurguard.media.frame import Frame, MediaSource, TimeRange, iter_frames_between
from blurguard.tracking.camera_motion import FrameMotion, MotionEstimator
from blurguard.tracking.config import DEFAULT_SCAN_CONFIG, ScanConfig
from blurguard.utils.geometry import Array
from blurguard.utils.threads import prefetch


@dataclass(frozen=True)
class ScanSegment:
    """The frames of one run of the tracker. Neighbors overlap, so their tracks can be merged."""

    time_range: TimeRange | None = None  # None for the entire media
    every_frame: bool = False  # run full-frame detection on every frame, for a timelapse
    previous_end_pts: float = -inf
    next_start_pts: float = inf

    def overlaps_neighbor(self, first_pts: int, last_pts: int) -> bool:
        """Return whether a neighboring segment covers any of `first_pts` to `last_pts`."""
        return first_pts <= self.previous_end_pts or last_pts >= self.next_start_pts


@dataclass(frozen=True)
class SampledFrame:
    """A frame that the tracker processes."""

    pts: int
    seconds: float
    decoded_count: int  # frames in the segment so far, including this one
    image: BrightenedImage
    starts_shot: bool
    motion: FrameMotion  # since the previous sampled frame
    full_frame_pass: Future[FrameDetections] | None
    is_panorama: bool = False

    def wait_for_detections(self) -> Array:
        """Return the (N, 16) full-frame detections, which are empty if this frame has no pass."""
        return self.full_frame_pass.result().detections if self.full_frame_pass else NO_DETECTIONS


def split_scan_segments(
    time_range: TimeRange | None,
    start_pts: Sequence[int],
    seconds_per_pts: float,
    every_frame: bool = False,
    config: ScanConfig = DEFAULT_SCAN_CONFIG,
) -> list[ScanSegment]:
    """Return overlapping segments that cover `time_range`, or one for the entire media if None.

    A segment begins at each of `start_pts` that is more than one overlap inside the range.
    """
    if time_range is None:
        return [ScanSegment()]
    first_pts, last_pts = time_range
    overlap_pts = round(config.tracking.history_seconds / seconds_per_pts)
    starts = [pts for pts in start_pts if first_pts + overlap_pts < pts < last_pts - overlap_pts]
    ends = [pts + overlap_pts for pts in starts]
    return [
        ScanSegment(TimeRange(start, end), every_frame, previous_end, next_start)
        for start, end, previous_end, next_start in zip(
            [first_pts, *starts], [*ends, last_pts], [-inf, *ends], [*starts, inf], strict=True
        )
    ]


def sample_frames(
    media: MediaSource,
    detector: FaceDetector,
    executor: Executor,
    segment: ScanSegment,
    config: ScanConfig,
) -> Generator[SampledFrame, None, None]:
    """Yield the sampled frames of `segment`, whose full-frame passes run on `executor`."""
    size, seconds_per_pts = compute_analysis_size(media), float(media.time_base)
    is_photo, sampling = not media.duration_seconds, config.sampling
    scheduler = DetectionScheduler(detector, executor, is_photo, config.schedule)
    motion_estimator = None
    last_sample_seconds = last_detection_seconds = -inf
    if time_range := segment.time_range:
        frames = iter_frames_between(media.iter_frames(time_range.first_pts), *time_range)
    else:
        frames = media.iter_frames()
    marked_frames = prefetch(
        _mark_shot_boundaries(frames, config.shot_boundaries), sampling.decode_prefetch_frames
    )
    with closing(frames), closing(marked_frames):
        for decoded_count, (frame, starts_shot, ends_shot) in enumerate(marked_frames, 1):
            # Sampling the next segment's first frame makes both sample the overlap in phase.
            starts_next_segment = frame.pts == segment.next_start_pts
            is_forced = starts_shot or ends_shot or segment.every_frame or starts_next_segment
            seconds = frame.pts * seconds_per_pts
            if not (is_forced or seconds - last_sample_seconds >= sampling.sample_interval_seconds):
                continue
            last_sample_seconds = seconds

            pixels = frame.to_bgr(size)
            wraps = is_panorama(pixels)
            if has_panorama_aspect(size):  # padded in either case, to keep the size constant
                pixels = pad_panorama(pixels, wraps)
            image = BrightenedImage(pixels)

            full_frame_pass = None
            if is_forced or seconds - last_detection_seconds >= sampling.detection_interval_seconds:
                last_detection_seconds = seconds
                full_frame_pass = scheduler.submit_frame(image, seconds, starts_shot, is_forced)
            motion_estimator = motion_estimator or MotionEstimator(image.size, config.camera_motion)
            motion = motion_estimator.estimate(image, starts_shot)
            yield SampledFrame(
                frame.pts,
                seconds,
                decoded_count,
                image,
                starts_shot,
                motion,
                full_frame_pass,
                wraps,
            )


def _mark_shot_boundaries(
    frames: Iterator[Frame], config: ShotBoundaryConfig
) -> Generator[tuple[Frame, bool, bool], None, None]:
    """Yield (frame, starts a shot, ends a shot) for each of `frames`."""
    detector = ShotBoundaryDetector(config)
    previous: tuple[Frame, bool] | None = None
    for frame in frames:
        starts_shot = detector.detect_boundary(frame.to_thumbnail(config.thumbnail_size))
        if previous:
            yield *previous, starts_shot
        previous = frame, starts_shot
    if previous:
        yield *previous, True
