"""The preview directories of concurrent and crashed review sessions."""

import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from blurguard.review.session import PreviewDirectory


def test_a_session_that_starts_meanwhile_leaves_a_new_directory_alone(monkeypatch):
    make_directory = tempfile.mkdtemp

    def start_second_session_meanwhile(**options):
        path = make_directory(**options)
        monkeypatch.setattr("tempfile.mkdtemp", make_directory)
        Path(path, "0.mp4").touch()
        with suppress(Timeout):  # where a real session would wait
            PreviewDirectory().remove()
        return path

    monkeypatch.setattr("blurguard.review.session.FileLock", partial(FileLock, timeout=0))
    monkeypatch.setattr("tempfile.mkdtemp", start_second_session_meanwhile)
    directory = PreviewDirectory()
    assert (directory.path / "0.mp4").exists()
    directory.remove()


def test_only_the_directory_of_a_crashed_session_is_removed():
    first = PreviewDirectory()
    (first.path.parent / "crashed").mkdir()
    second = PreviewDirectory()
    assert set(first.path.parent.iterdir()) == {first.path, second.path}
    first.remove()
    second.remove()
