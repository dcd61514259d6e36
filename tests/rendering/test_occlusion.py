"""Masks that overlap the subject in a frame of the sample."""

import cv2
import numpy as np
import pytest
from helpers import ArraySource, build_array_plan, measure_detail_retention
from synthetic_people import load_sample_image, load_upper_body_crops, render_arrays

from blurguard import Settings
from blurguard.detection.detector import FaceDetector
from blurguard.detection.mediapipe_graphs import MediaPipeSegmenter

SUBJECT_FACE_BOX = (302, 131, 408, 262)


@pytest.fixture
def image():
    return load_sample_image()


@pytest.fixture
def network_calls(monkeypatch):
    """Return the list to which each inference call appends its method name."""
    calls = []

    def wrap_method(method):
        return lambda *args, **kwargs: calls.append(method.__name__) or method(*args, **kwargs)

    for owner, name in (
        (MediaPipeSegmenter, "segment_centered_person"),
        (MediaPipeSegmenter, "segment_people"),
        (FaceDetector, "detect_rois"),
    ):
        monkeypatch.setattr(owner, name, wrap_method(getattr(owner, name)))
    return calls


def render_last_frame(images, hidden_box):
    media = ArraySource(images)
    plan = build_array_plan(media)
    for verdict, box in (("keep", SUBJECT_FACE_BOX), ("hide", hidden_box)):
        plan.add_person(verdict=verdict, tracks=[[(pts, *box) for pts in range(len(images))]])
    return render_arrays(media, plan, Settings(style="solid"))[0][-1]


def paste_face(image, x, y):
    """Return a copy of `image` with a passer-by's face, whose box starts at (`x`, `y`)."""
    face = cv2.resize(load_upper_body_crops()[1][8:68, 15:65], (80, 95))
    pasted = image.copy()
    pasted[y - 20 : y + 75, x - 15 : x + 65] = face
    return pasted


@pytest.mark.parametrize("frame_count", [1, 6, 18], ids=["pose", "propagated", "resegmented"])
@pytest.mark.parametrize(
    ("hidden_box", "subject_area"),
    [
        ((215, 375, 275, 445), np.s_[375:445, 215:275]),
        ((325, 105, 385, 180), np.s_[115:180, 335:375]),
        ((270, 190, 440, 400), np.s_[190:380, 335:375]),
    ],
    ids=["chest", "hair", "large face"],
)
def test_mask_behind_a_subject_preserves_the_subject(image, hidden_box, subject_area, frame_count):
    output = render_last_frame([image] * frame_count, hidden_box)
    assert np.abs(output[subject_area].astype(int) - image[subject_area]).mean() < 1


@pytest.mark.parametrize(("x", "y"), [(335, 190), (330, 380), (400, 150)], ids=str)
def test_smaller_face_in_front_of_a_subject_is_covered(image, x, y):
    pasted = paste_face(image, x, y)
    output = render_last_frame([pasted], (x, y, x + 52, y + 62))
    assert measure_detail_retention(pasted, output, (x + 8, y + 10, x + 44, y + 52)) < 0.15


@pytest.mark.parametrize(("x", "y"), [(335, 190), (330, 380)], ids=["face", "chest"])
def test_previously_occluded_face_is_covered_in_its_first_visible_frame(image, x, y):
    pasted = paste_face(image, x, y)
    output = render_last_frame([image, image, pasted], (x, y, x + 52, y + 62))
    assert measure_detail_retention(pasted, output, (x + 8, y + 10, x + 44, y + 52)) < 0.15


def test_no_network_runs_for_a_mask_far_from_the_subject(image, network_calls):
    render_last_frame([image] * 3, (800, 100, 840, 150))
    assert not network_calls


def test_nearby_mask_without_overlap_costs_one_segmentation(image, network_calls):
    render_last_frame([image] * 30, (540, 100, 570, 140))
    assert sorted(network_calls) == ["segment_centered_person", "segment_people"]


def test_undetected_half_face_next_to_the_subjects_face_is_covered(image):
    output = render_last_frame([image], (385, 185, 445, 255))
    assert np.ptp(output[205:235, 415:440]) == 0
