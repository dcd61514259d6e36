"""Atomic writes, file identity and hashing, change detection, and path queries."""

import hashlib
import logging
import os
import secrets
import time
import unicodedata
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blurguard.errors import MediaError, OutputError, describe_cause

logger = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".blurguard-partial"
LOCK_SUFFIX = ".blurguard-claim"

MAX_MTIME_RESOLUTION_SECONDS = 2  # FAT, on memory cards
MIN_ORPHAN_AGE_SECONDS = 60  # the writer of a newer file may not have taken its lock yet


def _get_partial_prefix(target: Path) -> str:
    return "." + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]


@contextmanager
def lock_partial_file(partial_path: Path, blocking: bool = False) -> Iterator[bool]:
    """Hold a lock that marks `partial_path` as in use, until the block or the process ends.

    Yields False if the file system has no locks. Unless `blocking` is set, raises
    `filelock.Timeout`, an `OSError`, if the lock is already held.
    """
    from filelock import FileLock, Timeout

    lock_path = partial_path.with_suffix(LOCK_SUFFIX)
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=blocking)
    except Timeout:
        raise
    except (OSError, NotImplementedError) as error:
        # Some network drives have no locks, and must be writable all the same.
        logger.debug("continuing without the lock %s: %s", lock_path, describe_cause(error))
    try:
        yield lock.is_locked
    finally:
        # Before the release, or it could delete the next holder's lock. Windows refuses, and
        # there the release deletes the file.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def remove_stale_partial_files(target: Path) -> None:
    """Delete the partial and lock files that killed processes left in the directory of `target`.

    Locked ones stay. Those of other targets also stay if they are new, or cannot be locked.
    """
    target_prefix = _get_partial_prefix(target)
    for path in target.parent.glob(".*-*.blurguard-*"):
        if path.suffix not in (PARTIAL_SUFFIX, LOCK_SUFFIX):
            continue
        is_for_target = path.name.startswith(target_prefix)
        with suppress(OSError):  # locked, or already deleted
            if is_for_target or time.time() - path.stat().st_mtime > MIN_ORPHAN_AGE_SECONDS:
                _remove_partial_file(path.with_suffix(PARTIAL_SUFFIX), not is_for_target)


def _remove_partial_file(partial_path: Path, needs_lock: bool) -> None:
    with lock_partial_file(partial_path) as is_locked:
        if is_locked or not needs_lock:
            partial_path.unlink()
            logger.debug("removed the stale partial file %s", partial_path)


@contextmanager
def write_atomically(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a hidden file, created with `mode`, that replaces `target` unless the block raises.

    Any `OSError`, including one from the block, is raised as `OutputError`.
    """
    partial_name = f"{_get_partial_prefix(target)}-{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
    partial_path = target.with_name(partial_name)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The name is unique, so only `remove_stale_partial_files` can hold the lock, briefly.
        with lock_partial_file(partial_path, blocking=True):
            try:
                partial_path.touch(mode, exist_ok=False)
                yield partial_path
                with partial_path.open("rb+") as file:
                    os.fsync(file.fileno())
                partial_path.replace(target)
            finally:
                partial_path.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"{target} cannot be written: {describe_cause(error)}") from error


def resolve_path(path: Path) -> Path:
    """Return the canonical `path`. Unlike `Path.resolve`, this accepts a symlink loop."""
    return Path(os.path.realpath(path))


def normalize_path(path: Path) -> str:
    """Return the canonical `path` with case and Unicode form folded, for comparing paths.

    Memory cards, macOS and Windows compare names in this way.
    """
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def get_file_id(path: Path) -> Hashable | None:
    """Return a value that is equal for all paths of one file, or None if `stat` fails.

    Some Windows network drives report inode 0 for every file. There the path identifies it.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else normalize_path(path)


def is_same_file(first_path: Path, second_path: Path) -> bool:
    """Like `Path.samefile`, but correct for inode 0, and False if either file is missing."""
    file_id = get_file_id(first_path)
    return file_id is not None and file_id == get_file_id(second_path)


def is_directory(path: Path) -> bool:
    """Like `Path.is_dir`, but return False if `path` is too long or inaccessible."""
    return os.path.isdir(path)  # noqa: PTH112


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but return False if `path` is too long or inaccessible."""
    return os.path.isfile(path)  # noqa: PTH113


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileMonitor:
    """Records the size and timestamps of `path`. Create it before the file is first read."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        status = self._read_status()
        self._signature = _get_signature(status)
        self._ctime_ns = status.st_ctime_ns
        is_recent = abs(time.time() - status.st_mtime) < MAX_MTIME_RESOLUTION_SECONDS
        # Windows has no change time that a copying program cannot set back.
        self._has_unreliable_timestamps = is_recent or os.name == "nt"

    def _read_status(self) -> os.stat_result:
        try:
            return self._path.stat()
        except OSError as error:
            raise MediaError(f"cannot be read: {describe_cause(error)}") from error

    def check_unchanged(self, sha256: str | None = None) -> None:
        """Raise `MediaError` if the file has changed.

        A new size or mtime is a change. A new ctime alone may be a write that restored the mtime,
        or only new metadata, as macOS players write on opening a file. Given the expected
        `sha256`, the file is hashed again in that case, and where its timestamps are unreliable.
        So pass `sha256` before storing or publishing anything that was read from the file.
        """
        status = self._read_status()
        has_changed = _get_signature(status) != self._signature
        needs_hash = self._has_unreliable_timestamps or status.st_ctime_ns != self._ctime_ns
        if has_changed or (sha256 and needs_hash and hash_file(self._path) != sha256):
            raise MediaError("changed while it was being read: run again when it is complete")


def _get_signature(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
