"""The state of a live track, and its propagation by a velocity model and by KCF."""

from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from blurguard.detection.detections import BOX, ROLL, SCORE, transform_detections
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.tracking.camera_motion import warp_boxes
from blurguard.tracking.config import TrackingConfig
from blurguard.tracking.tracks import Tracklet
from blurguard.utils.geometry import (
    Array,
    Size,
    compute_box_dimensions,
    compute_box_sizes,
    compute_centers,
    compute_norms,
    has_overlap,
)

BOX_AXES = [0, 1, 0, 1]  # repeats an (x, y) pair over the four edges of a box

# KCF's cost grows with the box, and it copies the entire image that it is given.
KCF_BOX_PX = 16
KCF_CROP_PX = 3 * KCF_BOX_PX
KCF_SIDE_RANGE_PX = (8, KCF_CROP_PX - 8)  # for a box that is far from square


class KcfTracker:
    """KCF on small crops that move with the box, so its cost is independent of the face's size."""

    def __init__(self, image: BrightenedImage, box: Array, min_response: float) -> None:
        parameters = cv2.TrackerKCF_Params()
        parameters.detect_thresh = min_response
        self._tracker = cv2.TrackerKCF_create(parameters)
        self._span_px = float(compute_box_sizes(box)) * KCF_CROP_PX / KCF_BOX_PX
        even_sides = np.round(compute_box_dimensions(box) * KCF_CROP_PX / self._span_px / 2) * 2
        sides = np.clip(even_sides, *KCF_SIDE_RANGE_PX).astype(int)
        self._corner = self._initial_corner = (KCF_CROP_PX - sides) // 2
        crop = image.crop(compute_centers(box), self._span_px, KCF_CROP_PX)
        self._tracker.init(crop, (*self._corner.tolist(), *sides.tolist()))
        self._tracker.update(crop)  # the first update only learns the target

    def locate(self, image: BrightenedImage, predicted_box: Array) -> Array | None:
        """Return the target's box near `predicted_box` in `image`, or None if nothing matches."""
        scale = self._span_px / KCF_CROP_PX
        # KCF searches around its previous result, so the crop puts the prediction there.
        center = compute_centers(predicted_box) - (self._corner - self._initial_corner) * scale
        success, (x, y, _, _) = self._tracker.update(image.crop(center, self._span_px, KCF_CROP_PX))
        if not success:
            return None
        shift, self._corner = np.array([x, y]) - self._corner, np.array([x, y])
        return predicted_box + np.tile(shift * scale, 2)

    @property
    def needs_reset(self) -> bool:
        """Whether the box has drifted too close to the edge of the crop."""
        return bool(np.abs(self._corner - self._initial_corner).max() > KCF_BOX_PX / 2)


@dataclass(eq=False)
class TrackState:
    """A live track in one direction of time. Velocities are in pixels per second."""

    box: Array
    best_score: float
    roll_degrees: float = 0
    tracklet: Tracklet = field(default_factory=Tracklet)
    last_score: float = 1
    detection: Array | None = None  # in the latest frame
    seconds_since_detection: float = 0
    velocity: Array = field(default_factory=lambda: np.zeros(2))  # against the background
    initial_velocity: Array | None = None
    has_jumped: bool = False  # so far from the prediction that it may be another person
    _kcf: KcfTracker | None = None
    _kcf_failure_count: int = 0

    def propagate_box(
        self,
        previous_image: BrightenedImage,
        image: BrightenedImage,
        predicted_box: Array,
        config: TrackingConfig,
    ) -> Array:
        """Return the undetected face's box in `image`: from KCF, or else `predicted_box`."""
        if (
            self.best_score < config.confident_score  # such a track times out soon anyway
            or self._kcf_failure_count >= config.max_kcf_failures
            or compute_box_sizes(predicted_box) < config.min_kcf_face_px
        ):
            return predicted_box
        if self._kcf is None or self._kcf.needs_reset:
            self._kcf = KcfTracker(previous_image, self.box, config.min_kcf_response)
        box = self._kcf.locate(image, predicted_box)
        self._kcf_failure_count = self._kcf_failure_count + 1 if box is None else 0
        return predicted_box if box is None else box

    def update_detection(self, detection: Array | None, elapsed_seconds: float) -> None:
        """Account for the latest frame's `detection`, or for a miss if it is None."""
        self.detection = detection
        if detection is None:
            self.seconds_since_detection += elapsed_seconds
            return
        self.last_score, self.roll_degrees = float(detection[SCORE]), float(detection[ROLL])
        self.best_score = max(self.best_score, self.last_score)
        self.seconds_since_detection = 0
        self._kcf, self._kcf_failure_count = None, 0

    def merge_backward_state(self, backward: "TrackState") -> None:
        """Adopt the best score and the velocity that `backward` tracking has measured."""
        self.best_score = backward.best_score
        if backward.initial_velocity is not None:
            self.velocity = self.initial_velocity = -backward.initial_velocity

    def is_lost(self, frame_size: Size, timeout_seconds: float) -> bool:
        """Return whether the face is undetected, and either timed out or outside the frame."""
        return self.seconds_since_detection > 0 and (
            self.seconds_since_detection > timeout_seconds
            or not has_overlap(self.box.tolist(), (0, 0, *frame_size))
        )


