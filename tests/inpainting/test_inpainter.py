import json

import cv2
import numpy as np
import pytest
from helpers import (
    ROOT,
    SAMPLE,
    ArraySource,
    build_array_plan,
    build_empty_plan,
    compute_psnr,
    generate_background,
    measure_detail_retention,
    run_ffmpeg,
    write_rotated_copy,
)
from synthetic_people import load_sample_image, read_frame, render_arrays

import blurguard
from blurguard import Settings
from blurguard.media.video import Video
from blurguard.pipeline.analyze import analyze_media

INPAINT = Settings(style="inpaint")
MAGENTA = (255, 0, 255)


def make_crossing_clip(pan_px, speed_px=8, frame_count=40):
    """Return a source in which a hidden magenta block moves, its clean frames, and its plan.

    `pan_px` and `speed_px` are per frame. The exposure decreases over time.
    """
    background = cv2.GaussianBlur(generate_background(0, (900, 360)), (0, 0), 1)
    clean_frames = [
        np.uint8(background[:, pan_px * index :][:, :640] * (1 - index / 400))
        for index in range(frame_count)
    ]
    frames = [frame.copy() for frame in clean_frames]
    for index, frame in enumerate(frames):
        frame[120:260, 150 + speed_px * index :][:, :60] = MAGENTA
    media, last_pts = ArraySource(frames), frame_count - 1
    distance = speed_px * last_pts
    plan = build_array_plan(media)
    track = [(0, 150, 120, 210, 260), (last_pts, 150 + distance, 120, 210 + distance, 260)]
    plan.add_person(verdict="hide", kind="region", tracks=[track])
    return media, clean_frames, plan


@pytest.mark.parametrize("pan_px", [0, 3])
def test_background_is_restored_at_matching_exposure(pan_px):
    media, clean_frames, plan = make_crossing_clip(pan_px)
    frames, notices = render_arrays(media, plan, INPAINT)
    assert not notices
    for index, (frame, expected) in enumerate(zip(frames, clean_frames, strict=True)):
        block = np.s_[120:260, 150 + 8 * index : 210 + 8 * index]
        assert compute_psnr(frame[block], expected[block]) > 33


def test_no_pixels_are_copied_from_another_hidden_person(monkeypatch):
    # The background behind the second region is never visible, which would reject the removal.
    monkeypatch.setattr("blurguard.inpainting.feasibility.SEVERE_ERROR_SCORE", np.inf)
    media, _, plan = make_crossing_clip(0)
    for frame in media.arrays:
        frame[150:200, 300:330] = MAGENTA
    track = [(0, 300, 150, 330, 200), (39, 300, 150, 330, 200)]
    plan.add_person(verdict="hide", kind="region", style="solid", tracks=[track])
    for frame in render_arrays(media, plan, INPAINT)[0]:
        assert not ((frame[..., 0] > 230) & (frame[..., 1] < 25) & (frame[..., 2] > 230)).any()
        assert np.ptp(frame[155:195, 305:325]) == 0  # the second region's style in the plan


def test_person_whose_background_is_never_visible_is_blurred_with_a_notice():
    media, _, plan = make_crossing_clip(0, speed_px=0, frame_count=12)
    frames, notices = render_arrays(media, plan, INPAINT)
    assert "blurred instead of removed" in notices[0] and "person 1" in notices[0]
    assert np.array_equal(frames[5], render_arrays(media, plan, Settings())[0][5])


def test_only_subjects_removes_undetected_objects():
    media, clean_frames, plan = make_crossing_clip(0)
    plan.people = []
    frames, notices = render_arrays(media, plan, Settings(only_subjects=True))
    assert not notices and compute_psnr(frames[20][120:260], clean_frames[20][120:260]) > 28


def test_only_subjects_blurs_the_background_if_frames_cannot_be_aligned():
    media = ArraySource([generate_background(seed) for seed in range(20)])
    frames, notices = render_arrays(media, build_array_plan(media), Settings(only_subjects=True))
    assert "softened" in notices[0]
    assert measure_detail_retention(media.arrays[9], frames[9], (200, 100, 240, 150)) < 0.05


@pytest.fixture(scope="module")
def rotated_ten_bit_clip(tmp_path_factory):
    """Return the sample, stored rotated at 10 bits, and a plan from its stored tracks."""
    directory = tmp_path_factory.mktemp("rotated")
    options = ["-an", "-vf", "transpose=clock", "-pix_fmt", "yuv420p10le", "-preset", "ultrafast"]
    transposed = run_ffmpeg("-i", SAMPLE, *options, directory / "transposed.mp4")
    source = write_rotated_copy(transposed, directory / "rotated.mp4", 90)
    plan = build_empty_plan(source)
    for person in json.loads((ROOT / "tests" / "stored" / "sample-tracks.json").read_text()):
        tracks = [
            [(plan.source.to_pts(index / 30), *box) for index, *box in track]
            for track in person["tracks"]
        ]
        plan.add_person(verdict=person["verdict"], tracks=tracks)
    return source, plan


@pytest.mark.parametrize(
    "settings", [INPAINT, Settings(only_subjects=True)], ids=["inpaint", "only subjects"]
)
def test_passer_by_is_removed_from_rotated_ten_bit_video_and_the_subject_is_preserved(
    rotated_ten_bit_clip, tmp_path, settings
):
    source, plan = rotated_ten_bit_clip
    result = blurguard.render(plan, tmp_path / "output.mp4", settings)
    before, after = read_frame(source, 135), read_frame(result.output, 135)
    navy_coat, subject = np.s_[375:412, 720:810], np.s_[135:495, 315:405]
    assert before[navy_coat].mean() < 60 and after[navy_coat].mean() > 90
    assert compute_psnr(before[subject], after[subject]) > 35
    assert Video(result.output).pixel_format == "yuv420p10le"


def make_pedestrian_frames(background):
    """Return frames in which a passer-by crosses `background` with a bag and a shadow."""
    crop = load_sample_image()[272:408, 45:140]
    person_mask = np.abs(crop.astype(int) - crop[:, :1]).max(axis=2) > 40
    person_mask[90:] = True
    padding, frames = 300, []
    for x in range(padding - 130, padding + 720, 12):
        padded = np.pad(background, ((0, 0), (padding, padding), (0, 0)))
        padded[290:330, x - 60 : x + 60] //= 2  # the shadow
        padded[220:260, x + 88 : x + 125] = MAGENTA  # the bag
        padded[224:360, x : x + 95][person_mask] = crop[person_mask]
        frames.append(padded[:, padding:-padding])
    return frames


def test_bag_and_shadow_are_removed_with_the_person():
    background = cv2.GaussianBlur(generate_background(0), (0, 0), 3)
    media = ArraySource(make_pedestrian_frames(background))
    settings = Settings(everyone=True, style="inpaint")
    frames, notices = render_arrays(media, analyze_media(media, SAMPLE, "", settings), settings)
    assert not notices
    errors = (np.abs(frame - background.astype(int)) for frame in frames[20:50])
    assert max((error > 30).mean() for error in errors) < 0.001
