"""Checksums of cached files, each stored in a file beside the one that it covers.

They detect accidental damage, so they use CRC-32, which is fast enough for every start-up.
"""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from blurguard.utils.filesystem import write_atomically

CHECKSUM_SUFFIX = ".crc32"
CHUNK_BYTES = 1 << 20


def get_checksum_path(path: Path) -> Path:
    """Return the path of the file that holds the checksum of `path`."""
    return path.with_name(path.name + CHECKSUM_SUFFIX)


def save_checksum(path: Path, content: bytes | None = None) -> None:
    """Store the checksum of the file at `path`, which is read unless its `content` is given.

    Raises `OutputError` on failure.
    """
    with write_atomically(get_checksum_path(path)) as partial_path:
        partial_path.write_bytes(_compute_checksum(path, content))


def matches_checksum(path: Path, content: bytes | None = None) -> bool:
    """Return whether the file at `path`, or its given `content`, matches the stored checksum.

    The result is False if either file is missing or unreadable.
    """
    try:
        return get_checksum_path(path).read_bytes() == _compute_checksum(path, content)
    except OSError:
        return False


def _compute_checksum(path: Path, content: bytes | None) -> bytes:
    chunks: Iterable[bytes] = _iter_chunks(path) if content is None else [content]
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return b"%08x\n" % checksum


def _iter_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")
