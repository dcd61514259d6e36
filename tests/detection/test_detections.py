"""Operations on detection arrays."""

import numpy as np
import pytest

from blurguard.detection.detections import (
    DETECTION_WIDTH,
    NO_DETECTIONS,
    ROLL,
    find_overlapping_scores,
    rotate_detections,
)
from blurguard.utils.geometry import compute_box_dimensions, compute_centers


@pytest.mark.parametrize("seed", range(5))
def test_rotation_is_invertible_and_90_degrees_swaps_width_and_height(seed):
    rng = np.random.default_rng(seed)
    detections = np.float32(rng.uniform(0, 100, (1, DETECTION_WIDTH)))
    detections[:, 2:4] += detections[:, :2]
    pivot, degrees = rng.uniform(0, 100, 2), rng.uniform(-179, 179)

    rotated = rotate_detections(detections, degrees, pivot, pivot)
    assert rotated[0, ROLL] == pytest.approx(degrees, abs=1e-3)
    restored = rotate_detections(rotated, -degrees, pivot, pivot)
    assert compute_centers(restored) == pytest.approx(compute_centers(detections), abs=1e-3)
    sideways = rotate_detections(detections, 90, pivot, pivot)
    expected_dimensions = compute_box_dimensions(detections)[:, ::-1]
    assert compute_box_dimensions(sideways) == pytest.approx(expected_dimensions, abs=1e-3)


def test_overlapping_score_is_the_best_one_or_zero():
    boxes = np.array([[0, 0, 10, 10], [50, 50, 60, 60]])
    detections = np.array([[0, 0, 10, 10, 0.5], [1, 1, 11, 11, 0.75], [20, 20, 30, 30, 1]])
    assert find_overlapping_scores(boxes, detections).tolist() == [0.75, 0]
    assert find_overlapping_scores(boxes, NO_DETECTIONS).tolist() == [0, 0]
