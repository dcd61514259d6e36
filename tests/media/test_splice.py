"""Unmodified GOPs are stream-copied, and the joins decode."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import (
    build_empty_plan,
    build_region_plan,
    compute_psnr,
    read_frames,
    read_raw_frames,
    read_timestamps,
)

import blurguard
from blurguard import Settings
from blurguard.media.splice import DEFAULT_SPLICE_CONFIG, _count_copyable_prefix

FRAME_SIZE = "128x128"
SOURCE_OPTIONS = {
    "b-frames.mp4": [],
    "baseline.mp4": ["-profile:v", "baseline"],
    "many-references.mov": ["-preset", "veryslow"],
    "variable.mp4": ["-vf", "select='mod(n,7)'", "-vsync", "vfr"],
    "ten-bit.mkv": ["-pix_fmt", "yuv420p10le"],
    "camcorder.ts": ["-c:v", "libx264"],
    "prores.mov": ["-c:v", "prores_aw", "-pix_fmt", "yuv422p10le"],
}


def render_splice(write_clip, name, *options, gop_frames=15, size=FRAME_SIZE):
    source = write_clip(name, "-g", gop_frames, "-sc_threshold", 0, *options, seconds=4, size=size)
    plan = build_region_plan(source, 0.9, 1.1)
    plan.add_region((40, 40, 120, 100), 2.9, 3.0, "solid")
    return source, blurguard.render(plan)


@pytest.mark.parametrize("name", SOURCE_OPTIONS)
def test_only_modified_gops_change(write_clip, name):
    source, result = render_splice(write_clip, name, *SOURCE_OPTIONS[name])
    decoded = [read_frames(path) for path in (source, result.output)]
    is_identical = np.array(
        [np.array_equal(before, after) for before, after in zip(*decoded, strict=True)]
    )
    seconds = read_timestamps(source)
    is_masked = (np.abs(seconds - 1) < 0.09) | (np.abs(seconds - 2.95) < 0.04)
    assert is_identical.sum() >= result.copied_frames > len(is_identical) / 3
    assert not is_identical[is_masked].any()
    assert all(np.ptp(decoded[1][index][50:90, 50:110]) < 8 for index in np.flatnonzero(is_masked))
    assert read_timestamps(result.output) == pytest.approx(seconds, abs=0.002)


@pytest.mark.parametrize("gop_frames", [15, 40])  # the longer GOP is also cut part-way
@pytest.mark.parametrize("name", ["b-frames.mp4", "baseline.mp4"])
def test_openh264_agrees_across_the_joins(write_clip, tmp_path, name, gop_frames):
    if (
        not shutil.which("gst-inspect-1.0")
        or subprocess.run(["gst-inspect-1.0", "--exists", "openh264dec"]).returncode
    ):
        pytest.skip("needs GStreamer with OpenH264")
    # At FRAME_SIZE, OpenH264 decodes this pattern's B-frames wrongly even in an untouched file.
    options = SOURCE_OPTIONS[name]
    _, result = render_splice(write_clip, name, *options, gop_frames=gop_frames, size="320x180")
    pipeline = f"filesrc location={result.output.name} ! qtdemux ! h264parse ! openh264dec"
    pipeline += " ! filesink location=raw"
    subprocess.run(["gst-launch-1.0", "-q", *pipeline.split()], check=True, cwd=tmp_path)
    ffmpeg_frames = np.array(
        [np.frombuffer(frame, np.uint8) for frame in read_raw_frames(result.output)]
    )
    openh264_frames = np.fromfile(tmp_path / "raw", np.uint8).reshape(ffmpeg_frames.shape)
    # OpenH264 is not bit-exact on B-frames, even in an untouched file.
    assert min(map(compute_psnr, ffmpeg_frames, openh264_frames)) > 35
    assert result.copied_frames > 40
    assert (
        name != "baseline.mp4"
        or (ffmpeg_frames == openh264_frames).all(axis=1).sum() >= result.copied_frames
    )


@pytest.mark.parametrize("name", [name for name in SOURCE_OPTIONS if "prores" not in name])
def test_long_gop_is_copied_up_to_its_first_mask(write_clip, name):
    options = "-g", 75, "-sc_threshold", 0, *SOURCE_OPTIONS[name]
    source = write_clip(name, *options, seconds=4, size=FRAME_SIZE)
    result = blurguard.render(build_region_plan(source, 2, 2.2))
    decoded = [read_frames(path) for path in (source, result.output)]
    is_identical = np.array(
        [np.array_equal(before, after) for before, after in zip(*decoded, strict=True)]
    )
    seconds = read_timestamps(source)
    masked_indexes = np.flatnonzero(np.abs(seconds - 2.1) < 0.09)
    assert is_identical[seconds < 1.5].all()
    assert is_identical[75:].all()
    assert not is_identical[masked_indexes[0] : 75].any()
    assert all(np.ptp(decoded[1][index][50:90, 50:110]) < 8 for index in masked_indexes)
    assert (
        min(compute_psnr(before[110:], after[110:]) for before, after in zip(*decoded, strict=True))
        > 30
    )
    assert read_timestamps(result.output) == pytest.approx(seconds, abs=0.002)


@pytest.mark.parametrize("seed", range(20))
def test_copied_gop_prefix_is_complete_and_unmodified(seed):
    rng = np.random.default_rng(seed)
    cut_points = np.cumsum(rng.integers(1, 6, 40))
    packet_pts = np.concatenate(
        [rng.permutation(part) for part in np.split(np.arange(200), cut_points)]
    )
    masked_pts = rng.integers(0, 240)
    copied_count = _count_copyable_prefix(
        packet_pts,
        np.ones(200, bool),
        lambda first, last: first <= masked_pts <= last,
        DEFAULT_SPLICE_CONFIG,
    )
    assert sorted(packet_pts[:copied_count]) == list(range(copied_count))
    assert copied_count <= masked_pts
    assert copied_count >= max(
        end for end in [0, *cut_points[cut_points >= 24]] if end <= min(masked_pts, 200)
    )


def test_open_gops_are_not_spliced(write_clip):
    _, result = render_splice(write_clip, "open.mp4", "-x264-params", "open-gop=1")
    assert result.copied_frames == 0
    assert len(read_raw_frames(result.output)) == 100


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9", "mpeg4"])
def test_clip_without_faces_decodes_bit_exactly(write_clip, codec):
    options = "-c:v", codec, "-x265-params", "log-level=none", "-deadline", "realtime"
    source = write_clip("a.mkv", *options, seconds=1, size=FRAME_SIZE)
    (result,) = blurguard.process(source)
    assert result.copied_frames == result.frames == 25
    assert read_raw_frames(result.output) == read_raw_frames(source)


def test_reencode_copies_nothing(write_clip):
    plan = build_empty_plan(write_clip("a.mp4", seconds=0.4, size=FRAME_SIZE))
    assert blurguard.render(plan, None, Settings(reencode=True)).copied_frames == 0
