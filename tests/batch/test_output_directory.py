"""The output directory holds only outputs of the latest request and of the analyzed source."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import build_region_plan, read_stream_types, run_ffmpeg, write_test_pattern

import blurguard
from blurguard.errors import MediaError, SetupError
from blurguard.utils.filesystem import remove_stale_partial_files, write_atomically


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("stage", ["analyze", "render"])
def test_a_source_that_is_replaced_during_a_stage_is_not_published(tiny_clip, tmp_path, stage):
    replacements = [run_ffmpeg("-i", tiny_clip, "-vf", "hflip", tmp_path / "mirrored.mp4")]

    def replace_source(update):
        if update.stage == stage and replacements:
            replacements.pop().replace(tiny_clip)

    (result,) = blurguard.process(tiny_clip, tmp_path / "out", progress=replace_source)
    assert "changed while" in result.error and not list(tmp_path.glob("out/*"))


def test_a_change_that_keeps_size_and_mtime_is_detected(tiny_clip, tmp_path):
    original_stat = tiny_clip.stat()

    def rewrite_last_byte(update):
        with tiny_clip.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"x")
        os.utime(tiny_clip, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    with pytest.raises(MediaError, match="changed while"):
        blurguard.render(build_region_plan(tiny_clip), tmp_path / "out", progress=rewrite_last_byte)


def test_a_second_run_logs_why_it_does_no_work(tiny_clip, tmp_path, caplog):
    (first,) = blurguard.process(tiny_clip, tmp_path / "out")
    with caplog.at_level(logging.INFO, "blurguard"):
        (second,) = blurguard.process(tiny_clip, tmp_path / "out")
    assert "reusing the stored plan" in caplog.text and "is up to date" in caplog.text
    assert (list(first.seconds), list(second.seconds)) == (["analyze", "render"], ["analyze"])


def test_another_format_of_the_same_result_is_kept(tiny_clip, tmp_path):
    plan = build_region_plan(tiny_clip)
    for name in ("a.mp4", "a.mkv"):
        blurguard.render(plan, tmp_path / "out" / name)
    assert list_names(tmp_path / "out") == ["a.mkv", "a.mp4"]


def test_the_partial_file_of_a_running_render_is_not_removed(tmp_path):
    output = tmp_path / "a.mp4"
    with write_atomically(output) as partial_path:
        partial_path.write_text("content")
        remove_stale_partial_files(output)
    assert list_names(tmp_path) == ["a.mp4"] and output.read_text() == "content"


def test_invalid_paths_and_sizes_fail_only_their_own_files(tiny_clip, tmp_path):
    directory = tiny_clip.parent
    long_name = shutil.copy(tiny_clip, tiny_clip.with_stem("x" * 246))
    impossible_name = tiny_clip.with_stem("y" * 300)
    link_loop = tiny_clip.with_stem("loop")
    link_loop.symlink_to(link_loop)
    (directory / "ring").symlink_to("ring")
    undersized = write_test_pattern(directory / "small.mp4", "-vf", "scale=2:2", seconds=0.2)
    sources = [long_name, link_loop, impossible_name, undersized, tiny_clip]
    *failures, success = blurguard.process(sources)
    expected_causes = "too long", "symbolic links", "too long", "under the limit"
    assert success.ok
    for failure, cause in zip(failures, expected_causes, strict=True):
        assert cause in failure.error
    results = blurguard.process(directory, tmp_path / "out")
    assert [result.source for result in results if not result.ok] == [link_loop, undersized]
    (result,) = blurguard.process(tiny_clip, directory / "ring")
    assert "cannot be written" in result.error


def test_videos_are_detected_by_content_and_other_files_are_counted(cli, tiny_clip, tmp_path):
    clip = tiny_clip.rename(tiny_clip.with_name("clip.MP4"))
    for name in ("clip.LRF", "export"):
        shutil.copy(clip, clip.with_name(name))
    run_ffmpeg("-i", clip, "-c", "copy", "-f", "mpegts", clip.with_name("tape.m2t"))
    run_ffmpeg("-i", clip, "-frames:v", 1, "-f", "mjpeg", clip.with_name("photo.jpg_large"))
    run_ffmpeg("-i", clip, "-vn", clip.with_name("voice.m4a"))
    clip.with_name("clip.SRT").write_text("1\n00:00:00,000 --> 00:00:00,033\n[latitude: 1.0]\n")
    process = cli("run", "in", "-o", "out")
    assert list_names(tmp_path / "out") == ["clip.LRF.mp4", "clip.MP4", "export.mp4", "tape.m2t.ts"]
    assert process.returncode == 1 and "photo.jpg_large" in process.stderr
    assert "Passed over 2 files with no video or photo: clip.SRT, voice.m4a" in process.stdout


@pytest.mark.parametrize(
    ("options", "suffix"),
    [(["-c:a", "aac", "-f", "mp4"], ".mp4"), (["-c:a", "pcm_f32le", "-f", "matroska"], ".mkv")],
)
def test_a_browser_recording_gets_a_container_that_holds_its_audio(tmp_path, options, suffix):
    source = write_test_pattern(tmp_path / "a.webm", *options, seconds=0.2, size="160x96")
    output = blurguard.render(build_region_plan(source)).output
    assert output.suffix == suffix and read_stream_types(output) == ["video", "audio"]


def test_an_uncreatable_data_directory_names_the_remedy(tiny_clip, monkeypatch):
    monkeypatch.setenv("BLURGUARD_HOME", str(tiny_clip / "home"))
    with pytest.raises(SetupError, match="BLURGUARD_HOME"):
        blurguard.process(tiny_clip)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["."], "no videos or photos"), ([], "Missing argument"), ([".", "--smudge"], "--smudge")],
)
def test_a_usage_error_is_reported_as_json(cli, arguments, cause):
    process = cli("run", "--json", *arguments)
    assert process.returncode == 2 and cause in json.loads(process.stdout)["error"]


@pytest.mark.parametrize("library", ["typer", "numpy"])
def test_an_interrupt_during_imports_prints_nothing(tmp_path, library):
    program = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(
    lambda event, arguments: event == "import" and arguments[0] == {library!r}
    and signal.raise_signal({int(signal.SIGINT)})
)
import blurguard.__main__
"""
    command = [sys.executable, "-c", program, "run", tmp_path / "a.mp4"]
    process = subprocess.run(command, capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")
