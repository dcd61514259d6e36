"""Plans a splice before anything is written: which packets are stream-copied, and which encoded."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from av.stream import Disposition

from blurguard.errors import MediaError
from blurguard.media.bitstream.elementary_stream import COPYABLE_CODECS, NAL_CODECS, Bitstream
from blurguard.media.bitstream.h264 import (
    BIT_RATE_FACTORS,
    LEVEL_LIMITS,
    NalType,
    Profile,
    Sps,
    parse_parameter_set_id,
    parse_sps,
)
from blurguard.media.container import open_video_stream
from blurguard.media.encoder import EncoderConfig
from blurguard.media.video import Video
from blurguard.utils.geometry import Array

# Returns whether rendering modifies any frame from the first pts to the last, inclusive.
RangePredicate = Callable[[int, int], bool]

X264_SPS_IDS = range(1, 32)
X264_PROFILE_NAMES: dict[int, str] = {
    Profile.BASELINE: "baseline",
    Profile.MAIN: "main",
    Profile.HIGH: "high",
    Profile.HIGH_10: "high10",
    Profile.HIGH_422: "high422",
}
IN_BAND_MUXERS = ("mpegts", "avi")  # their packets carry the parameter sets


@dataclass(frozen=True)
class SpliceConfig:
    """When stream copy is worth its cost."""

    min_copied_fraction: float = 0.2  # below this, validating the joins costs more than it saves
    min_gop_prefix_frames: int = 24  # fewer are not worth the keyframe that must follow them


DEFAULT_SPLICE_CONFIG = SpliceConfig()


class StreamCopyError(MediaError):
    """Stream copy cannot be proved correct, or would gain nothing. The message says why."""


@dataclass(frozen=True)
class PacketRun:
    """Consecutive source packets that are all copied, or all encoded."""

    packet_count: int
    is_copied: bool
    preroll_count: int = 0  # the copied packets just before it, which its frames reference


@dataclass(frozen=True)
class Splice:
    """How to assemble the output stream from copied and encoded runs."""

    runs: list[PacketRun]
    bitstream: Bitstream
    encoder_config: EncoderConfig
    frame_pts: Array  # (N,) of the visible frames, ascending
    reorder_delay_frames: int
    encoded_run_pts: Sequence[Array] = ()  # the visible frames of each encoded run

    @property
    def is_full_copy(self) -> bool:
        return all(run.is_copied for run in self.runs)

    @property
    def copied_frame_count(self) -> int:
        return sum(run.packet_count for run in self.runs if run.is_copied)


@dataclass(frozen=True)
class _PacketIndex:
    """The source's video packets, in decoding order."""

    bitstream: Bitstream
    pts: Array  # (N,)
    is_visible: Array  # (N,), False where an edit list hides the frame
    random_access_indexes: list[int]  # packets that need no earlier packet
    h264_parameter_sets: set[bytes]  # with any other NAL unit in the extradata
    total_bytes: int

    def list_sps(self) -> list[Sps]:
        get_nal_type = self.bitstream.get_nal_type
        units = self.h264_parameter_sets
        return [parse_sps(unit) for unit in units if get_nal_type(unit) == NalType.SPS]


def plan_splice(
    video: Video,
    frame_count: int,
    muxer: str,
    encoder_config: EncoderConfig,
    is_modified: RangePredicate,
    config: SpliceConfig = DEFAULT_SPLICE_CONFIG,
) -> Splice:
    """Return a splice of `video` for `muxer` that encodes the GOPs for which `is_modified` is true.

    `frame_count` is the number of decoded frames. Raises `StreamCopyError` if the whole video must
    be encoded instead.
    """
    _check_video_is_copyable(video, muxer)
    index = _read_packet_index(video)
    _check_parameter_sets(video, index, muxer)
    frame_pts = np.sort(index.pts[index.is_visible])
    if len(frame_pts) != frame_count or np.any(np.diff(frame_pts) <= 0):
        # There is a packet for each field, or some frames never decode.
        raise StreamCopyError(f"{len(frame_pts)} packets do not map to {frame_count} frames")
    display_indexes = np.argsort(np.argsort(index.pts))
    delay_frames = int((np.arange(len(display_indexes)) - display_indexes).max())
    if index.is_visible.all() and not is_modified(int(frame_pts[0]), int(frame_pts[-1])):
        runs = [PacketRun(frame_count, is_copied=True)]
        return Splice(runs, index.bitstream, encoder_config, frame_pts, delay_frames)
    if not delay_frames:
        encoder_config = encoder_config.disable_b_frames()
    encoder_config = _match_encoder_to_source(video, index, encoder_config)
    runs = _build_runs(index, is_modified, config)
    bounds = pairwise(accumulate((run.packet_count for run in runs), initial=0))
    encoded_run_pts = [
        np.sort(index.pts[start:stop][index.is_visible[start:stop]])
        for run, (start, stop) in zip(runs, bounds, strict=True)
        if not run.is_copied
    ]
    delay_frames = max(delay_frames, encoder_config.reorder_delay_frames)
    splice = Splice(runs, index.bitstream, encoder_config, frame_pts, delay_frames, encoded_run_pts)
    if splice.copied_frame_count < config.min_copied_fraction * frame_count:
        raise StreamCopyError(
            f"only {splice.copied_frame_count} of {frame_count} frames could be copied"
        )
    return splice


