"""Blobs, the actor model, the assignment of detections, and seeking to the searched frames."""

import cv2
import numpy as np
import pytest
from helpers import ArraySource

from blurguard.media.frame import iter_frames_at
from blurguard.recognition.actor_detector import (
    ActorDetection,
    ActorDetectorConfig,
    apply_position_prior,
    assign_detections,
)
from blurguard.recognition.actor_model import ActorModel
from blurguard.recognition.descriptors import detect_blobs

LEFT_BOX = np.array([0, 0, 10, 10.0])
RIGHT_BOX = np.array([90, 0, 100, 10.0])


def test_blobs_have_color_position_and_shape(sample_frame):
    blobs = detect_blobs(cv2.resize(sample_frame, (320, 180), interpolation=cv2.INTER_AREA))
    orange_blobs = blobs[(blobs[:, 1] > 165) & (blobs[:, 2] > 165)]
    x, y = orange_blobs[orange_blobs[:, 3].argmax(), 7:]
    assert 55 < x < 170 and y > 100  # on the subject's suit
    wall_blobs = blobs[(blobs[:, 8] > 140) & (blobs[:, 7] > 230)]
    assert np.median(wall_blobs[:, 4]) > 0.7  # its rows of stones are wider than they are tall
    assert blobs[:, 4] + blobs[:, 5] == pytest.approx(1, abs=1e-4)


def test_one_blob_cannot_match_two_clusters():
    hair, left, right = (
        [90, 128, 128, -1, 0.5, 0.5, 0, x, y] for x, y in ((0, -1), (-0.1, 1), (0.1, 1))
    )
    model = ActorModel.fit([np.float32([hair, left, right])])
    assert model.score_crop(np.float32([hair, left, right])) > 0.95
    assert model.score_crop(np.float32([hair, left])) == pytest.approx(0.5**0.5, abs=0.05)
    assert model.score_crop(np.float32([left, right])) == 0


def test_two_actors_are_never_assigned_one_person():
    first, second = assign_detections(
        [
            [ActorDetection(LEFT_BOX, 5), ActorDetection(RIGHT_BOX, 4)],
            [ActorDetection(LEFT_BOX, 4.5)],
        ]
    )
    assert first.box is RIGHT_BOX and second.box is LEFT_BOX


def test_position_prior_favors_the_previous_position():
    detections = [ActorDetection(LEFT_BOX, 1), ActorDetection(RIGHT_BOX, 2)]
    assert assign_detections([apply_position_prior(detections, LEFT_BOX)])[0].box is LEFT_BOX


def test_detection_below_the_configured_threshold_is_not_assigned():
    detection = ActorDetection(LEFT_BOX, -9)
    assert assign_detections([[detection]]) == [None]
    assert (
        assign_detections([[detection]], ActorDetectorConfig(min_score_logit=-10))[0] is detection
    )


def test_distant_frames_are_reached_by_seeking(monkeypatch):
    media, seek_targets = ArraySource([np.zeros((8, 8, 3), np.uint8)] * 40, 1), []
    iter_frames = media.iter_frames
    monkeypatch.setattr(
        media, "iter_frames", lambda seek_pts: seek_targets.append(seek_pts) or iter_frames()
    )
    assert [frame.pts for _, frame in iter_frames_at(media, [3, 5, 30])] == [3, 5, 30]
    assert seek_targets == [3, 30]
