"""Choosing the main person of a reference photo, and preparing their face for SFace."""

import cv2
import numpy as np
import onnx
import pytest
from helpers import SAMPLE, generate_background

import blurguard
from blurguard import Settings
from blurguard.detection.detector import load_face_detector
from blurguard.errors import UsageError
from blurguard.features import embedding
from blurguard.recognition.enrollment import enroll_from_photo


def test_photos_without_one_main_person_are_rejected(sample_frame, tmp_path):
    subject = sample_frame[:, 170:560]
    for image, message in (
        (generate_background(0), "no person"),
        (np.hstack([subject, subject]), "no clear main one"),
    ):
        cv2.imwrite(str(tmp_path / "a.png"), image)
        with pytest.raises(UsageError, match=message):
            blurguard.analyze(SAMPLE, Settings(keep=[tmp_path / "a.png"]))


def test_larger_face_at_the_edge_does_not_win_over_a_central_face(photos, tmp_path):
    head = cv2.imread(str(photos["subject"]))[90:290, 130:310]
    image = np.full((600, 400, 3), 128, np.uint8)
    image[400:, 110:290] = head
    face_detector, path = load_face_detector(Settings().models), tmp_path / "two.png"
    cv2.imwrite(str(path), image)
    enroll_from_photo(path, face_detector)
    image[130:250, 146:254] = cv2.resize(head, (108, 120), interpolation=cv2.INTER_AREA)
    cv2.imwrite(str(path), image)
    with pytest.raises(UsageError, match="no clear main one"):
        enroll_from_photo(path, face_detector)


def test_sface_preprocessing_equals_that_of_opencv(sample_frame, tmp_path):
    """A random network of SFace's shape amplifies any difference in the input."""
    weights = np.float32(np.random.default_rng(0).normal(0, 0.01, (128, 3, 112, 112)))
    graph = onnx.helper.make_graph(
        [
            onnx.helper.make_node("Conv", ["data", "w"], ["c"], kernel_shape=[112, 112]),
            onnx.helper.make_node("Flatten", ["c"], ["fc1"]),
        ],
        "random-sface",
        [onnx.helper.make_tensor_value_info("data", 1, [1, 3, 112, 112])],
        [onnx.helper.make_tensor_value_info("fc1", 1, [1, 128])],
        [onnx.numpy_helper.from_array(weights, "w")],
    )
    path, opsets = tmp_path / "net.onnx", [onnx.helper.make_opsetid("", 11)]
    onnx.save(onnx.helper.make_model(graph, ir_version=7, opset_imports=opsets), path)
    face = load_face_detector(Settings().models).detect_frame(sample_frame, 0.8)[0]
    opencv_model = cv2.FaceRecognizerSF.create(str(path), "")
    aligned = opencv_model.alignCrop(sample_frame, np.delete(face, [4, 15])[None])
    expected = opencv_model.feature(aligned)[0]
    actual = embedding.SFace(path).embed(embedding.align_face(sample_frame, face))
    assert actual @ expected / np.linalg.norm(expected) > 0.9999
