"""The tracker's detection requests: which regions of interest (ROIs) it checks, at which roll."""

from collections.abc import Collection

import numpy as np

from blurguard.detection.detections import ROLL, SCORE, suppress_duplicates
from blurguard.detection.detector import FaceDetector
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.tracking.config import TrackingConfig
from blurguard.tracking.propagation import TrackState
from blurguard.tracking.sampling import SampledFrame
from blurguard.utils.geometry import Array, compute_box_sizes


class RoiDetector:
    """Runs the detector around tracks. Each method returns (M, 16) detections."""

    def __init__(self, detector: FaceDetector, config: TrackingConfig) -> None:
        self._detector = detector
        self._config = config

    def refine_detections(self, image: BrightenedImage, detections: Array) -> Array:
        """Return, for each face, the better of its full-frame row in `detections` and its ROI's."""
        roi_detections = self._detector.detect_rois(image, detections)
        return suppress_duplicates(np.concatenate([detections, roi_detections]))

    def detect_tracked_faces(
        self,
        frame: SampledFrame,
        states: list[TrackState],
        predicted_boxes: Array,
        coasting_indexes: Collection[int],
        full_frame_detections: Array,
    ) -> Array:
        """Return the faces at `predicted_boxes` (N, 4), merged with `full_frame_detections`.

        The `states` at `coasting_indexes` get no ROI.
        """
        # In a crowd, a track that has long been undetected waits for the next full-frame pass.
        is_deferring = len(states) >= self._config.min_crowd_tracks and not frame.full_frame_pass
        max_missed_seconds = self._config.padding_seconds if is_deferring else np.inf
        selected = [
            index not in coasting_indexes and state.seconds_since_detection <= max_missed_seconds
            for index, state in enumerate(states)
        ]
        roll_angles = np.array([state.roll_degrees for state in states])
        detections = self._detector.detect_rois(
            frame.image, predicted_boxes[selected], roll_angles=roll_angles[selected]
        )
        if not frame.full_frame_pass:
            return detections
        rolled = self._detect_rolled_faces(frame.image, states, predicted_boxes, roll_angles)
        return suppress_duplicates(np.concatenate([detections, full_frame_detections, rolled]))

    def detect_displaced_faces(
        self, image: BrightenedImage, states: list[TrackState], predicted_boxes: Array
    ) -> Array:
        """Return the confident faces left and right of the `predicted_boxes` (N, 4) of `states`."""
        offset = self._config.recovery_offset_face_sizes
        shifts = compute_box_sizes(predicted_boxes)[:, None] * np.array([offset, 0, offset, 0])
        rois = np.concatenate([predicted_boxes - shifts, predicted_boxes + shifts])
        roll_angles = np.tile([state.roll_degrees for state in states], 2)
        return self._detector.detect_rois(image, rois, self._config.confident_score, roll_angles)

    def _detect_rolled_faces(
        self,
        image: BrightenedImage,
        states: list[TrackState],
        predicted_boxes: Array,
        roll_angles: Array,
    ) -> Array:
        """Try other angles: a stable face that fades may be rolling, and a rolled one rising."""
        config, step_degrees = self._config, self._config.roll_step_degrees
        has_faded = [
            state.best_score >= config.stable_score
            and (state.last_score < config.confident_score or state.seconds_since_detection > 0)
            for state in states
        ]
        is_large = compute_box_sizes(predicted_boxes) > config.min_rolled_face_px
        indexes = np.flatnonzero((has_faded & is_large) | (roll_angles != 0))
        current_angles = roll_angles[indexes]
        roi_angles = np.concatenate([current_angles - step_degrees, current_angles + step_degrees])
        roi_angles[np.abs(roi_angles) < step_degrees / 2] = 0
        rois = np.tile(predicted_boxes[indexes], (2, 1))
        detections = self._detector.detect_rois(image, rois, config.confident_score, roi_angles)
        detections[detections[:, ROLL] != 0, SCORE] -= config.roll_score_penalty
        return detections
