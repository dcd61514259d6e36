"""Builds the output's video stream: its header, and its encoded or stream-copied packets.

PyAV cannot pass some track metadata to the muxer. The track is therefore muxed with a placeholder
title of the right length, and `patch_track_header` reuses the title's bytes for that metadata.
"""

import struct
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
from av.codec.context import Flags
from av.container import OutputContainer
from av.video.stream import VideoStream

from blurguard.media.bitstream import ebml, isobmff
from blurguard.media.bitstream.ebml import ElementId
from blurguard.media.bitstream.elementary_stream import NAL_CODECS, Bitstream
from blurguard.media.bitstream.h264 import NalType
from blurguard.media.bitstream.spherical import SphericalMetadata
from blurguard.media.container import open_video_stream
from blurguard.media.encoder import EncoderConfig, Packets, encode_frames
from blurguard.media.formats import MATROSKA_MUXERS, MP4_MUXERS
from blurguard.media.frame import Frames, Orientation, Renderer, TimeRange
from blurguard.media.segments import SegmentEncoder
from blurguard.media.splice import IN_BAND_MUXERS, Splice, StreamCopyError
from blurguard.media.video import CHROMATICITY_SCALE, LIGHT_SCALE, Video, unpack_rationals

ANNEX_B = Bitstream("h264", b"")  # the framing of x264's output


class HeaderReservation(NamedTuple):
    """What the muxer must be given so that the header can be patched."""

    muxer_options: dict[str, str]
    stream_tags: dict[str, str]


@contextmanager
def patch_track_header(
    path: Path, muxer: str, video: Video, is_stream_copy: bool
) -> Iterator[HeaderReservation]:
    """Yield the muxer settings for `path`, and on exit patch in the metadata of `video`.

    Write and close the file inside the `with` block.
    """
    spherical = SphericalMetadata.from_side_data(video.stream_side_data)
    sample_entry_boxes = _build_ambient_light_boxes(video)
    elements = _build_display_size_elements(video)
    if spherical:
        sample_entry_boxes += spherical.build_sample_entry_boxes()
        if not is_stream_copy:  # FFmpeg itself writes the projection of a copied Matroska track
            elements += spherical.build_matroska_elements()
    if muxer in MP4_MUXERS and sample_entry_boxes:
        track_box = spherical.build_track_box() if spherical else b""
        reserved_bytes = len(track_box) + sum(map(len, sample_entry_boxes))
        yield HeaderReservation({}, {"title": "-" * reserved_bytes})
        isobmff.insert_track_boxes(path, track_box, sample_entry_boxes)
    elif muxer in MATROSKA_MUXERS and elements:
        # Patching would invalidate a CRC.
        title = ebml.build_placeholder_name(elements)
        yield HeaderReservation({"write_crc32": "0"}, {"title": title})
        ebml.insert_video_elements(path, elements)
    else:
        yield HeaderReservation({}, {})


def list_dropped_track_metadata(video: Video, muxer: str, is_stream_copy: bool) -> list[str]:
    """Return user-facing descriptions of the track metadata of `video` that `muxer` loses."""
    side_data, dropped = video.stream_side_data, []
    spherical = SphericalMetadata.from_side_data(side_data)
    if "spherical" in side_data and not (spherical and muxer in MP4_MUXERS + MATROSKA_MUXERS):
        dropped.append("the 360° projection, which cannot be written there")
    keeps_stereo_mode = spherical or (is_stream_copy and muxer in MATROSKA_MUXERS)
    if any(side_data.get("stereo_3d", b"")[:4]) and not keeps_stereo_mode:
        dropped.append("the tag that marks it as 3D")
    if video.orientation != Orientation() and muxer not in MP4_MUXERS + MATROSKA_MUXERS:
        dropped.append(f"the rotation, which {muxer} cannot hold")
    return dropped


