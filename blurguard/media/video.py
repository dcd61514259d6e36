"""Reads a video's properties, and decodes its frames with strictly increasing timestamps."""

import heapq
import logging
import struct
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, chain, groupby, islice
from math import inf
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from blurguard.errors import MediaError, describe_cause
from blurguard.media.alpha import clear_transparent_pixels
from blurguard.media.container import (
    count_pixels,
    get_codec_name,
    open_container,
    select_video_stream,
    to_fraction,
)
from blurguard.media.frame import Frames, Orientation
from blurguard.media.integrity import (
    IntegrityConfig,
    IntegrityReport,
    check_file_integrity,
    iter_video_packets,
)
from blurguard.media.video_frame import (
    ColorMatrix,
    ColorTransfer,
    DecodedFrame,
    choose_planar_format,
    convert_pixel_format,
)
from blurguard.utils.filesystem import FileMonitor
from blurguard.utils.threads import get_core_count

logger = logging.getLogger(__name__)

ALPHA_DECODERS: dict[str, Any] = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Integer steps per unit in HDR metadata (ITU-T H.274).
CHROMATICITY_SCALE = 50000
LIGHT_SCALE = 10000  # per nit or lux


@dataclass(frozen=True)
class DecodeConfig:
    """Input limits and decoder settings."""

    max_frame_pixels: int = 8704 * 8704
    min_side_px: int = 16
    max_side_px: int = 16384
    max_padding_px: int = 16  # encoders pad to whole blocks; a larger crop hides content
    default_frame_rate: Fraction = Fraction(30)  # if the container declares none
    avi_reorder_frames: int = 4  # the window in which AVI timestamps are sorted
    gop_probe_packets: int = 16  # read to find the B-frame pattern
    max_thread_count: int = 8
    integrity: IntegrityConfig = field(default_factory=IntegrityConfig)


DEFAULT_DECODE_CONFIG = DecodeConfig()


