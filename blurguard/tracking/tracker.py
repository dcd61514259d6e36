"""Tracking by detection: forward in time, and backward from each face's first detection.

`TrackUpdater` moves tracks by one frame in either direction, `track_backward` replays the recent
frames for new tracks, and `Tracker` starts and ends tracks.
"""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from blurguard.detection.detections import BOX, NO_DETECTIONS, ROLL, SCORE
from blurguard.tracking.association import (
    associate_detections,
    associate_displaced_detections,
    blend_boxes,
    filter_unassigned,
    suppress_nested,
)
from blurguard.tracking.config import TrackingConfig
from blurguard.tracking.feature_extraction import TrackRecorder
from blurguard.tracking.propagation import (
    Prediction,
    TrackState,
    predict_boxes,
    predict_coasting_detections,
    update_motion,
)
from blurguard.tracking.roi_detection import RoiDetector
from blurguard.tracking.sampling import SampledFrame
from blurguard.tracking.tracks import Tracklet
from blurguard.utils.geometry import Array, compute_box_sizes


class HistoryEntry(NamedTuple):
    """A recent frame, and the detections in it that tracks have been assigned so far."""

    frame: SampledFrame
    assigned: list[Array]


class TrackerOutput(NamedTuple):
    """The result of `Tracker.update` for one frame."""

    ended_tracklets: list[Tracklet]
    stable_count: int  # tracks with a stable score in the previous frame
    jump_count: int  # those among them that have jumped or vanished in this one


class TrackUpdater:
    """One cycle of predict, detect, associate, propagate and record."""

    def __init__(
        self, roi_detector: RoiDetector, recorder: TrackRecorder, config: TrackingConfig
    ) -> None:
        self._roi_detector = roi_detector
        self._recorder = recorder
        self._config = config

    def start_tracks(self, entry: HistoryEntry, full_frame_detections: Array) -> list[TrackState]:
        """Return new tracks for those of `full_frame_detections` that `entry` has not assigned."""
        config = self._config
        candidates = filter_unassigned(full_frame_detections, entry.assigned, config)
        if not len(candidates):
            return []
        candidates = self._roi_detector.refine_detections(entry.frame.image, candidates)
        candidates = filter_unassigned(candidates, entry.assigned, config)
        candidates = candidates[candidates[:, SCORE] >= config.min_new_track_score]
        detections = suppress_nested(candidates, config)
        states = [
            TrackState(row[BOX], float(row[SCORE]), float(row[ROLL]), last_score=float(row[SCORE]))
            for row in detections
        ]
        if states:
            self._commit_matches(states, entry, dict(enumerate(detections)), elapsed_seconds=0)
        return states

    def advance_tracks(
        self,
        states: list[TrackState],
        previous_frame: SampledFrame,
        entry: HistoryEntry,
        camera_transform: Array,
        full_frame_detections: Array,
    ) -> None:
        """Move `states` from `previous_frame` to the frame of `entry`, which may be earlier.

        `camera_transform` (2, 3) maps the background in that direction.
        """
        config, frame = self._config, entry.frame
        elapsed_seconds = abs(frame.seconds - previous_frame.seconds)
        prediction = predict_boxes(states, camera_transform, elapsed_seconds, config)
        matches = self._match_tracks(states, prediction, entry, full_frame_detections)
        matches |= self._recover_tracks(states, prediction, entry, matches)

        boxes = prediction.boxes.copy()
        if indexes := list(matches):
            boxes[indexes] = blend_boxes(boxes[indexes], np.array(list(matches.values())))
        # KCF learns the background with the face, and the background holds it back from a fast one.
        sizes = compute_box_sizes(prediction.compensated_boxes)
        is_slow = (prediction.distances_px <= config.fast_motion_face_sizes * sizes).tolist()
        for index, state in enumerate(states):
            if index not in matches and is_slow[index]:
                boxes[index] = state.propagate_box(
                    previous_frame.image, frame.image, prediction.boxes[index], config
                )
        update_motion(states, boxes, prediction, config)
        self._commit_matches(states, entry, matches, elapsed_seconds)

    def _match_tracks(
        self,
        states: list[TrackState],
        prediction: Prediction,
        entry: HistoryEntry,
        full_frame_detections: Array,
    ) -> dict[int, Array]:
        config = self._config
        coasting: dict[int, Array] = {}
        if not entry.frame.full_frame_pass:
            coasting = predict_coasting_detections(states, prediction, config)
        detections = self._roi_detector.detect_tracked_faces(
            entry.frame, states, prediction.boxes, coasting, full_frame_detections
        )
        detections = filter_unassigned(detections, [*entry.assigned, *coasting.values()], config)
        return associate_detections(states, prediction, detections, coasting, config) | coasting

    def _recover_tracks(
        self,
        states: list[TrackState],
        prediction: Prediction,
        entry: HistoryEntry,
        matches: dict[int, Array],
    ) -> dict[int, Array]:
        """Match confident faces that have just vanished, which may have outrun the prediction."""
        config = self._config
        indexes = [
            index
            for index, state in enumerate(states)
            if index not in matches
            and not state.seconds_since_detection
            and state.last_score >= config.confident_score
        ]
        if not indexes:
            return {}
        vanished, boxes = [states[index] for index in indexes], prediction.boxes[indexes]
        detections = self._roi_detector.detect_displaced_faces(entry.frame.image, vanished, boxes)
        detections = filter_unassigned(detections, [*entry.assigned, *matches.values()], config)
        recovered = associate_displaced_detections(boxes, detections, config)
        return {indexes[row]: detection for row, detection in recovered.items()}

    def _commit_matches(
        self,
        states: list[TrackState],
        entry: HistoryEntry,
        matches: dict[int, Array],
        elapsed_seconds: float,
    ) -> None:
        # The recorder reads the score and roll of the previous detection, so it runs first.
        self._recorder.record_frame(entry.frame, states, matches, elapsed_seconds)
        for index, state in enumerate(states):
            state.update_detection(matches.get(index), elapsed_seconds)
        entry.assigned.extend(matches.values())


