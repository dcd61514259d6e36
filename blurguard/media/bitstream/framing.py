"""Validates container framing, because FFmpeg silently skips the parts that it cannot parse."""

import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import dropwhile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from blurguard.errors import MediaError, describe_cause
from blurguard.media.bitstream.ebml import (
    MAX_INTEGER_BYTES,
    ElementHeader,
    ElementId,
    read_element_header,
    read_vint,
)
from blurguard.media.bitstream.isobmff import iter_boxes
from blurguard.media.bitstream.mpeg import TS_SYNC_BYTE, find_packet_alignment

CONCATENATED_MESSAGE = (
    "is several recordings joined end to end: run on its parts, or join them in an editor"
)

TS_PACKETS_PER_READ = 8192

FLV_TAG_TYPES = (8, 9, 18)  # audio, video and script
FLV_TAG_HEADER_BYTES = 11

OGG_HEADER_BYTES = 27
OGG_CHECKSUM_FIELD = slice(22, 26)
BIT_REVERSAL_TABLE = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

# ASF objects are identified by the first four bytes of their GUID.
ASF_HEADER_GUID = b"\x30\x26\xb2\x75"
ASF_FILE_PROPERTIES_GUID = b"\xa1\xdc\xab\x8c"
ASF_DATA_GUID = b"\x36\x26\xb2\x75"
ASF_OBJECT_HEADER = struct.Struct("<4s12xQ")

MATROSKA_VIDEO_TRACK_TYPE = 1
MATROSKA_MASTER_IDS = {
    ElementId.SEGMENT,
    ElementId.CLUSTER,
    ElementId.TRACKS,
    ElementId.TRACK_ENTRY,
    ElementId.BLOCK_GROUP,
}


class AsfOffset(IntEnum):
    """Byte offsets within ASF objects."""

    FIRST_OBJECT = 30  # in the header object
    PACKET_SIZE = 92  # in the file properties object
    FIRST_PACKET = 50  # in the data object


def check_framing(
    path: Path, container_format: str, count_video_packets: Callable[[], int]
) -> None:
    """Raise `MediaError` if the file at `path` has data that the demuxer would skip.

    `container_format` is FFmpeg's demuxer name. `count_video_packets` returns how many packets
    FFmpeg reads from the main video stream.
    """
    try:
        with path.open("rb") as file:
            if container_format == "mpegts":
                _check_transport_stream(file)
            elif "matroska" in container_format:
                _check_matroska(file, count_video_packets())
            elif "mp4" in container_format:
                _check_mp4(file)
            elif container_format == "flv":
                _check_flv(file)
            elif container_format == "ogg":
                _check_ogg(file)
            elif container_format == "avi":
                _check_avi(file)
            elif container_format == "asf":
                _check_asf(file)
    except OSError as error:
        raise MediaError(f"cannot be read: {describe_cause(error)}") from error


def _make_damage_error(offset: int) -> MediaError:
    return MediaError(f"is damaged: footage is lost near byte {offset}")


def _check_transport_stream(file: BinaryIO) -> None:
    """Check the sync byte of every packet. Recorders may pad the end of the file with zeros."""
    start, packet_bytes = find_packet_alignment(file)
    if not packet_bytes:
        raise _make_damage_error(0)
    file.seek(start)
    while chunk := file.read(packet_bytes * TS_PACKETS_PER_READ):
        bad_indexes = np.flatnonzero(np.frombuffer(chunk, np.uint8)[::packet_bytes] != TS_SYNC_BYTE)
        if len(bad_indexes):
            offset = file.seek(file.tell() - len(chunk) + int(bad_indexes[0]) * packet_bytes)
            while chunk := file.read(packet_bytes * TS_PACKETS_PER_READ):
                if chunk.strip(b"\0"):
                    raise _make_damage_error(offset)


def _check_mp4(file: BinaryIO) -> None:
    """Check that `moof` and `mdat` pair up: one broken box hides every later fragment."""
    boxes = list(iter_boxes(file))
    type_counts = Counter(box.type for box in boxes)
    if type_counts[b"moov"] > 1:
        raise MediaError(CONCATENATED_MESSAGE)
    if b"moof" not in type_counts:
        return
    expects_mdat = False
    for box in dropwhile(lambda box: box.type != b"moof", boxes):
        if not box.type.isalnum() or (box.type == b"mdat" and not expects_mdat):
            raise _make_damage_error(box.start)
        expects_mdat = box.type == b"moof" or (expects_mdat and box.type != b"mdat")
    if expects_mdat or boxes[-1].end != file.seek(0, os.SEEK_END):
        raise _make_damage_error(boxes[-1].start)


def _check_flv(file: BinaryIO) -> None:
    """Check each tag's trailing PreviousTagSize, from which some recorders omit the header."""
    offset = file.seek(int.from_bytes(file.read(9)[5:]) + 4)
    while header := file.read(FLV_TAG_HEADER_BYTES):
        if header.startswith(b"FLV"):
            raise MediaError(CONCATENATED_MESSAGE)
        tag_bytes = FLV_TAG_HEADER_BYTES + int.from_bytes(header[1:4])
        file.seek(offset + tag_bytes)
        omitted_bytes = tag_bytes - int.from_bytes(file.read(4))
        if header[0] not in FLV_TAG_TYPES or not 0 <= omitted_bytes <= FLV_TAG_HEADER_BYTES:
            raise _make_damage_error(offset)
        offset = file.tell()


