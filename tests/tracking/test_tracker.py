"""Tracking of real faces that move along scripted paths, checked in the rendered frames."""

import numpy as np
import pytest
from helpers import SAMPLE, ArraySource, generate_background, measure_detail_retention, read_frames
from synthetic_people import analyze_and_render, load_upper_body_crops, paste_upper_body

from blurguard import Settings
from blurguard.detection.detector import load_face_detector
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.pipeline.analyze import analyze_media
from blurguard.tracking.config import ModelBundle, TrackingConfig
from blurguard.tracking.propagation import KcfTracker
from blurguard.tracking.scan import scan_video
from blurguard.utils.geometry import compute_centers

HIDE_EVERYONE = Settings(everyone=True)


def generate_walk(x_positions):
    background, crop = generate_background(0), load_upper_body_crops()[0]
    return [paste_upper_body(background, crop, x) for x in x_positions]


def get_face_box(x):
    return x - 14, 138, x + 14, 174


def find_exposed_frames(frames, x_positions, frame_rate=30):
    _, rendered = analyze_and_render(frames, HIDE_EVERYONE, frame_rate)
    return [
        index
        for index, x in enumerate(x_positions)
        if 14 < x < 626
        and measure_detail_retention(frames[index], rendered[index], get_face_box(x)) > 0.3
    ]


def scan_frames(frames):
    return scan_video(ArraySource(frames), ModelBundle(load_face_detector(HIDE_EVERYONE.models)))


@pytest.mark.parametrize(
    ("px_per_frame", "frame_rate"), [(4, 30), (12, 30), (20, 30), (5, 60), (25, 10)]
)
def test_moving_face_is_masked_from_entry_to_exit(px_per_frame, frame_rate):
    x_positions = np.arange(-60, 700, px_per_frame)
    assert find_exposed_frames(generate_walk(x_positions), x_positions, frame_rate) == []


def test_mask_persists_through_a_short_occlusion():
    x_positions = np.arange(200, 440, 4)
    frames = generate_walk(x_positions)
    for frame in frames:
        frame[:, 305:335] = 90
    exposed_indexes = find_exposed_frames(frames, x_positions)
    # Within 4 px of x = 320, the face is entirely behind the occluder.
    assert [index for index in exposed_indexes if abs(x_positions[index] - 320) > 4] == []


def test_tracks_end_at_cuts_and_both_sides_are_masked():
    x_positions = [200] * 7 + [420] * 4 + [100] * 9
    crop = load_upper_body_crops()[0]
    frames = [paste_upper_body(generate_background(x), crop, x) for x in x_positions]
    scan = scan_frames(frames)
    assert scan.cuts.tolist() == [7, 11]
    assert [track.pts[[0, -1]].tolist() for track in scan.tracks] == [[0, 6], [7, 10], [11, 19]]
    assert find_exposed_frames(frames, x_positions) == []


def test_fast_pan_over_an_empty_background_has_no_cuts_and_no_tracks():
    background = generate_background(3, (1600, 360))
    scan = scan_frames([background[:, x : x + 640] for x in range(0, 900, 15)])
    assert not len(scan.cuts) and not scan.tracks
    assert np.median(scan.camera_motion[1:, 0, 2]) == pytest.approx(-45, abs=3)


def test_coasting_crowd_stays_masked_when_it_reverses():
    background, crop = generate_background(0), load_upper_body_crops()[0]
    offsets, frames = [*range(0, 30), *range(30, -30, -2)], []
    for offset in offsets:
        frame = background
        for x in range(80 + offset, 600 + offset, 80):
            frame = paste_upper_body(frame, crop, x)
        frames.append(frame)
    _, rendered = analyze_and_render(frames, HIDE_EVERYONE)
    for frame, rendered_frame, offset in zip(frames, rendered, offsets, strict=True):
        for x in range(80 + offset, 600 + offset, 80):
            assert measure_detail_retention(frame, rendered_frame, get_face_box(x)) < 0.3


def test_track_is_split_when_another_person_replaces_the_subject():
    background = generate_background(0)
    subject, passer_by = (
        paste_upper_body(background, crop, 320) for crop in load_upper_body_crops()
    )
    plan = analyze_media(ArraySource([subject] * 45 + [passer_by] * 45), SAMPLE, "", Settings())
    first_person = next(person for person in plan.people if person.tracks[0][0][0] == 0)
    assert 36 <= first_person.tracks[-1][-1][0] <= 46


def test_subject_who_returns_after_a_cut_is_one_person():
    shot = [np.ascontiguousarray(frame[::2, ::2, ::-1]) for frame in read_frames(SAMPLE)[100:130]]
    cutaway = [generate_background(1, (480, 270))] * 15
    plan = analyze_media(ArraySource(shot + cutaway + shot[:6]), SAMPLE, "", Settings())
    (subject,) = (person for person in plan.people if not person.hidden)
    assert [(track[0][0], track[-1][0]) for track in subject.tracks] == [(0, 29), (45, 50)]


def test_kcf_tracks_a_patch_without_detections():
    background, box = generate_background(2), np.array([300.0, 150, 360, 220])
    tracker = KcfTracker(BrightenedImage(background), box, TrackingConfig().min_kcf_response)
    for index in range(1, 4):
        shifted = np.roll(background, (5 * index, 8 * index), (0, 1))
        box = tracker.locate(BrightenedImage(shifted), box)
    assert compute_centers(box) == pytest.approx((330 + 24, 185 + 15), abs=4)
