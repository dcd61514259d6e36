"""A damaged or concatenated file either fails, or is rendered with all its decodable frames."""

from contextlib import suppress
from functools import cache

import av
import numpy as np
import pytest
from helpers import build_empty_plan, read_frames, run_ffmpeg, write_test_pattern

import blurguard
from blurguard.errors import BlurGuardError, MediaError
from blurguard.media import formats

H264_OPTIONS = ["-c:v", "libx264", "-g", 5]
FFMPEG_OPTIONS = {
    "a.mp4": H264_OPTIONS,
    "fragments.mov": [*H264_OPTIONS, "-movflags", "frag_keyframe+empty_moov"],
    "a.mkv": [*H264_OPTIONS, "-c:a", "aac", "-cluster_time_limit", 100],
    "a.webm": ["-deadline", "realtime", "-g", 5, "-cluster_time_limit", 100],
    "live.webm": ["-c:v", "libvpx", "-g", 5, "-live", 1, "-cluster_time_limit", 100],
    "a.ts": H264_OPTIONS,
    "a.m2ts": [*H264_OPTIONS, "-c:a", "ac3"],
    "a.avi": ["-g", 5],
    "a.flv": [*H264_OPTIONS, "-c:a", "aac"],
    "a.mpg": ["-c:v", "mpeg2video", "-g", 5],
    "a.wmv": ["-g", 5],
    "a.ogv": ["-g", 5, "-page_duration", 100_000],
    "a.mxf": ["-ar", 48000, "-g", 5],
    "a.dv": ["-s", "720x576", "-ar", 48000, "-ac", 2, "-t", 0.12],
}
SEED_COUNT = 16


@pytest.fixture(scope="module")
def encode_clip(tmp_path_factory):
    """Return a cached function from a key of FFMPEG_OPTIONS, and more options, to file content."""

    @cache
    def encode(name, *options):
        path = tmp_path_factory.mktemp("clip") / name
        write_test_pattern(path, *FFMPEG_OPTIONS[name], *options, seconds=0.6, size="160x96")
        return path.read_bytes()

    return encode


def write_file(path, content):
    path.write_bytes(content)
    return path


def corrupt_bytes(content, seed):
    """Return `content` with up to three ranges randomized, zeroed or deleted, often near an end."""
    rng, data = np.random.default_rng(seed), bytearray(content)
    for _ in range(rng.integers(1, 4)):
        uniform_offset, edge_offset = rng.integers(len(data)), rng.integers(900)
        offsets = [uniform_offset, uniform_offset, edge_offset, len(data) - edge_offset]
        offset = int(rng.choice(offsets))
        size = min(int(rng.choice([1, 1, 8, 300, 1500])), len(data) - offset)
        data[offset : offset + size] = [rng.bytes(size), bytes(size), b""][rng.integers(3)]
    return data


def count_decodable_frames(path):
    """Return the number of frames that an error-tolerant player shows."""
    frame_count = 0
    with av.open(str(path)) as container, suppress(av.FFmpegError, IndexError):
        for packet in container.demux(video=0):
            with suppress(av.FFmpegError):
                frame_count += sum(not frame.is_corrupt for frame in packet.decode())
    return frame_count


def count_rendered_frames(source):
    """Return the number of frames in a render of `source`, or None if it is rejected."""
    try:
        result = blurguard.render(build_empty_plan(source), source.parent / "out")
    except BlurGuardError as error:
        assert "\n" not in str(error) and not list(source.parent.glob(f"out/{source.stem}.*"))
        return None
    return count_decodable_frames(result.output)


def test_every_supported_container_is_tested():
    suffixes = {f".{name.split('.')[1]}" for name in FFMPEG_OPTIONS} & set(formats.MUXERS)
    assert {formats.MUXERS[suffix] for suffix in suffixes} == set(formats.MUXER_CODECS)


