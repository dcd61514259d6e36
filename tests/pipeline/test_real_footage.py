"""Accuracy and fidelity thresholds on a subset of the shared clips."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from helpers import ROOT

import blurguard
from blurguard import Settings
from blurguard.detection.yunet import YUNET
from blurguard.media.source import open_media

# benchmarks/accuracy.py trained the models in tests/stored/set-aside on all clips but these.
HELD_OUT_CLIPS = (ROOT / "benchmarks" / "set-aside.txt").read_text().split()


def assert_benchmark_passes(shared, script, *arguments):
    command = [sys.executable, shared / "bench" / script, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def read_first_gray_frame(path):
    """Return it at 1280x720, the coordinate system of the labels."""
    media = open_media(path)
    image = next(media.iter_frames()).to_bgr(media.size)
    return cv2.resize(np.float32(image).mean(axis=2), (1280, 720))


def test_accuracy_on_held_out_clips(shared, context_encoder, tmp_path):
    model_directory = shutil.copytree(ROOT / "tests" / "stored" / "set-aside", tmp_path / "models")
    shutil.copy(shared / "models" / YUNET.file, model_directory)
    inputs, outputs = tmp_path / "clips", tmp_path / "out"
    inputs.mkdir()
    for name in HELD_OUT_CLIPS:
        for path in (shared / "footage").glob(f"{name}.*"):
            (inputs / path.name).symlink_to(path)
    results = blurguard.process(inputs, outputs, Settings(models=model_directory))
    assert all(result.ok for result in results)
    thresholds = "--max-exposed", 4.5, "--min-clear", 80, "--max-stray", 2
    assert_benchmark_passes(shared, "score.py", inputs, outputs, *thresholds)


def test_unusual_formats_are_preserved_and_redacted_as_well_as_the_baseline(shared, tmp_path):
    from score import Tally, score_frame

    clip = shared / "footage" / "street-interview-night-crowd.mp4"
    subprocess.run(["bash", shared / "bench" / "awkward.sh", clip, tmp_path / "in"], check=True)
    results = blurguard.process(tmp_path / "in", tmp_path / "out")
    assert_benchmark_passes(shared, "fidelity.py", tmp_path / "in", tmp_path / "out")
    labels = json.loads(clip.with_suffix(".labels.json").read_text())["frames"][0]
    exposed_counts = {}
    for result in results:
        if result.source.stem != "trimmed-edit-list":  # it starts at another frame
            before, after = map(read_first_gray_frame, (result.source, result.output))
            tally = Tally()
            score_frame(before, after, labels, tally)
            exposed_counts[result.source.stem] = sum(tally.exposed)
            assert tally.clear[0]
    assert max(exposed_counts.values()) <= exposed_counts["plain"] + 1 <= 2, exposed_counts


@pytest.fixture(scope="module")
def camera_data_directory(tmp_path_factory):
    """A data directory that outlives one test, so that the camera files are analyzed once."""
    return tmp_path_factory.mktemp("camera-home")


@pytest.mark.parametrize("reencode", [False, True])
def test_camera_files_are_preserved_and_sanitized(
    shared, camera_data_directory, tmp_path, monkeypatch, reencode
):
    monkeypatch.setenv("BLURGUARD_HOME", str(camera_data_directory))
    results = blurguard.process(shared / "camera-files", tmp_path, Settings(reencode=reencode))
    assert_benchmark_passes(shared, "fidelity.py", shared / "camera-files", tmp_path)
    (dolby_result,) = (result for result in results if "dolby" in result.source.name)
    assert any("Dolby Vision" in description for description in dolby_result.dropped)
    for result in results:
        content = result.output.read_bytes()
        markers = b"GoPro", b"com.apple", b"com.android", b"dvvC", b"NonRealTime"
        assert not any(marker in content for marker in markers)
