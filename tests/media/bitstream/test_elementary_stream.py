"""Packets and extradata are reduced to what decoding and display need."""

import pytest

from blurguard.errors import MediaError
from blurguard.media.bitstream.elementary_stream import Bitstream
from blurguard.media.bitstream.h264 import parse_parameter_set_id


def test_mixed_sei_unit_keeps_only_display_messages():
    light_level, user_data = bytes([144, 4, 0, 0, 3, 0, 1]), bytes([5, 255, 3]) + b"x" * 258
    bitstream = Bitstream("h264", b"")
    assert bitstream.sanitize_nal_units(
        [b"\6" + user_data + light_level + b"\x80", b"\x0c\xff", b"\x65a"]
    ) == [
        b"\6" + light_level + b"\x80",
        b"\x65a",
    ]


def test_av1_keeps_only_hdr_metadata():
    frame, hdr, private = b"\x32\2ab", b"\x2a\2\1c", b"\x2a\3\6de"
    assert Bitstream("av1", b"").sanitize_packet(private + hdr + frame) == hdr + frame


@pytest.mark.parametrize(
    ("unit", "expected_id"), [(b"\x68\x80", 0), (b"\x68\x40", 1), (b"\x68\x04\x00", 31)]
)
def test_pps_id_is_read_as_exp_golomb(unit, expected_id):
    assert parse_parameter_set_id(unit) == expected_id


def test_avcc_without_an_sps_raises_media_error():
    with pytest.raises(MediaError, match="0 SPS"):
        Bitstream("h264", b"\x01\x64\x00\x1f\xff\xe0\x00").sanitize_extradata()
