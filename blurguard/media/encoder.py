"""Configures a video encoder, feeds it rendered frames, and limits the size of its output."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import av
import numpy as np
from av.codec.context import Flags
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

from blurguard.media.bitstream.h264 import find_min_level
from blurguard.media.container import open_video_stream
from blurguard.media.frame import Frames
from blurguard.media.video import Video
from blurguard.media.video_frame import DecodedFrame
from blurguard.utils.geometry import Array
from blurguard.utils.threads import get_core_count, prefetch

Packets = Generator[av.Packet, None, None]


@dataclass(frozen=True)
class EncoderLimits:
    """Bounds on an encoder's declared level, threads and memory."""

    level_bits_per_pixel: float = 0.5  # the bit rate that the declared H.264 level must allow
    threads_per_core: float = 1.5  # x264's own default
    # Each x264 thread holds frames, so the thread limit falls with this power of the frame's bytes.
    max_threads_at_1080p: int = 22
    thread_falloff_exponent: float = 0.6
    min_thread_limit: int = 3
    prefetch_frames: int = 3  # rendered ahead of the encoder


@dataclass(frozen=True)
class EncoderConfig:
    """An encoder and its parameters, as chosen for one video."""

    codec: str
    encoder_name: str  # FFmpeg's, such as "libx264"
    pixel_format: str
    options: dict[str, str] = field(default_factory=dict)
    reorder_delay_frames: int = 0
    copies_frame_types: bool = False  # P- and B-frames are placed as in the source
    follows_size_changes: bool = False  # the encoder restarts where the source's size changes
    limits: EncoderLimits = field(default_factory=EncoderLimits)

    def disable_b_frames(self) -> "EncoderConfig":
        """Return a copy whose packets are in presentation order."""
        if not self.reorder_delay_frames:
            return self
        return replace(self.add_options(bf="0"), reorder_delay_frames=0, copies_frame_types=False)

    def add_options(self, **options: str) -> "EncoderConfig":
        """Return a copy with the FFmpeg `options` added or replaced."""
        return replace(self, options=self.options | options)

    def add_encoder_params(self, *params: str) -> "EncoderConfig":
        """Return a copy with the key=value `params` appended to x264-params or x265-params."""
        key = f"{self.encoder_name.removeprefix('lib')}-params"
        return self.add_options(**{key: ":".join(filter(None, [self.options.get(key), *params]))})

    def prepare_frame(self, av_frame: av.VideoFrame, pts: int, video: Video) -> av.VideoFrame:
        """Set `pts`, the time base of `video` and the frame type on `av_frame`, and return it."""
        av_frame.pts, av_frame.time_base = pts, video.time_base
        if not self.copies_frame_types or av_frame.pict_type not in (PictureType.P, PictureType.B):
            av_frame.pict_type = PictureType.NONE  # the encoder decides
        return av_frame

    def configure(self, context: VideoCodecContext, video: Video, template: av.VideoFrame) -> None:
        """Set up `context` for frames of `video` that have the size of `template`."""
        context.width, context.height = template.width, template.height
        context.pix_fmt = self.pixel_format
        context.time_base, context.framerate = video.time_base, video.frame_rate
        context.sample_aspect_ratio = video.sample_aspect_ratio
        for tag in ("color_range", "colorspace", "color_primaries", "color_trc"):
            setattr(context, tag, getattr(video.first_frame, tag))
        if "444" not in self.pixel_format:
            context.chroma_sample_location = video.first_frame.chroma_location
        if video.first_frame.interlaced_frame and self.codec in ("h264", "prores"):
            context.flags |= Flags.interlaced_dct | Flags.interlaced_me
            context.field_order = video.field_order
        context.thread_type = "AUTO"
        context.bit_rate = 0
        options = dict(self.options)
        if self.encoder_name == "libx264":
            context.thread_type = "FRAME"
            context.thread_count = _choose_x264_thread_count(template, self.limits)
            # By default x264 declares a level without regard to the bit rate.
            level = find_min_level(
                template.width,
                template.height,
                float(video.frame_rate),
                self.limits.level_bits_per_pixel,
            )
            if level:
                options.setdefault("level", str(level))
        if self.codec in ("h264", "hevc"):  # by default these copy the source's closed captions
            options["a53cc"] = "0"
        context.options = dict(options)

    def open(
        self, video: Video, template: av.VideoFrame, global_header: bool = False
    ) -> VideoCodecContext:
        """Return an open encoder for frames of `video` like `template`, bound to no stream.

        With `global_header`, parameter sets go to the extradata instead of the packets.
        """
        context = av.CodecContext.create(self.encoder_name, "w")
        assert isinstance(context, VideoCodecContext)
        self.configure(context, video, template)
        if global_header:
            context.flags |= Flags.global_header
        context.open()
        return context


