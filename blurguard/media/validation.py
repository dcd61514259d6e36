"""Validates a written video: its streams and timing, and the conformance of a splice."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np

from blurguard.errors import MediaError
from blurguard.media.bitstream.elementary_stream import Bitstream
from blurguard.media.bitstream.h264 import (
    BIT_RATE_FACTORS,
    LEVEL_LIMITS,
    PARAMETER_SET_TYPES,
    BitReader,
    NalType,
    Sps,
    parse_sps,
)
from blurguard.media.container import (
    get_stream_type,
    iter_packets,
    open_container,
    open_video_stream,
    select_video_stream,
    to_fraction,
)
from blurguard.media.video import Video

SLICE_HEADER_PREFIX_BYTES = 16  # enough to hold `pic_parameter_set_id`


@dataclass(frozen=True)
class ValidationConfig:
    """Tolerances and sampling of the output checks."""

    max_drift_seconds: float = 0.002  # Matroska timestamps are in milliseconds
    min_audio_bytes_fraction: float = 0.5  # containers frame AAC differently, by bytes per packet
    decoded_packets_per_gop: int = 5  # enough to include every frame type


DEFAULT_VALIDATION_CONFIG = ValidationConfig()


@dataclass
class StreamSummary:
    """What a file's streams hold, collected packet by packet."""

    stream_types: list[str]
    frame_seconds: "array[float]" = field(default_factory=lambda: array("d"))
    audio_bytes: Counter[int] = field(default_factory=Counter)  # by stream index

    def add_video_packet(self, packet: av.Packet) -> None:
        """Record the presentation time of `packet`."""
        pts = packet.dts if packet.pts is None else packet.pts
        self.frame_seconds.append(convert_to_seconds(pts, packet))

    def add_audio_packet(self, packet: av.Packet) -> None:
        """Record the size of `packet`."""
        self.audio_bytes[packet.stream_index] += packet.size


def convert_to_seconds(timestamp: int | None, packet: av.Packet) -> float:
    """Return `timestamp`, which is in the time base of `packet`, in seconds. None counts as 0."""
    return (timestamp or 0) * packet.time_base.numerator / packet.time_base.denominator


def check_output(
    path: Path,
    muxed: StreamSummary,
    frame_count: int,
    config: ValidationConfig = DEFAULT_VALIDATION_CONFIG,
) -> None:
    """Raise `MediaError` unless `path` demuxes to what was `muxed`, with `frame_count` frames."""
    with open_container(path) as container:
        actual = StreamSummary(
            [stream.type for stream in container.streams if stream.type != "data"]
        )
        for packet in iter_packets(container):
            if get_stream_type(packet) == "video" and not packet.is_discard:
                actual.add_video_packet(packet)
            elif get_stream_type(packet) == "audio":
                actual.add_audio_packet(packet)
    if actual.stream_types != muxed.stream_types:
        raise MediaError(
            f"its output has the streams {actual.stream_types} instead of {muxed.stream_types}"
        )
    if len(muxed.frame_seconds) != frame_count:
        raise MediaError(
            f"has {len(muxed.frame_seconds)} frames, but source.frames in its plan is {frame_count}"
        )
    if len(actual.frame_seconds) != frame_count:
        raise MediaError(
            f"its output has {len(actual.frame_seconds)} frames instead of {frame_count}"
        )
    drift_seconds = np.ptp(np.sort(actual.frame_seconds) - np.sort(muxed.frame_seconds))
    if drift_seconds > config.max_drift_seconds:
        raise MediaError(
            f"its output's frame times are off by {drift_seconds:.3f} s: try another container"
        )
    for index, muxed_bytes in muxed.audio_bytes.items():
        if actual.audio_bytes[index] < config.min_audio_bytes_fraction * muxed_bytes:
            raise MediaError(
                f"its output's audio stream {index} has {actual.audio_bytes[index]} of "
                f"{muxed_bytes} bytes"
            )