class Prediction(NamedTuple):
    """The predicted positions of N tracks in the next frame."""

    boxes: Array  # (N, 4), from the camera's motion and the faces' velocities
    compensated_boxes: Array  # (N, 4), from the camera's motion alone
    velocities: Array  # (N, 2)
    elapsed_seconds: float

    @property
    def distances_px(self) -> Array:
        """How far each face moves against the background at its current velocity."""
        return compute_norms(self.velocities) * self.elapsed_seconds


def predict_boxes(
    states: list[TrackState],
    camera_transform: Array,
    elapsed_seconds: float,
    config: TrackingConfig,
) -> Prediction:
    """Return the prediction for `states` after `camera_transform` (2, 3) and `elapsed_seconds`."""
    compensated_boxes = warp_boxes(np.array([state.box for state in states]), camera_transform)
    velocities = np.array([state.velocity for state in states])
    shifts = velocities[:, BOX_AXES] * min(elapsed_seconds, config.max_prediction_seconds)
    return Prediction(compensated_boxes + shifts, compensated_boxes, velocities, elapsed_seconds)


def predict_coasting_detections(
    states: list[TrackState], prediction: Prediction, config: TrackingConfig
) -> dict[int, Array]:
    """Return, by index into `states`, substitute detections for the tracks that can skip an ROI.

    Each is the track's previous detection, moved to its predicted box.
    """
    if len(states) < config.min_crowd_tracks:
        return {}
    sizes = compute_box_sizes(prediction.boxes)
    is_steady = prediction.distances_px < config.max_coasting_motion_face_sizes * sizes
    is_small = sizes < config.max_coasting_face_px
    can_coast = (sizes < config.always_coasting_face_px) | (is_small & is_steady)
    previous_by_index = {
        index: state.detection
        for index, state in enumerate(states)
        if can_coast[index]
        and state.detection is not None
        and state.initial_velocity is not None
        and state.last_score >= config.confident_score
        and not state.has_jumped
    }
    if not previous_by_index:
        return {}
    previous = np.array(list(previous_by_index.values()))
    boxes = prediction.boxes[list(previous_by_index)]
    offsets = compute_centers(boxes) - compute_centers(previous)
    detections = transform_detections(previous, 1, offsets)
    detections[:, BOX] = boxes
    return dict(zip(previous_by_index, detections, strict=True))


def update_motion(
    states: list[TrackState], boxes: Array, prediction: Prediction, config: TrackingConfig
) -> None:
    """Move `states` to `boxes` (N, 4) and update their velocities, vectorized over the tracks."""
    centers, sizes = compute_centers(boxes), compute_box_sizes(boxes)
    elapsed_seconds = prediction.elapsed_seconds
    measured = (centers - compute_centers(prediction.compensated_boxes)) / elapsed_seconds
    for state, velocity in zip(states, measured, strict=True):
        if state.initial_velocity is None:
            state.initial_velocity = state.velocity = velocity
    previous = np.array([state.velocity for state in states])
    # Small displacements are mostly jitter, and are damped. Large ones are real.
    is_fast = compute_norms(measured) * elapsed_seconds > config.fast_motion_face_sizes * sizes
    was_detected = [not state.seconds_since_detection for state in states]
    velocities = np.where(
        (is_fast & was_detected)[:, None],
        config.fast_measured_weight * measured + config.fast_previous_weight * previous,
        config.slow_measured_weight * measured + config.slow_previous_weight * previous,
    )
    errors = compute_norms(centers - compute_centers(prediction.boxes))
    jumps = (errors > config.jump_face_sizes * sizes).tolist()
    for state, box, velocity, has_jumped in zip(states, boxes, velocities, jumps, strict=True):
        state.box, state.velocity, state.has_jumped = box, velocity, has_jumped
