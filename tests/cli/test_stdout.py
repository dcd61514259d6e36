"""Standard output that is full, closed, or in a legacy encoding."""

import errno
import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import Mock

import pytest

from blurguard.cli import display
from blurguard.cli.app import run_cli


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EPIPE, None])
def test_a_failed_write_is_one_error_line(capsys, monkeypatch, options, error_number):
    monkeypatch.setattr(display, "stdout_console", type(display.stdout_console)())
    stdout = None  # as Python sets it if the descriptor is closed
    if error_number:
        stdout = io.StringIO()
        stdout.flush = Mock(side_effect=OSError(error_number, os.strerror(error_number)))
    with redirect_stdout(stdout):
        assert run_cli(["cast", "list", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: standard output cannot be written: ")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_buffered_output_is_not_retried_at_exit(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "blurguard", "--version"]
    with Path("/dev/full").open("wb") as stdout:
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert process.stderr == "error: standard output cannot be written: No space left on device\n"


def test_characters_that_the_encoding_lacks_are_escaped(cli_process, tmp_path):
    (tmp_path / "é東京.mp4").write_bytes(b"content")
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = cli_process("forget", "é東京.mp4", env=env, encoding="cp1252")
    assert process.returncode == 0 and r"é\u6771\u4eac.mp4" in process.stdout
