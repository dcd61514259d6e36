"""The output keeps the source's format, timing, orientation and color."""

from contextlib import closing
from itertools import islice

import av
import numpy as np
import pytest
from helpers import (
    assert_only_subject_visible,
    build_empty_plan,
    build_region_plan,
    compute_psnr,
    read_audio,
    read_stream_types,
    read_timestamps,
    run_ffmpeg,
    write_rotated_copy,
)

import blurguard
from blurguard import Settings
from blurguard.media.video import Video

EACH_PLAN = pytest.mark.parametrize("build_plan", [build_empty_plan, build_region_plan])
X265_OPTIONS = ["-c:v", "libx265", "-preset", "ultrafast", "-x265-params", "log-level=none"]
HDR_OPTIONS = ["-pix_fmt", "yuv420p10le", "-colorspace", "bt2020nc", "-color_primaries", "bt2020"]
EXCERPT_OPTIONS = ["-t", 0.4, "-an", "-preset", "ultrafast", "-crf", 15]
SOURCE_FORMATS = {
    "default.mp4": [],
    "silent.mp4": ["-an"],
    "fragmented.mp4": ["-movflags", "frag_keyframe+empty_moov"],
    "odd-rate.mp4": ["-r", "30015/1000"],
    "variable.mp4": ["-vf", "select='lt(n,10)+not(mod(n,4))'", "-vsync", "vfr"],
    "audio-first.mp4": ["-map", "1:a", "-map", "0:v"],
    "two-audio-streams.mkv": [
        "-map",
        "0:v",
        "-map",
        "1:a",
        "-map",
        "1:a",
        "-c:a:0",
        "aac",
        "-c:a:1",
        "flac",
    ],
    "odd-size.webm": ["-vf", "scale=161:181", "-deadline", "realtime"],
    "odd-size.mkv": ["-vf", "scale=161:181", "-c:v", "ffv1"],
    "not-a-multiple-of-16.mp4": ["-vf", "scale=1920:1080", "-preset", "ultrafast", "-t", 0.2],
    "wide-pixels.mov": ["-vf", "setsar=4/3"],
    "wide-pixels.mkv": ["-vf", "setsar=4/3"],
    "wide-pixels.webm": ["-vf", "setsar=4/3", "-deadline", "realtime"],
    "full-range.mp4": ["-pix_fmt", "yuvj420p"],
    "hevc.mp4": X265_OPTIONS,
    "hlg.mov": [*X265_OPTIONS, *HDR_OPTIONS, "-color_trc", "arib-std-b67"],
    "422-10.mp4": ["-pix_fmt", "yuv422p10le"],
    "prores.mov": ["-c:v", "prores_ks", "-pix_fmt", "yuv422p10le", "-c:a", "pcm_s24le"],
    "interlaced.MTS": [
        "-c:v",
        "libx264",
        "-flags",
        "+ildct+ilme",
        "-vf",
        "setfield=tff",
        "-c:a",
        "ac3",
        "-f",
        "mpegts",
    ],
    "mpeg4.avi": ["-q:v", 3, "-c:a", "pcm_s16le"],
    "b-frames.avi": ["-c:v", "libx264", "-c:a", "pcm_s16le"],
    "mjpeg.avi": ["-c:v", "mjpeg", "-pix_fmt", "yuvj422p", "-q:v", 3],
    "dvd.mpg": ["-c:v", "mpeg2video", "-q:v", 3, "-bf", 2],
    "screen.flv": ["-c:v", "libx264", "-c:a", "aac"],
}


def read_video_properties(path):
    video = Video(path)
    tags = ("color_trc", "color_primaries", "interlaced_frame")
    return (
        video.size,
        video.sample_aspect_ratio,
        video.bit_depth,
        video.first_frame.color_range == 2,
        [getattr(video.first_frame, tag) for tag in tags],
    )


def read_frame(path, index=0):
    """Return the frame at `index` as `read_frames` does, without decoding the later ones."""
    video = Video(path)
    with closing(video.iter_frames()) as frames:
        return next(islice(frames, index, None)).to_bgr(video.size)


def measure_reference_bytes(source):
    """Return the size of `source` after a typical x264 transcode."""
    video_options = "-vf", "crop=trunc(iw/2)*2:trunc(ih/2)*2", "-c:v", "libx264"
    options = *video_options, "-preset", "veryfast", "-crf", 18, "-c:a", "copy"
    return run_ffmpeg("-i", source, *options, source.with_name("reference.mkv")).stat().st_size


@pytest.mark.parametrize("has_mask", [True, False], ids=["encoded", "clean"])
@pytest.mark.parametrize("name", SOURCE_FORMATS)
def test_each_source_format_is_preserved(write_clip, tmp_path, name, has_mask):
    source = write_clip(name, *SOURCE_FORMATS[name], seconds=0.8, size="160x180")
    output = blurguard.render(
        (build_region_plan if has_mask else build_empty_plan)(source), tmp_path / "out"
    ).output
    assert read_video_properties(output) == read_video_properties(source)
    assert read_timestamps(output) == pytest.approx(read_timestamps(source), abs=0.002)
    stream_types = read_stream_types(source)
    assert read_stream_types(output) == sorted(stream_types, reverse=True)
    for index in range(stream_types.count("audio")):
        assert np.array_equal(read_audio(output, index), read_audio(source, index))
    before, after = read_frame(source, 3), read_frame(output, 3)
    assert compute_psnr(before[120:], after[120:]) > 30
    assert (np.ptp(after[50:90, 50:110]) < 8) == has_mask
    max_size_ratio = 1.55 if has_mask else 1.5  # a mask's edge costs bits in so small a frame
    min_reference_bytes = output.stat().st_size / max_size_ratio
    assert (
        source.stat().st_size > min_reference_bytes
        or measure_reference_bytes(source) > min_reference_bytes
    )