def _check_ogg(file: BinaryIO) -> None:
    """Check each page's CRC, which is zlib's CRC-32 with the bit order reversed."""
    while page := bytearray(file.read(OGG_HEADER_BYTES)):
        offset, stored_checksum = file.tell(), bytes(page[OGG_CHECKSUM_FIELD])
        segment_sizes = file.read(page[-1])
        page += segment_sizes + file.read(sum(segment_sizes))
        page[OGG_CHECKSUM_FIELD] = bytes(4)
        reversed_crc = zlib.crc32(page.translate(BIT_REVERSAL_TABLE), 0xFFFFFFFF) ^ 0xFFFFFFFF
        if reversed_crc.to_bytes(4).translate(BIT_REVERSAL_TABLE) != stored_checksum:
            raise _make_damage_error(offset)


def _check_avi(file: BinaryIO) -> None:
    """Check that no later RIFF chunk starts a new file. A long AVI continues in AVIX chunks."""
    offset = 0
    while (header := file.read(12)).startswith(b"RIFF"):
        if offset and header.endswith(b"AVI "):
            raise MediaError(CONCATENATED_MESSAGE)
        size = int.from_bytes(header[4:8], "little")
        offset = file.seek(offset + 8 + size + size % 2)


def _check_asf(file: BinaryIO) -> None:
    """Check that there is one header object, and that the data packets are intact."""
    file_size = os.fstat(file.fileno()).st_size
    offset, packet_bytes = file.seek(AsfOffset.FIRST_OBJECT), 0
    while len(header := file.read(ASF_OBJECT_HEADER.size)) == ASF_OBJECT_HEADER.size:
        guid, size = ASF_OBJECT_HEADER.unpack(header)
        if guid == ASF_HEADER_GUID:
            raise MediaError(CONCATENATED_MESSAGE)
        if guid == ASF_FILE_PROPERTIES_GUID:
            file.seek(offset + AsfOffset.PACKET_SIZE)
            packet_bytes = int.from_bytes(file.read(4), "little")
        elif guid == ASF_DATA_GUID and packet_bytes:
            _check_asf_packets(
                file, range(offset + AsfOffset.FIRST_PACKET, offset + size, packet_bytes)
            )
        offset = file.seek(offset + max(min(size, file_size), ASF_OBJECT_HEADER.size))


def _check_asf_packets(file: BinaryIO, offsets: range) -> None:
    """Check that the packets at `offsets` are complete and share their error correction data."""
    prefix = None
    for offset in offsets:
        file.seek(offset)
        packet = file.read(offsets.step)
        prefix = prefix or packet[:3]
        has_error_correction = prefix[:1] >= b"\x80"
        if len(packet) < offsets.step or (has_error_correction and not packet.startswith(prefix)):
            raise _make_damage_error(offset)


def _check_matroska(file: BinaryIO, demuxed_count: int) -> None:
    """Check that `demuxed_count` accounts for all the non-empty blocks of a video track."""
    tracks: list[dict[int, int]] = []
    block_counts, ebml_header_count = Counter[int](), 0
    for element in _iter_matroska_elements(file):
        if element.id in (ElementId.BLOCK, ElementId.SIMPLE_BLOCK):
            track_number, number_bytes = read_vint(file)
            if not any(track.get(ElementId.TRACK_NUMBER) == track_number for track in tracks):
                raise _make_damage_error(element.start)
            block_header_bytes = number_bytes + 3  # with the timestamp and the flags
            block_counts[track_number] += element.size > block_header_bytes
        elif element.id == ElementId.TRACK_ENTRY:
            tracks.append({})
        elif element.id in (ElementId.TRACK_NUMBER, ElementId.TRACK_TYPE) and tracks:
            tracks[-1][element.id] = int.from_bytes(file.read(min(element.size, MAX_INTEGER_BYTES)))
        elif element.id == ElementId.EBML:
            ebml_header_count += 1
            if ebml_header_count > 1:
                raise MediaError(CONCATENATED_MESSAGE)
    stored_counts = [
        block_counts[track.get(ElementId.TRACK_NUMBER, 0)]
        for track in tracks
        if track.get(ElementId.TRACK_TYPE) == MATROSKA_VIDEO_TRACK_TYPE
    ]
    if demuxed_count not in stored_counts and demuxed_count < max(stored_counts, default=0):
        raise MediaError(
            f"is damaged: only {demuxed_count} of its {max(stored_counts)} frames can be read"
        )


def _iter_matroska_elements(file: BinaryIO) -> Iterator[ElementHeader]:
    """Yield elements depth first, with `file` positioned at each one's body."""
    file_size = file.seek(0, os.SEEK_END)
    offset, segment_end = 0, file_size
    while offset < file_size:
        element = read_element_header(file, offset)
        if offset >= segment_end and element.id != ElementId.EBML:
            return  # trailing data is no part of the recording
        has_known_size = element.size != element.unknown_size
        if not element.is_valid or (has_known_size and element.end > file_size):
            raise _make_damage_error(offset)
        yield element
        if element.id == ElementId.SEGMENT and has_known_size:
            segment_end = element.end
        offset = element.body_start if element.id in MATROSKA_MASTER_IDS else element.end
