"""`scan_video`: rolled faces, rotated frames, timelapses, panoramas, and merging of segments."""

import logging
import pickle

import cv2
import numpy as np
import pytest
from helpers import ArraySource, generate_background, measure_detail_retention
from synthetic_people import analyze_and_render, load_upper_body_crops, paste_upper_body

from blurguard import Settings
from blurguard.detection.detector import load_face_detector
from blurguard.media.frame import TimeRange
from blurguard.progress import discard_progress
from blurguard.runtime.model_store import load_calibration
from blurguard.tracking.config import ModelBundle, ScanConfig, TimelapseConfig, TrackingConfig
from blurguard.tracking.finalization import (
    FACE_PROBABILITY_FEATURES,
    compute_track_probability_features,
)
from blurguard.tracking.sampling import split_scan_segments
from blurguard.tracking.scan import find_timelapse_ranges, scan_video
from blurguard.tracking.segments import merge_segments, scan_segment

HIDE_EVERYONE = Settings(everyone=True)
CENTER_FACE_BOX = (296, 150, 344, 210)


@pytest.fixture(scope="module")
def models():
    return ModelBundle(load_face_detector(Settings().models))


def draw_rolled_face(degrees):
    """Return a 640 x 360 frame with a face at its center, rotated clockwise by `degrees`."""
    matrix = cv2.getRotationMatrix2D((40, 36), -degrees, 2)
    matrix[:, 2] += (280, 144)
    crop, background = load_upper_body_crops()[0], generate_background(0)
    return cv2.warpAffine(crop, matrix, (640, 360), background, borderMode=cv2.BORDER_TRANSPARENT)


@pytest.mark.parametrize("degrees", [45, 70, 90, 130, 180, -45, -110])
def test_face_at_any_roll_is_masked_in_a_photo(degrees):
    image = draw_rolled_face(degrees)
    plan, (rendered,) = analyze_and_render([image], HIDE_EVERYONE)
    assert measure_detail_retention(image, rendered, CENTER_FACE_BOX) < 0.1
    (_, measured_degrees), *_ = next(person.leans for person in plan.people if person.leans)
    assert abs((measured_degrees - degrees + 180) % 360 - 180) < 40


def test_face_that_rolls_to_horizontal_stays_masked_and_is_one_person():
    frames = [draw_rolled_face(min(2 * index, 90)) for index in range(70)]
    plan, rendered = analyze_and_render(frames, HIDE_EVERYONE)
    for frame, rendered_frame in zip(frames, rendered, strict=True):
        assert measure_detail_retention(frame, rendered_frame, CENTER_FACE_BOX) < 0.1
    assert len(plan.people) == 1


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_video_stored_rotated_is_masked_and_gets_a_notice(quarter_turns):
    image = generate_background(0)
    for x in (120, 320, 520):
        image = paste_upper_body(image, load_upper_body_crops()[0], x)
    plan, rendered = analyze_and_render([np.rot90(image, quarter_turns).copy()] * 4, HIDE_EVERYONE)
    upright = np.rot90(rendered[2], -quarter_turns)
    for x in (120, 520):
        assert measure_detail_retention(image, upright, (x - 14, 138, x + 14, 174)) < 0.1
    assert "sideways or upside down" in plan.notices[0]


def test_timelapse_is_masked_in_every_frame_and_only_at_the_faces(caplog):
    x_positions = [(60 + 130 * index % 520, 330 + 130 * index % 280) for index in range(36)]
    background, (upper_crop, lower_crop) = generate_background(0), load_upper_body_crops()
    frames = []
    for upper_x, lower_x in x_positions:
        frame = paste_upper_body(background, upper_crop, upper_x, 20)
        frames.append(paste_upper_body(frame, lower_crop, lower_x, 200))
    with caplog.at_level(logging.INFO, "blurguard"):
        _, rendered = analyze_and_render(frames, HIDE_EVERYONE)
    assert "timelapse" in caplog.text
    for (x, _), frame, rendered_frame in zip(x_positions, frames, rendered, strict=True):
        assert measure_detail_retention(frame, rendered_frame, (x - 14, 38, x + 14, 74)) < 0.2
    assert np.mean(np.abs(np.subtract(frames, rendered, dtype=np.int16)) > 14) < 0.03


def test_occasional_jumps_are_not_a_timelapse():
    jump_counts = np.array([(pts, 4, 4 if 50 <= pts < 80 else pts % 5 == 0) for pts in range(100)])
    ((first_pts, last_pts),) = find_timelapse_ranges(jump_counts, 0.1, TimelapseConfig())
    assert 35 < first_pts <= 50 and 79 <= last_pts < 95


@pytest.mark.parametrize("shift_px", [310, 320, 332])
def test_both_halves_of_a_face_on_a_panorama_seam_are_masked(shift_px):
    image = draw_rolled_face(0)[20:340]
    plan, rendered = analyze_and_render([np.roll(image, shift_px, axis=1)] * 3, HIDE_EVERYONE)
    recentered = np.roll(rendered[1], -shift_px, axis=1)
    for half_box in ((296, 130, 320, 190), (320, 130, 344, 190)):
        assert measure_detail_retention(image, recentered, half_box) < 0.15
    assert len(plan.people) == 1


def test_wide_video_with_discontinuous_edges_has_no_mask_at_the_opposite_edge():
    image = paste_upper_body(generate_background(0)[:320], load_upper_body_crops()[0], 615)
    _, rendered = analyze_and_render([image] * 3, HIDE_EVERYONE)
    assert np.array_equal(rendered[1][:, :100], image[:, :100])


def test_merging_segments_joins_their_tracks_and_does_not_mutate_them(models):
    media = ArraySource([draw_rolled_face(0)] * 30, 10)
    segments = split_scan_segments(TimeRange(0, 29), [14], 0.1)
    results = [scan_segment(media, models, discard_progress, segment) for segment in segments]
    assert len(results) == 2
    snapshot = pickle.dumps(results)
    merged = merge_segments(results, media, models, every_frame=False)
    assert pickle.dumps(results) == snapshot
    assert [track.pts.tolist() for track in merged.tracks] == [list(range(30))]
    assert merged.counts.frames == 30


def test_config_reaches_the_tracker(models):
    media = ArraySource([draw_rolled_face(0)] * 2)
    config = ScanConfig(tracking=TrackingConfig(min_new_track_score=1.1))
    assert scan_video(media, models).tracks
    assert not scan_video(media, models, config=config).tracks


def test_public_feature_vector_reproduces_the_face_probability(models):
    (track,) = scan_video(ArraySource([draw_rolled_face(0)] * 2), models).tracks
    coefficients = load_calibration().face_probability
    weights = [coefficients[name] for name in FACE_PROBABILITY_FEATURES]
    logit = compute_track_probability_features(track) @ weights + coefficients["bias"]
    assert logit == pytest.approx(np.log(track.face_probability / (1 - track.face_probability)))
