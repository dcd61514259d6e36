"""Reads and patches the EBML elements of Matroska and WebM files (RFC 8794, RFC 9559)."""

import io
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blurguard.errors import MediaError

MAX_INTEGER_BYTES = 8
TRACK_SEARCH_BYTES = 1 << 16  # from the start of the file


class ElementId(IntEnum):
    """Element IDs, including their length marker."""

    EBML = 0x1A45DFA3
    SEGMENT = 0x18538067
    CLUSTER = 0x1F43B675
    BLOCK_GROUP = 0xA0
    BLOCK = 0xA1
    SIMPLE_BLOCK = 0xA3
    TRACKS = 0x1654AE6B
    TRACK_ENTRY = 0xAE
    TRACK_NUMBER = 0xD7
    TRACK_TYPE = 0x83
    NAME = 0x536E
    VIDEO = 0xE0
    STEREO_MODE = 0x53B8
    DISPLAY_WIDTH = 0x54B0
    DISPLAY_HEIGHT = 0x54BA
    DISPLAY_UNIT = 0x54B2
    PROJECTION = 0x7670
    PROJECTION_TYPE = 0x7671
    PROJECTION_PRIVATE = 0x7672
    PROJECTION_POSE_YAW = 0x7673
    PROJECTION_POSE_PITCH = 0x7674
    PROJECTION_POSE_ROLL = 0x7675


class ElementHeader(NamedTuple):
    """An element's ID, byte offsets and body size."""

    id: int
    start: int
    size_start: int
    body_start: int
    size: int

    @property
    def is_valid(self) -> bool:
        return self.start < self.size_start < self.body_start

    @property
    def end(self) -> int:
        return self.body_start + self.size

    @property
    def unknown_size(self) -> int:
        """The all-ones size, which a live recording writes. Real sizes are smaller."""
        return (1 << 7 * (self.body_start - self.size_start)) - 1


def read_vint(file: BinaryIO) -> tuple[int, int]:
    """Return the next variable-length integer in `file` and its length, or (0, 0) if invalid."""
    first_byte = file.read(1)
    if first_byte in (b"", b"\0"):
        return 0, 0
    byte_count = MAX_INTEGER_BYTES + 1 - first_byte[0].bit_length()
    encoded = int.from_bytes(first_byte + file.read(byte_count - 1))
    return encoded & (1 << 7 * byte_count) - 1, byte_count


def read_element_header(file: BinaryIO, offset: int) -> ElementHeader:
    """Return the header of the element at `offset`, and leave `file` at its body."""
    file.seek(offset)
    id_value, id_bytes = read_vint(file)
    size, size_bytes = read_vint(file)
    size_start = offset + id_bytes
    element_id = id_value | 1 << 7 * id_bytes
    return ElementHeader(element_id, offset, size_start, size_start + size_bytes, size)


def build_element(element_id: ElementId, body: bytes) -> bytes:
    """Return an element with `element_id`. `body` must be shorter than 127 bytes."""
    id_bytes = (element_id.bit_length() + 7) // 8
    return element_id.to_bytes(id_bytes) + bytes([0x80 | len(body)]) + body


def build_placeholder_name(elements: bytes) -> str:
    """Return a track name whose Name element is exactly as long as `elements`."""
    return "-" * (len(elements) - len(build_element(ElementId.NAME, b"")))


def insert_video_elements(path: Path, elements: bytes) -> None:
    """Add `elements` to the Video element of the file at `path`, without moving any cluster.

    They take the space of the track's name, which must be `build_placeholder_name(elements)`.
    """
    name = build_element(ElementId.NAME, build_placeholder_name(elements).encode())
    with path.open("r+b") as file:
        head = file.read(TRACK_SEARCH_BYTES)
        name_start = head.find(name)
        name_end = name_start + len(name)
        video = _find_video_element(head, name_end, len(elements)) if name_start >= 0 else None
        if video is None:
            raise MediaError(
                "has a pixel shape or projection that cannot be recorded: write an .mp4 instead"
            )
        size_field = head[video.size_start : video.body_start]
        unknown_unit = build_element(ElementId.DISPLAY_UNIT, b"\4")
        pixel_unit = build_element(ElementId.DISPLAY_UNIT, b"\0")
        file.seek(name_start)
        file.write(
            head[name_end : video.size_start]
            + (int.from_bytes(size_field) + len(elements)).to_bytes(len(size_field))
            + head[video.body_start : video.end].replace(unknown_unit, pixel_unit)
            + elements
        )


def _find_video_element(head: bytes, offset: int, extra_bytes: int) -> ElementHeader | None:
    """Return the first Video element from `offset` whose size field can add `extra_bytes`."""
    file = io.BytesIO(head)
    while offset < len(head) and (element := read_element_header(file, offset)).is_valid:
        if element.id == ElementId.VIDEO and element.size + extra_bytes < element.unknown_size:
            return element
        offset = element.end
    return None
