"""H.264 syntax: NAL unit types, Exp-Golomb codes, the SPS, and level limits.

Section numbers refer to ITU-T H.264.
"""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from blurguard.errors import MediaError


class NalType(IntEnum):
    """`nal_unit_type` (table 7-1)."""

    SLICE = 1
    IDR_SLICE = 5
    SEI = 6
    SPS = 7
    PPS = 8
    ACCESS_UNIT_DELIMITER = 9


class Profile(IntEnum):
    """`profile_idc` (annex A)."""

    BASELINE = 66
    MAIN = 77
    HIGH = 100
    HIGH_10 = 110
    HIGH_422 = 122
    HIGH_444 = 244


PARAMETER_SET_TYPES = frozenset({NalType.SPS, NalType.PPS})
# The `profile_idc` values whose SPS has `chroma_format_idc` (7.3.2.1.1).
PROFILES_WITH_CHROMA_FORMAT = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
# Multipliers of a level's bit rate and buffer size (table A-2). Other profiles have 1.
BIT_RATE_FACTORS: dict[int, float] = {
    Profile.HIGH: 1.25,
    Profile.HIGH_10: 3,
    Profile.HIGH_422: 4,
    Profile.HIGH_444: 4,
}
EXTENDED_SAR = 255  # the `aspect_ratio_idc` that an explicit ratio follows
MACROBLOCK_SIDE_PX = 16
B_FRAME_DPB_FRAMES = 4  # decoded picture buffer that a stream with B-frames needs


@dataclass(frozen=True)
class LevelLimits:
    """One row of table A-1."""

    macroblocks_per_second: int
    frame_macroblocks: int
    dpb_macroblocks: int
    kilobits_per_second: int
    buffer_kilobits: int

    def can_hold(self, macroblock_count: int, frame_rate: float, dpb_frames: int) -> bool:
        """Return whether frames of `macroblock_count` fit, at `frame_rate` and `dpb_frames`."""
        return (
            macroblock_count <= self.frame_macroblocks
            and macroblock_count * frame_rate <= self.macroblocks_per_second
            and macroblock_count * dpb_frames <= self.dpb_macroblocks
        )


LEVEL_LIMITS = {  # by `level_idc`
    10: LevelLimits(1485, 99, 396, 64, 175),
    11: LevelLimits(3000, 396, 900, 192, 500),
    12: LevelLimits(6000, 396, 2376, 384, 1000),
    13: LevelLimits(11880, 396, 2376, 768, 2000),
    20: LevelLimits(11880, 396, 2376, 2000, 2000),
    21: LevelLimits(19800, 792, 4752, 4000, 4000),
    22: LevelLimits(20250, 1620, 8100, 4000, 4000),
    30: LevelLimits(40500, 1620, 8100, 10000, 10000),
    31: LevelLimits(108000, 3600, 18000, 14000, 14000),
    32: LevelLimits(216000, 5120, 20480, 20000, 20000),
    40: LevelLimits(245760, 8192, 32768, 20000, 25000),
    41: LevelLimits(245760, 8192, 32768, 50000, 62500),
    42: LevelLimits(522240, 8704, 34816, 50000, 62500),
    50: LevelLimits(589824, 22080, 110400, 135000, 135000),
    51: LevelLimits(983040, 36864, 184320, 240000, 240000),
    52: LevelLimits(2073600, 36864, 184320, 240000, 240000),
    60: LevelLimits(4177920, 139264, 696320, 240000, 240000),
    61: LevelLimits(8355840, 139264, 696320, 480000, 480000),
    62: LevelLimits(16711680, 139264, 696320, 800000, 800000),
}


