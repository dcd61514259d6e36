"""Opens, probes and demuxes a container, without letting FFmpeg open any other file."""

import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.video.stream import VideoStream

from blurguard.errors import MediaError, describe_cause
from blurguard.utils.filesystem import is_file

logger = logging.getLogger(__name__)

# Playlists, concat scripts and image sequences are omitted: they make FFmpeg open other files.
DEMUXERS = "mov,matroska,mpegts,avi,flv,mpeg,asf,ogg,mxf,dv"
# Visual formats that are recognized but not read as video. These open no other file either.
PROBE_ONLY_DEMUXERS = (
    "h264,hevc,m4v,mpegvideo,obu,ivf,yuv4mpegpipe,rm,nut,wtv,dhav,mjpeg,gif,apng,"
    "jpeg_pipe,png_pipe,webp_pipe,tiff_pipe,bmp_pipe"
)
MPEG_DEMUXERS = ("mpegts", "mpeg")  # transport and program streams
OUTPUT_SUFFIXES = {"mov": ".mp4", "mpegts": ".ts", "avi": ".avi", "flv": ".flv", "mxf": ".mov"}
PHOTO_BRANDS = ("heic", "heix", "mif1", "avif")
COVER_ART = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
# A larger dts jump in an MPEG stream is a discontinuity. The forward limit is FFmpeg's own.
MAX_FORWARD_JUMP_SECONDS = 10
MAX_BACKWARD_JUMP_PACKETS = 2
# The main video stream has at least these fractions of the other video streams' extents.
MIN_FRAME_COUNT_FRACTION = 0.35  # a 24 fps stream may have a 60 fps preview
MIN_DURATION_FRACTION = 0.9


@contextmanager
def open_container(
    path: Path, demuxers: str = DEMUXERS, *, decode: bool = True
) -> Iterator[InputContainer]:
    """Yield `path` opened by one of the comma-separated `demuxers`, or raise `MediaError`.

    Without `decode` it opens many times faster, but lacks the parameters that only frames hold.
    """
    options = {"format_whitelist": demuxers, "protocol_whitelist": "file"}
    if not decode:
        options["codec_whitelist"] = "none"
    try:
        container = av.open(f"file:{path.absolute()}", container_options=options)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise MediaError("is damaged, or too large for the memory that is free") from error
        if isinstance(error, OSError) and not isinstance(error, EOFError):
            raise MediaError(f"cannot be read: {describe_cause(error)}") from error
        raise MediaError("is not a video, or its header is damaged or cut off") from error
    with container:
        yield container


@contextmanager
def open_video_stream(path: Path) -> Iterator[VideoStream]:
    """Yield the main video stream of the file at `path`."""
    with open_container(path) as container:
        yield select_video_stream(container)


def select_video_stream(container: InputContainer) -> VideoStream:
    """Return the main video stream of `container`: not cover art, stills, a preview or depth."""
    streams = [stream for stream in container.streams.video if not stream.disposition & COVER_ART]
    if not streams:
        raise MediaError("has sound but no picture" if container.streams.audio else "has no video")
    if len(streams) > 1:
        streams = _filter_full_length_streams(streams)
    decodable_streams = [stream for stream in streams if stream.codec_context is not None]
    if not decodable_streams:
        raise MediaError("has video in a codec that cannot be decoded")
    return max(
        decodable_streams,
        key=lambda stream: (bool(stream.disposition & Disposition.default), count_pixels(stream)),
    )


class StreamExtent(NamedTuple):
    """The length of a video stream."""

    frame_count: int
    duration_seconds: float


def _filter_full_length_streams(streams: list[VideoStream]) -> list[VideoStream]:
    """Return those `streams` whose frame count and duration are near the highest."""
    extents = {stream.index: measure_extent(stream) for stream in streams}
    logger.debug("%s: video streams by index: %s", streams[0].container.name, extents)
    # The frame count comes first, because a single still can be declared to last any time.
    min_count = MIN_FRAME_COUNT_FRACTION * max(extent.frame_count for extent in extents.values())
    durations = {
        index: extent.duration_seconds
        for index, extent in extents.items()
        if extent.frame_count >= min_count
    }
    min_seconds = MIN_DURATION_FRACTION * max(durations.values())
    return [stream for stream in streams if durations.get(stream.index, -inf) >= min_seconds]


def measure_extent(stream: VideoStream) -> StreamExtent:
    """Return the extent of the input `stream`, without moving its container's read position."""
    container = get_input_container(stream)
    if "mp4" in container.format.name and stream.duration and len(stream.index_entries):
        frame_count = sum(not entry.is_discard for entry in stream.index_entries)
        return StreamExtent(frame_count, float(stream.duration * (stream.time_base or 0)))
    path = Path(container.name.removeprefix("file:"))
    extents = _scan_extents(path, container.size, path.stat().st_mtime_ns)
    return extents.get(stream.index, StreamExtent(0, 0))


