"""AVI output keeps the source's frame times, or is refused before the analysis."""

from fractions import Fraction

import pytest
from helpers import build_empty_plan, read_timestamps, write_rotated_copy

import blurguard
from blurguard.errors import MediaError
from blurguard.media.encoder_selection import EncodeOptions
from blurguard.media.video import Video
from blurguard.media.writer import check_video_writable

TINY_CLIP = {"seconds": 0.4, "size": "64x48"}
OPTIONS = EncodeOptions("auto", "high", None, reencode=False)


@pytest.mark.parametrize(
    ("name", "options", "expected_time_base"),
    [
        ("audio-priming.mp4", [], Fraction(1, 25)),
        ("late-start.ts", ["-r", "30000/1001"], Fraction(1001, 30000)),
        ("skipped-frames.mkv", ["-vf", "select='mod(n,3)'", "-vsync", "vfr"], Fraction(1, 25)),
    ],
)
def test_frame_times_are_kept(write_clip, tmp_path, name, options, expected_time_base):
    source = write_clip(name, *options, **TINY_CLIP)
    output = blurguard.render(build_empty_plan(source), tmp_path / "a.avi").output
    assert read_timestamps(output) == pytest.approx(read_timestamps(source), abs=0.001)
    assert Video(output).time_base == expected_time_base


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["-af", "asetpts=PTS+0.3/TB"], r"audio would be 0\.\d+ s out of sync"),
        (["-af", "asetpts='PTS+gt(T,0.2)/TB'"], "out of sync"),
        (["-vf", "setpts='PTS+gt(N,4)*3000/TB'", "-vsync", "vfr"], "variable frame rate"),
    ],
)
def test_timing_that_avi_cannot_hold_is_refused(write_clip, options, expected):
    video = Video(write_clip("a.mkv", "-c:a", "pcm_s16le", *options, **TINY_CLIP))
    check_video_writable(video, "mov", OPTIONS)
    with pytest.raises(MediaError, match=expected):
        check_video_writable(video, "avi", OPTIONS)


def test_lost_rotation_is_reported(write_clip, tmp_path):
    source = write_rotated_copy(write_clip("a.mp4", **TINY_CLIP), tmp_path / "b.mp4", 90)
    result = blurguard.render(build_empty_plan(source), tmp_path / "a.avi")
    assert result.dropped == ["the rotation, which avi cannot hold"]
