"""The false-positive filter must reject logos and hair, and keep faces that are near another."""

import subprocess

import cv2
import numpy as np
import pytest
from helpers import measure_detail_retention, read_frames
from synthetic_people import analyze_and_render, load_sample_image, make_scan, make_track

import blurguard
from blurguard import Settings
from blurguard.tracking.false_positives import (
    FalsePositiveConfig,
    filter_false_positives,
    load_face_filter,
)


def test_filter_applies_its_config_and_does_not_mutate_the_scan():
    track = make_track(0, 20, full_frame_scores=(0.9, 0.9))
    scan, model = make_scan(track), load_face_filter(None)
    (accepted,) = filter_false_positives(scan, model, FalsePositiveConfig(min_human_probability=0))
    assert accepted.human_probability < 1
    assert not filter_false_positives(scan, model, FalsePositiveConfig(min_human_probability=1))
    assert len(scan.tracks) == 1 and scan.tracks[0] is track and track.human_probability == 1


@pytest.mark.parametrize("blur_sigma_px", [0.1, 2])
def test_child_held_by_the_subject_is_not_filtered_out(blur_sigma_px):
    image = load_sample_image().copy()
    child = cv2.resize(image[285:365, 60:125], (85, 105))
    image[370:475, 300:385] = cv2.GaussianBlur(child, (0, 0), blur_sigma_px)
    plan, _ = analyze_and_render([image] * 8, Settings())
    corners = [person.tracks[0][0][1:3] for person in plan.people]
    assert any(290 < x < 340 and 330 < y < 420 for x, y in corners)
    _, rendered = analyze_and_render([image] * 8, Settings(everyone=True))
    assert measure_detail_retention(image, rendered[4], (318, 395, 368, 460)) < 0.1


@pytest.mark.parametrize(
    ("case", "file_name", "region"),
    [
        ("emblem-masked", "emblem.mp4", np.s_[70:165, 460:580]),
        ("subject-hair-masked", "av1.mp4", np.s_[20:90, 470:570]),
    ],
)
def test_emblem_and_subject_hair_are_not_masked(
    shared, context_encoder, tmp_path, case, file_name, region
):
    subprocess.run(["bash", shared / "cases" / f"{case}.sh", shared, tmp_path], check=True)
    # In one second of video the subject is near the threshold, which is not under test here.
    (result,) = blurguard.process(tmp_path / file_name, None, Settings(keep_above=0.4))
    for source, output in zip(read_frames(result.source), read_frames(result.output), strict=True):
        assert (cv2.blur(cv2.absdiff(source, output), (5, 5))[region] > 20).mean() < 0.01
