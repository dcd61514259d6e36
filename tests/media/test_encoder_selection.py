"""The codec, pixel format and preset follow the source and the settings."""

import logging
import platform
import sys

import cv2
import numpy as np
import pytest
from helpers import (
    SAMPLE,
    build_empty_plan,
    build_region_plan,
    read_frames,
    run_ffmpeg,
)

import blurguard
from blurguard import Settings
from blurguard.errors import SetupError
from blurguard.media.encoder_selection import (
    DEFAULT_RATE_CONTROL_CONFIG,
    EncodeOptions,
    RateControlConfig,
    _build_videotoolbox_options,
)
from blurguard.media.video import Video
from blurguard.media.writer import VideoJob, WriteConfig, write_video
from blurguard.progress import discard_progress

SMALL_SIZE = "160x120"


def measure_psnr(source_frames, path):
    """Return the PSNR of the video at `path` against the BGR `source_frames`, in decibels."""
    return cv2.PSNR(np.vstack(source_frames), np.vstack(read_frames(path)))


@pytest.mark.parametrize(
    ("pixel_format", "quality", "expected"),
    [
        ("yuv444p", "high", ("High", "yuv420p")),
        ("yuv422p", "high", ("High", "yuv420p")),
        ("yuv422p10le", "high", ("Main 10", "yuv420p10le")),
        ("yuv422p10le", "master", ("High 4:2:2", "yuv422p10le")),
    ],
)
def test_chroma_is_420_unless_quality_is_master(write_silent_clip, pixel_format, quality, expected):
    source = write_silent_clip("a.mp4", "-pix_fmt", pixel_format)
    result = blurguard.render(build_region_plan(source), None, Settings(quality=quality))
    video = Video(result.output)
    assert (video.profile, video.pixel_format) == expected
    assert "4:2:0" in result.notices[0]


@pytest.mark.parametrize("machine", ["arm64", "x86_64"])
def test_videotoolbox_uses_constant_quality_only_on_apple_silicon(
    write_silent_clip, monkeypatch, machine
):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    options = _build_videotoolbox_options(
        Video(write_silent_clip("a.mp4")), 18, DEFAULT_RATE_CONTROL_CONFIG
    )
    assert ("global_quality" in options, "b" in options) == (machine == "arm64", machine != "arm64")


@pytest.mark.parametrize(
    ("codec", "suffix"), [("hevc", ".mp4"), ("vp9", ".mp4"), ("prores", ".mov")]
)
def test_requested_codec_is_used(write_clip, codec, suffix):
    output = blurguard.render(
        build_empty_plan(write_clip("a.mp4", seconds=0.4, size=SMALL_SIZE)),
        None,
        Settings(codec=codec),
    ).output
    assert (output.name, Video(output).codec) == (f"a.blurguard{suffix}", codec)


def test_size_increases_with_quality(write_clip, tmp_path):
    plan = build_region_plan(write_clip("a.mp4", "-crf", 5, seconds=0.4, size=SMALL_SIZE))
    sizes = [
        blurguard.render(plan, tmp_path / quality, Settings(quality=quality)).output.stat().st_size
        for quality in ("small", "high", "master")
    ]
    assert sizes == sorted(set(sizes))


def test_absent_hardware_encoder_fails_its_test_encode(write_clip):
    absent_backend = "amf" if sys.platform == "darwin" else "videotoolbox"
    with pytest.raises(SetupError, match="trial encode"):
        blurguard.render(
            build_region_plan(write_clip("a.mp4", seconds=0.4, size=SMALL_SIZE)),
            None,
            Settings(hardware_encoder=absent_backend),
        )


@pytest.mark.parametrize(
    ("rate_options", "expects_fast_preset"), [(["-qp", 4], True), (["-crf", 30], False)]
)
def test_fast_preset_keeps_quality_and_the_size_limit(
    write_clip, tmp_path, caplog, rate_options, expects_fast_preset
):
    options = "-vf", "noise=alls=14:allf=t", "-preset", "ultrafast", *rate_options
    source = write_clip("a.mp4", *options, seconds=6.4, size=SMALL_SIZE)
    assert Video(source).bits_per_pixel > DEFAULT_RATE_CONTROL_CONFIG.camera_bits_per_pixel
    reference = run_ffmpeg(
        "-i", source, "-preset", "veryfast", "-crf", 18, "-c:a", "copy", tmp_path / "b.mp4"
    )
    with caplog.at_level(logging.INFO, "blurguard.media.writer"):
        output = blurguard.render(build_empty_plan(source), None, Settings(reencode=True)).output
    assert (b"subme=1" in output.read_bytes()) == expects_fast_preset
    assert ("exceed the size budget" in caplog.text) != expects_fast_preset
    assert output.stat().st_size <= max(
        1.5 * source.stat().st_size, 1.01 * reference.stat().st_size
    )
    source_frames = read_frames(source)
    assert measure_psnr(source_frames, output) > measure_psnr(source_frames, reference) - 0.1


def test_large_x265_blocks_keep_quality_at_1080p(tmp_path):
    x265_options = "-c:v", "libx265", "-preset", "ultrafast", "-x265-params", "log-level=none"
    hdr_options = "-pix_fmt", "yuv420p10le", "-colorspace", "bt2020nc", "-color_primaries", "bt2020"
    options = (
        "-t",
        0.3,
        "-vf",
        "scale=1920:1080,crop=1080:1080",
        *x265_options,
        *hdr_options,
        "-crf",
        12,
    )
    source = run_ffmpeg("-i", SAMPLE, *options, tmp_path / "a.mov")
    source_frames = read_frames(source)
    job = VideoJob(
        Video(source), len(source_frames), lambda frames: frames, lambda *_: False, discard_progress
    )
    config = WriteConfig(rate_control=RateControlConfig(min_fast_preset_frames=1))

    def measure_codec_psnr(codec):
        output = tmp_path / f"{codec}.mov"
        write_video(job, output, "mov", EncodeOptions(codec, "high", None, reencode=True), config)
        return measure_psnr(source_frames, output)

    fast_psnr, default_psnr = measure_codec_psnr("auto"), measure_codec_psnr("hevc")
    assert fast_psnr != default_psnr
    assert fast_psnr > default_psnr - 0.1