def track_backward(
    states: list[TrackState],
    history: Sequence[HistoryEntry],
    updater: TrackUpdater,
    timeout_seconds: float,
) -> list[TrackState]:
    """Extend the tracklets of `states`, which start at the end of `history`, to earlier frames.

    Returns the final backward state of each. It stops after `timeout_seconds` without a detection.
    """
    backward_states = [
        TrackState(state.box, state.best_score, state.roll_degrees, state.tracklet)
        for state in states
    ]
    active = backward_states
    for later, earlier in pairwise(reversed(history)):
        if not active:
            break
        camera_transform = cv2.invertAffineTransform(later.frame.motion.camera_transform)
        updater.advance_tracks(active, later.frame, earlier, camera_transform, NO_DETECTIONS)
        frame_size = earlier.frame.image.size
        active = [state for state in active if not state.is_lost(frame_size, timeout_seconds)]
    return backward_states


class Tracker:
    """Holds the live tracks and the frame history of the current shot."""

    def __init__(self, updater: TrackUpdater, config: TrackingConfig) -> None:
        self._updater = updater
        self._config = config
        self._states: list[TrackState] = []
        self._history: deque[HistoryEntry] = deque()

    def update(self, frame: SampledFrame) -> TrackerOutput:
        """Process the next `frame`. Returns the tracklets that have ended, and jump statistics."""
        config = self._config
        ended = self.finish() if frame.starts_shot else []
        entry, detections = HistoryEntry(frame, []), frame.wait_for_detections()
        stable = [
            state
            for state in self._states
            if not state.seconds_since_detection and state.last_score >= config.stable_score
        ]
        if self._states:
            previous_frame, transform = self._history[-1].frame, frame.motion.camera_transform
            self._updater.advance_tracks(self._states, previous_frame, entry, transform, detections)
        jump_count = sum(state.seconds_since_detection > 0 or state.has_jumped for state in stable)
        ended += self._remove_lost_tracks(frame)

        self._history.append(entry)
        new_states = self._updater.start_tracks(entry, detections)
        timeout_seconds = config.short_timeout_seconds
        backward_states = track_backward(new_states, self._history, self._updater, timeout_seconds)
        for state, backward_state in zip(new_states, backward_states, strict=True):
            state.merge_backward_state(backward_state)
        self._states += new_states

        while (
            frame.seconds - self._history[0].frame.seconds > config.history_seconds
            and len(self._history) > 2
        ):
            self._history.popleft()
        return TrackerOutput(ended, len(stable), jump_count)

    def get_detected_tracks(self) -> tuple[list[Tracklet], Array]:
        """Return the tracklets detected in the latest frame, and their (N, 16) detections."""
        states = [state for state in self._states if state.detection is not None]
        detections = np.array([state.detection for state in states])
        return [state.tracklet for state in states], detections

    def finish(self) -> list[Tracklet]:
        """End the shot. Returns the tracklets of all live tracks."""
        ended = [state.tracklet for state in self._states]
        self._states = []
        self._history.clear()
        return ended

    def _remove_lost_tracks(self, frame: SampledFrame) -> list[Tracklet]:
        config, lost = self._config, []
        for state in self._states:
            is_confident = state.best_score >= config.confident_score
            timeout = config.timeout_seconds if is_confident else config.short_timeout_seconds
            if state.is_lost(frame.image.size, timeout):
                lost.append(state)
        self._states = [state for state in self._states if state not in lost]
        return [state.tracklet for state in lost]
