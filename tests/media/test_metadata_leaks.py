"""Only video, audio, chapters and subtitles reach an output."""

import av
import pytest
from helpers import (
    build_empty_plan,
    build_region_plan,
    read_raw_frames,
    read_stream_types,
    run_ffmpeg,
)

import blurguard
from blurguard.media.video import Video

EACH_PLAN = pytest.mark.parametrize("build_plan", [build_empty_plan, build_region_plan])
EACH_WRITE_MODE = pytest.mark.parametrize(
    "build_plan",
    [build_empty_plan, build_region_plan, lambda path: build_region_plan(path, 0, 0.2)],
    ids=["copied", "encoded", "spliced"],
)


@EACH_WRITE_MODE
def test_tags_timecode_cover_art_and_extra_video_streams_are_dropped(
    write_clip, tmp_path, build_plan
):
    base_clip, cover_art = (
        write_clip("base.mp4", "-g", 10),
        write_clip("c.jpg", "-frames:v", 1, audio=False),
    )
    tags = [
        "-metadata",
        "location=+48.8584+002.2945/",
        "-metadata",
        "title=SECRET",
        "-metadata",
        "creation_time=2020-01-02T03:04:05Z",
    ]
    tags += ["-metadata:s:v:0", "handler_name=SECRET cam", "-timecode", "01:00:00:00"]
    map_options = [
        "-map",
        0,
        "-map",
        "0:v",
        "-map",
        1,
        "-c",
        "copy",
        "-disposition:v:2",
        "attached_pic",
    ]
    source = run_ffmpeg("-i", base_clip, "-i", cover_art, *map_options, *tags, tmp_path / "a.mp4")
    result = blurguard.render(build_plan(source))
    assert read_stream_types(result.output) == ["video", "audio"]
    assert not any(
        fragment in result.output.read_bytes()
        for fragment in (b"SECRET", b"loci", b"tmcd", b"covr")
    )
    assert "creation_time" not in av.open(str(result.output)).metadata
    assert all(
        fragment in " ".join(result.dropped)
        for fragment in ("location", "cover art", "second picture", "timecode")
    )


@EACH_WRITE_MODE
def test_sei_user_data_is_dropped(write_clip, build_plan):
    user_data = "h264_metadata=sei_user_data=086f3693-b7b3-4f2c-9653-21492feee5b8+SECRET"
    source = write_clip("a.mp4", "-g", 10, "-bsf:v", user_data)
    assert b"SECRET" in source.read_bytes()
    assert b"SECRET" not in blurguard.render(build_plan(source)).output.read_bytes()


def test_hevc_and_mpeg4_user_data_is_dropped_during_stream_copy(write_clip):
    hevc = write_clip("a.mp4", "-c:v", "libx265", "-x265-params", "log-level=none", audio=False)
    mpeg4 = write_clip("b.mp4", "-c:v", "mpeg4", audio=False)
    for source, user_data in ((hevc, b"x265"), (mpeg4, b"\1\xb2Lavc")):
        result = blurguard.render(build_empty_plan(source))
        assert user_data in source.read_bytes()
        assert user_data not in result.output.read_bytes()
        assert read_raw_frames(result.output) == read_raw_frames(source)


@pytest.mark.parametrize("codec", ["mpeg2video", "mpeg1video"])
def test_mpeg_gop_timecode_is_cleared(write_silent_clip, codec):
    source = write_silent_clip(
        "a.mkv", "-c:v", codec, "-g", 4, "-gop_timecode", "10:30:15:00", seconds=0.4
    )
    result = blurguard.render(build_empty_plan(source))
    timecodes = []
    for path in (source, result.output):
        with av.open(str(path)) as container:
            timecodes.append(
                {frame.metadata.get("timecode") for frame in container.decode()} - {None}
            )
    assert "10:30:15:00" in timecodes[0]
    assert timecodes[1] == {"00:00:00:00"}
    assert read_raw_frames(result.output) == read_raw_frames(source)
    assert "timecode" in " ".join(result.dropped)


@pytest.mark.parametrize("codec", ["auto", "hevc"])
@EACH_PLAN
def test_closed_caption_data_is_dropped(write_silent_clip, tmp_path, build_plan, codec):
    message = b"\xb5\x00\x31GA94\x03\x42\xff\xfcSE\xfcCR\xff"
    unit, idr = b"\0\0\1\6\4" + bytes([len(message)]) + message + b"\x80", b"\0\0\1\x65"
    annex_b_path = write_silent_clip("a.h264", "-bf", 0, seconds=0.4)
    annex_b_path.write_bytes(annex_b_path.read_bytes().replace(idr, unit + idr))
    source = run_ffmpeg("-i", annex_b_path, "-c", "copy", tmp_path / "a.mp4")
    assert "A53_CC" in Video(source).frame_side_data
    result = blurguard.render(build_plan(source), None, blurguard.Settings(codec=codec))
    assert b"GA94" not in result.output.read_bytes()
    assert read_stream_types(result.output) == ["video"]
    assert "closed captions" in result.dropped[0]
