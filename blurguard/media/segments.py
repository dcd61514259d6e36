"""Splits a long video at keyframes into segments that are decoded and encoded independently.

The boundaries depend only on the video, so no result depends on the number of workers. An encoded
segment is a file of raw packets.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from math import inf
from pathlib import Path
from typing import TypeGuard

import av
import numpy as np
from av.video.stream import VideoStream

from blurguard.errors import MediaError, describe_cause
from blurguard.media.bitstream.elementary_stream import Bitstream
from blurguard.media.bitstream.h264 import NalType
from blurguard.media.container import get_input_container, open_video_stream
from blurguard.media.encoder import EncoderConfig, Packets, SizeBudget, encode_frames
from blurguard.media.frame import MediaSource, Renderer, TimeRange, iter_frames_between
from blurguard.media.video import Video
from blurguard.progress import FractionCallback
from blurguard.utils.filesystem import write_atomically
from blurguard.utils.geometry import Array

# Target durations, as far as keyframes allow.
MIN_SEGMENT_SECONDS = 15.0
MAX_SEGMENT_SECONDS = 60.0
TARGET_SEGMENT_COUNT = 16  # beyond this, segments grow instead, since each boundary has a cost
SEGMENTABLE_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "prores", "dnxhd", "mjpeg")
PACKET_HEADER = struct.Struct("<qq?Q")  # pts, duration, keyframe flag, payload bytes


@dataclass(frozen=True)
class SegmentIndex:
    """A video's frame timestamps and segment boundaries."""

    frame_pts: Array  # (N,), ascending
    segment_start_pts: list[int]

    def split_range(self, time_range: TimeRange) -> list[tuple[int, TimeRange]]:
        """Return (segment index, intersection) for each segment that `time_range` overlaps."""
        first_pts, last_pts = time_range
        boundaries = [pts for pts in self.segment_start_pts if first_pts < pts <= last_pts]
        before_boundaries = self.frame_pts[np.searchsorted(self.frame_pts, boundaries) - 1].tolist()
        ranges = map(TimeRange, [first_pts, *boundaries], [*before_boundaries, last_pts])
        return list(enumerate(ranges, bisect_left(self.segment_start_pts, first_pts + 1) - 1))


def is_segmentable(media: MediaSource) -> TypeGuard[Video]:
    """Return whether the duration, container and codec of `media` allow segments."""
    if not isinstance(media, Video) or media.duration_seconds < 2 * MIN_SEGMENT_SECONDS:
        return False
    # Decoders correct old x264 4:4:4 streams by a version SEI that only the first frame has.
    needs_first_frame = media.codec == "h264" and "444" in media.pixel_format
    return media.has_exact_seek and media.codec in SEGMENTABLE_CODECS and not needs_first_frame


def build_segment_index(video: Video) -> SegmentIndex | None:
    """Return the segments of `video`, or None if it must be read in a single pass."""
    video.check_integrity()
    with open_video_stream(video.path) as stream:
        if not (timestamps := _read_timestamps(video, stream)):
            return None
        frame_pts, keyframe_pts = timestamps
        start_pts = _choose_segment_starts(video, stream, frame_pts, keyframe_pts)
    return SegmentIndex(frame_pts, start_pts) if len(start_pts) > 1 else None


def read_frame_pts(video: Video) -> Array | None:
    """Return the (N,) ascending pts of `video` from its packets, or None if that needs decoding."""
    if not video.has_exact_seek:
        return None
    with open_video_stream(video.path) as stream:
        timestamps = _read_timestamps(video, stream)
    return timestamps[0] if timestamps else None


def _read_timestamps(video: Video, stream: VideoStream) -> tuple[Array, list[int]] | None:
    """Return the pts of visible frames, and of keyframes shown after every earlier packet."""
    visible_pts, keyframe_pts, max_pts = array("q"), [], -inf
    for packet in video.iter_packets(stream):
        if packet.pts is None or packet.has_sidedata("new_extradata"):
            return None
        if not packet.is_discard:
            visible_pts.append(packet.pts)
            if packet.is_keyframe and packet.pts > max_pts:
                keyframe_pts.append(packet.pts)
        max_pts = max(max_pts, packet.pts)
    frame_pts = np.sort(visible_pts)
    return (frame_pts, keyframe_pts) if len(frame_pts) and np.all(np.diff(frame_pts) > 0) else None


def _choose_segment_starts(
    video: Video, stream: VideoStream, frame_pts: Array, keyframe_pts: list[int]
) -> list[int]:
    seconds = float(int(np.ptp(frame_pts)) * video.time_base)
    segment_count = max(
        min(int(seconds / MIN_SEGMENT_SECONDS), TARGET_SEGMENT_COUNT),
        round(seconds / MAX_SEGMENT_SECONDS),
        1,
    )
    ideal_boundaries = np.linspace(frame_pts[0], frame_pts[-1], segment_count + 1)
    min_length_pts = (ideal_boundaries[1] - ideal_boundaries[0]) / 2
    start_pts, candidates = [int(frame_pts[0])], np.array(keyframe_pts)
    for ideal_pts in ideal_boundaries[1:-1] if keyframe_pts else ():
        pts = int(candidates[np.abs(candidates - ideal_pts).argmin()])
        has_margin = start_pts[-1] + min_length_pts < pts < frame_pts[-1] - min_length_pts
        if has_margin and _is_random_access_point(video, stream, pts):
            start_pts.append(pts)
    return start_pts


