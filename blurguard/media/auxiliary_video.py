"""Writes videos other than the redacted output: review previews, mattes and test clips."""

import heapq
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter

from blurguard.errors import describe_cause
from blurguard.media.container import iter_packets, open_container
from blurguard.media.muxing import open_output
from blurguard.media.video import Video
from blurguard.progress import FractionCallback
from blurguard.utils.geometry import Array, compute_fit_scale, get_image_size

logger = logging.getLogger(__name__)

MAX_PREVIEW_PIXELS = 960 * 540
PREVIEW_TIME_BASE = Fraction(1, 90000)
PREVIEW_SAMPLES_PER_SECOND = 44100
MATTE_MUXERS = {".mov": "mov", ".mp4": "mp4", ".mkv": "matroska"}


def write_preview(video: Video, path: Path, start_pts: int, on_fraction: FractionCallback) -> None:
    """Write `video` to `path` as a small, upright, 8-bit H.264 MP4 that browsers play.

    Frames keep their timing. `start_pts`, the first frame's pts, becomes time zero.
    """
    with open_output(path, "mp4", {"movflags": "+faststart"}, "preview") as output:
        streams = [
            _add_preview_video(video, output, start_pts, on_fraction),
            _add_preview_audio(video, output, start_pts),
        ]
        for packet in heapq.merge(
            *streams, key=lambda packet: (packet.dts or 0) * packet.time_base
        ):
            output.mux(packet)


def _add_preview_video(
    video: Video, output: OutputContainer, start_pts: int, on_fraction: FractionCallback
) -> Iterator[av.Packet]:
    width, height = video.size[0] * video.pixel_aspect, video.size[1]
    scale = compute_fit_scale((width, height), MAX_PREVIEW_PIXELS)
    size = max(round(width * scale / 2), 1) * 2, max(round(height * scale / 2), 1) * 2
    options = {"preset": "ultrafast", "crf": "24", "g": "15"}
    stream = output.add_stream("libx264", video.frame_rate, options)
    encoder = stream.codec_context
    encoder.width, encoder.height, encoder.time_base = *size, PREVIEW_TIME_BASE

    def generate_packets() -> Iterator[av.Packet]:
        pts = -1
        with closing(video.iter_frames()) as frames:
            for frame in frames:
                av_frame = av.VideoFrame.from_ndarray(frame.to_bgr(size), "bgr24")
                seconds = (frame.pts - start_pts) * video.time_base
                pts = max(round(seconds / PREVIEW_TIME_BASE), pts + 1)
                av_frame.pts, av_frame.time_base = pts, PREVIEW_TIME_BASE
                on_fraction(float(pts * PREVIEW_TIME_BASE) / (video.duration_seconds or 1))
                yield from stream.encode(av_frame)
        yield from stream.encode(None)

    return generate_packets()


def _add_preview_audio(
    video: Video, output: OutputContainer, start_pts: int
) -> Iterator[av.Packet]:
    with open_container(video.path) as source:
        index = next((audio.index for audio in source.streams.audio if audio.codec_context), None)
    if index is None:
        return iter(())
    sample_rate, start_seconds = PREVIEW_SAMPLES_PER_SECOND, start_pts * video.time_base
    stream = output.add_stream("aac", sample_rate, {"aac_coder": "fast"}, layout="mono")

    def generate_packets() -> Iterator[av.Packet]:
        resampler, next_pts = av.AudioResampler("fltp", "mono", sample_rate), None
        with open_container(video.path) as source:
            packets = (packet for packet in iter_packets(source) if packet.stream_index == index)
            try:
                for frame in (frame for packet in packets for frame in packet.decode()):
                    assert isinstance(frame, av.AudioFrame)
                    if next_pts is None:
                        next_pts = round(((frame.time or 0) - start_seconds) * sample_rate)
                    for resampled in resampler.resample(frame):
                        resampled.pts, next_pts = next_pts, next_pts + resampled.samples
                        if resampled.pts >= 0:
                            yield from stream.encode(resampled)
            # PyAV's resampler raises ValueError if the sample format or rate changes.
            except (av.FFmpegError, ValueError) as error:
                logger.info("%s: preview audio ends early: %s", video.path, describe_cause(error))
        yield from stream.encode(None)

    return generate_packets()


def write_matte(
    video: Video,
    path: Path,
    muxer: str,
    mattes: Iterable[tuple[int, Array]],
    on_fraction: FractionCallback,
) -> None:
    """Write `mattes` to `path` as a grayscale video that matches `video` frame for frame.

    Each item is a pts and an upright (H, W) uint8 mask, as editors show the source upright. With
    `muxer` "mov" the codec is ProRes, which every editor reads, and otherwise H.264.
    """
    width, height = video.size
    with open_output(path, muxer, {"fflags": "+bitexact"}, "matte") as output:
        if muxer == "mov":
            stream = output.add_stream("prores_aw", video.frame_rate, {"profile": "1"})
            pixel_format = "yuv422p10le"
        else:
            options = {"preset": "veryfast", "crf": "10"}
            stream = output.add_stream("libx264", video.frame_rate, options)
            pixel_format = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, pixel_format
        stream.time_base = encoder.time_base = video.time_base
        exponent = -1 if video.orientation.transposed else 1
        encoder.sample_aspect_ratio = video.sample_aspect_ratio**exponent
        encoder.thread_type = "AUTO"
        reformatter, start_pts = VideoReformatter(), None
        for pts, matte in mattes:
            start_pts = pts if start_pts is None else start_pts
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(matte, "gray"),
                format=pixel_format,
                src_color_range="JPEG",
                dst_color_range="MPEG",
            )
            frame.pts, frame.time_base = pts - start_pts, video.time_base
            output.mux(stream.encode(frame))
            on_fraction(float(frame.pts * video.time_base) / (video.duration_seconds or 1))
        output.mux(stream.encode(None))


def write_still_video(image: Array, frame_count: int, path: Path) -> None:
    """Write the (H, W, 3) uint8 BGR `image` to `path` as `frame_count` frames of 25 fps MP4."""
    with open_output(path, "mp4", {}, "test clip") as output:
        stream = output.add_stream("libx264", 25)
        stream.codec_context.width, stream.codec_context.height = get_image_size(image)
        for _ in range(frame_count):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        output.mux(stream.encode(None))
