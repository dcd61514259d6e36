"""Opening a file finds its main video stream, and never makes FFmpeg open another file."""

import shutil
from pathlib import Path

import pytest
from helpers import build_empty_plan, read_raw_frames

import blurguard
from blurguard.media.video import Video


@pytest.mark.parametrize(
    "name",
    [
        "concat:a.mp4|b.mp4",
        "pipe:0.mp4",
        "-i.mp4",
        "frame%03d.mp4",
        "subfile,,start,0,end,0,,:a.mp4",
    ],
)
def test_file_name_is_not_parsed_as_a_url_or_pattern(write_clip, tmp_path, monkeypatch, name):
    write_clip("a.mp4", seconds=1)
    shutil.move(write_clip("b.mp4", seconds=0.4), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert len(list(Video(Path(name)).iter_frames())) == 10
    assert (
        len(read_raw_frames(tmp_path / blurguard.render(build_empty_plan(Path(name))).output)) == 10
    )


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nreal.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_rejected(write_clip, tmp_path, text):
    write_clip("real.ts")
    (tmp_path / "list.mp4").write_text(text)
    (result,) = blurguard.process(tmp_path / "list.mp4")
    assert "is not a video" in result.error


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(
    ("large_filter", "expected_width", "expected_dropped"),
    [
        ("trim=end_frame=1", 64, "stream 0: 128x96, 1 frame,"),  # a motion photo's still
        ("select='not(mod(n,9))',setpts=5*PTS", 64, "stream 0: 128x96, 2 frames,"),
        ("trim=end_frame=6", 64, "stream 0: 128x96, 6 frames,"),
        ("select='not(mod(n,3)-1)+not(n)+eq(n,9)'", 128, "stream 1: 64x48, 10 frames,"),
    ],
)
def test_video_stream_is_chosen_by_frame_count_and_duration(
    write_silent_clip, suffix, large_filter, expected_width, expected_dropped
):
    options = "-map", "0:v", "-map", "0:v", "-filter:v:0", large_filter, "-s:v:1", "64x48"
    options += "-disposition:v:0", "default", "-disposition:v:1", "0", "-vsync", "vfr", "-bf", 0
    source = write_silent_clip(f"a{suffix}", *options, seconds=0.4, size="128x96")
    result = blurguard.render(build_empty_plan(source))
    assert Video(result.output).size[0] == expected_width
    assert len(read_raw_frames(result.output)) == {64: 10, 128: 5}[expected_width]
    assert expected_dropped in result.dropped[0]