def _build_display_size_elements(video: Video) -> bytes:
    """Return Matroska's DisplayWidth and DisplayHeight, or nothing if pixels are square."""
    if video.sample_aspect_ratio == 1:
        return b""
    frame = video.first_frame
    display_ratio = video.sample_aspect_ratio * frame.width / frame.height
    scale = -(-frame.height // display_ratio.denominator)
    width, height = (side * scale for side in display_ratio.as_integer_ratio())
    width_element = ebml.build_element(ElementId.DISPLAY_WIDTH, width.to_bytes(5))
    return width_element + ebml.build_element(ElementId.DISPLAY_HEIGHT, height.to_bytes(5))


def _build_ambient_light_boxes(video: Video) -> list[bytes]:
    """Return the `amve` box, if any. Without it, iPhone HDR plays at another brightness."""
    side_data = video.frame_side_data.get("AMBIENT_VIEWING_ENVIRONMENT")
    if not side_data:
        return []
    lux, x, y = unpack_rationals(side_data, 3)
    values = round(lux * LIGHT_SCALE), round(x * CHROMATICITY_SCALE), round(y * CHROMATICITY_SCALE)
    return [isobmff.build_box(b"amve", struct.pack(">IHH", *values))]


class DtsGenerator:
    """Generates dts values valid for any mix of encoders: the pts values, `delay_frames` late."""

    def __init__(self, delay_frames: int, frame_duration_pts: int) -> None:
        self._delay_frames = delay_frames
        self._frame_duration_pts = frame_duration_pts
        self._queue: deque[int] = deque()
        self._is_started = False

    def push_pts(self, pts: int) -> None:
        """Register a frame's `pts`, in presentation order, before its packet needs a dts."""
        if not self._is_started:
            delays = range(self._delay_frames, 0, -1)
            self._queue.extend(pts - delay * self._frame_duration_pts for delay in delays)
            self._is_started = True
        self._queue.append(pts)

    def pop_dts(self) -> int:
        """Return the dts of the next packet in decoding order."""
        return self._queue.popleft()


def add_encoded_stream(
    video: Video,
    output: OutputContainer,
    config: EncoderConfig,
    renderer: Renderer,
    segment_encoder: SegmentEncoder | None,
) -> Packets:
    """Add a fully encoded stream of `video` to `output`, and return a generator of its packets.

    Frames go through `renderer`, unless `segment_encoder` is given and renders them itself.
    """
    stream = output.add_stream(config.encoder_name, video.frame_rate)
    assert isinstance(stream, VideoStream)
    context = stream.codec_context
    config.configure(context, video, video.first_frame)
    _set_stream_properties(stream, video, config.codec)
    dts_generator = DtsGenerator(config.reorder_delay_frames, video.frame_duration_pts)

    def generate_packets() -> Packets:
        if segment_encoder:
            frame_pts = segment_encoder.segment_index.frame_pts.tolist()
            for pts in frame_pts:
                dts_generator.push_pts(pts)
            # If the frame size may change, each segment must carry its own parameter sets.
            is_global = (
                bool(context.flags & Flags.global_header) and not config.follows_size_changes
            )
            extradata = (context.extradata or b"") if is_global else None
            time_range = TimeRange(frame_pts[0], frame_pts[-1])
            packets = segment_encoder.encode_ranges(video, config, extradata, [time_range])
        else:
            frames = renderer(video.iter_frames())
            packets = encode_frames(video, frames, config, context, dts_generator.push_pts)
        with closing(packets):
            for packet in packets:
                packet.stream, packet.dts = stream, dts_generator.pop_dts()
                yield packet

    return generate_packets()


def add_spliced_stream(
    video: Video,
    source_stream: VideoStream,
    output: OutputContainer,
    splice: Splice,
    renderer: Renderer,
    segment_encoder: SegmentEncoder | None,
) -> Packets:
    """Add a copy of `source_stream` to `output`, and return a generator of the packets of `splice`.

    Raises `StreamCopyError` if the muxer does not support the codec of `video`.
    """
    try:
        stream = output.add_stream_from_template(source_stream, opaque=True)
    except ValueError as error:  # PyAV has no narrower type for an unsupported codec
        raise StreamCopyError(str(error)) from error
    if video.codec == "h264" and not splice.is_full_copy:
        units = ANNEX_B.split_nal_units(_build_extradata(video, splice.encoder_config))
        encoder_parameter_sets = list(filter(ANNEX_B.is_parameter_set, units))
        extradata = splice.bitstream.build_h264_extradata(encoder_parameter_sets)
    else:
        encoder_parameter_sets, extradata = [], splice.bitstream.sanitize_extradata()
    stream.codec_context.extradata = extradata or None
    stream.codec_context.framerate = video.frame_rate
    stream.codec_context.sample_aspect_ratio = video.sample_aspect_ratio
    if video.container_format == "avi" or video.codec == "prores":
        # For these, the FourCC identifies the codec's variant.
        stream.codec_context.codec_tag = source_stream.codec_context.codec_tag
    _set_stream_properties(stream, video, video.codec)
    return _generate_spliced_packets(
        video, stream, splice, renderer, encoder_parameter_sets, segment_encoder
    )


def _set_stream_properties(stream: VideoStream, video: Video, codec: str) -> None:
    stream.time_base = video.time_base
    stream.set_display_matrix(video.display_matrix)
    if codec == "hevc" and stream.container.format.name in MP4_MUXERS:
        stream.codec_context.codec_tag = "hvc1"  # Apple devices reject FFmpeg's default, hev1


def _build_extradata(video: Video, config: EncoderConfig) -> bytes:
    return config.open(video, video.first_frame, global_header=True).extradata or b""


class _PacketReader:
    """Reads ascending index ranges of a video's packets. It opens the file on first use."""

    def __init__(self, video: Video) -> None:
        self._video = video
        self._exit_stack = ExitStack()
        self._next_index = 0

    @cached_property
    def _stream_and_packets(self) -> tuple[VideoStream, Iterator[av.Packet]]:
        stream = self._exit_stack.enter_context(open_video_stream(self._video.path))
        return stream, self._video.iter_packets(stream)

    def read_packets(self, start: int, stop: int) -> Iterator[av.Packet]:
        position, self._next_index = self._next_index, stop
        _, packets = self._stream_and_packets
        return islice(packets, start - position, stop - position)

    def decode_frames(self, start: int, stop: int, preroll_count: int) -> Frames:
        packets = self.read_packets(start - preroll_count, stop)
        stream, _ = self._stream_and_packets
        with closing(self._video.decode(stream, packets)) as frames:
            yield from islice(frames, preroll_count, None)

    def close(self) -> None:
        self._exit_stack.close()


def _iter_runs(
    video: Video, splice: Splice, renderer: Renderer, segment_encoder: SegmentEncoder | None
) -> Generator[tuple[bool, Iterator[av.Packet]], None, None]:
    """Yield (is_copied, packets) for each run of `splice`. Consume each before the next."""
    config = splice.encoder_config
    with (
        closing(_PacketReader(video)) as copy_reader,
        closing(_PacketReader(video)) as decode_reader,
        ExitStack() as encoders,  # closed first, because their threads may be reading the file
    ):
        segment_packets = None
        if segment_encoder and not splice.is_full_copy:
            ranges = [
                TimeRange(int(pts[0]), int(pts[-1])) for pts in splice.encoded_run_pts if len(pts)
            ]
            extradata = _build_extradata(video, config)
            segment_packets = encoders.enter_context(
                closing(segment_encoder.encode_ranges(video, config, extradata, ranges))
            )
        stop, encoded_counts = 0, map(len, splice.encoded_run_pts)
        for run in splice.runs:
            start, stop = stop, stop + run.packet_count
            if run.is_copied:
                yield True, copy_reader.read_packets(start, stop)
            elif segment_packets:
                yield False, islice(segment_packets, next(encoded_counts))
            else:
                encoder = config.open(video, video.first_frame, global_header=True)
                frames = renderer(decode_reader.decode_frames(start, stop, run.preroll_count))
                packets = encode_frames(video, frames, config, encoder)
                yield False, encoders.enter_context(closing(packets))


def _generate_spliced_packets(
    video: Video,
    stream: VideoStream,
    splice: Splice,
    renderer: Renderer,
    encoder_parameter_sets: list[bytes],
    segment_encoder: SegmentEncoder | None,
) -> Packets:
    dts_generator = DtsGenerator(splice.reorder_delay_frames, video.frame_duration_pts)
    for pts in splice.frame_pts.tolist():
        dts_generator.push_pts(pts)
    keeps_source_dts = splice.is_full_copy and "matroska" not in video.container_format
    bitstream = splice.bitstream
    source_parameter_sets = (
        bitstream.sanitize_nal_units(bitstream.list_extradata_units())
        if encoder_parameter_sets
        else []
    )
    # Other muxers hold all parameter sets in the extradata, as the tags avc1 and hvc1 require.
    is_in_band = stream.container.format.name in IN_BAND_MUXERS
    with closing(_iter_runs(video, splice, renderer, segment_encoder)) as runs:
        for is_copied, packets in runs:
            framing = bitstream if is_copied else ANNEX_B
            parameter_sets = source_parameter_sets if is_copied else encoder_parameter_sets
            for index, packet in enumerate(packets):
                if video.codec in NAL_CODECS:
                    units = framing.sanitize_nal_units(framing.split_nal_units(bytes(packet)))
                    if not is_in_band:
                        units = [unit for unit in units if not bitstream.is_parameter_set(unit)]
                    elif encoder_parameter_sets and (index == 0 or packet.is_keyframe):
                        units = _insert_parameter_sets(units, parameter_sets)
                    payload = bitstream.join_nal_units(units)
                else:
                    payload = bitstream.sanitize_packet(bytes(packet))
                output_packet = _rebuild_packet(packet, payload, stream, video)
                if not keeps_source_dts or output_packet.dts is None:
                    output_packet.dts = dts_generator.pop_dts()
                yield output_packet


def _insert_parameter_sets(units: list[bytes], parameter_sets: list[bytes]) -> list[bytes]:
    """Return `units` with `parameter_sets` first, but after an access unit delimiter."""
    index = 1 if units and ANNEX_B.get_nal_type(units[0]) == NalType.ACCESS_UNIT_DELIMITER else 0
    other_units = [unit for unit in units[index:] if unit not in parameter_sets]
    return units[:index] + parameter_sets + other_units


def _rebuild_packet(
    packet: av.Packet, payload: bytes, stream: VideoStream, video: Video
) -> av.Packet:
    """Return a new packet with the timing of `packet` but not its side data, such as alpha."""
    rebuilt = av.Packet(payload)
    rebuilt.stream, rebuilt.time_base = stream, video.time_base
    rebuilt.pts, rebuilt.dts = packet.pts, packet.dts
    rebuilt.duration, rebuilt.is_keyframe = packet.duration, packet.is_keyframe
    return rebuilt