def _check_video_is_copyable(video: Video, muxer: str) -> None:
    if video.codec not in COPYABLE_CODECS:
        raise StreamCopyError(f"metadata cannot be stripped from {video.codec}")
    # SEI holds the field order, and the x264 version by which decoders correct old 4:4:4 streams.
    if video.codec == "h264" and (
        video.first_frame.interlaced_frame or "444" in video.pixel_format
    ):
        raise StreamCopyError("interlaced and 4:4:4 H.264 need SEI messages that are stripped")
    if video.has_dolby_vision and muxer == "matroska":
        raise StreamCopyError("Matroska would declare the Dolby Vision layer, which is stripped")
    if (video.container_format == "avi") != (muxer == "avi"):
        raise StreamCopyError("AVI stores no pts")
    if video.has_alpha or video.is_cropped:
        raise StreamCopyError("alpha or a crop hides pixels that were not searched for faces")


def _check_parameter_sets(video: Video, index: _PacketIndex, muxer: str) -> None:
    if any(sps.max_crop_px > video.config.max_padding_px for sps in index.list_sps()):
        raise StreamCopyError("an SPS crops the frame part-way through")
    if muxer in IN_BAND_MUXERS or not index.h264_parameter_sets:
        return
    if not index.h264_parameter_sets <= set(index.bitstream.list_extradata_units()):
        raise StreamCopyError(f"{muxer} needs every parameter set in the extradata")


def _read_packet_index(video: Video) -> _PacketIndex:
    pts, is_visible, random_access_indexes, total_bytes = array("q"), array("b"), [], 0
    with open_video_stream(video.path) as stream:
        if stream.disposition & Disposition.multilayer:
            raise StreamCopyError("the video stream has several layers")
        bitstream = Bitstream(video.codec, stream.codec_context.extradata or b"")
        h264_sets = set(bitstream.list_extradata_units()) if video.codec == "h264" else set()
        for packet_index, packet in enumerate(video.iter_packets(stream)):
            if packet.pts is None or packet.has_sidedata("new_extradata"):
                raise StreamCopyError(f"packet {packet_index} has no pts, or has new extradata")
            if packet_index == 0 and bitstream.has_fixed_timecode(bytes(packet)):
                raise StreamCopyError("the MPEG-4 timecode cannot be cleared")
            total_bytes += packet.size
            pts.append(packet.pts)
            is_visible.append(not packet.is_discard)
            if video.codec == "prores":
                random_access_indexes.append(packet_index)
            if video.codec not in NAL_CODECS:
                continue
            units = bitstream.split_nal_units(bytes(packet))
            in_band_sets = set(filter(bitstream.is_parameter_set, units))
            if video.codec == "h264":
                h264_sets |= in_band_sets
                if NalType.IDR_SLICE in map(bitstream.get_nal_type, units):
                    random_access_indexes.append(packet_index)
            elif in_band_sets and not in_band_sets <= set(bitstream.list_extradata_units()):
                # Apple devices need the hvc1 tag.
                raise StreamCopyError("hvc1 allows parameter sets only in the extradata")
    return _PacketIndex(
        bitstream,
        np.array(pts),
        np.array(is_visible, bool),
        random_access_indexes,
        h264_sets,
        total_bytes,
    )