def check_joins(path: Path, config: ValidationConfig = DEFAULT_VALIDATION_CONFIG) -> None:
    """Raise `MediaError` unless the start of every GOP in `path` decodes.

    Every join is at a keyframe, and a run that does not match the extradata fails at once.
    """
    video, packet_count = Video(path), 0

    def select_gop_starts(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        nonlocal packet_count
        index_in_gop = 0
        for packet in packets:
            index_in_gop = 0 if packet.is_keyframe else index_in_gop + 1
            if index_in_gop < config.decoded_packets_per_gop:
                packet_count += 1
                yield packet

    with open_video_stream(path) as stream:
        frames = video.decode(stream, select_gop_starts(video.iter_packets(stream)))
        _require(sum(1 for _ in frames) == packet_count, "a join does not decode")


def check_h264_conformance(path: Path) -> None:
    """Raise `MediaError` if the H.264 stream in `path` breaks its declared profile or level.

    FFmpeg plays such streams, but hardware decoders need not.
    """
    with open_container(path) as container:
        stream = select_video_stream(container)
        bitstream = Bitstream("h264", stream.codec_context.extradata or b"")
        parameter_sets = _ParameterSetTable(bitstream, float(to_fraction(stream.average_rate)))
        for unit in bitstream.list_extradata_units():
            parameter_sets.add(unit)
        # A leaky-bucket model of the coded picture buffer.
        deficit_bits, previous_seconds = 0.0, None
        for packet in iter_packets(container):
            if packet.stream_index != stream.index:
                continue
            sps = parameter_sets.find_active_sps(bitstream.split_nal_units(bytes(packet)))
            limits = LEVEL_LIMITS[parameter_sets.get_declared_level(sps)]
            scale = 1000 * BIT_RATE_FACTORS.get(sps.profile, 1)  # bits per unit of `limits`
            elapsed_seconds = 0.0
            if packet.dts is not None:
                seconds = float(packet.dts * to_fraction(packet.time_base))
                if previous_seconds is not None:
                    elapsed_seconds = seconds - previous_seconds
                previous_seconds = seconds
            refilled_bits = elapsed_seconds * limits.kilobits_per_second * scale
            deficit_bits = max(deficit_bits - refilled_bits, 0) + 8 * packet.size
            _require(
                deficit_bits <= limits.buffer_kilobits * scale, "its bit rate exceeds its level"
            )


def _require(condition: bool, violation: str) -> None:
    if not condition:
        raise MediaError(f"does not conform after splicing: {violation}")


class _ParameterSetTable:
    """The parameter sets that a decoder has received so far."""

    def __init__(self, bitstream: Bitstream, frame_rate: float) -> None:
        self._bitstream = bitstream
        self._frame_rate = frame_rate
        self._sps_by_id: dict[int, Sps] = {}
        self._sps_id_by_pps_id: dict[int, int] = {}

    def get_declared_level(self, sps: Sps) -> int:
        """An avcC record declares one level for the whole stream."""
        return self._bitstream.extradata[3] if self._bitstream.length_prefix_bytes else sps.level

    def add(self, unit: bytes) -> None:
        nal_type = self._bitstream.get_nal_type(unit)
        if nal_type == NalType.PPS:
            pps_id, sps_id = BitReader(unit).read_exp_golombs(2)
            self._sps_id_by_pps_id[pps_id] = sps_id
        elif nal_type == NalType.SPS:
            sps = parse_sps(unit)
            level = self.get_declared_level(sps)
            known_profiles = {known_sps.profile for known_sps in self._sps_by_id.values()}
            _require(known_profiles <= {sps.profile}, "it changes profile")
            _require(sps.level <= level, f"SPS {sps.id} exceeds the declared level {level}")
            is_within_level = sps.is_within_level(level, self._frame_rate)
            _require(is_within_level, f"its frames do not fit level {level}")
            _require(sps.unit_without_timing == unit, f"SPS {sps.id} declares timing messages")
            self._sps_by_id[sps.id] = sps

    def find_active_sps(self, units: list[bytes]) -> Sps:
        """Add the parameter sets among a packet's `units`, and return its last slice's SPS."""
        sps = None
        for unit in units:
            nal_type = self._bitstream.get_nal_type(unit)
            if nal_type in PARAMETER_SET_TYPES:
                is_annex_b = not self._bitstream.length_prefix_bytes
                _require(is_annex_b, "a parameter set lies outside the sample entry")
                self.add(unit)
            elif nal_type in (NalType.SLICE, NalType.IDR_SLICE):
                pps_id = BitReader(unit[:SLICE_HEADER_PREFIX_BYTES]).read_exp_golombs(3)[-1]
                sps = self._sps_by_id.get(self._sps_id_by_pps_id.get(pps_id, -1))
                _require(sps is not None, "a slice references a missing parameter set")
        _require(sps is not None, "a packet has no slice")
        assert sps
        return sps
