"""An MPEG stream that ends inside a packet or frame fails, or is rendered with a notice."""

import av
import pytest
from helpers import build_empty_plan, read_audio

import blurguard
from blurguard.errors import MediaError
from blurguard.media.video import Video

TINY_CLIP = {"seconds": 0.6, "size": "160x96"}
H264_OPTIONS = ["-c:v", "libx264", "-c:a", "aac"]
HEVC_OPTIONS = ["-c:v", "libx265", "-x265-params", "log-level=none", "-qp", 4, "-an"]


def render_with_size(source, content, size_bytes):
    source.write_bytes(content[:size_bytes].ljust(size_bytes, b"\0"))
    return blurguard.render(build_empty_plan(source), source.parent / str(size_bytes))


@pytest.mark.parametrize(
    ("name", "options", "removed_bytes"),
    [
        ("a.ts", H264_OPTIONS, 1),  # inside a transport packet
        ("a.ts", H264_OPTIONS, 188),  # inside a PES packet
        ("a.m2ts", ["-c:v", "libx264", "-c:a", "ac3"], 190),  # inside a packet's time code
        ("a.mpg", [], 1),  # inside padding
        ("a.vob", [], 2048),  # between packs, inside an audio frame
    ],
)
def test_truncation_is_reported(write_clip, name, options, removed_bytes):
    source = write_clip(name, *options, **TINY_CLIP)
    content = source.read_bytes()
    for padding_bytes in (0, 1000):
        assert render_with_size(source, content, len(content) + padding_bytes).notices == []
    result = render_with_size(source, content, len(content) - removed_bytes)
    assert "cut short" in result.notices[0]
    assert read_audio(result.output).size  # an incomplete audio frame would raise


def test_incomplete_hevc_frame_is_rejected(write_clip):
    source = write_clip("a.ts", *HEVC_OPTIONS, **TINY_CLIP)
    assert not Video(source).check_integrity().is_truncated
    with av.open(str(source)) as container:
        packet = [packet for packet in container.demux() if packet.size > 3 * 188][-1]
    source.write_bytes(source.read_bytes()[: packet.pos + 2 * 188])
    with pytest.raises(MediaError, match="ends inside a video frame"):
        Video(source).check_integrity()


def test_complete_hevc_frame_without_stuffing_is_accepted(write_clip):
    assert not Video(write_clip("a.mpg", *HEVC_OPTIONS, **TINY_CLIP)).check_integrity().is_truncated