def find_min_level(width: int, height: int, frame_rate: float, bits_per_pixel: float) -> int | None:
    """Return the lowest `level_idc` for a High profile stream with B-frames, or None.

    `width` and `height` are in pixels, and `bits_per_pixel` is per frame.
    """
    column_count, row_count = -(-width // MACROBLOCK_SIDE_PX), -(-height // MACROBLOCK_SIDE_PX)
    kilobits_per_second = (
        bits_per_pixel * width * height * frame_rate / 1000 / BIT_RATE_FACTORS[Profile.HIGH]
    )
    for level, limits in LEVEL_LIMITS.items():
        if (
            max(column_count, row_count) ** 2 <= 8 * limits.frame_macroblocks  # A.3.1
            and limits.can_hold(column_count * row_count, frame_rate, B_FRAME_DPB_FRAMES)
            and kilobits_per_second <= limits.kilobits_per_second
        ):
            return level
    return None


def remove_emulation_prevention(payload: bytes) -> bytes:
    """Return the RBSP in a NAL unit's `payload`."""
    return payload.replace(b"\0\0\3", b"\0\0")


def add_emulation_prevention(rbsp: bytes) -> bytes:
    """Return `rbsp` as a NAL unit's payload, which must contain no start code."""
    return re.sub(rb"\x00\x00(?=[\x00-\x03])", b"\0\0\3", rbsp)


class BitReader:
    """Reads the RBSP of `nal_unit`, starting after its one-byte header."""

    def __init__(self, nal_unit: bytes) -> None:
        self.bits = "".join(f"{byte:08b}" for byte in remove_emulation_prevention(nal_unit[1:]))
        self.position = 0

    def read_bits(self, count: int = 1) -> int:
        """Return the next `count` bits as an unsigned integer."""
        self.position += count
        if self.position > len(self.bits):
            raise MediaError("is damaged: an H.264 header is cut short")
        return int(self.bits[self.position - count : self.position] or "0", 2)

    def read_exp_golomb(self) -> int:
        """Return the next unsigned Exp-Golomb code, `ue(v)`."""
        zero_count = 0
        while not self.read_bits():
            zero_count += 1
        return (1 << zero_count) - 1 + self.read_bits(zero_count)

    def read_exp_golombs(self, count: int) -> list[int]:
        """Return the next `count` unsigned Exp-Golomb codes."""
        return [self.read_exp_golomb() for _ in range(count)]


@dataclass(frozen=True)
class Sps:
    """The fields of a sequence parameter set that stream copy depends on."""

    id: int
    profile: int
    level: int
    reference_frame_count: int
    macroblock_count: int  # per frame
    max_crop_px: int  # the larger of the horizontal and the vertical crop
    unit_without_timing: bytes  # the NAL unit, declaring no buffering or picture timing SEI

    def is_within_level(self, level: int, frame_rate: float) -> bool:
        """Return whether the frame size and reference count fit `level` at `frame_rate`."""
        return level in LEVEL_LIMITS and LEVEL_LIMITS[level].can_hold(
            self.macroblock_count, frame_rate, self.reference_frame_count
        )


@lru_cache(maxsize=64)  # a transport stream repeats its SPS at every keyframe
def parse_sps(nal_unit: bytes) -> Sps:
    """Return the SPS in `nal_unit` (7.3.2.1). Raises `MediaError` if it is truncated."""
    reader = BitReader(nal_unit)
    profile = reader.read_bits(8)
    reader.read_bits(8)  # constraint flags
    level = reader.read_bits(8)
    sps_id = reader.read_exp_golomb()
    chroma_format = _read_chroma_format(reader) if profile in PROFILES_WITH_CHROMA_FORMAT else 1
    _skip_poc_fields(reader)
    reference_frame_count = reader.read_exp_golomb()
    reader.read_bits()  # gaps_in_frame_num_value_allowed_flag
    width_minus_1, height_minus_1 = reader.read_exp_golombs(2)
    field_count = 1 if reader.read_bits() else 2
    reader.read_bits(field_count)  # mb_adaptive_frame_field_flag, direct_8x8_inference_flag
    left, right, top, bottom = reader.read_exp_golombs(4) if reader.read_bits() else [0] * 4
    crop_x_px = (left + right) * (2 if chroma_format in (1, 2) else 1)
    crop_y_px = (top + bottom) * (2 if chroma_format == 1 else 1) * field_count
    has_vui = reader.read_bits()
    return Sps(
        sps_id,
        profile,
        level,
        reference_frame_count,
        macroblock_count=(width_minus_1 + 1) * (height_minus_1 + 1) * field_count,
        max_crop_px=max(crop_x_px, crop_y_px),
        unit_without_timing=_strip_vui_timing(nal_unit, reader) if has_vui else nal_unit,
    )


def parse_parameter_set_id(nal_unit: bytes) -> int:
    """Return the id of the SPS or PPS in `nal_unit`."""
    if nal_unit[0] & 31 == NalType.SPS:
        return parse_sps(nal_unit).id
    return BitReader(nal_unit).read_exp_golomb()


def _read_chroma_format(reader: BitReader) -> int:
    """Return `chroma_format_idc`, and advance `reader` past the scaling lists."""
    chroma_format = reader.read_exp_golomb()
    is_444 = chroma_format == 3
    reader.read_bits(int(is_444))  # separate_colour_plane_flag
    reader.read_exp_golombs(2)  # luma and chroma bit depths
    reader.read_bits()  # qpprime_y_zero_transform_bypass_flag
    for list_index in range((12 if is_444 else 8) if reader.read_bits() else 0):
        scale = 8
        for _ in range((16 if list_index < 6 else 64) if reader.read_bits() else 0):
            code = reader.read_exp_golomb()
            scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
            if not scale:
                break
    return chroma_format


def _skip_poc_fields(reader: BitReader) -> None:
    _log2_max_frame_num, order_count_type = reader.read_exp_golombs(2)
    if order_count_type == 0:
        reader.read_exp_golomb()
    elif order_count_type == 1:
        reader.read_bits()
        cycle_length = reader.read_exp_golombs(3)[-1]
        reader.read_exp_golombs(cycle_length)


def _strip_vui_timing(nal_unit: bytes, reader: BitReader) -> bytes:
    """Return `nal_unit` with no HRD parameters and `pic_struct_present_flag` cleared.

    `reader` must be at the start of the VUI (annex E).
    """
    if reader.read_bits() and reader.read_bits(8) == EXTENDED_SAR:
        reader.read_bits(32)
    reader.read_bits(reader.read_bits())  # overscan
    if reader.read_bits():
        reader.read_bits(4)  # video format and range
        reader.read_bits(24 * reader.read_bits())  # color description
    reader.read_exp_golombs(2 * reader.read_bits())  # chroma sample location
    reader.read_bits(65 * reader.read_bits())  # timing info
    hrd_start, has_hrd = reader.position, False
    for _ in range(2):  # NAL HRD, then VCL HRD
        if reader.read_bits():
            has_hrd, cpb_count = True, reader.read_exp_golomb() + 1
            reader.read_bits(8)
            for _ in range(cpb_count):
                reader.read_exp_golombs(2)
                reader.read_bits()
            reader.read_bits(20)
    reader.read_bits(int(has_hrd))  # low_delay_hrd_flag
    has_pic_struct = reader.read_bits()
    if not has_pic_struct and not has_hrd:
        return nal_unit
    bits = (reader.bits[:hrd_start] + "000" + reader.bits[reader.position :]).rstrip("0")
    bits += "0" * (-len(bits) % 8)
    return nal_unit[:1] + add_emulation_prevention(int(bits, 2).to_bytes(len(bits) // 8))
