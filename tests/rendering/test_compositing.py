from itertools import product

import cv2
import numpy as np
import pytest
from helpers import generate_background

from blurguard.media.frame import ArrayFrame, Orientation
from blurguard.rendering.compositing import composite_heads
from blurguard.rendering.mask_timeline import HeadMask
from blurguard.segmentation.head_masks import build_mask_shape
from blurguard.utils.geometry import has_overlap


def make_mask(box, style="blur", velocity=(0, 0), roll_degrees=0, opacity=1):
    return HeadMask(build_mask_shape(box, True, velocity, roll_degrees), box, style, opacity)


def composite_copy(image, masks):
    frame = ArrayFrame(0, image.copy())
    composite_heads(frame.get_writable_planes(), masks)
    return frame.pixels


def generate_box(random):
    x, y = random.integers(-10, 600), random.integers(-10, 330)
    size = random.choice([14, 30, 70, 200])
    return int(x), int(y), int(x + size), int(y + size * 1.25)


def generate_masks(random, count):
    rolls = random.choice([0, 0, 40, -100], count)
    return [make_mask(generate_box(random), roll_degrees=roll) for roll in rolls]


def shuffle_pixels(image, box, random):
    """Return a copy of `image` with the pixels in `box` permuted, which preserves their mean."""
    x1, y1, x2, y2 = box
    shuffled = image.copy()
    face = shuffled[max(y1, 0) : y2, max(x1, 0) : x2]
    face[:] = random.permutation(face.reshape(-1, 3)).reshape(face.shape)
    return shuffled


@pytest.mark.parametrize("style", ["blur", "pixelate", "solid", "sticker"])
@pytest.mark.parametrize("seed", range(10))
def test_faces_with_equal_mean_color_render_identically(style, seed):
    random = np.random.default_rng(seed)
    box, image = generate_box(random), generate_background(seed)
    shuffled, masks = shuffle_pixels(image, box, random), [make_mask(box, style)]
    assert not np.array_equal(image, shuffled)
    assert np.array_equal(composite_copy(image, masks), composite_copy(shuffled, masks))


@pytest.mark.parametrize("seed", range(20))
def test_opaque_area_contains_the_face_box_at_any_roll(seed):
    random = np.random.default_rng(seed)
    x1, y1, x2, y2 = box = generate_box(random)
    mask = make_mask(box, "solid", roll_degrees=random.choice([0, random.uniform(-180, 180)]))
    output = composite_copy(generate_background(seed), [mask])
    assert np.ptp(output[max(y1, 0) : y2, max(x1, 0) : x2]) == 0


@pytest.mark.parametrize("seed", range(4))
def test_face_reveals_only_its_mean_color_among_overlapping_and_fading_masks(seed):
    random = np.random.default_rng(seed)
    box, image = (300, 150, 350, 210), generate_background(seed)
    masks = [make_mask(box), *(make_mask((x, 140, x + 50, 200), opacity=0.4) for x in (270, 320))]
    masks += [mask for mask in generate_masks(random, 80) if not has_overlap(mask.face_box, box)]
    shuffled = shuffle_pixels(image, box, random)
    assert np.array_equal(composite_copy(image, masks), composite_copy(shuffled, masks))


def test_mask_is_independent_of_other_tiles_in_its_atlas():
    image = generate_background(0)
    image[:, 200:] = 255
    mask = make_mask((60, 150, 100, 200))
    other_masks = [
        make_mask((400, y, 440, y + 45 + y // 20), velocity=(y, 0), roll_degrees=y)
        for y in range(0, 300, 9)
    ]
    batched, single = composite_copy(image, [mask, *other_masks]), composite_copy(image, [mask])
    assert cv2.absdiff(batched, single)[:, :200].max() <= 1


@pytest.mark.parametrize("flags", list(product([False, True], repeat=3)), ids=str)
def test_output_is_independent_of_storage_orientation(flags):
    masks = generate_masks(np.random.default_rng(0), 6)
    image = cv2.GaussianBlur(generate_background(0), (0, 0), 2)
    orientation = Orientation(*flags)
    stored = np.empty((*orientation.rotate_size(image.shape[:2]), 3), np.uint8)
    orientation.get_upright_view(stored)[:] = image
    composite_heads(ArrayFrame(0, stored, orientation).get_writable_planes(), masks)
    assert cv2.absdiff(orientation.copy_upright(stored), composite_copy(image, masks)).max() <= 4


def test_blur_matches_the_brightness_and_grain_of_its_surroundings():
    masks, image = [make_mask((280, 130, 360, 230))], np.full((360, 640, 3), 120, np.uint8)
    image[:130] = 20
    output = composite_copy(image, masks)
    assert output[115, 320, 0] < 60 < 100 < output[200, 320, 0]
    noisy_image = np.uint8(image + np.random.default_rng(0).normal(0, 3, (360, 640, 1)))
    blurred_face = composite_copy(noisy_image, masks)[170:200, 300:340, 0].astype(int)
    assert np.diff(blurred_face).std() / 2**0.5 == pytest.approx(3, abs=0.8)


def test_edge_moves_smoothly_under_subpixel_motion():
    white = np.full((360, 640, 3), 255, np.uint8)
    boxes = ((300 + shift, 150, 340 + shift, 200) for shift in np.arange(0, 5, 0.25))
    frames = np.array([composite_copy(white, [make_mask(box, "solid")]) for box in boxes], int)
    assert np.abs(np.diff(frames, axis=0)).max() < 32


def test_mask_is_feathered_and_leaves_other_pixels_unchanged():
    black = np.zeros((360, 640, 3), np.uint8)
    row = composite_copy(black, [make_mask((280, 130, 360, 230), "solid")])[170, :, 0]
    assert row[320] > 30 and len(set(row[200:320])) > 10
    assert not row[:225].any() and not row[415:].any()