def _match_encoder_to_source(
    video: Video, index: _PacketIndex, encoder_config: EncoderConfig
) -> EncoderConfig:
    """Return `encoder_config` adjusted so that its packets can be spliced between the source's."""
    if video.container_format == "avi":
        raise StreamCopyError("AVI stores no pts")
    if encoder_config.codec == video.codec == "prores":
        return encoder_config
    encoder_name, pixel_format = encoder_config.encoder_name, encoder_config.pixel_format
    if (video.codec, encoder_name, pixel_format) != ("h264", "libx264", video.pixel_format):
        raise StreamCopyError(
            f"{encoder_name} {pixel_format} cannot be spliced into "
            f"{video.codec} {video.pixel_format}"
        )
    bitstream = index.bitstream
    parameter_sets = set(filter(bitstream.is_parameter_set, index.h264_parameter_sets))
    typed_ids = {
        (bitstream.get_nal_type(unit), parse_parameter_set_id(unit)) for unit in parameter_sets
    }
    # Packets on the far side of a join may need a parameter set that was sent or redefined in-band.
    has_in_band_sets = not parameter_sets <= set(bitstream.list_extradata_units())
    if len(typed_ids) != len(parameter_sets) or has_in_band_sets:
        raise StreamCopyError("parameter sets change part-way through")
    free_ids = set(X264_SPS_IDS) - {set_id for _, set_id in typed_ids}
    if not free_ids:
        raise StreamCopyError("no parameter set id is free")
    if bitstream.length_prefix_bytes not in (0, 4):
        raise StreamCopyError(f"NAL length prefixes have {bitstream.length_prefix_bytes} bytes")
    encoder_config = _match_profile_and_level(video, index, encoder_config)
    return encoder_config.add_encoder_params(f"sps-id={min(free_ids)}", "stitchable=1")


def _match_profile_and_level(
    video: Video, index: _PacketIndex, encoder_config: EncoderConfig
) -> EncoderConfig:
    """Keep the encoded runs within the source's profile and actual level, often understated."""
    source_sps = index.list_sps()
    profile = source_sps[0].profile if source_sps else None
    if profile not in X264_PROFILE_NAMES:
        raise StreamCopyError(f"x264 cannot encode profile_idc {profile}")
    if profile == Profile.BASELINE:
        encoder_config = encoder_config.disable_b_frames()
    factor, frame_rate = BIT_RATE_FACTORS.get(profile, 1), float(video.frame_rate)
    kilobits_per_second = 8 * index.total_bytes / len(index.pts) * frame_rate / 1000
    for level, limits in LEVEL_LIMITS.items():
        max_rate = int(limits.kilobits_per_second * factor)
        if kilobits_per_second <= max_rate and all(
            sps.level <= level and sps.is_within_level(level, frame_rate) for sps in source_sps
        ):
            buffer_size = int(limits.buffer_kilobits * factor)
            return encoder_config.add_options(
                profile=X264_PROFILE_NAMES[profile], level=str(level)
            ).add_encoder_params(f"vbv-maxrate={max_rate}", f"vbv-bufsize={buffer_size}")
    raise StreamCopyError("the source exceeds every H.264 level")


def _build_runs(
    index: _PacketIndex, is_modified: RangePredicate, config: SpliceConfig
) -> list[PacketRun]:
    runs: list[PacketRun] = []
    previous_max_pts = None
    for start, stop in pairwise(sorted({0, *index.random_access_indexes, len(index.pts)})):
        gop_pts = index.pts[start:stop]
        if previous_max_pts is not None and gop_pts.min() <= previous_max_pts:
            raise StreamCopyError(f"GOPs overlap in time at packet {start}")
        previous_max_pts = gop_pts.max()
        copied_count = _count_copyable_prefix(
            gop_pts, index.is_visible[start:stop], is_modified, config
        )
        for run in (
            PacketRun(copied_count, is_copied=True),
            PacketRun(len(gop_pts) - copied_count, is_copied=False, preroll_count=copied_count),
        ):
            if runs and runs[-1].is_copied == run.is_copied:
                runs[-1] = replace(runs[-1], packet_count=runs[-1].packet_count + run.packet_count)
            elif run.packet_count:
                runs.append(run)
    return runs


def _count_copyable_prefix(
    gop_pts: Array, is_visible: Array, is_modified: RangePredicate, config: SpliceConfig
) -> int:
    """Return how many leading packets of a GOP can be copied. None references a later packet."""
    max_pts_so_far = np.maximum.accumulate(gop_pts)
    min_later_pts = np.append(np.minimum.accumulate(gop_pts[::-1])[-2::-1], max_pts_so_far[-1] + 1)
    # The GOP can be cut after a packet only if no later packet is shown earlier.
    is_cut_point = (max_pts_so_far < min_later_pts) & np.logical_and.accumulate(is_visible)
    cut_indexes = np.flatnonzero(is_cut_point).tolist()
    first_pts = int(gop_pts.min())
    unmodified_count = bisect_left(
        cut_indexes, True, key=lambda index: is_modified(first_pts, int(max_pts_so_far[index]))
    )
    packet_count = cut_indexes[unmodified_count - 1] + 1 if unmodified_count else 0
    return packet_count if packet_count >= min(config.min_gop_prefix_frames, len(gop_pts)) else 0
