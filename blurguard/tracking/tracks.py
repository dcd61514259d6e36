"""The track types: `Tracklet`, which grows during tracking, and the finished `FaceTrack`."""

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from blurguard.features.descriptor import ATTRIBUTE_NAMES, COLOR_BIN_COUNT, FaceDescriptor
from blurguard.utils.geometry import Array, interpolate

# The first axis of `FaceTrack.color_histograms`.
START_HISTOGRAM = 0
MEAN_HISTOGRAM = 1
END_HISTOGRAM = 2

INITIAL_CAPTURE_PERIOD_SECONDS = 0.25
MAX_CAPTURES = 48  # per tracklet, which bounds its memory


class TrackObserver(Protocol):
    """Extracts custom features from a few high-scoring detections of each track."""

    def capture(self, image: Array, detection: Array, /) -> Any:
        """Return the observation of `detection` in the BGR `image`."""

    def summarize(self, observations: list[Any], /) -> list[Any]:
        """Return what to store from the `observations` of one finished track."""


@dataclass(frozen=True, slots=True)
class FaceTrack:
    """One person's face over N consecutive sampled frames of one shot."""

    pts: Array  # (N,)
    boxes: Array  # (N, 4), in analysis pixels
    scores: Array  # (N,); 0 where the box was propagated, not detected
    residual_flow: Array  # (N,): body motion against the background, in face sizes per second
    attributes: Array  # one row per descriptor, in the order of ATTRIBUTE_NAMES
    color_histograms: Array  # (3, 2, COLOR_BIN_COUNT): at the start, on average, and at the end
    face_probability: float  # from detector scores and size alone
    observations: Sequence[Any] = ()  # from the `TrackObserver`
    context_features: Array | None = None  # the mean over the samples, if there are any
    context_sample_count: int = 0
    embeddings: Sequence[Array] = ()
    full_frame_scores: tuple[float, float] = (0, 0)  # maximum and mean
    human_probability: float = 1  # from all features; set by `filter_false_positives`
    roll_angles: Array | None = None  # (N,), in degrees; None if the face is always upright

    @property
    def detected_index_range(self) -> tuple[int, int]:
        """The indexes of the first and last detection."""
        (indexes,) = self.scores.nonzero()
        return int(indexes[0]), int(indexes[-1])

    def interpolate_boxes(self, pts: ArrayLike) -> Array:
        """Return the (..., 4) boxes at `pts`, held constant beyond the ends of the track."""
        return interpolate(self.pts, self.boxes, np.asarray(pts))


class FeatureSample(NamedTuple):
    """The outputs of the context encoder and the face embedder for one face in one frame."""

    pts: int
    context_features: Array | None
    embedding: Array | None


class Capture(NamedTuple):
    """What the `TrackObserver` extracted from one detection."""

    pts: int
    score: float
    observation: Any


class FrameRecords(NamedTuple):
    """A tracklet's per-frame values as arrays of length N, sorted by pts."""

    pts: Array
    boxes: Array
    scores: Array
    residual_flow: Array
    is_ambiguous: Array  # the box overlaps another track's, or has jumped
    roll_angles: Array


class DescriptorRecords(NamedTuple):
    """A tracklet's descriptors as arrays, sorted by pts."""

    pts: Array
    attributes: Array
    color_histograms: Array