@pytest.mark.parametrize("name", FFMPEG_OPTIONS)
def test_a_success_after_random_damage_has_every_decodable_frame(encode_clip, tmp_path, name):
    intact = write_file(tmp_path / name, encode_clip(name))
    intact_count, losses = count_decodable_frames(intact), {}
    assert count_rendered_frames(intact) == intact_count
    for seed in range(SEED_COUNT):
        source = write_file(tmp_path / f"{seed}{name}", corrupt_bytes(encode_clip(name), seed))
        if (rendered_count := count_rendered_frames(source)) is None:
            continue
        decodable_count = count_decodable_frames(source)
        # A file that declares no duration can lose its last frame undetectably.
        if rendered_count < max(decodable_count, intact_count - 1):
            losses[seed] = rendered_count, decodable_count
    assert losses == {}


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_damaged_photo_is_rendered_or_fails_with_a_known_error(tmp_path, name):
    photo = write_test_pattern(tmp_path / name, "-frames:v", 1, size="160x96", audio=False)
    (tmp_path / "in").mkdir()
    for seed in range(SEED_COUNT):
        write_file(tmp_path / "in" / f"{seed}{name}", corrupt_bytes(photo.read_bytes(), seed))
    results = blurguard.process(tmp_path / "in", tmp_path / "out")
    assert not any("unexpected" in (result.error or "") for result in results)
    assert set(tmp_path.glob("out/*")) == {result.output for result in results if result.ok}
    assert all(len(read_frames(result.output)) == 1 for result in results if result.ok)


@pytest.mark.parametrize("name", FFMPEG_OPTIONS)
def test_concatenated_files_are_rendered_completely_or_rejected(encode_clip, tmp_path, name):
    single = write_file(tmp_path / name, encode_clip(name))
    frame_count = count_rendered_frames(write_file(tmp_path / f"2-{name}", 2 * encode_clip(name)))
    is_rejected = frame_count is None and "ts" not in single.suffix
    assert is_rejected or frame_count == 2 * count_decodable_frames(single)


def test_concatenated_recordings_with_different_pids_are_rejected(encode_clip, tmp_path):
    content = encode_clip("a.ts") + encode_clip("a.ts", "-mpegts_start_pid", 0x300)
    with pytest.raises(MediaError, match="joined"):
        build_empty_plan(write_file(tmp_path / "a.ts", content))


def test_an_unreachable_fragment_is_rejected(encode_clip, tmp_path):
    content = encode_clip("fragments.mov")
    offset = content.rindex(b"moof")
    for head in (content[: offset - 4] + bytes(8), content[:offset] + b"xxxx"):
        source = write_file(tmp_path / "fragments.mov", head + content[offset + 4 :])
        assert count_rendered_frames(source) is None


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv"])
def test_a_corrupt_first_keyframe_is_rejected(encode_clip, tmp_path, name):
    source = write_file(tmp_path / name, encode_clip(name))
    with av.open(str(source)) as container:
        keyframe = bytes(next(container.demux(video=0)))
    source.write_bytes(encode_clip(name).replace(keyframe, b"\x7f" * len(keyframe)))
    assert count_rendered_frames(source) is None


def test_undecodable_leading_frames_are_reported(encode_clip, tmp_path):
    intact = write_file(tmp_path / "a.ts", encode_clip("a.ts", "-bf", 0))
    trim_options = "-ss", 0.08, "-an", "-c", "copy", "-copyinkf"
    trimmed = run_ffmpeg("-i", intact, *trim_options, tmp_path / "trimmed.ts")
    result = blurguard.render(build_empty_plan(trimmed))
    assert result.frames == 10 and "opening frames" in result.notices[0]


def test_a_transport_stream_with_a_missing_frame_is_rejected(tmp_path):
    options = "-c:v", "libx264", "-bf", 0
    source = write_test_pattern(tmp_path / "a.ts", *options, seconds=1, audio=False)
    with av.open(str(source)) as container:
        offsets = [packet.pos for packet in container.demux(video=0)]
    content = source.read_bytes()
    source.write_bytes(content[: offsets[8]] + content[offsets[9] :])
    with pytest.raises(MediaError, match="damaged"):
        build_empty_plan(source)
