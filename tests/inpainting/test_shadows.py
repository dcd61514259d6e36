import cv2
import numpy as np
import pytest
from helpers import generate_background

from blurguard.inpainting.alignment import IDENTITY
from blurguard.inpainting.reference_frames import ReferenceFrame
from blurguard.inpainting.shadows import detect_shadows
from blurguard.inpainting.sliding_window import AlignedReference
from blurguard.segmentation.person_masks import PersonMask

FRAME_SIZE = (640, 360)
SHADOW_AREA = np.s_[250:290, 330:400]


@pytest.fixture
def background():
    return cv2.GaussianBlur(generate_background(0), (0, 0), 1)


def detect_shadow_mask(image, other_image):
    anchor = ReferenceFrame(0, 0, 0, 0, image, [])
    mask = np.full((200, 50), 255, np.uint8)
    anchor.bodies[1] = PersonMask(np.array([290, 90, 320, 125]), (280, 90), mask, mask)
    views = [
        AlignedReference(ReferenceFrame(index, index, index, 0, other_image, []), IDENTITY)
        for index in (1, 2)
    ]
    shadow = detect_shadows(anchor, [1], views).get(1)
    return shadow and shadow.to_frame_mask(FRAME_SIZE)


@pytest.mark.parametrize("exposure", [0.85, 1, 1.15])
def test_weak_shadow_is_detected_at_any_exposure(background, exposure):
    image = background.copy()
    image[SHADOW_AREA] = 0.9 * image[SHADOW_AREA]
    shadow = detect_shadow_mask(image, cv2.convertScaleAbs(background, alpha=exposure))
    assert shadow[SHADOW_AREA].all() and not shadow[:200, 360:].any()


def test_adjacent_dark_object_is_not_a_shadow(background):
    image = background.copy()
    image[220:290, 335:370] = 20
    assert not detect_shadow_mask(image, background)[225:285, 340:365].any()


def test_parallax_is_not_a_shadow(background):
    assert detect_shadow_mask(background, np.roll(background, 6, axis=1)) is None
