"""Reads the packet layer of MPEG transport and program streams (ISO/IEC 13818-1)."""

import os
from typing import BinaryIO, NamedTuple

TAIL_BYTES = 1 << 20  # how much of the end of a file is inspected

TS_SYNC_BYTE = 0x47
TS_PACKET_BYTES = 188
TS_HEADER_BYTES = 4
TS_PREFIX_BYTES = {188: 0, 192: 4, 204: 0}  # before the sync byte, by the stored packet size
TS_SYNC_PACKETS = 8  # consecutive packets that establish the packet size

START_CODE_PREFIX = b"\0\0\1"
PACK_START_CODE = START_CODE_PREFIX + b"\xba"
PROGRAM_END_CODE = START_CODE_PREFIX + b"\xb9"
MPEG1_PACK_HEADER_BYTES = 12
MPEG2_PACK_HEADER_BYTES = 14  # without stuffing
PES_HEADER_BYTES = 6  # the start code and PES_packet_length


class StreamTail(NamedTuple):
    """How an MPEG stream ends."""

    ends_inside_packet: bool
    stuffed_pids: frozenset[int] = frozenset()  # stuffing shows that their last PES is complete


def find_packet_alignment(file: BinaryIO) -> tuple[int, int]:
    """Return the offset of the first sync byte and the stored packet size, or (0, 0) if none."""
    file.seek(0)
    head = file.read(max(TS_PREFIX_BYTES) * (TS_SYNC_PACKETS + 1))
    alignments = (
        (start, size)
        for size in TS_PREFIX_BYTES
        for start in range(size)
        if set(head[start::size]) == {TS_SYNC_BYTE}
    )
    return next(alignments, (0, 0))


def read_transport_stream_tail(file: BinaryIO) -> StreamTail:
    """Return how the transport stream `file`, whose packets are aligned, ends."""
    start, stride = find_packet_alignment(file)
    skipped_count = max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0) // stride
    file.seek(start + skipped_count * stride)
    tail = file.read()
    missing_bytes: dict[int, int] = {}  # of each PID's last PES packet, if it declares a length
    is_stuffed: dict[int, bool] = {}
    for offset in range(0, len(tail), stride):
        packet = tail[offset : offset + TS_PACKET_BYTES]
        if packet[0] != TS_SYNC_BYTE:  # recorders may pad the file with zeros
            break
        if len(packet) < TS_PACKET_BYTES:
            return StreamTail(ends_inside_packet=True)
        pid, starts_unit = int.from_bytes(packet[1:3]) & 0x1FFF, packet[1] & 0x40
        has_adaptation_field, has_payload = packet[3] & 0x20, packet[3] & 0x10
        if not has_payload:
            continue
        payload = packet[TS_HEADER_BYTES + (1 + packet[4] if has_adaptation_field else 0) :]
        # An adaptation field that is empty or sets no flag only fills the packet.
        is_stuffed[pid] = bool(has_adaptation_field) and not (packet[4] and packet[5])
        if starts_unit:
            is_pes = payload.startswith(START_CODE_PREFIX)
            missing_bytes[pid] = _get_pes_packet_bytes(payload) if is_pes else 0
        missing_bytes[pid] = missing_bytes.get(pid, 0) - len(payload)
    else:
        if (len(tail) + TS_PREFIX_BYTES[stride]) % stride:
            return StreamTail(ends_inside_packet=True)
    return StreamTail(
        ends_inside_packet=any(count > 0 for count in missing_bytes.values()),
        stuffed_pids=frozenset(pid for pid in is_stuffed if is_stuffed[pid]),
    )


def read_program_stream_tail(file: BinaryIO) -> StreamTail:
    """Return how the program stream `file` ends."""
    file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
    tail = file.read()
    offset = max(tail.rfind(PACK_START_CODE), 0)
    while header := tail[offset : offset + MPEG2_PACK_HEADER_BYTES]:
        if header.startswith(PROGRAM_END_CODE) or not header.startswith(START_CODE_PREFIX):
            break
        if len(header) < PES_HEADER_BYTES:
            return StreamTail(ends_inside_packet=True)
        if not header.startswith(PACK_START_CODE):
            offset += _get_pes_packet_bytes(header)
        elif header[4] >> 6 == 1:  # the marker of MPEG-2
            offset += MPEG2_PACK_HEADER_BYTES + (header[-1] & 7)
        else:
            offset += MPEG1_PACK_HEADER_BYTES
    return StreamTail(ends_inside_packet=offset > len(tail))


def _get_pes_packet_bytes(header: bytes) -> int:
    return PES_HEADER_BYTES + int.from_bytes(header[4:PES_HEADER_BYTES])