@dataclass(eq=False)
class Tracklet:
    """The unprocessed record of one track, in the order of tracking, which is not time order.

    The values are in packed arrays, because a track may last for hours.
    """

    pts: "array[int]" = field(default_factory=lambda: array("q"))
    frame_values: "array[float]" = field(default_factory=lambda: array("f"))
    descriptor_pts: "array[int]" = field(default_factory=lambda: array("q"))
    descriptor_bytes: "array[int]" = field(default_factory=lambda: array("B"))  # float16
    full_frame_pts: "array[int]" = field(default_factory=lambda: array("q"))
    full_frame_scores: "array[float]" = field(default_factory=lambda: array("f"))
    captures: dict[int, Capture] = field(default_factory=dict)  # by period index
    capture_period_seconds: float = INITIAL_CAPTURE_PERIOD_SECONDS
    inferences: list[Future[None]] = field(default_factory=list)  # each adds a feature sample
    feature_samples: list[FeatureSample] = field(default_factory=list)

    def add_frame(
        self,
        pts: int,
        box: Sequence[float],
        score: float,
        residual_flow: float,
        is_ambiguous: bool,
        roll_degrees: float,
    ) -> None:
        """Append the values of one sampled frame; see `FrameRecords`."""
        self.pts.append(pts)
        self.frame_values.extend([*box, score, residual_flow, is_ambiguous, roll_degrees])

    def add_descriptor(self, pts: int, descriptor: FaceDescriptor) -> None:
        """Append the attributes and histograms of `descriptor`."""
        self.descriptor_pts.append(pts)
        values = np.append(descriptor.attributes, descriptor.color_histograms)
        self.descriptor_bytes.frombytes(values.astype(np.float16).tobytes())

    def add_full_frame_score(self, pts: int, score: float) -> None:
        """Append the `score` that full-frame detection gave this face, which is 0 for a miss."""
        self.full_frame_pts.append(pts)
        self.full_frame_scores.append(score)

    def add_capture(
        self, pts: int, seconds: float, score: float, observe: Callable[[], Any]
    ) -> None:
        """Store the result of `observe` if `score` is the best so far in the period at `seconds`.

        The period doubles whenever there are more than `MAX_CAPTURES`.
        """
        period = int(seconds // self.capture_period_seconds)
        if period not in self.captures or score > self.captures[period].score:
            self.captures[period] = Capture(pts, score, observe())
        if len(self.captures) > MAX_CAPTURES:
            best_last = sorted(self.captures.items(), key=lambda item: item[1].score)
            self.captures = {period // 2: capture for period, capture in best_last}
            self.capture_period_seconds *= 2

    def wait_for_features(self) -> list[FeatureSample]:
        """Return the feature samples sorted by pts, once all inferences have finished."""
        for inference in self.inferences:
            inference.result()
        return sorted(self.feature_samples, key=lambda sample: sample.pts)

    def to_picklable(self) -> "Tracklet":
        """Return a shallow copy that holds all feature samples and no futures."""
        return replace(self, feature_samples=self.wait_for_features(), inferences=[])

    def unpack_frames(self) -> FrameRecords:
        """Return the values given to `add_frame`."""
        order = np.argsort(self.pts)
        rows = np.array(self.frame_values).reshape(len(order), -1)[order]
        scores, residual_flow, ambiguity, roll_angles = rows[:, 4:].T
        pts = np.array(self.pts)[order]
        return FrameRecords(pts, rows[:, :4], scores, residual_flow, ambiguity > 0, roll_angles)

    def unpack_descriptors(self) -> DescriptorRecords:
        """Return the values given to `add_descriptor`."""
        order = np.argsort(self.descriptor_pts)
        rows = np.frombuffer(self.descriptor_bytes, np.float16).reshape(len(order), -1)[order]
        attributes, histograms = np.hsplit(rows, [len(ATTRIBUTE_NAMES)])
        histograms = histograms.reshape(-1, 2, COLOR_BIN_COUNT).astype(np.float32)
        return DescriptorRecords(np.array(self.descriptor_pts)[order], attributes, histograms)

    def get_detected_boxes(self, pts: Array) -> Array:
        """Return the (len(pts), 4) boxes at the ascending `pts`; NaN where none was detected."""
        frames = self.unpack_frames()
        is_detected = np.isin(frames.pts, pts) & (frames.scores > 0)
        boxes = np.full((len(pts), 4), np.nan)
        boxes[np.searchsorted(pts, frames.pts[is_detected])] = frames.boxes[is_detected]
        return boxes


def merge_tracklets(primary: Tracklet, secondary: Tracklet, seconds_per_pts: float) -> Tracklet:
    """Return one tracklet from two of the same face, which must have no running inferences.

    `secondary` supplies what precedes the start of `primary` and follows its last detection.
    """
    first_pts, last_pts = min(primary.pts), max(primary.pts)
    if max(secondary.pts) >= last_pts:
        frames = primary.unpack_frames()
        last_pts = int(frames.pts[frames.scores > 0].max())
    merged_arrays: dict[str, Any] = {}
    for pts_name, values_name in (
        ("pts", "frame_values"),
        ("descriptor_pts", "descriptor_bytes"),
        ("full_frame_pts", "full_frame_scores"),
    ):
        primary_pts = np.array(getattr(primary, pts_name))
        secondary_pts = np.array(getattr(secondary, pts_name))
        is_outside = (secondary_pts < first_pts) | (secondary_pts > last_pts)
        selected = np.append(primary_pts <= last_pts, is_outside)
        for name in (pts_name, values_name):
            combined = getattr(primary, name) + getattr(secondary, name)
            rows = np.frombuffer(combined, np.uint8).reshape(len(selected), -1)
            merged_arrays[name] = array(combined.typecode, rows[selected].tobytes())
    merged = Tracklet(
        **merged_arrays,
        captures=dict(primary.captures),
        capture_period_seconds=primary.capture_period_seconds,
        feature_samples=primary.feature_samples + secondary.feature_samples,
    )
    for capture in secondary.captures.values():
        observe = partial(getattr, capture, "observation")
        merged.add_capture(capture.pts, capture.pts * seconds_per_pts, capture.score, observe)
    return merged
