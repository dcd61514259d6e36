"""Seeded property tests of the geometry helpers and `ShotIntervals`."""

import numpy as np
import pytest
from helpers import generate_random_track

from blurguard.utils.geometry import (
    compute_box_scale,
    compute_iou,
    fit_size,
    interpolate,
    match_greedy,
    simplify_path,
)
from blurguard.utils.intervals import ShotIntervals

pytestmark = pytest.mark.parametrize("seed", range(12))


def test_iou_is_symmetric_bounded_and_scale_invariant(seed):
    _, boxes = generate_random_track(np.random.default_rng(seed), 30)
    ious = compute_iou(boxes[:, None], boxes)
    assert np.allclose(ious, ious.T) and np.allclose(np.diag(ious), 1)
    assert ious.min() >= 0 and ious.max() <= 1 + 1e-9
    assert np.allclose(ious, compute_iou(3 * boxes[:, None] + 7, 3 * boxes + 7))


def test_a_simplified_path_stays_within_its_tolerance(seed):
    times, boxes = generate_random_track(np.random.default_rng(seed), 700)
    indexes = simplify_path(times, boxes, np.full(700, 8.0))
    assert len(indexes) < 700
    assert np.abs(interpolate(times[indexes], boxes[indexes], times) - boxes).max() <= 8


def test_greedy_matching_is_one_to_one_and_maximal(seed):
    cost_matrix = np.random.default_rng(seed).random((9, 6))
    rows, columns = zip(*match_greedy(cost_matrix, 0.3), strict=True)
    assert (
        len(set(rows)) == len(set(columns)) == len(rows) and cost_matrix[rows, columns].max() < 0.3
    )
    assert np.delete(np.delete(cost_matrix, rows, 0), columns, 1).min(initial=1) >= 0.3


def test_fit_size_keeps_the_aspect_ratio_within_max_pixels(seed):
    size = np.random.default_rng(seed).integers(100, 4000, 2).tolist()
    width, height = fit_size(size, 640 * 360)
    assert (width - 0.5) * (height - 0.5) <= 640 * 360 and width <= size[0]
    assert width / height == pytest.approx(size[0] / size[1], rel=0.02)
    assert compute_box_scale(size, (width, height)) * (0, 0, *size) == pytest.approx(
        (0, 0, width, height)
    )


def test_every_pts_lies_within_the_bounds_of_its_shot(seed):
    cuts = np.random.default_rng(seed).choice(range(11, 60), 5, replace=False).tolist()
    shots = ShotIntervals(10, cuts, 60)
    for pts in range(10, 61):
        first, last = shots.get_bounds(pts)
        assert first <= pts <= last and first in (10, *cuts) and last + 1 in (61, *cuts)
        assert shots.get_indices(first, last) == range(*np.add(shots.get_index(pts), (0, 1)))
