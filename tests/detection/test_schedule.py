"""The coarse passes between fine ones save time, and must not lose any small face."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy

import cv2
import numpy as np
import pytest
from helpers import ArraySource, generate_background

from blurguard import Settings
from blurguard.detection.detections import DETECTION_WIDTH, LANDMARKS, SCORE
from blurguard.detection.detector import load_face_detector
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.detection.schedule import ChangeDetector, DetectionScheduler
from blurguard.detection.yunet import YuNet
from blurguard.tracking.config import ModelBundle
from blurguard.tracking.scan import scan_video
from blurguard.utils.geometry import compute_centers

WIDTH_PX = 960
HEIGHT_PX = 540


class WhiteSquareDetector(YuNet):
    """A fake YuNet with an exact minimum face size, which the real network lacks."""

    def detect_batch(self, images, threshold):
        return [self._detect_squares(image) for image in images]

    def _detect_squares(self, image):
        _, _, stats, centers = cv2.connectedComponentsWithStats(np.uint8(image[..., 0] > 220))
        corners, dimensions = stats[1:, :2], stats[1:, 2:4]
        rows = np.zeros((len(corners), DETECTION_WIDTH), np.float32)
        rows[:, :2], rows[:, 2:4], rows[:, SCORE] = corners, corners + dimensions, 0.9
        rows[:, LANDMARKS] = np.tile(centers[1:], 5)
        return rows[dimensions.min(axis=1) >= 14]


@pytest.fixture
def detector():
    detector = copy(load_face_detector(Settings().models))
    detector._yunet = WhiteSquareDetector()
    return detector


def draw_small_faces(background, centers):
    image = background // 4 + 70
    for x, y in centers:
        image[y - 10 : y + 10, x - 10 : x + 10] = 255
    return image


@pytest.mark.parametrize("first_index", [1, 4, 7, 10])
def test_small_face_visible_for_a_second_is_tracked_from_its_first_frame(detector, first_index):
    background = generate_background(0, (WIDTH_PX + 200, HEIGHT_PX))
    visible_indexes = range(first_index, first_index + 10)
    frames = [
        draw_small_faces(
            background[:, 8 * index : 8 * index + WIDTH_PX],
            [(700, 400)] if index in visible_indexes else [],
        )
        for index in range(first_index + 13)
    ]
    (track,) = scan_video(ArraySource(frames, 10), ModelBundle(detector)).tracks
    assert track.pts[track.scores > 0].tolist() == list(visible_indexes)


# Two small faces are a crowd, whose band is upscaled.
@pytest.mark.parametrize("initial_centers", [[(200, 300)], [(200, 300), (400, 280)]])
def test_new_face_in_the_small_face_band_is_detected_by_the_next_pass(detector, initial_centers):
    all_centers = [*initial_centers, (800, 310)]
    with ThreadPoolExecutor(1) as executor:
        scheduler = DetectionScheduler(detector, executor)
        for index, centers in enumerate((initial_centers, all_centers)):
            background = generate_background(index, (WIDTH_PX, HEIGHT_PX))
            image = BrightenedImage(draw_small_faces(background, centers))
            future = scheduler.submit_frame(image, 0.3 * index, index == 0, force_fine=False)
    detected_centers = sorted(compute_centers(future.result().detections).tolist())
    assert np.abs(np.subtract(detected_centers, all_centers)).max() < 1


@pytest.mark.parametrize("seed", range(5))
def test_each_change_is_covered_at_once_and_again_by_the_next_fine_pass(seed):
    rng, change_detector = np.random.default_rng(seed), ChangeDetector()
    pixels = np.full((HEIGHT_PX, WIDTH_PX, 3), 100, np.uint8)
    pending = np.zeros((HEIGHT_PX, WIDTH_PX), bool)
    change_detector.select_region(BrightenedImage(pixels.copy()), 0, True, True)
    for index in range(1, 13):
        x, y = rng.integers(0, 500, 2)
        changed = np.zeros_like(pending)
        changed[y : y + 30, x : x + 30] = rng.random() < 0.6
        pixels[changed] ^= 128
        pending |= changed
        is_fine, image = index % 3 == 0, BrightenedImage(pixels.copy())
        region = change_detector.select_region(image, index / 10, False, is_fine)
        x1, y1, x2, y2 = (0, 0, 0, 0) if region is None else region
        expected = pending if is_fine else changed
        assert expected[y1:y2, x1:x2].sum() == expected.sum()
        pending &= not is_fine
