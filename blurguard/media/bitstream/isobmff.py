"""Reads and patches the boxes of MP4 and QuickTime files (ISO BMFF, ISO/IEC 14496-12)."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from blurguard.errors import MediaError

BOX_HEADER_BYTES = 8  # size and type
VISUAL_SAMPLE_ENTRY_BYTES = 78  # fixed fields, which the child boxes follow
STSD_PATH = (b"mdia", b"minf", b"stbl", b"stsd")  # from `trak` to its sample descriptions


@dataclass(frozen=True)
class Box:
    """A box's four-character type and its byte offsets."""

    type: bytes
    start: int
    body_start: int
    end: int


def iter_boxes(file: BinaryIO) -> Iterator[Box]:
    """Yield the top-level boxes of `file`, up to the first one with an invalid size."""
    offset, file_size = 0, file.seek(0, io.SEEK_END)
    while offset + BOX_HEADER_BYTES <= file_size:
        file.seek(offset)
        size, box_type = int.from_bytes(file.read(4)), file.read(4)
        if size == 1:  # a 64-bit size follows
            size = int.from_bytes(file.read(8))
        elif size == 0:  # the box extends to the end of the file
            size = file_size - offset
        if size < BOX_HEADER_BYTES:
            return
        yield Box(box_type, offset, file.tell(), offset + size)
        offset += size


def build_box(box_type: bytes, *content: bytes) -> bytes:
    """Return a box of `box_type` whose body is the concatenated `content`."""
    return (BOX_HEADER_BYTES + sum(map(len, content))).to_bytes(4) + box_type + b"".join(content)


def insert_track_boxes(path: Path, track_box: bytes, sample_entry_boxes: Sequence[bytes]) -> None:
    """Add `track_box` and `sample_entry_boxes` to the first track of the file at `path`.

    They replace the track's `udta` box, which must be large enough, so that no sample moves.
    """

    def extend_track(track: bytes) -> bytes:
        children = (box for box in iter_boxes(io.BytesIO(track)) if box.type != b"udta")
        body = b"".join(track[box.start : box.end] for box in children)
        extend_entry = partial(_extend_sample_entry, boxes=sample_entry_boxes)
        extended = _rewrite_box(body, STSD_PATH, extend_entry) + track_box
        free_bytes = len(track) - len(extended) - BOX_HEADER_BYTES
        if free_bytes < 0:
            raise MediaError(f"its output's udta box is {-free_bytes} bytes too small")
        return extended + build_box(b"free", bytes(free_bytes))

    with path.open("r+b") as file:
        moov = next(box for box in iter_boxes(file) if box.type == b"moov")
        file.seek(moov.body_start)
        body = _rewrite_box(file.read(moov.end - moov.body_start), [b"trak"], extend_track)
        file.seek(moov.body_start)
        file.write(body)


def _rewrite_box(
    data: bytes, box_path: Sequence[bytes], rewrite: Callable[[bytes], bytes]
) -> bytes:
    """Return `data` with `rewrite` applied to the body of the first box at `box_path`."""
    if not box_path:
        return rewrite(data)
    box = next((box for box in iter_boxes(io.BytesIO(data)) if box.type == box_path[0]), None)
    if box is None:
        raise MediaError(f"its output has no {box_path[0].decode()} box")
    body = _rewrite_box(data[box.body_start : box.end], box_path[1:], rewrite)
    return data[: box.start] + build_box(box.type, body) + data[box.end :]


def _extend_sample_entry(stsd: bytes, boxes: Sequence[bytes]) -> bytes:
    """Return the body `stsd` with those `boxes` whose type its sample entry lacks."""
    version_and_count, entry = stsd[:8], stsd[8:]
    new_boxes = [box for box in boxes if box[4:BOX_HEADER_BYTES] not in entry]
    children_start = BOX_HEADER_BYTES + VISUAL_SAMPLE_ENTRY_BYTES
    children = list(iter_boxes(io.BytesIO(entry[children_start:])))
    if not children:
        raise MediaError("its output's sample entry has no child box")
    # QuickTime may terminate a box list with four zero bytes, which must stay last.
    children_end = children_start + children[-1].end
    return version_and_count + build_box(
        entry[4:BOX_HEADER_BYTES],
        entry[BOX_HEADER_BYTES:children_end],
        *new_boxes,
        entry[children_end:],
    )
