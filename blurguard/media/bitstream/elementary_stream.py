"""Parses video packets and extradata just enough to strip the metadata that cameras embed.

Covers H.264 and HEVC NAL units with their SEI messages, AV1 OBUs, and MPEG user data.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from blurguard.errors import MediaError
from blurguard.media.bitstream.h264 import (
    PARAMETER_SET_TYPES,
    NalType,
    add_emulation_prevention,
    parse_sps,
    remove_emulation_prevention,
)

NAL_CODECS = {"h264", "hevc"}
MPEG_CODECS = {"mpeg1video", "mpeg2video", "mpeg4"}
# These have no syntax for user data. Motion JPEG and DV do, so they are always re-encoded.
METADATA_FREE_CODECS = {
    *("vp8", "vp9", "prores", "dnxhd", "ffv1"),
    *("huffyuv", "utvideo", "rawvideo", "h263"),
}
COPYABLE_CODECS = NAL_CODECS | MPEG_CODECS | METADATA_FREE_CODECS | {"av1"}

START_CODE = b"\0\0\1"
HEVC_PARAMETER_SET_TYPES = range(32, 35)  # VPS, SPS and PPS
# NAL unit types that decoding needs. The rest (other views, Dolby Vision, filler) are dropped.
DECODING_NAL_TYPES = {"h264": {1, 2, 3, 4, 5, 7, 8, 9, 10}, "hevc": {*range(22), *range(32, 37)}}
SEI_NAL_TYPES = {"h264": NalType.SEI, "hevc": 39}
# Recovery point, film grain, frame packing, orientation and HDR metadata (ITU-T H.274).
DISPLAY_SEI_TYPES = {6, 19, 45, 47, 137, 144, 147, 148}
# HEVC keeps the buffering period and picture timing SEI that its parameter sets declare. In H.264
# they can hold the time of day, so the declaration is removed from the SPS instead.
TIMING_SEI_TYPES = {"h264": set(), "hevc": {0, 1, 129, 130}}
ITU_T_T35_SEI_TYPE = 4
HDR10_PLUS_PREFIX = b"\xb5\x00\x3c\x00\x01\x04"

MPEG_USER_DATA = re.compile(rb"\x00\x00\x01\xb2.*?(?=\x00\x00\x01|\Z)", re.DOTALL)
MPEG2_GOP_HEADER = re.compile(rb"(\x00\x00\x01\xb8)...(.)", re.DOTALL)
MPEG2_ZERO_TIMECODE = b"\0\x08\0"  # only the marker bit is set
MPEG4_GOP_HEADER = re.compile(rb"\x00\x00\x01\xb3(...)", re.DOTALL)

AV1_OBU_METADATA = 5
AV1_OBU_PADDING = 15
AV1_HDR_METADATA_TYPES = (1, 2)  # content light level and mastering display


@dataclass(frozen=True)
class Bitstream:
    """Splits, filters and joins the packets of a stream with this `codec` and `extradata`."""

    codec: str
    extradata: bytes

    @property
    def length_prefix_bytes(self) -> int:
        """The size of each NAL unit's length prefix, or 0 for Annex B start codes."""
        if self.extradata[:1] != b"\1":
            return 0
        return (self.extradata[4 if self.codec == "h264" else 21] & 3) + 1

    def split_nal_units(self, payload: bytes) -> list[bytes]:
        """Return the non-empty NAL units in a packet's `payload`, without their framing."""
        prefix_bytes = self.length_prefix_bytes
        if not prefix_bytes:
            chunks = payload.split(START_CODE)[1:]
            return [unit for chunk in chunks if (unit := chunk.rstrip(b"\0"))]
        units, offset = [], 0
        while offset + prefix_bytes < len(payload):
            unit, offset = _read_prefixed_unit(payload, offset, prefix_bytes)
            if unit:
                units.append(unit)
        return units

    def join_nal_units(self, units: Sequence[bytes]) -> bytes:
        """Return `units` as a packet payload in this stream's framing."""
        if prefix_bytes := self.length_prefix_bytes:
            return _join_prefixed_units(units, prefix_bytes)
        return b"".join(b"\0" + START_CODE + unit for unit in units)

    def get_nal_type(self, unit: bytes) -> int:
        """Return the `nal_unit_type` of `unit`."""
        return unit[0] & 31 if self.codec == "h264" else unit[0] >> 1 & 63

    def is_parameter_set(self, unit: bytes) -> bool:
        """Return whether `unit` is a VPS, SPS or PPS."""
        nal_types = PARAMETER_SET_TYPES if self.codec == "h264" else HEVC_PARAMETER_SET_TYPES
        return self.get_nal_type(unit) in nal_types

    def has_fixed_timecode(self, first_payload: bytes) -> bool:
        """Return whether `first_payload` has a timecode that cannot be cleared.

        MPEG-4 Part 2 derives its timestamps from the GOP timecode.
        """
        match = MPEG4_GOP_HEADER.search(first_payload) if self.codec == "mpeg4" else None
        return bool(match and int.from_bytes(match[1][:2]) >> 5)  # hours and minutes

    def sanitize_packet(self, payload: bytes) -> bytes:
        """Return `payload` with only the data that decoding and display need."""
        if self.codec in NAL_CODECS:
            return self.join_nal_units(self.sanitize_nal_units(self.split_nal_units(payload)))
        if self.codec == "av1":
            return b"".join(_filter_av1_obus(payload))
        if self.codec in ("mpeg1video", "mpeg2video"):
            payload = MPEG2_GOP_HEADER.sub(_clear_mpeg2_timecode, payload)
        return MPEG_USER_DATA.sub(b"", payload) if self.codec in MPEG_CODECS else payload

    def sanitize_nal_units(self, units: Sequence[bytes]) -> list[bytes]:
        """Return the base-layer `units` that decoding and display need."""
        sanitized_units = []
        for unit in units:
            if self.codec == "hevc" and int.from_bytes(unit[:2]) >> 3 & 63:
                continue  # `nuh_layer_id` above 0, such as the second view of spatial video
            nal_type = self.get_nal_type(unit)
            if self.codec == "h264" and nal_type == NalType.SPS:
                sanitized_units.append(parse_sps(unit).unit_without_timing)
            elif nal_type in DECODING_NAL_TYPES[self.codec]:
                sanitized_units.append(unit)
            elif nal_type == SEI_NAL_TYPES[self.codec] and (sei := _filter_sei(unit, self.codec)):
                sanitized_units.append(sei)
        return sanitized_units

    def sanitize_extradata(self) -> bytes:
        """Return the extradata with only the data that decoding and display need."""
        if self.codec == "av1":
            return self.extradata[:4] + self.sanitize_packet(self.extradata[4:])
        if self.codec not in NAL_CODECS or not self.length_prefix_bytes:
            return self.sanitize_packet(self.extradata)
        if self.codec == "h264":
            return self.build_h264_extradata([])
        units = self.sanitize_nal_units(self.list_extradata_units())
        hvcc_arrays = []
        for nal_type in sorted({self.get_nal_type(unit) for unit in units}):
            members = [unit for unit in units if self.get_nal_type(unit) == nal_type]
            array_header = bytes([0x80 | nal_type]) + len(members).to_bytes(2)
            hvcc_arrays.append(array_header + _join_prefixed_units(members, 2))
        return self.extradata[:22] + bytes([len(hvcc_arrays)]) + b"".join(hvcc_arrays)

    def list_extradata_units(self) -> list[bytes]:
        """Return the NAL units in the extradata: an avcC or hvcC record, or Annex B."""
        if self.length_prefix_bytes:
            return self._parse_configuration_record()[0]
        return self.split_nal_units(self.extradata)

    def _parse_configuration_record(self) -> tuple[list[bytes], int]:
        """Return the NAL units of avcC or hvcC (ISO/IEC 14496-15), and the offset after them."""
        record, units = self.extradata, []
        is_avcc = self.codec == "h264"
        offset = 5 if is_avcc else 23
        for array_index in range(2 if is_avcc else record[22]):
            if is_avcc:
                count = int.from_bytes(record[offset : offset + 1]) & (255 if array_index else 31)
                offset += 1
            else:
                count = int.from_bytes(record[offset + 1 : offset + 3])
                offset += 3
            for _ in range(count):
                unit, offset = _read_prefixed_unit(record, offset, 2)
                units.append(unit)
        return units, offset

    def build_h264_extradata(self, extra_parameter_sets: Sequence[bytes]) -> bytes:
        """Return sanitized H.264 extradata that also declares `extra_parameter_sets`.

        Raises `MediaError` if an avcC record cannot represent the result.
        """
        units = [*self.sanitize_nal_units(self.list_extradata_units()), *extra_parameter_sets]
        sps_units = [unit for unit in units if self.get_nal_type(unit) == NalType.SPS]
        pps_units = [unit for unit in units if self.get_nal_type(unit) == NalType.PPS]
        sps_units.sort(key=lambda unit: -parse_sps(unit).level)  # muxers declare the first's level
        if not self.length_prefix_bytes:
            return self.join_nal_units(sps_units + pps_units)
        if not sps_units or len(pps_units) > 255:
            raise MediaError(f"avcC cannot hold {len(sps_units)} SPS and {len(pps_units)} PPS")
        profile = max(unit[1] for unit in sps_units)
        level = max(unit[3] for unit in sps_units)
        constraint_flags = 255
        for unit in sps_units:
            constraint_flags &= unit[2]
        chroma_and_depth = self.extradata[self._parse_configuration_record()[1] :][:3]
        return (
            bytes([1, profile, constraint_flags, level, self.extradata[4], 0xE0 | len(sps_units)])
            + _join_prefixed_units(sps_units, 2)
            + bytes([len(pps_units)])
            + _join_prefixed_units(pps_units, 2)
            + (chroma_and_depth + b"\0" if len(chroma_and_depth) == 3 else b"")
        )