@lru_cache(maxsize=16)  # each stage opens the file again
def _scan_extents(path: Path, *_file_version: int | None) -> dict[int, StreamExtent]:
    """Return the extent of each video stream by index, for a container that declares none."""
    extents: dict[int, StreamExtent] = {}
    start_seconds: dict[int, float] = {}
    with open_container(path) as container:
        for packet in iter_packets(container):
            if get_stream_type(packet) != "video":
                continue
            index, time_base = packet.stream_index, float(to_fraction(packet.time_base))
            frame_count, duration_seconds = extents.get(index, (0, 0.0))
            if packet.pts is not None:
                start = start_seconds.setdefault(index, packet.pts * time_base)
                end = (packet.pts + (packet.duration or 0)) * time_base
                duration_seconds = max(duration_seconds, end - start)
            extents[index] = StreamExtent(frame_count + 1, duration_seconds)
    return extents


def get_input_container(stream: Stream) -> InputContainer:
    """Return the container that the input `stream` belongs to."""
    assert isinstance(stream.container, InputContainer)
    return stream.container


def get_codec_name(stream: Stream) -> str:
    """Return the canonical codec name of `stream`, or "unknown" if it has no decoder."""
    return stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"


def count_pixels(stream: VideoStream) -> int:
    """Return the pixels per frame that the header of `stream` declares."""
    return stream.codec_context.width * stream.codec_context.height


def get_stream_type(packet: av.Packet) -> str:
    """Return the type of the stream of `packet`, such as "video" or "audio"."""
    assert packet.stream is not None
    return packet.stream.type


def to_fraction(ratio: av.AVRational) -> Fraction:
    """Return `ratio` as a Fraction, which is 0 if FFmpeg does not know the value."""
    return Fraction(ratio.num, ratio.den) if ratio else Fraction(0)


class _DiscontinuityCorrector:
    """Keeps timestamps continuous where concatenated MPEG recordings restart them."""

    def __init__(self) -> None:
        self._offsets_seconds = [Fraction(0)]  # one per recording, shared by all streams
        self._recording_indexes: dict[int, int] = {}  # by stream index
        self._expected_dts: dict[int, int] = {}  # by stream index

    def shift_timestamps(self, packet: av.Packet, dts: int) -> None:
        stream_index, time_base = packet.stream_index, to_fraction(packet.time_base)
        recording_index = self._recording_indexes.get(stream_index, 0)
        offset = round(self._offsets_seconds[recording_index] / time_base)
        jump = dts + offset - self._expected_dts.get(stream_index, dts + offset)
        if (
            jump < -MAX_BACKWARD_JUMP_PACKETS * (packet.duration or 1)
            or jump * time_base > MAX_FORWARD_JUMP_SECONDS
        ):
            recording_index = self._recording_indexes[stream_index] = recording_index + 1
            if recording_index == len(self._offsets_seconds):
                self._offsets_seconds.append((offset - jump) * time_base)
            offset = round(self._offsets_seconds[recording_index] / time_base)
        packet.dts = dts + offset
        packet.pts = None if packet.pts is None else packet.pts + offset
        self._expected_dts[stream_index] = dts + offset + (packet.duration or 0)


def iter_packets(container: InputContainer) -> Generator[av.Packet, None, None]:
    """Yield the non-empty packets of all streams in `container`, with continuous timestamps."""
    is_avi, is_mpeg = container.format.name == "avi", container.format.name in MPEG_DEMUXERS
    corrector = _DiscontinuityCorrector()
    try:
        for packet in container.demux():
            if not packet.size:
                continue
            if is_avi:  # AVI stores one timestamp per packet, and FFmpeg guesses the pts
                packet.pts = packet.dts
            if is_mpeg and packet.dts is not None and get_stream_type(packet) in ("video", "audio"):
                corrector.shift_timestamps(packet, packet.dts)
            yield packet
    except av.FFmpegError as error:
        raise MediaError(f"is damaged: {describe_cause(error)}") from error
    except IndexError as error:  # raised by PyAV for a stream that the header does not declare
        raise MediaError("is damaged: a stream appears part-way through") from error


@dataclass(frozen=True)
class ProbeResult:
    """What FFmpeg finds in a file whose suffix is unknown or unreliable."""

    output_suffix: str | None  # None if the file cannot be read as video


def probe_file(path: Path) -> ProbeResult | None:
    """Return the content type of `path`, or None unless it is a file with video or an image."""
    if not is_file(path):
        return None
    try:
        with open_container(path, f"{DEMUXERS},{PROBE_ONLY_DEMUXERS}") as container:
            demuxer = container.format.name.split(",")[0]
            brand = container.metadata.get("major_brand", "")
            if all(stream.disposition & COVER_ART for stream in container.streams.video):
                return ProbeResult(None) if brand in PHOTO_BRANDS else None
    except MediaError:
        return None
    if demuxer not in DEMUXERS.split(",") or brand in PHOTO_BRANDS:
        return ProbeResult(None)
    is_quicktime = brand.startswith("qt") or demuxer == "dv"
    suffix = ".mov" if is_quicktime else OUTPUT_SUFFIXES.get(demuxer, ".mkv")
    return ProbeResult(suffix)
