"""Helpers of the speed benchmarks: generating inputs, and timing whole commands."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

REFERENCE_CODEC_OPTIONS = ["-c:v", "libx264", "-preset", "veryfast", "-crf", "18", "-c:a", "copy"]
EXPORT_CODEC_OPTIONS = ("-c:v", "libx264", "-preset", "veryfast", "-crf", 20)
BLURGUARD_COMMAND = [sys.executable, "-m", "blurguard"]


class TimedRun(NamedTuple):
    seconds: float
    peak_megabytes: float  # resident set size of the largest process
    stdout: str


def build_ffmpeg_command(*arguments: object) -> list[str]:
    return ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]


def ensure_media(
    path: Path, *arguments: object, codec_options: Sequence[object] = EXPORT_CODEC_OPTIONS
) -> Path:
    """Return `path`, which FFmpeg creates from `arguments` and `codec_options` unless it exists."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(build_ffmpeg_command(*arguments, *codec_options, path), check=True)
    return path


def ensure_looped_clip(source: Path, seconds: float, work_directory: Path) -> Path:
    """Return `source` looped to `seconds`, in `work_directory`, with a camera's 60-frame GOPs."""
    single_pass = ensure_media(work_directory / f"once-{source.name}", "-i", source, "-g", 60)
    arguments = "-stream_loop", -1, "-i", single_pass, "-t", seconds
    path = work_directory / f"{seconds:g}-{source.name}"
    return ensure_media(path, *arguments, codec_options=("-c", "copy"))


def time_command(
    command: list, work_directory: Path, clean: bool = True, exit_codes: Sequence[int] = (0,)
) -> TimedRun:
    """Return the cost of running `command`, which must end with one of `exit_codes`.

    With `clean`, the stored plans and outputs in `work_directory` are deleted first.
    """
    if clean:
        for directory in (work_directory / "out", work_directory / "home"):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
    start_time = time.perf_counter()
    with start_process(command, work_directory) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if (exit_code := os.waitstatus_to_exitcode(status)) not in exit_codes:
        raise RuntimeError(f"{command} failed with exit code {exit_code}: {stdout}")
    return TimedRun(time.perf_counter() - start_time, usage.ru_maxrss / 1024, stdout)


def start_process(command: list, work_directory: Path) -> subprocess.Popen:
    """Return the running `command`, with BlurGuard's data directory in `work_directory`."""
    environment = os.environ | {"BLURGUARD_HOME": str(work_directory / "home")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has cached bytecode
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=environment,
    )


def time_reference_transcode(source: Path, work_directory: Path) -> float:
    """Return the seconds that FFmpeg takes to re-encode `source`, a file or a directory."""
    total_seconds = 0.0
    for path in sorted(source.glob("*.[mj]p[4g]")) if source.is_dir() else [source]:
        codec_options = ["-q:v", 2] if path.suffix == ".jpg" else REFERENCE_CODEC_OPTIONS
        output = work_directory / "out" / path.name
        command = build_ffmpeg_command("-i", path, *codec_options, output)
        total_seconds += time_command(command, work_directory).seconds
    return total_seconds
