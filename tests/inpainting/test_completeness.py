from dataclasses import replace

import numpy as np
import pytest
from helpers import ArraySource, build_array_plan, generate_background

from blurguard.inpainting.completeness import ShotPresence, SideOffsetSample, is_removal_complete
from blurguard.inpainting.reference_frames import ReferenceFrame, extrapolate_exit
from blurguard.segmentation.person_masks import PersonMask


@pytest.mark.parametrize(
    "defect",
    [
        {"last": (40, False)},
        {"first": (0, False)},
        {"gap_count": 1},
        {"head_only_frames": 3},
        {"truncated_frames": 12},
    ],
    ids=["abrupt exit", "abrupt entry", "gap", "head only", "truncated"],
)
def test_incomplete_removal_is_rejected(defect):
    presence = ShotPresence(first=(0, True), last=(40, True))
    assert is_removal_complete([presence])
    assert not is_removal_complete([replace(presence, **defect)])


@pytest.mark.parametrize("direction", [1, -1], ids=["exit", "entry"])
@pytest.mark.parametrize(("speed", "expected"), [(0.9, True), (0.25, False), (0, False)])
def test_removal_is_rejected_if_a_slow_person_is_lost_at_the_side(speed, expected, direction):
    # The offset stays 0, at the side, for two extra frames.
    offsets = [speed * min(index - 10, 0) for index in range(13)][::direction]
    samples = [
        SideOffsetSample(index, offset, offset == -10 * speed < 0)
        for index, offset in enumerate(offsets)
    ]
    presence = ShotPresence(first=(0, True), last=(12, True), samples=samples)
    assert is_removal_complete([presence]) == expected


@pytest.mark.parametrize(("speed_px", "expected_extra_frames"), [(5, 7), (1, 0), (-5, 0)])
def test_mask_stays_at_the_side_until_a_slow_person_has_exited(speed_px, expected_extra_frames):
    mask = np.full((100, 40), 255, np.uint8)
    face_boxes = (
        np.array([630, 100, 650, 120]) + index * speed_px * np.array([1, 0, 1, 0])
        for index in range(-8, 1)
    )
    history = [PersonMask(face_box, (600, 80), mask, mask) for face_box in face_boxes]
    while person_mask := extrapolate_exit(history, 640):
        history.append(person_mask)
    assert len(history) == 9 + expected_extra_frames and history[-1].origin == (600, 80)


@pytest.mark.parametrize("face_px", [3, 30])
def test_entry_in_mid_frame_is_rejected_at_any_face_size(face_px):
    image, presence = generate_background(0), ShotPresence()
    reference = ReferenceFrame(1, 4, 0.13, 0, image, [])
    mask = np.full((7 * face_px, 2 * face_px), 255, np.uint8)
    face_box = np.array([300, 90, 300 + face_px, 90 + face_px])
    reference.bodies[1] = PersonMask(face_box, (300, 90), mask, mask)
    presence.record_frame(reference, 1, build_array_plan(ArraySource([image] * 9)))
    assert not is_removal_complete([presence])
