"""Auditing an output for exposed faces."""

import cv2
import numpy as np
import pytest
from helpers import ArraySource, build_array_plan, build_empty_plan, generate_background
from synthetic_people import load_upper_body_crops, paste_upper_body

import blurguard
from blurguard import Settings
from blurguard.media.auxiliary_video import write_still_video
from blurguard.pipeline.verify import AuditConfig, Finding, find_exposed_faces
from blurguard.progress import discard_progress


@pytest.fixture(scope="module")
def face_image():
    """A 640x360 RGB image with one face, centered at (320, 156)."""
    return paste_upper_body(generate_background(0), load_upper_body_crops()[0], 320)


def audit_image(image, *people, **options):
    media = ArraySource([image] * 9)
    plan = build_array_plan(media)
    for fields in people:
        plan.add_person(**fields)
    return find_exposed_faces(media, plan, Settings(), discard_progress, **options)


@pytest.mark.parametrize("degrees", [0, 45, 90, 180, 225])
def test_the_audit_detects_a_face_at_any_angle(face_image, degrees):
    rotation = cv2.getRotationMatrix2D((320, 156), degrees, 1.5)
    (finding,) = audit_image(cv2.warpAffine(face_image, rotation, (640, 360)))
    assert np.reshape(finding.box, (2, 2)).mean(axis=0) == pytest.approx((320, 156), abs=15)


def test_only_a_kept_face_or_a_clear_area_explains_a_detection(face_image):
    kept = {"verdict": "keep", "tracks": [[(pts, 300, 132, 340, 180) for pts in (0, 8)]]}
    assert not audit_image(face_image, kept)
    assert audit_image(face_image, kept | {"kind": "region"})
    assert not audit_image(face_image, kept | {"kind": "clear"})


def test_the_score_thresholds_come_from_the_config(face_image):
    assert not audit_image(face_image, config=AuditConfig(min_peak_score=2, min_median_score=2))


def test_a_later_pass_searches_only_around_the_masked_findings(face_image):
    media = ArraySource([face_image[60:260, 220:420]] * 90)
    masked = Finding(1.4, 1.6, (0, 0, 9, 9), 1, [])
    plan = build_array_plan(media)
    (finding,) = find_exposed_faces(media, plan, Settings(), discard_progress, [masked])
    assert (finding.start, finding.end) == pytest.approx((0.6, 2.4), abs=0.05)


def test_a_thorough_render_masks_a_missed_face_without_changing_the_plan(face_image, tmp_path):
    source = tmp_path / "a.mp4"
    write_still_video(cv2.cvtColor(face_image[60:260, 220:420], cv2.COLOR_RGB2BGR), 3, source)
    plan = build_empty_plan(source)
    result = blurguard.render(plan, tmp_path / "out.mp4", Settings(thorough=True, style="solid"))
    assert (result.hidden, plan.people, list(result.seconds)) == (1, [], ["render", "verify"])
