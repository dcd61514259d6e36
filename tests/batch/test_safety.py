"""No file is lost, and no incomplete output looks complete."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import run_ffmpeg, write_test_pattern

import blurguard
from blurguard import Plan, Settings
from blurguard.errors import UsageError

# The CLI, except that it sends itself a signal halfway through encoding.
SELF_INTERRUPTING_CLI = """
import os, signal, time
from blurguard.pipeline import render

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
make_stage_reporter = render.make_stage_reporter

def make_interrupting_reporter(*arguments):
    report = make_stage_reporter(*arguments)

    def interrupt(fraction):
        if fraction > 0.5:
            os.kill(os.getpid(), {signal_number})
            while True:
                report(fraction)  # raises once the main thread has cancelled the batch
                time.sleep(0.01)

    return interrupt

render.make_stage_reporter = make_interrupting_reporter
import blurguard.__main__
"""


def process_one(*arguments, **settings):
    """Return the error message of a batch of one file, or else its status."""
    (result,) = blurguard.process(*arguments, settings=Settings(**settings))
    return result.error or result.status


def write_other_clip(path):
    return write_test_pattern(path, seconds=0.2, size="128x96")


def test_each_bad_file_gets_one_error_line_and_the_rest_are_processed(cli, tiny_clip, tmp_path):
    directory = tiny_clip.parent
    (directory / "empty.mp4").touch()
    (directory / "text.mov").write_text("hello")
    (directory / "notes.txt").write_text("ignored")
    (directory / "._tiny.mp4").write_text("ignored")
    (directory / "gone.mp4").symlink_to("nowhere")
    os.mkfifo(directory / "pipe.mp4")
    run_ffmpeg("-i", tiny_clip, "-vn", directory / "sound.mp4")
    (tmp_path / "named.txt").write_text("an explicit input")
    process = cli("run", directory, "named.txt", "-o", "out")
    expected_causes = {
        "empty.mp4": "empty",
        "gone.mp4": "not exist",
        "pipe.mp4": "not a regular",
        "sound.mp4": "no picture",
        "text.mov": "not a video",
        "named.txt": "not named as",
    }
    assert process.returncode == 1
    lines = process.stderr.splitlines()
    for line, (name, cause) in zip(lines, expected_causes.items(), strict=True):
        assert name in line and cause in line
    assert [path.name for path in (tmp_path / "out").rglob("*") if path.is_file()] == ["tiny.mp4"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", []),
        ("b.mp4", ["-movflags", "faststart"]),
        ("c.mp4", ["-movflags", "frag_keyframe+empty_moov"]),
        ("a.mkv", []),
        ("a.avi", []),
        ("a.webm", ["-deadline", "realtime"]),
    ],
)
def test_a_truncated_video_fails(tmp_path, name, options):
    source = write_test_pattern(tmp_path / name, *options, size="160x96")
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 6 // 10])
    message = process_one(source, tmp_path / "out")
    assert any(cause in message for cause in ("cut short", "cut off", "damaged"))
    assert not list(tmp_path.glob("out/*"))


def test_a_video_that_is_corrupt_in_the_middle_fails(tmp_path):
    source = write_test_pattern(tmp_path / "a.mp4", audio=False)
    data = bytearray(source.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    source.write_bytes(data)
    assert "is damaged" in process_one(source)


def test_an_oversized_frame_is_rejected(tmp_path):
    options = {"seconds": 0.04, "size": "17000x16", "audio": False}
    source = write_test_pattern(tmp_path / "a.mkv", "-c:v", "ffv1", **options)
    assert "past the limit" in process_one(source)


def test_a_source_is_never_overwritten(tiny_clip, tmp_path):
    original_bytes = tiny_clip.read_bytes()
    symlink, hardlink = tmp_path / "symlink.mp4", tmp_path / "hardlink.mp4"
    directory_link = tmp_path / "directory-link"
    symlink.symlink_to(tiny_clip)
    hardlink.hardlink_to(tiny_clip)
    directory_link.symlink_to(tiny_clip.parent)
    for destination in (tiny_clip, symlink, hardlink, directory_link):
        assert "overwrite the source" in process_one(tiny_clip, destination, overwrite=True)
    with pytest.raises(UsageError, match="is the input folder"):
        blurguard.process(tiny_clip.parent, directory_link)
    with pytest.raises(blurguard.BlurGuardError, match="source itself"):
        blurguard.render(blurguard.analyze(tiny_clip), hardlink, Settings(overwrite=True))
    assert tiny_clip.read_bytes() == original_bytes


def test_two_inputs_never_share_an_output(tiny_clip, tmp_path):
    other_clip = write_other_clip(tmp_path / tiny_clip.name)
    results = blurguard.process([tiny_clip, other_clip], tmp_path / "out")
    assert all("shared with another input" in result.error for result in results)
    assert process_one(tiny_clip, tmp_path / "out") == "done"
    assert "was made from" in process_one(other_clip, tmp_path / "out")
    with pytest.raises(UsageError, match="names one file"):
        blurguard.process(tiny_clip.parent, tmp_path / "one.mp4")


def test_replacing_a_foreign_file_needs_overwrite(tiny_clip, tmp_path):
    output = tmp_path / "foreign.mp4"
    output.write_text("user data")
    assert "--overwrite" in process_one(tiny_clip, output) and output.read_text() == "user data"
    assert process_one(tiny_clip, output, overwrite=True) == "done"


def test_outputs_are_not_inputs_and_subdirectories_are_mirrored(tiny_clip):
    directory = tiny_clip.parent
    (directory / "day 2").mkdir()
    source = tiny_clip.rename(directory / "day 2" / "été [50%] 旅行.MP4")
    source.chmod(0o444)
    (directory / "day 2" / "loop").symlink_to(directory)
    for expected_status in ("done", "skipped"):
        assert process_one(directory, directory / "out") == expected_status
    outputs = [path.relative_to(directory / "out") for path in directory.glob("out/*/*")]
    assert outputs == [source.relative_to(directory)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_a_name_with_invalid_utf8_and_escapes_is_printed_safely(cli_process, tiny_clip):
    tiny_clip.rename(tiny_clip.with_name(os.fsdecode(b"caf\xe9 \x1b[31m[bold].mp4")))
    process = cli_process("run", tiny_clip.parent)  # it needs the encoding of a real stdout
    assert process.returncode == 0 and "\x1b" not in process.stdout and "[bold]" in process.stdout


def test_a_file_is_skipped_only_if_nothing_changed(tiny_clip, tmp_path):
    output = tmp_path / "out.mp4"
    (first_result,) = blurguard.process(tiny_clip, output)
    assert process_one(tiny_clip, output) == "skipped"
    assert process_one(tiny_clip, output, style="solid") == "done"
    plan = Plan.load(first_result.plan)
    plan.add_region((0, 0, 50, 50))
    plan.save(first_result.plan)
    assert [process_one(tiny_clip, output, style="solid") for _ in range(2)] == ["done", "skipped"]
    shutil.move(write_other_clip(tmp_path / "new.mp4"), tiny_clip)
    earlier_bytes = output.read_bytes()
    assert "other footage of the same name" in process_one(tiny_clip, output, style="solid")
    assert output.read_bytes() == earlier_bytes
    assert process_one(tiny_clip, output, overwrite=True) == "done"


@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_an_interrupted_run_publishes_nothing_and_the_next_cleans_up(
    tiny_clip, tmp_path, signal_number, exit_status
):
    directory = tmp_path / "out"
    program = SELF_INTERRUPTING_CLI.format(signal_number=int(signal_number))
    command = [sys.executable, "-c", program, "run", tiny_clip, "-o", directory]
    process = subprocess.run(command, capture_output=True, timeout=300)
    assert (process.returncode, process.stderr) == (exit_status, b"")
    assert any(directory.iterdir()) == (signal_number == signal.SIGKILL)
    assert not list(directory.glob("*.mp4"))
    assert process_one(tiny_clip, directory) == "done"
    assert [path.name for path in directory.iterdir()] == [tiny_clip.name]


def test_a_full_disk_leaves_no_partial_file(cli_process, tmp_path):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    source = write_test_pattern(tmp_path / "a.mp4", "-crf", 1, seconds=0.4, size="160x96")
    process = cli_process("run", source, "-o", "out", preexec_fn=limit_file_size)
    assert process.returncode == 1 and "cannot be written" in process.stderr
    assert not list((tmp_path / "out").iterdir())


def test_concurrent_copies_of_one_file_share_a_plan(tiny_clip):
    for index in range(5):
        shutil.copy(tiny_clip, tiny_clip.with_name(f"{index}.mp4"))
    results = blurguard.process(tiny_clip.parent, None, Settings(jobs=6))
    assert [result.error for result in results] == [None] * 6
    assert len({result.plan for result in results}) == 1
