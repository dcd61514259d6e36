"""HDR and projection metadata is patched into the output track."""

import struct

import pytest
from helpers import build_empty_plan, build_region_plan

import blurguard
from blurguard.media.bitstream import isobmff
from blurguard.media.bitstream.spherical import SphericalMetadata
from blurguard.media.video import Video

EACH_PLAN = pytest.mark.parametrize("build_plan", [build_empty_plan, build_region_plan])


@pytest.fixture
def write_clip_with_boxes(write_silent_clip):
    def write(name, sample_entry_boxes):
        path = write_silent_clip(name, "-metadata:s:v", f"title={'-' * 600}")
        isobmff.insert_track_boxes(path, b"", sample_entry_boxes)
        return path

    return write


@EACH_PLAN
@pytest.mark.parametrize("suffix", [".mp4", ".mov"])
def test_ambient_viewing_environment_is_kept(write_clip_with_boxes, build_plan, suffix):
    amve_box = isobmff.build_box(b"amve", struct.pack(">IHH", 3140000, 15635, 16450))
    source = write_clip_with_boxes(f"a{suffix}", [amve_box])
    output = blurguard.render(build_plan(source)).output
    assert output.read_bytes().count(amve_box) == 1
    assert "ambient_viewing_environment" in Video(output).stream_side_data


@EACH_PLAN
@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm", ".ts"])
def test_projection_is_kept_or_reported_as_dropped(
    write_clip_with_boxes, tmp_path, build_plan, suffix
):
    spherical = SphericalMetadata(0, (90 << 16, -5 << 16, 0), (0, 0, 0, 0), 0, stereo_mode=1)
    source = write_clip_with_boxes("a.mp4", spherical.build_sample_entry_boxes())
    result = blurguard.render(build_plan(source), tmp_path / f"b{suffix}")
    assert SphericalMetadata.from_side_data(Video(result.output).stream_side_data) == (
        None if suffix == ".ts" else spherical
    )
    assert any("360" in description for description in result.dropped) == (suffix == ".ts")
