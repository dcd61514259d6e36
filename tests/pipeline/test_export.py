"""Exporting mattes and MOT tracks."""

import csv

import pytest
from helpers import build_region_plan, read_frames, read_timestamps, run_ffmpeg, write_rotated_copy

import blurguard
from blurguard.errors import OutputError


@pytest.mark.parametrize("name", ["matte.mov", "matte.mp4"])
def test_the_matte_aligns_with_a_rotated_variable_rate_source(short_clip, tmp_path, name):
    options = "-an", "-vf", "select='mod(n,3)'", "-vsync", "vfr"
    variable_rate = run_ffmpeg("-i", short_clip, *options, tmp_path / "variable-rate.mp4")
    source = write_rotated_copy(variable_rate, tmp_path / "a.mp4", 90)
    blurguard.export(build_region_plan(source, 0.3), tmp_path / name)
    timestamps = read_timestamps(source)
    assert read_timestamps(tmp_path / name) == pytest.approx(timestamps, abs=0.001)
    for seconds, matte in zip(timestamps, read_frames(tmp_path / name), strict=True):
        assert matte.shape == (640, 360, 3) and matte[200:].max() < 4
        assert matte[42:98, 42:118].min() > 250 if seconds > 0.299 else matte.max() < 4


def test_export_writes_mot_tracks_and_overwrites_nothing(cli, short_clip, tmp_path):
    plan = build_region_plan(short_clip, 0.5)
    plan.save(tmp_path / "plan.json")
    assert cli("export", "plan.json").returncode == 0 and (tmp_path / "short.matte.mov").exists()
    rows = csv.reader((tmp_path / "short.tracks.csv").read_text().splitlines())
    expected_rows = [[frame_number, 1, 41, 41, 80, 60, 1, 1, 1] for frame_number in range(16, 22)]
    assert [list(map(float, row)) for row in rows] == expected_rows
    assert cli("export", "plan.json").returncode == 1
    with pytest.raises(OutputError, match="source itself"):
        blurguard.export(plan, short_clip, overwrite=True)
