"""Shot boundary detection."""

import numpy as np
from helpers import generate_background

from blurguard.detection.shot_boundaries import ShotBoundaryDetector


def find_shot_starts(thumbnails):
    detector = ShotBoundaryDetector()
    return [index for index, image in enumerate(thumbnails) if detector.detect_boundary(image)]


def test_burst_of_motion_is_not_a_series_of_cuts_but_a_single_frame_is_a_shot():
    background, *unrelated = (
        generate_background(seed, (64 * 5, 36 * 5))[::5, ::5, 0] for seed in range(12)
    )
    burst = [np.hstack([image[:, :30], background[:, 30:]]) for image in unrelated]
    assert len(find_shot_starts([background] * 8 + burst)) <= 3
    assert find_shot_starts([background] * 8 + unrelated[:1] + [background] * 8) == [0, 8, 9]