def _is_random_access_point(video: Video, stream: VideoStream, pts: int) -> bool:
    """Return whether a seek reaches the keyframe at `pts`, and nothing references across it."""
    container = get_input_container(stream)
    container.seek(pts, stream=stream)  # with an edit list, this may land one GOP early
    packet = next((packet for packet in container.demux(stream) if (packet.pts or 0) >= pts), None)
    if packet is None or packet.pts != pts:
        return False
    if video.codec != "h264":
        return True
    bitstream = Bitstream("h264", stream.codec_context.extradata or b"")
    units = bitstream.split_nal_units(bytes(packet))
    return NalType.IDR_SLICE in map(bitstream.get_nal_type, units)


@dataclass(frozen=True)
class EncodeRequest:
    """Which frames of one segment to encode, and how."""

    encoder_config: EncoderConfig
    extradata: bytes | None  # of the output stream; None puts parameter sets in the packets
    time_ranges: Sequence[TimeRange] = ()
    size_budget: SizeBudget | None = None


@dataclass(frozen=True)
class SegmentEncoder:
    """Encodes time ranges segment by segment, through `encode_segments`."""

    segment_index: SegmentIndex
    # Runs `write_encoded_segment` for each request, and yields the files in request order.
    encode_segments: Callable[[list[EncodeRequest]], Generator[Path, None, None]]
    size_budget: SizeBudget | None = None

    def encode_ranges(
        self,
        video: Video,
        encoder_config: EncoderConfig,
        extradata: bytes | None,
        time_ranges: Sequence[TimeRange],
    ) -> Packets:
        """Yield the packets for the ascending `time_ranges` of `video`, in decoding order."""
        index = self.segment_index
        indexed_ranges = (item for whole in time_ranges for item in index.split_range(whole))
        requests = [
            EncodeRequest(encoder_config, extradata, [time_range for _, time_range in group])
            for _, group in groupby(indexed_ranges, key=lambda item: item[0])
        ]
        if requests and requests[0].time_ranges[0].first_pts == index.segment_start_pts[0]:
            # The first worker can abandon an oversized encode before it finishes its segment.
            requests[0] = replace(requests[0], size_budget=self.size_budget)
        with closing(self.encode_segments(requests)) as paths:
            for path in paths:
                yield from _read_encoded_segment(path, video)


def write_encoded_segment(
    video: Video,
    request: EncodeRequest,
    renderer: Renderer,
    path: Path,
    on_fraction: FractionCallback,
) -> None:
    """Encode the frames of `video` in `request` through `renderer`, atomically to `path`."""
    total_pts = sum(last_pts - first_pts + 1 for first_pts, last_pts in request.time_ranges)
    completed_pts = packet_count = written_bytes = 0
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        for time_range in request.time_ranges:
            with closing(_encode_range(video, request, time_range, renderer)) as packets:
                for packet in packets:
                    written_bytes += packet.size
                    if request.size_budget:
                        request.size_budget.check(written_bytes, packet_count)
                    header = packet.pts, packet.duration, packet.is_keyframe, packet.size
                    file.writelines([PACKET_HEADER.pack(*header), bytes(packet)])
                    packet_count += 1
                    elapsed_pts = completed_pts + (packet.pts or 0) - time_range.first_pts
                    on_fraction(elapsed_pts / total_pts)
            completed_pts += time_range.last_pts - time_range.first_pts + 1


def _encode_range(
    video: Video, request: EncodeRequest, time_range: TimeRange, renderer: Renderer
) -> Packets:
    config, has_global_header = request.encoder_config, request.extradata is not None
    try:
        encoder = config.open(video, video.first_frame, has_global_header)
        if has_global_header and (encoder.extradata or b"") != request.extradata:
            raise MediaError(
                f"segment at pts {time_range.first_pts}: "
                "encoder extradata differs from the output stream's"
            )
        frames = iter_frames_between(video.iter_frames(time_range.first_pts), *time_range)
        yield from encode_frames(video, renderer(frames), config, encoder)
    except av.FFmpegError as error:  # which cannot be pickled back from a worker
        raise MediaError(f"cannot be encoded: {describe_cause(error)}") from None


def _read_encoded_segment(path: Path, video: Video) -> Packets:
    with path.open("rb") as file:
        while header := file.read(PACKET_HEADER.size):
            pts, duration, is_keyframe, payload_bytes = PACKET_HEADER.unpack(header)
            packet = av.Packet(file.read(payload_bytes))
            packet.pts, packet.duration, packet.is_keyframe = pts, duration, is_keyframe
            packet.time_base = video.time_base
            yield packet
