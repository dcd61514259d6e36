"""Write attempts run in order, fall back only on named errors, and log why."""

import logging
from contextlib import contextmanager
from dataclasses import replace

import pytest
from helpers import read_raw_frames

from blurguard.errors import MediaError
from blurguard.media.encoder import SizeBudgetExceeded
from blurguard.media.encoder_selection import EncodeOptions
from blurguard.media.segments import SegmentEncoder, SegmentIndex, read_frame_pts
from blurguard.media.video import Video
from blurguard.media.writer import (
    VideoJob,
    WriteAttempt,
    list_fallback_attempts,
    list_write_attempts,
    write_video,
)
from blurguard.progress import discard_progress

FRAME_COUNT = 10
OPTIONS = EncodeOptions("auto", "high", None, reencode=False)
ALL_ATTEMPTS = list_write_attempts(segmented=True, fast_preset=True, stream_copy=True)


@pytest.fixture
def build_job(write_silent_clip, caplog):
    caplog.set_level(logging.INFO, "blurguard.media.writer")

    def build(name, *options):
        video = Video(write_silent_clip(name, *options, seconds=FRAME_COUNT / 25))
        return VideoJob(
            video, FRAME_COUNT, lambda frames: frames, lambda *_: False, discard_progress
        )

    return build


def list_logged_attempts(caplog):
    lines = (message.partition("write attempt: ")[2] for message in caplog.messages)
    return [line.partition(" (")[0] for line in lines if line]


@pytest.mark.parametrize(
    ("failed", "error", "expected"),
    [
        ((True, True, True), MediaError(), (True, True, False)),
        ((True, True, True), SizeBudgetExceeded(), (True, False, True)),
        ((True, True, False), SizeBudgetExceeded(), (True, False, True)),
        ((True, True, False), MediaError(), (False, True, True)),
        ((True, False, False), MediaError(), (False, True, True)),
        ((False, True, False), SizeBudgetExceeded(), (False, False, True)),
        ((False, True, False), MediaError(), None),
        ((False, False, True), MediaError(), (False, False, False)),
        ((False, False, False), MediaError(), None),
    ],
)
def test_error_selects_the_next_attempt(failed, error, expected):
    later_attempts = ALL_ATTEMPTS[ALL_ATTEMPTS.index(failed) + 1 :]
    fallbacks = list_fallback_attempts(WriteAttempt(*failed), error, later_attempts)
    assert next(iter(fallbacks), None) == expected


def test_codec_that_the_muxer_rejects_is_encoded(build_job, tmp_path, caplog):
    result = write_video(build_job("a.mp4"), tmp_path / "b.webm", "webm", OPTIONS)
    assert result.copied_frames == 0
    assert Video(tmp_path / "b.webm").codec == "vp9"
    assert list_logged_attempts(caplog) == [
        "single pass, default preset, stream copy",
        "single pass, default preset, full encode",
    ]
    assert "does not support 'h264'" in caplog.text


def test_log_says_why_stream_copy_is_impossible(build_job, tmp_path, caplog):
    write_video(build_job("a.mp4", "-pix_fmt", "yuv444p"), tmp_path / "b.mp4", "mp4", OPTIONS)
    assert list_logged_attempts(caplog) == ["single pass, default preset, full encode"]
    assert "need SEI messages" in caplog.text


def test_unexpected_value_error_is_not_swallowed(build_job, tmp_path):
    def raise_value_error(first_pts, last_pts):
        raise ValueError("a bug")

    job = replace(build_job("a.mp4"), is_modified=raise_value_error)
    with pytest.raises(ValueError, match="a bug"):
        write_video(job, tmp_path / "b.mp4", "mp4", OPTIONS)


def test_failed_segments_are_released_before_the_single_pass(build_job, tmp_path, caplog):
    job, events = build_job("a.mp4"), []
    frame_pts = read_frame_pts(job.video)

    def encode_segments(requests):
        raise MediaError("a segment does not decode")

    @contextmanager
    def open_segment_encoder(on_fraction):
        yield SegmentEncoder(SegmentIndex(frame_pts, frame_pts[[0, 5]].tolist()), encode_segments)
        events.append("segments released")

    def render_frames(frames):
        events.append("single pass")
        return frames

    job = replace(job, renderer=render_frames, open_segment_encoder=open_segment_encoder)
    write_video(job, tmp_path / "b.mp4", "mp4", replace(OPTIONS, reencode=True))
    assert events == ["segments released", "single pass"]
    assert list_logged_attempts(caplog) == [
        "segmented, default preset, full encode",
        "single pass, default preset, full encode",
    ]
    assert "a segment does not decode" in caplog.text
    assert len(read_raw_frames(tmp_path / "b.mp4")) == FRAME_COUNT
