"""Feature extraction during tracking.

`TrackRecorder` takes the cheap measurements in every sampled frame. `FeatureSampler` schedules the
context encoder and the face embedder, which are too expensive for that.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from blurguard.detection.detections import (
    BOX,
    NMS_IOU,
    SCORE,
    find_overlapping_scores,
    rotate_detections,
)
from blurguard.detection.preprocessing import rotate_image
from blurguard.features.descriptor import FaceDescriptor, compute_face_descriptor
from blurguard.features.dinov2 import Dinov2Encoder, resize_to_patch_grid
from blurguard.features.embedding import FaceEmbedder, align_face, score_face_quality
from blurguard.tracking.config import FeatureExtractionConfig
from blurguard.tracking.propagation import BOX_AXES, TrackState
from blurguard.tracking.sampling import SampledFrame
from blurguard.tracking.tracks import FeatureSample, Tracklet, TrackObserver
from blurguard.utils.geometry import (
    Array,
    compute_box_scale,
    compute_box_sizes,
    compute_centers,
    compute_iou,
    get_image_size,
)


class TrackRecorder:
    """Appends each frame's boxes, scores, residual flow and descriptors to the tracklets."""

    def __init__(self, observer: TrackObserver | None, config: FeatureExtractionConfig) -> None:
        self._observer = observer
        self._config = config
        self._last_descriptors = WeakKeyDictionary[TrackState, FaceDescriptor]()

    def record_frame(
        self,
        frame: SampledFrame,
        states: list[TrackState],
        matches: dict[int, Array],
        elapsed_seconds: float,
    ) -> None:
        """Record `states` in `frame`, `elapsed_seconds` from their previous frame (0 if none).

        `matches` holds the detection of each matched track, by index into `states`.
        """
        boxes = np.array([state.box for state in states])
        flows = self._measure_body_flow(frame, boxes, elapsed_seconds)
        overlap_counts = (compute_iou(boxes[:, None], boxes) > self._config.crossing_iou).sum(
            axis=1
        )
        crossings = (overlap_counts > 1).tolist()  # each box overlaps itself
        rows = zip(states, boxes.tolist(), flows.tolist(), crossings, strict=True)
        for index, (state, box, flow, is_crossing) in enumerate(rows):
            score = float(matches[index][SCORE]) if index in matches else 0
            is_ambiguous = is_crossing or state.has_jumped
            state.tracklet.add_frame(frame.pts, box, score, flow, is_ambiguous, state.roll_degrees)
        if not frame.full_frame_pass:
            return
        scores = find_overlapping_scores(boxes, frame.wait_for_detections(), NMS_IOU).tolist()
        for index, (state, score) in enumerate(zip(states, scores, strict=True)):
            if state.roll_degrees:  # a full-frame pass tries few angles, so its miss is no evidence
                score = max(score, state.last_score)
            state.tracklet.add_full_frame_score(frame.pts, score)
            if index in matches:
                self._record_appearance(frame, state, matches[index])

    def _measure_body_flow(
        self, frame: SampledFrame, boxes: Array, elapsed_seconds: float
    ) -> Array:
        """Return the residual flow below each face in face sizes per second, or NaN if unknown."""
        sizes = compute_box_sizes(boxes)
        if not elapsed_seconds:
            return np.full_like(sizes, np.nan)
        offsets = sizes[:, None] * self._config.body_region_face_sizes
        bodies = compute_centers(boxes)[:, BOX_AXES] + offsets
        return frame.motion.measure_residual_flow(bodies) / sizes / elapsed_seconds

    def _record_appearance(self, frame: SampledFrame, state: TrackState, detection: Array) -> None:
        previous = self._last_descriptors.get(state)
        descriptor = compute_face_descriptor(frame.image, detection, previous)
        self._last_descriptors[state] = descriptor
        state.tracklet.add_descriptor(frame.pts, descriptor)
        if self._observer:
            observe = partial(self._observer.capture, frame.image.original, detection)
            state.tracklet.add_capture(frame.pts, frame.seconds, float(detection[SCORE]), observe)


@dataclass
class _SampleSchedule:
    """The sampling history of one tracklet."""

    sample_count: int = 0
    embedding_count: int = 0
    due_seconds: float = -inf
    interval_seconds: float = 0

    def postpone(self, now_seconds: float, config: FeatureExtractionConfig) -> None:
        grown_seconds = config.interval_growth_factor * self.interval_seconds
        interval_seconds = grown_seconds or config.initial_interval_seconds
        self.interval_seconds = min(interval_seconds, config.max_interval_seconds)
        self.due_seconds = now_seconds + self.interval_seconds


