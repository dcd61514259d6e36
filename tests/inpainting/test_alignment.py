import cv2
import numpy as np
import pytest
from helpers import generate_background

from blurguard.inpainting.alignment import warp


@pytest.mark.parametrize(
    "matrix",
    [
        [[1, 0, 30], [0, 1, 20], [0, 0, 1]],
        [[1, 0, -30], [0, 1, 20], [0, 0, 1]],
        [[1, 0, 600], [0, 1, 20], [0, 0, 1]],
        [[1, 0, 30.4], [0, 1, 20], [0, 0, 1]],
        [[1.02, 0.05, 30], [-0.05, 1.02, 20], [1e-6, 0, 1]],
        [[1, 0, 30], [0, 1, 20], [2e-4, 0, 1]],
    ],
    ids=["integer shift", "off left", "off right", "subpixel shift", "rotation", "perspective"],
)
def test_fast_paths_match_the_perspective_warp(matrix):
    image, matrix = generate_background(0), np.array(matrix, float)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    expected = cv2.warpPerspective(image, matrix, (200, 150), None, flags, cv2.BORDER_REPLICATE)
    assert cv2.absdiff(warp(image, matrix, (200, 150)), expected).max() <= 3