@pytest.mark.parametrize(
    ("degrees", "mirrored", "storage_filter"),
    [
        (90, False, "transpose=clock"),
        (180, False, "hflip,vflip"),
        (270, False, "transpose=cclock"),
        (0, True, "hflip"),
        (90, True, "hflip,transpose=clock"),
    ],
)
def test_faces_are_hidden_under_any_display_matrix(
    short_clip, tmp_path, degrees, mirrored, storage_filter
):
    source = write_rotated_copy(
        run_ffmpeg(
            "-i", short_clip, "-vf", storage_filter, *EXCERPT_OPTIONS, tmp_path / "flat.mp4"
        ),
        tmp_path / "a.mp4",
        degrees,
        mirrored,
    )
    (result,) = blurguard.process(source)
    assert Video(result.output).display_matrix == Video(source).display_matrix
    assert_only_subject_visible(read_frame(short_clip), read_frame(result.output))


def test_hdr10_keeps_its_mastering_metadata_and_faces_are_detected(short_clip, tmp_path):
    display = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    x265_params = f"log-level=none:{display}:max-cll=1000,400"
    dimming_filter = "lutyuv=y=16+(val-16)*0.55"  # PQ puts paper white near half of its range
    source = run_ffmpeg(
        "-i",
        short_clip,
        "-vf",
        dimming_filter,
        *X265_OPTIONS[:-1],
        x265_params,
        *HDR_OPTIONS,
        "-color_trc",
        "smpte2084",
        *EXCERPT_OPTIONS,
        tmp_path / "pq.mp4",
    )
    (result,) = blurguard.process(source)
    before, after = Video(source), Video(result.output)
    assert read_video_properties(result.output) == read_video_properties(source)
    for name in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
        assert after.frame_side_data[name] == before.frame_side_data[name]
    assert b"hvc1" in result.output.read_bytes()[:4096]
    assert_only_subject_visible(read_frame(source), read_frame(result.output))


def test_mid_stream_size_change_is_kept_and_redacted(short_clip, tmp_path):
    parts = [
        run_ffmpeg(
            "-i",
            short_clip,
            "-vf",
            f"scale={size}",
            "-c:v",
            "libx264",
            "-preset",
            "superfast",
            "-bf",
            0,
            tmp_path / f"{size}.ts",
        )
        for size in ("640x360", "960x540")
    ]
    source = tmp_path / "joined.ts"
    source.write_bytes(b"".join(part.read_bytes() for part in parts))
    (result,) = blurguard.process(source)
    assert result.error is None
    with av.open(str(result.output)) as output:
        assert [frame.width for frame in output.decode(video=0)] == [640] * 21 + [960] * 21
    assert np.all(np.diff(read_timestamps(result.output)) > 0)
    for frame in (0, 21):
        assert_only_subject_visible(read_frame(short_clip), read_frame(result.output, frame))


def test_directory_of_mixed_frame_sizes_is_redacted(short_clip, tmp_path):
    run_ffmpeg(
        "-i",
        short_clip,
        "-vf",
        "scale=1280:720",
        *EXCERPT_OPTIONS,
        short_clip.with_name("large.mp4"),
    )
    for result in blurguard.process(short_clip.parent, tmp_path / "out"):
        stride = Video(result.output).size[0] // 640
        assert_only_subject_visible(
            read_frame(short_clip), read_frame(result.output)[::stride, ::stride]
        )


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_chroma_location_is_kept(write_silent_clip, codec):
    source = write_silent_clip("a.mp4", "-chroma_sample_location", "topleft")
    output = blurguard.render(build_region_plan(source), None, Settings(codec=codec)).output
    assert (
        Video(output).first_frame.chroma_location == Video(source).first_frame.chroma_location == 3
    )


@EACH_PLAN
def test_vp8_color_matrix_is_kept(write_silent_clip, build_plan):
    source = write_silent_clip("a.webm", "-c:v", "libvpx", "-colorspace", "bt709")
    with av.open(str(blurguard.render(build_plan(source)).output)) as output:
        assert output.streams.video[0].codec_context.colorspace == 1


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
@pytest.mark.parametrize("build_plan", [build_empty_plan, build_region_plan])
def test_webm_alpha_is_kept_or_reported_as_dropped(write_clip, tmp_path, codec, build_plan):
    alpha_gradient = "format=yuva420p,geq=lum='lum(X,Y)':a='255*X/W'"
    options = "-vf", alpha_gradient, "-c:v", codec, "-pix_fmt", "yuva420p", "-auto-alt-ref", 0
    options += "-deadline", "realtime"
    source = write_clip("a.webm", *options, seconds=0.4, audio=False)
    result = blurguard.render(build_plan(source))
    alpha_path = tmp_path / "alpha.raw"
    run_ffmpeg(
        "-c:v",
        "libvpx-vp9",
        "-i",
        result.output,
        "-vf",
        "alphaextract",
        "-f",
        "rawvideo",
        alpha_path,
    )
    alpha = np.fromfile(alpha_path, np.uint8).reshape(10, 180, 320)
    assert np.abs(alpha[:, 130:] - np.arange(320) * 255 / 320).mean() < 2
    assert not result.dropped
    assert "transparency" in blurguard.render(build_plan(source), tmp_path / "a.mp4").dropped[0]