def _choose_x264_thread_count(template: av.VideoFrame, limits: EncoderLimits) -> int:
    frame_bytes = sum(plane.buffer_size for plane in template.planes)
    relative_size = frame_bytes / (1920 * 1080 * 1.5)  # 1 for 8-bit 4:2:0 1080p
    thread_limit = round(
        limits.max_threads_at_1080p / relative_size**limits.thread_falloff_exponent
    )
    default_count = int(limits.threads_per_core * get_core_count())
    return min(default_count, max(thread_limit, limits.min_thread_limit))


def encode_frames(
    video: Video,
    frames: Frames,
    config: EncoderConfig,
    encoder: VideoCodecContext,
    on_frame: Callable[[int], None] = lambda pts: None,
) -> Packets:
    """Yield the packets that `encoder` makes of `frames`, with the durations they have in `video`.

    `frames` is consumed on another thread. `on_frame` gets each pts before its frame is encoded.
    """
    durations: dict[int | None, int] = {}  # by pts

    def assign_durations(packets: list[av.Packet]) -> Iterator[av.Packet]:
        for packet in packets:
            packet.duration = durations.pop(packet.pts, video.frame_duration_pts)
            yield packet

    with closing(prefetch(frames, config.limits.prefetch_frames)) as prefetched_frames:
        for frame in prefetched_frames:
            assert isinstance(frame, DecodedFrame)
            av_frame = frame.av_frame
            size = av_frame.width, av_frame.height
            if config.follows_size_changes and size != (encoder.width, encoder.height):
                yield from assign_durations(encoder.encode(None))
                encoder = config.open(video, av_frame)
            durations[frame.pts] = av_frame.duration or video.frame_duration_pts
            on_frame(frame.pts)
            av_frame = config.prepare_frame(av_frame, frame.pts, video)
            yield from assign_durations(encoder.encode(av_frame))
    yield from assign_durations(encoder.encode(None))


@dataclass(frozen=True)
class SizeBudgetConfig:
    """Limits on the output's cumulative size, relative to the source's."""

    initial_size_ratio: float = 1.3  # strict at first, while a restart costs little
    final_size_ratio: float = 1.48
    warmup_frames: int = 20  # not checked


class SizeBudgetExceeded(Exception):
    """An encode with the fast preset is heading past the size limit."""


@dataclass(frozen=True)
class SizeBudget:
    """A limit that follows the source's packet sizes, which tell hard scenes from easy ones."""

    max_cumulative_bytes: Array  # (frame_count,)
    warmup_frames: int

    @classmethod
    def from_video(cls, video: Video, frame_count: int, config: SizeBudgetConfig) -> "SizeBudget":
        """Return the budget for encoding the `frame_count` frames of `video`."""
        with open_video_stream(video.path) as stream:
            packet_sizes = (packet.size for packet in video.iter_packets(stream))
            source_bytes = np.fromiter(packet_sizes, np.int64).cumsum()
        # Some streams have a packet for each field, or for frames that are never shown.
        packet_indexes = np.linspace(0, len(source_bytes) - 1, frame_count).astype(int)
        ratios = np.linspace(config.initial_size_ratio, config.final_size_ratio, frame_count)
        return cls(source_bytes[packet_indexes] * ratios, config.warmup_frames)

    def check(self, written_bytes: int, frame_index: int) -> None:
        """Raise `SizeBudgetExceeded` if `written_bytes`, through `frame_index`, is too large."""
        limits = self.max_cumulative_bytes
        if self.warmup_frames <= frame_index < len(limits) and written_bytes > limits[frame_index]:
            raise SizeBudgetExceeded(
                f"{written_bytes} bytes at frame {frame_index} exceed the size budget of "
                f"{limits[frame_index]:.0f}"
            )
