"""Finds out whether an MPEG stream, which declares no duration, is cut short."""

import zlib
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

import av
from av.video.stream import VideoStream

from blurguard.errors import MediaError, describe_cause
from blurguard.media.bitstream.mpeg import read_program_stream_tail, read_transport_stream_tail
from blurguard.media.container import (
    get_codec_name,
    get_input_container,
    iter_packets,
    open_video_stream,
)

CONSTANT_FRAME_SIZE_CODECS = ("mp1", "mp2", "ac3", "dts")
MAX_FRAME_PADDING_BYTES = 4  # by which the frames of those codecs differ
OVERREAD_FILLERS = (b"\x55" * 64, b"\xaa" * 64)


def detect_mpeg_truncation(path: Path) -> bool:
    """Return whether the MPEG stream at `path` ends inside a packet or an audio frame.

    Raises `MediaError` if it ends inside an HEVC frame. Other decoders report that themselves.
    """
    with open_video_stream(path) as stream:
        container = get_input_container(stream)
        is_transport_stream = container.format.name == "mpegts"
        read_tail = read_transport_stream_tail if is_transport_stream else read_program_stream_tail
        try:
            with path.open("rb") as file:
                tail = read_tail(file)
        except OSError as error:
            raise MediaError(f"cannot be read: {describe_cause(error)}") from error
        checks_last_gop = get_codec_name(stream) == "hevc" and stream.id not in tail.stuffed_pids
        last_gop: list[bytes] = []
        last_sizes: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=2))  # by stream index
        for packet in iter_packets(container):
            last_sizes[packet.stream_index].append(packet.size)
            if checks_last_gop and packet.stream_index == stream.index:
                if packet.is_keyframe:
                    last_gop.clear()
                last_gop.append(bytes(packet))
        if last_gop and _is_last_frame_incomplete(stream, last_gop):
            raise MediaError("is cut short: it ends inside a video frame")
        return tail.ends_inside_packet or any(
            sizes[-1] < sizes[0] - MAX_FRAME_PADDING_BYTES
            for index, sizes in last_sizes.items()
            if get_codec_name(container.streams[index]) in CONSTANT_FRAME_SIZE_CODECS
        )


def _is_last_frame_incomplete(stream: VideoStream, gop: list[bytes]) -> bool:
    """Return whether bytes appended to the packets `gop` change what they decode to."""

    def compute_checksums(filler: bytes) -> list[int]:
        decoder = av.CodecContext.create("hevc", "r")
        decoder.extradata = stream.codec_context.extradata
        decoder.thread_count = 1  # slice threads silently skip a frame that is cut short
        packets = [*map(av.Packet, [*gop[:-1], gop[-1] + filler]), None]
        checksums = []
        with suppress(av.FFmpegError):  # an error shows as a shorter list
            for packet in packets:
                for frame in decoder.decode(packet):
                    checksums.append(zlib.crc32(frame.to_ndarray(format="gray").tobytes()))
        return checksums

    first, second = map(compute_checksums, OVERREAD_FILLERS)
    return first != second