class Video:
    """A `MediaSource` for the video file at `path`.

    Frame properties come from the first decoded frame, which headers sometimes contradict.
    """

    def __init__(self, path: Path, config: DecodeConfig = DEFAULT_DECODE_CONFIG) -> None:
        self.path = path
        self.config = config
        self.file_monitor = FileMonitor(path)
        self._integrity_report: IntegrityReport | None = None
        with open_container(path) as container:
            stream = select_video_stream(container)
            context = stream.codec_context
            _check_max_size(context.width, context.height, config)
            if not stream.time_base:
                raise MediaError("is damaged: its video stream has no time base")
            self.time_base = to_fraction(stream.time_base)
            self.frame_rate = (
                to_fraction(stream.guessed_rate or stream.average_rate) or config.default_frame_rate
            )
            self.duration_seconds: float = (container.duration or 0) / av.time_base
            self.container_format: str = container.format.name
            self.codec: str = context.codec.canonical_name
            self.sample_aspect_ratio = to_fraction(stream.sample_aspect_ratio) or Fraction(1)
            self._crop_px = _parse_container_crop(context.coded_side_data.get("frame_cropping"))
            # VP8 cannot signal a color matrix, and FFmpeg's decoder overwrites the container's.
            is_tagged_vp8 = self.codec == "vp8" and context.colorspace != ColorMatrix.UNSPECIFIED
            self._colorspace_override = context.colorspace if is_tagged_vp8 else None
            self.stream_side_data = {
                str(name): data for name, data in context.coded_side_data.items()
            }
            packets = self.iter_packets(stream)
            first_packets = list(islice(packets, config.gop_probe_packets))
            self.max_consecutive_b_frames = _count_consecutive_b_frames(first_packets)
            bit_rate = context.bit_rate or container.bit_rate or inf
            self.bits_per_pixel = bit_rate / (count_pixels(stream) * self.frame_rate or 1)
            packets = chain(first_packets, packets)
            with closing(_decode_packets(stream, packets, 1, config)) as av_frames:
                first_frame = next(av_frames, None)
            if first_frame is None:
                raise MediaError("has no frame that can be decoded")
            padding_px = max(
                context.coded_width - first_frame.width, context.coded_height - first_frame.height
            )
            field_count = 2 if first_frame.interlaced_frame else 1
            self.is_cropped = any(self._crop_px) or padding_px > config.max_padding_px * field_count
            self.profile: str = context.profile or ""
            self.field_order: int = context.field_order
        self.frame_side_data = {
            data_type.name: bytes(data) for data_type, data in first_frame.side_data.items()
        }
        self.pixel_format = choose_planar_format(first_frame.format)
        self.first_frame = self._normalize_frame(first_frame)
        self.orientation = _parse_orientation(self.display_matrix)
        self.size = self.orientation.rotate_size((self.first_frame.width, self.first_frame.height))
        if min(self.size) < config.min_side_px:
            width, height = self.size
            raise MediaError(
                f"is {width}x{height}, under the limit of {config.min_side_px} pixels a side"
            )
        exponent = -1 if self.orientation.transposed else 1
        self.pixel_aspect = float(self.sample_aspect_ratio) ** exponent
        if self.has_dolby_vision and first_frame.color_trc == ColorTransfer.UNSPECIFIED:
            raise MediaError("is Dolby Vision with no standard base layer: export it as HLG or PQ")
        logger.debug(
            "%s: %s, %s, %dx%d, %s fps",
            path,
            self.codec,
            self.pixel_format,
            *self.size,
            self.frame_rate,
        )

    @property
    def display_matrix(self) -> tuple[int, ...] | None:
        """FFmpeg's 3x3 display matrix in row-major order, if there is one."""
        side_data = self.frame_side_data.get("DISPLAYMATRIX")
        return struct.unpack("9i", side_data) if side_data else None

    @property
    def bit_depth(self) -> int:
        return self.first_frame.format.components[0].bits

    @property
    def has_alpha(self) -> bool:
        return self.pixel_format.startswith("yuva")

    @property
    def has_dolby_vision(self) -> bool:
        return "DOVI_RPU_BUFFER" in self.frame_side_data or "DOVI_METADATA" in self.frame_side_data

    @property
    def has_exact_seek(self) -> bool:
        """Whether the container's index lets a seek reach a given keyframe."""
        return self.container_format.startswith(("mov", "matroska"))

    @property
    def frame_duration_pts(self) -> int:
        """The nominal duration of a frame, in `time_base` units."""
        return max(round(1 / (self.frame_rate * self.time_base)), 1)

    def iter_frames(self, seek_pts: int | None = None) -> Frames:
        """Yield frames in presentation order. Frames before `seek_pts` may be skipped.

        Raises `MediaError` if the file is damaged or changes meanwhile.
        """
        self.file_monitor.check_unchanged()
        with open_container(self.path) as container:
            stream = select_video_stream(container)
            if seek_pts is not None and self.has_exact_seek:
                self._seek(container, stream, seek_pts)
            yield from self.decode(stream, self.iter_packets(stream))
        self.file_monitor.check_unchanged()
        if seek_pts is None:
            self.check_integrity()

    def iter_packets(self, stream: VideoStream) -> Iterator[av.Packet]:
        """Return the packets of this file's open `stream`, from the next keyframe."""
        return iter_video_packets(stream, self.config.integrity)

    def _seek(self, container: InputContainer, stream: VideoStream, pts: int) -> None:
        second_earlier_pts = pts - round(1 / self.time_base)
        if second_earlier_pts <= (stream.start_time or 0):
            return
        container.seek(pts, stream=stream)
        keyframe_pts = next(container.demux(stream)).pts
        # The leading frames of an open GOP cannot be decoded after a seek to its keyframe.
        is_reachable = keyframe_pts is not None and keyframe_pts <= pts
        container.seek(pts if is_reachable else second_earlier_pts, stream=stream)

    def check_integrity(self) -> IntegrityReport:
        """Return what is missing at the start and the end of the file.

        Raises `MediaError` if any other frame would be lost. The result is cached.
        """
        if self._integrity_report is None:
            self._integrity_report = check_file_integrity(self.path, self.config.integrity)
        return self._integrity_report

    def decode(self, stream: VideoStream, packets: Iterable[av.Packet]) -> Frames:
        """Yield the frames in `packets` of this file's `stream`, which start at a keyframe."""
        # The consumer needs the other cores, and threading adds a third to the decoder's work.
        thread_count = min(max(get_core_count() // 2, 1), self.config.max_thread_count)
        av_frames: Iterator[av.VideoFrame]
        av_frames = _decode_packets(stream, packets, thread_count, self.config)
        if self.container_format == "avi":  # it stores no pts, so B-frames get shuffled ones
            av_frames = _sort_timestamps(av_frames, self.config.avi_reorder_frames)
        previous_pts = None
        for av_frame in av_frames:
            pts = av_frame.pts
            if pts is None:
                pts = 0 if previous_pts is None else previous_pts + self.frame_duration_pts
            if previous_pts is not None:
                pts = max(pts, previous_pts + 1)
            previous_pts = pts
            frame = DecodedFrame(pts, self._normalize_frame(av_frame), self.orientation)
            if self.has_alpha:
                clear_transparent_pixels(frame)
            yield frame

    def _normalize_frame(self, av_frame: av.VideoFrame) -> av.VideoFrame:
        """Return `av_frame` in `pixel_format`, with the container's color matrix and crop."""
        if self._colorspace_override is not None:
            av_frame.colorspace = self._colorspace_override
        if av_frame.format.name != self.pixel_format:
            av_frame = convert_pixel_format(av_frame, self.pixel_format)
        if any(self._crop_px):
            top, bottom, left, right = self._crop_px
            if top + bottom >= av_frame.height or left + right >= av_frame.width:
                raise MediaError(f"is damaged: its crop {self._crop_px} removes the whole frame")
            av_frame.crop_top, av_frame.crop_bottom = top, bottom
            av_frame.crop_left, av_frame.crop_right = left, right
            av_frame.apply_cropping(unaligned=True)
        return av_frame


def unpack_rationals(side_data: bytes, count: int) -> list[float]:
    """Return the values of the first `count` AVRational fields in `side_data`."""
    integers = struct.unpack_from(f"{2 * count}i", side_data)
    return [
        numerator / (denominator or 1)
        for numerator, denominator in zip(integers[::2], integers[1::2], strict=True)
    ]


def _parse_container_crop(side_data: bytes | None) -> tuple[int, ...]:
    """Return (top, bottom, left, right) in pixels, rounded up to even for subsampled chroma."""
    return tuple(edge + edge % 2 for edge in struct.unpack("<4I", side_data or bytes(16)))


def _count_consecutive_b_frames(packets: list[av.Packet]) -> int:
    """Return the longest run of `packets` stored after a packet with a later pts."""
    timestamps = [packet.pts or 0 for packet in packets]
    running_max = accumulate(timestamps, max)
    is_reordered = (pts < max_pts for pts, max_pts in zip(timestamps, running_max, strict=True))
    return max((sum(run) for _, run in groupby(is_reordered)), default=0)


def _decode_packets(
    stream: VideoStream, packets: Iterable[av.Packet], thread_count: int, config: DecodeConfig
) -> Generator[av.VideoFrame, None, None]:
    decoder = stream.codec_context
    if _has_webm_alpha(stream):  # FFmpeg's native decoders ignore it
        decoder = av.CodecContext.create(ALPHA_DECODERS[decoder.codec.canonical_name], "r")
    if not decoder.is_open:
        decoder.thread_type, decoder.thread_count = "AUTO", thread_count
        # By default FFmpeg conceals errors with parts of other frames, faces included.
        decoder.options = {"err_detect": "explode", "max_pixels": str(config.max_frame_pixels)}
    seconds = 0.0
    try:
        for packet in chain(packets, [None]):  # None drains the decoder
            for av_frame in decoder.decode(packet):
                seconds = float((av_frame.pts or 0) * (stream.time_base or 0))
                if av_frame.is_corrupt:
                    raise MediaError(f"is damaged: the frame at {seconds:.1f} s is corrupt")
                yield av_frame
        decoder.flush_buffers()
    except av.FFmpegError as error:
        cause = describe_cause(error)
        raise MediaError(f"is damaged: decoding stops at {seconds:.1f} s ({cause})") from error


def _has_webm_alpha(stream: VideoStream) -> bool:
    """Return whether `stream` stores alpha as a second bitstream in each packet's side data."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and get_codec_name(stream) in ALPHA_DECODERS


def _sort_timestamps(
    av_frames: Iterable[av.VideoFrame], window_frames: int
) -> Iterator[av.VideoFrame]:
    """Yield `av_frames` in order, with their pts values sorted within `window_frames`."""
    pending_frames: deque[av.VideoFrame] = deque()
    pts_heap: list[int] = []

    def drain_frames(remaining_count: int) -> Iterator[av.VideoFrame]:
        while len(pending_frames) > remaining_count:
            pending_frames[0].pts = heapq.heappop(pts_heap) if pts_heap else None
            yield pending_frames.popleft()

    for av_frame in av_frames:
        pending_frames.append(av_frame)
        if av_frame.pts is not None:
            heapq.heappush(pts_heap, av_frame.pts)
        yield from drain_frames(window_frames)
    yield from drain_frames(0)


def _parse_orientation(display_matrix: tuple[int, ...] | None) -> Orientation:
    """The matrix maps the stored point (p, q) to (a p + c q, b p + d q)."""
    if display_matrix is None:
        return Orientation()
    a, b, _, c, d, *_ = display_matrix
    if abs(b) > abs(a):
        return Orientation(transposed=True, flip_x=c < 0, flip_y=b < 0)
    return Orientation(transposed=False, flip_x=a < 0, flip_y=d < 0)


def _check_max_size(width: int, height: int, config: DecodeConfig) -> None:
    if width * height > config.max_frame_pixels or max(width, height) > config.max_side_px:
        raise MediaError(
            f"is {width}x{height}, past the limit of {config.max_frame_pixels // 10**6} megapixels "
            f"a frame and {config.max_side_px} pixels a side"
        )