def _read_prefixed_unit(data: bytes, offset: int, prefix_bytes: int) -> tuple[bytes, int]:
    """Return the length-prefixed NAL unit at `offset`, and the offset after it."""
    start = offset + prefix_bytes
    end = start + int.from_bytes(data[offset:start])
    if end > len(data):
        raise MediaError(f"is damaged: a NAL unit ends at byte {end} of a {len(data)}-byte packet")
    return data[start:end], end


def _join_prefixed_units(units: Sequence[bytes], prefix_bytes: int) -> bytes:
    return b"".join(len(unit).to_bytes(prefix_bytes) + unit for unit in units)


def _clear_mpeg2_timecode(gop_header: re.Match[bytes]) -> bytes:
    flags = gop_header[2][0] & 0x7F  # the top bit is the timecode's last
    return gop_header[1] + MPEG2_ZERO_TIMECODE + bytes([flags])


def _filter_sei(unit: bytes, codec: str) -> bytes | None:
    """Return the SEI `unit` with only its display and timing messages, or None if it has none."""
    header_bytes = 1 if codec == "h264" else 2
    rbsp = remove_emulation_prevention(unit[header_bytes:])
    messages, offset = b"", 0
    while offset < len(rbsp) - 2:
        start = offset
        payload_type, offset = _read_sei_integer(rbsp, offset)
        payload_size, offset = _read_sei_integer(rbsp, offset)
        is_allowed = (
            payload_type in DISPLAY_SEI_TYPES
            or payload_type in TIMING_SEI_TYPES[codec]
            or (payload_type == ITU_T_T35_SEI_TYPE and rbsp.startswith(HDR10_PLUS_PREFIX, offset))
        )
        offset += payload_size
        if is_allowed and offset < len(rbsp):
            messages += rbsp[start:offset]
    return unit[:header_bytes] + add_emulation_prevention(messages) + b"\x80" if messages else None


def _read_sei_integer(rbsp: bytes, offset: int) -> tuple[int, int]:
    """Return the 0xFF-extended integer at `offset`, and the offset after it."""
    end = offset
    while rbsp[end : end + 1] == b"\xff":
        end += 1
    return sum(rbsp[offset : end + 1]), end + 1


def _filter_av1_obus(payload: bytes) -> Iterator[bytes]:
    """Yield the OBUs in `payload`, except padding and non-HDR metadata."""
    offset = 0
    while offset < len(payload):
        start, header = offset, payload[offset]
        offset += 2 if header & 4 else 1
        size = len(payload) - offset
        if header & 2:  # a LEB128 size follows
            size = 0
            for index, byte in enumerate(payload[offset : offset + 8]):
                size, offset = size | (byte & 127) << 7 * index, offset + 1
                if byte < 128:
                    break
        obu_type, metadata_type = header >> 3 & 15, int.from_bytes(payload[offset : offset + 1])
        offset += size
        is_private = obu_type == AV1_OBU_METADATA and metadata_type not in AV1_HDR_METADATA_TYPES
        if obu_type != AV1_OBU_PADDING and not is_private:
            yield payload[start:offset]
