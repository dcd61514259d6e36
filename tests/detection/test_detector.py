"""`FaceDetector`, and the two YuNet backends."""

import logging

import cv2
import numpy as np
import pytest
from synthetic_people import load_sample_image

from blurguard import Settings
from blurguard.detection.detections import ROLL, SCORE
from blurguard.detection.detector import DetectorConfig, load_face_detector
from blurguard.detection.preprocessing import BrightenedImage, crop_square, rotate_image
from blurguard.detection.yunet import YUNET, CompiledYuNet, OnnxYuNet, load_yunet
from blurguard.errors import SetupError
from blurguard.runtime.model_store import locate_hub_model
from blurguard.utils.geometry import compute_box_sizes, compute_centers, compute_iou


@pytest.fixture(scope="module")
def image():
    return np.ascontiguousarray(load_sample_image()[..., ::-1])


@pytest.fixture
def without_yunet_file(monkeypatch):
    monkeypatch.setattr("blurguard.detection.yunet.locate_hub_model", lambda *_: None)


def test_mirrored_or_upscaled_detection_gives_the_same_boxes_and_landmarks(image):
    detector = load_face_detector(Settings().models)
    expected = detector.detect_frame(image, 0.7)
    for scale, mirror in ((1, True), (1.4, False), (1.4, True)):
        augmented = detector.detect_augmented(image, scale, mirror, 0.7)
        matched = augmented[compute_iou(expected[:, None], augmented).argmax(axis=1)]
        assert (np.abs(matched - expected).max(axis=1) < 0.2 * compute_box_sizes(expected)).all()


def test_rolled_face_in_a_long_strip_is_detected_in_bounded_tiles(image, monkeypatch):
    detector = load_face_detector(Settings().models)
    face = max(detector.detect_frame(image, 0.7), key=compute_box_sizes)
    crop = crop_square(image, compute_centers(face), 2 * float(compute_box_sizes(face)), 80)
    strip = np.full((80, 4000, 3), 128, np.uint8)
    strip[:, 2960:3040] = rotate_image(crop, -135, (80, 80))
    rotated_sides = []

    def record_rotation(*arguments):
        rotated = rotate_image(*arguments)
        rotated_sides.append(max(rotated.shape))
        return rotated

    monkeypatch.setattr("blurguard.detection.detector.rotate_image", record_rotation)
    (detection,) = detector.detect_rotated(BrightenedImage(strip), [135], strip.size)
    assert np.abs(compute_centers(detection) - (3000, 40)).max() < 10
    assert abs(detection[ROLL] - 135) < 30 and max(rotated_sides) < 800


def test_config_sets_the_default_threshold(image):
    default_detector = load_face_detector(Settings().models)
    strict_detector = load_face_detector(Settings().models, config=DetectorConfig(min_score=0.95))
    strict_scores = strict_detector.detect_frame(image)[:, SCORE]
    assert np.array_equal(strict_scores, default_detector.detect_frame(image, 0.95)[:, SCORE])
    assert not np.array_equal(strict_scores, default_detector.detect_frame(image)[:, SCORE])


def test_both_yunet_backends_agree_with_opencv(shared, image):
    pytest.importorskip("yuface")
    path = locate_hub_model(YUNET, shared / "models")
    expected = cv2.FaceDetectorYN.create(str(path), "", (960, 540), 0.7).detect(image)[1]
    expected[:, 2:4] += expected[:, :2]
    for backend, min_iou in ((OnnxYuNet(path, "cpu"), 0.98), (CompiledYuNet(), 0.8)):
        detections = backend.detect(image, 0.7)
        assert len(detections) == len(expected) == 4
        assert compute_iou(detections[:, None], expected).max(axis=1).min() > min_iou


def test_fallback_to_yuface_is_logged(without_yunet_file, tmp_path, caplog):
    pytest.importorskip("yuface")
    with caplog.at_level(logging.INFO, "blurguard"):
        assert isinstance(load_yunet(tmp_path, "cpu"), CompiledYuNet)
    assert "falling back to the slower yuface" in caplog.text


def test_missing_yunet_error_names_the_fix(without_yunet_file, tmp_path, monkeypatch):
    monkeypatch.setattr("blurguard.detection.yunet.find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"download face_detection_yunet.*--models"):
        load_yunet(tmp_path, "cpu")


def test_corrupt_model_file_is_rejected(tmp_path):
    (tmp_path / YUNET.file).write_bytes(b"not a model")
    with pytest.raises(SetupError, match="damaged"):
        locate_hub_model(YUNET, tmp_path)
