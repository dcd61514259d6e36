"""Demuxes a video stream, and rejects files from which frames would be lost silently."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from math import inf
from pathlib import Path

import av
from av.container import InputContainer
from av.video.frame import PictureType
from av.video.stream import VideoStream

from blurguard.errors import MediaError
from blurguard.media.bitstream.framing import CONCATENATED_MESSAGE, check_framing
from blurguard.media.container import (
    MPEG_DEMUXERS,
    get_input_container,
    get_stream_type,
    iter_packets,
    open_video_stream,
)
from blurguard.media.mpeg_truncation import detect_mpeg_truncation


@dataclass(frozen=True)
class IntegrityConfig:
    """Tolerances of the truncation and packet loss checks."""

    # The packets may end this long before the declared duration,
    max_shortfall_seconds: float = 0.5
    # or the duration divided by this, whichever is less.
    shortfall_divisor: int = 5
    # FFmpeg flags an MPEG-TS continuity error slightly before the keyframe that follows a join.
    max_discontinuity_to_keyframe_packets: int = 3


@dataclass(frozen=True)
class IntegrityReport:
    """What is missing at either end of a file whose other frames are intact."""

    leading_frame_count: int  # these precede the first keyframe, and cannot be decoded
    is_truncated: bool  # an MPEG stream that ends inside a packet or an audio frame


def iter_video_packets(stream: VideoStream, config: IntegrityConfig) -> Iterator[av.Packet]:
    """Return the packets of `stream`, from its first keyframe.

    Iteration raises `MediaError` at a corrupt packet, or at the end of a truncated file.
    """
    # A recording that was split mid-GOP starts with packets that cannot be decoded.
    return dropwhile(lambda packet: not packet.is_keyframe, _iter_checked_packets(stream, config))


def check_file_integrity(path: Path, config: IntegrityConfig) -> IntegrityReport:
    """Return what is missing at the start and the end of `path`.

    Raises `MediaError` if the demuxer would skip any other frame.
    """

    def count_video_packets() -> int:
        with open_video_stream(path) as stream:
            return sum(1 for _ in _iter_checked_packets(stream, config))

    leading_count = 0
    with open_video_stream(path) as stream:
        packets = _iter_checked_packets(stream, config)
        for packet in takewhile(lambda packet: not packet.is_keyframe, packets):
            leading_count += not packet.is_discard
            if _is_damaged_keyframe(packet, stream, is_first=leading_count == 1):
                raise MediaError("is damaged: its first keyframe is broken")
        demuxer = stream.container.format.name
        check_framing(path, demuxer, count_video_packets)
    return IntegrityReport(leading_count, demuxer in MPEG_DEMUXERS and detect_mpeg_truncation(path))


def _is_damaged_keyframe(packet: av.Packet, stream: VideoStream, is_first: bool) -> bool:
    """Tell a damaged keyframe from an intact `packet` that only lacks its reference frames."""
    demuxer = stream.container.format.name
    try:
        frames = stream.decode(packet)
    except av.FFmpegError:
        return is_first and demuxer not in MPEG_DEMUXERS  # those may be cut at any byte
    return demuxer == "asf" or any(frame.pict_type == PictureType.I for frame in frames)


@dataclass
class _ByteRange:
    """The file offsets of a stream's first and last packets."""

    first: float = inf
    last: float = -inf

    def extend(self, packet: av.Packet) -> None:
        if packet.pos is not None:
            self.first, self.last = min(self.first, packet.pos), max(self.last, packet.pos)

    def is_disjoint(self, other: "_ByteRange") -> bool:
        return self.first <= self.last and (self.first > other.last or self.last < other.first)


def _iter_checked_packets(stream: VideoStream, config: IntegrityConfig) -> Iterator[av.Packet]:
    container = get_input_container(stream)
    end_pts = dict.fromkeys(range(len(container.streams)), 0)
    is_transport_stream = container.format.name == "mpegts"
    packets_since_discontinuity = 0
    main_range = _ByteRange()
    other_ranges = {video_stream.index: _ByteRange() for video_stream in container.streams.video}
    for packet in iter_packets(container):
        index = packet.stream_index
        if packet.is_corrupt and not is_transport_stream:
            raise MediaError("is cut short or damaged: a packet is incomplete")
        if is_transport_stream and index == stream.index:
            main_range.extend(packet)
            # Continuity counters also break where files were joined, but there a keyframe follows.
            if packet.is_keyframe:
                packets_since_discontinuity = 0
            elif packets_since_discontinuity or packet.is_corrupt:
                packets_since_discontinuity += 1
            if packets_since_discontinuity > config.max_discontinuity_to_keyframe_packets:
                raise MediaError("is damaged: packets of its video are missing")
        elif is_transport_stream and get_stream_type(packet) == "video":
            other_ranges[index].extend(packet)
        packet_end_pts = (packet.pts or packet.dts or 0) + (packet.duration or 0)
        end_pts[index] = max(end_pts.get(index, 0), packet_end_pts)
        if index == stream.index:
            yield packet
    if any(byte_range.is_disjoint(main_range) for byte_range in other_ranges.values()):
        raise MediaError(CONCATENATED_MESSAGE)
    end_seconds = max(
        float(end_pts[any_stream.index] * (any_stream.time_base or 0))
        for any_stream in container.streams
    )
    _check_not_truncated(container, stream, end_seconds, config)


def _check_not_truncated(
    container: InputContainer, stream: VideoStream, end_seconds: float, config: IntegrityConfig
) -> None:
    demuxer = container.format.name
    declared_seconds = (container.duration or 0) / av.time_base
    if demuxer == "avi":  # this demuxer scales the duration down to match a truncated file
        declared_seconds = float(stream.frames * (stream.time_base or 0))
    if "mp4" in demuxer:
        indexes = (any_stream.index_entries for any_stream in container.streams)
        last_entries = (entries[-1] for entries in indexes if len(entries))
        is_truncated = any(entry.pos + entry.size > (container.size or 0) for entry in last_entries)
    else:  # MPEG streams declare no duration: FFmpeg estimates one
        tolerance = min(config.max_shortfall_seconds, declared_seconds / config.shortfall_divisor)
        is_truncated = demuxer not in MPEG_DEMUXERS and end_seconds < declared_seconds - tolerance
    if is_truncated:
        raise MediaError(
            f"is cut short: it ends at {end_seconds:.1f} s of {declared_seconds:.1f} s"
        )
