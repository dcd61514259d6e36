"""The printed `review` command names the file when it is pasted into a shell."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from blurguard.cli.shell_quoting import quote_posix, quote_windows
from blurguard.cli.summary import format_review_command, print_summary
from blurguard.pipeline.result import Result, ReviewReason

pytestmark = pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")


def split_in_bash(command):
    output = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {command}"])
    return [os.fsdecode(argument) for argument in output.split(b"\0")[:-1]]


@pytest.mark.parametrize(
    "name",
    [
        "10.00\u202fAM.mp4",
        "a\x1b[31m\n\t1.mp4",
        "it's $5 \\ [b]!.mp4",
        "caf\udce9.mp4",
        "\u202ea.mp4",
    ],
)
def test_the_printed_command_names_the_file(name, capsys):
    reasons = [ReviewReason("close keep", 1, "a reason")]
    result = Result(Path("clip.mp4"), "done", review_reasons=reasons)
    print_summary([result], False, [format_review_command(Path(name), Path("-out"))])
    (command,) = (line for line in capsys.readouterr().out.split("\n") if "blurguard" in line)
    assert split_in_bash(command) == ["blurguard", "review", name, "-o", "./-out"]
    assert command.replace("\u202f", " ").isprintable()


def test_characters_that_stdout_lacks_are_escaped():
    quoted = quote_posix("旅行 1.mp4", "cp1252")
    assert quoted.isascii() and split_in_bash(quoted) == ["旅行 1.mp4"]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (r"D:\clips\a.mp4", r"D:\clips\a.mp4"),
        ("a&b.mp4", '"a&b.mp4"'),
        ("$5\U0001f600.mp4", '"$([char]0x24)5$([char]0xd83d)$([char]0xde00).mp4"'),
    ],
)
def test_windows_quoting(argument, expected):
    assert quote_windows(argument, "cp1252") == expected