class FeatureSampler:
    """Submits inferences to an executor, within a token-bucket budget.

    The schedule never depends on an inference's result, so they can run beside the tracker and
    finish in any order.
    """

    def __init__(
        self,
        context_encoder: Dinov2Encoder | None,
        face_embedder: FaceEmbedder | None,
        executor: Executor,
        config: FeatureExtractionConfig,
    ) -> None:
        self._context_encoder = context_encoder
        self._face_embedder = face_embedder
        self._executor = executor
        self._config = config
        self._schedules = WeakKeyDictionary[Tracklet, _SampleSchedule]()
        self._balance = float(config.bucket_capacity)
        self._last_refill_seconds = 0.0
        self._last_cut_seconds = 0.0
        self.inference_count = 0

    def sample_frame(
        self,
        frame: SampledFrame,
        tracklets: Sequence[Tracklet],
        detections: Array,
        rotation_degrees: int,
    ) -> None:
        """Submit an inference on `frame` if it could change the verdict on one of `tracklets`.

        `detections` (N, 16) are theirs in this frame, whose faces have `rotation_degrees` of roll.
        """
        config = self._config
        self._refill_bucket(frame)
        if not (self._context_encoder or self._face_embedder) or not tracklets or self._balance < 1:
            return
        schedules = [self._schedules.setdefault(item, _SampleSchedule()) for item in tracklets]
        is_prominent, may_be_false = self._classify_faces(frame, detections)
        is_due = np.array([frame.seconds >= schedule.due_seconds for schedule in schedules])
        is_new = np.array([not schedule.sample_count for schedule in schedules])
        # The last token is reserved for a track that has no sample.
        is_eligible = is_due if self._balance >= 2 else is_new
        if not ((is_prominent | may_be_false) & is_eligible).any():
            return
        self._balance -= 1
        self.inference_count += 1

        indexes = [
            index
            for index, schedule in enumerate(schedules)
            if is_due[index] or schedule.sample_count < config.max_incidental_samples
        ]
        tracklets = [tracklets[index] for index in indexes]
        schedules = [schedules[index] for index in indexes]
        detections = detections[indexes]
        face_crops = {
            row: align_face(frame.image.original, detections[row])
            for row in self._select_faces_to_embed(schedules, detections, is_prominent[indexes])
        }
        inference = self._executor.submit(
            self._run_inference, frame, tracklets, detections, face_crops, rotation_degrees
        )
        for row, (tracklet, schedule) in enumerate(zip(tracklets, schedules, strict=True)):
            tracklet.inferences.append(inference)
            schedule.sample_count += 1
            schedule.embedding_count += row in face_crops
            if frame.seconds >= schedule.due_seconds:
                schedule.postpone(frame.seconds, config)

    def _refill_bucket(self, frame: SampledFrame) -> None:
        config = self._config
        rate, time_fraction = config.inferences_per_minute / 60, config.time_refill_fraction
        tokens = time_fraction * rate * abs(frame.seconds - self._last_refill_seconds)
        if frame.starts_shot:
            shot_seconds = abs(frame.seconds - self._last_cut_seconds)
            tokens += min((1 - time_fraction) * rate * shot_seconds, 1)
            self._last_cut_seconds = frame.seconds
        self._balance = min(self._balance + tokens, config.bucket_capacity)
        self._last_refill_seconds = frame.seconds

    def _classify_faces(self, frame: SampledFrame, detections: Array) -> tuple[Array, Array]:
        """Return which faces may be subjects, and which may be false positives that matter."""
        config, sizes = self._config, compute_box_sizes(detections)
        is_high_confidence = detections[:, SCORE] >= config.high_confidence_score
        min_subject_px = max(
            sizes[is_high_confidence].max(initial=0) / config.max_subject_size_ratio,
            config.min_subject_size_fraction * np.sqrt(np.prod(frame.image.size)),
        )
        return sizes > min_subject_px, ~is_high_confidence & (len(sizes) < config.min_crowd_faces)

    def _select_faces_to_embed(
        self, schedules: list[_SampleSchedule], detections: Array, is_prominent: Array
    ) -> list[int]:
        if not self._face_embedder:
            return []
        config = self._config
        rows = [
            row
            for row in np.flatnonzero(is_prominent).tolist()
            if schedules[row].embedding_count < config.max_embeddings_per_track
            and score_face_quality(detections[row], config.face_quality)
        ]
        rows.sort(key=lambda row: schedules[row].embedding_count)
        return rows[: config.max_embeddings_per_inference]

    def _run_inference(
        self,
        frame: SampledFrame,
        tracklets: Sequence[Tracklet],
        detections: Array,
        face_crops: dict[int, Array],
        rotation_degrees: int,
    ) -> None:
        all_features = None
        if encoder := self._context_encoder:
            image = frame.image.original
            all_features = _encode_upright(encoder, image, detections, rotation_degrees)
        for row, tracklet in enumerate(tracklets):
            features = None if all_features is None else all_features[row].copy()
            embedding = None
            if self._face_embedder and row in face_crops:
                embedding = self._face_embedder.embed(face_crops[row])
            tracklet.feature_samples.append(FeatureSample(frame.pts, features, embedding))


def _encode_upright(
    encoder: Dinov2Encoder, image: Array, detections: Array, rotation_degrees: int
) -> Array:
    """Return the context features of `detections`, after undoing the rotation of `image`."""
    if rotation_degrees:
        upright = rotate_image(image, rotation_degrees)
        center, upright_center = np.divide([get_image_size(image), get_image_size(upright)], 2)
        detections = rotate_detections(detections, -rotation_degrees, center, upright_center)
        image = upright
    resized = resize_to_patch_grid(image)
    boxes = detections[:, BOX] * compute_box_scale(get_image_size(image), get_image_size(resized))
    return encoder.extract_context_features(resized, boxes)
