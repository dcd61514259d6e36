"""File identity, change detection, and the removal of stale partial files."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from blurguard.errors import MediaError
from blurguard.utils.filesystem import (
    LOCK_SUFFIX,
    FileMonitor,
    hash_file,
    is_same_file,
    remove_stale_partial_files,
    write_atomically,
)


def override_stat(monkeypatch, **overrides):
    """Make `Path.stat` report the fields in `overrides` for every file."""

    def read_status(path, **options):
        status = os.stat(path, **options)  # noqa: PTH116
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | overrides)

    monkeypatch.setattr(Path, "stat", read_status)


def write_old_file(path, content=b"content"):
    path.write_bytes(content)
    os.utime(path, (0, 0))
    return path


def get_partial_path(target):
    """Return the partial file's path from a finished write of `target`."""
    with write_atomically(target) as partial_path:
        return partial_path


def test_files_with_inode_0_are_compared_by_path(tmp_path, monkeypatch):
    first, second = write_old_file(tmp_path / "a"), write_old_file(tmp_path / "b")
    (tmp_path / "symlink").symlink_to(first)
    (tmp_path / "hardlink").hardlink_to(first)
    assert is_same_file(first, tmp_path / "hardlink")
    override_stat(monkeypatch, st_ino=0)
    assert not is_same_file(first, second)
    assert is_same_file(first, tmp_path / "symlink")
    assert not is_same_file(tmp_path / "missing", tmp_path / "missing")


def test_after_a_ctime_change_the_hash_decides(tmp_path, monkeypatch):
    path = write_old_file(tmp_path / "a", b"before")
    monitor, sha256 = FileMonitor(path), hash_file(path)
    override_stat(monkeypatch, st_ctime_ns=1)
    monitor.check_unchanged()
    monitor.check_unchanged(sha256)
    write_old_file(path, b"after!")
    with pytest.raises(MediaError, match="changed while"):
        monitor.check_unchanged(sha256)


def test_a_lock_file_without_a_partial_file_is_removed(tmp_path):
    target = tmp_path / "a.mp4"
    get_partial_path(target).with_suffix(LOCK_SUFFIX).touch()
    remove_stale_partial_files(target)
    assert list(tmp_path.iterdir()) == [target]


def test_partial_files_of_other_targets_are_removed_unless_locked_or_new(tmp_path):
    other_target = tmp_path / "other.mp4"
    stale_path, new_path = get_partial_path(other_target), get_partial_path(other_target)
    write_old_file(stale_path)
    write_old_file(stale_path.with_suffix(LOCK_SUFFIX))
    new_path.touch()
    with write_atomically(other_target) as locked_path:
        write_old_file(locked_path)
        remove_stale_partial_files(tmp_path / "a.mp4")
    assert set(tmp_path.iterdir()) == {other_target, new_path}


def test_without_locks_the_partial_file_of_another_target_stays(tmp_path, monkeypatch):
    def refuse_lock(*arguments, **options):
        raise OSError("No locks available")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse_lock)
    with write_atomically(tmp_path / "other.mp4") as partial_path:
        write_old_file(partial_path)
        remove_stale_partial_files(tmp_path / "a.mp4")
    assert (tmp_path / "other.mp4").read_bytes() == b"content"
