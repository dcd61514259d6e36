"""Batches on worker processes."""

import logging
import os
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import assert_only_subject_visible, read_frames, write_test_pattern
from loky.backend.process import LokyProcess

import blurguard
from blurguard import Settings
from blurguard.batch.discovery import discover_jobs
from blurguard.batch.runner import BatchConfig, run_jobs

ALWAYS_PROCESSES = BatchConfig(max_threaded_jobs=1, max_threaded_input_bytes=0)


@pytest.fixture
def workers(monkeypatch):
    """The worker processes that have been started."""
    started, start = [], LokyProcess.start
    monkeypatch.setattr(LokyProcess, "start", lambda self: start(self) or started.append(self))
    return started


def add_copies(clip, count):
    for index in range(count):
        shutil.copy(clip, clip.with_name(f"{index}.mp4"))


def process_on_two_workers(input_directory, output_directory, progress):
    jobs = discover_jobs([input_directory], output_directory, "auto")
    return run_jobs(jobs, Settings(jobs=2), progress, ALWAYS_PROCESSES)


def test_each_file_is_written_with_its_progress_and_log(short_clip, workers, tmp_path, caplog):
    add_copies(short_clip, 1)
    short_clip.with_name("empty.mp4").touch()
    blurguard.process(short_clip, tmp_path / "first")  # the workers reuse its plan
    updates = []
    with caplog.at_level(logging.INFO, "blurguard"):
        results = process_on_two_workers(short_clip.parent, tmp_path / "out", updates.append)
    assert [result.source.name for result in results if not result.ok] == ["empty.mp4"]
    for result in (result for result in results if result.ok):
        assert_only_subject_visible(read_frames(result.source)[0], read_frames(result.output)[0])
        stages = [update.stage for update in updates if update.source == result.source]
        assert stages[-2:] == ["render", "done"]
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert "on IsolatedProcessExecutor" in caplog.text
    assert caplog.text.count("reusing the stored plan") == 2


def test_a_killed_worker_fails_only_its_own_file(tmp_path, workers):
    (tmp_path / "in").mkdir()
    # Long enough that no worker has finished when the first progress event arrives.
    add_copies(write_test_pattern(tmp_path / "in" / "a.mp4", seconds=2, size="160x96"), 2)
    killed_pids = {}

    def kill_first_worker(update):
        if killed_pids.setdefault(workers[0].pid, update) is update:
            os.kill(workers[0].pid, signal.SIGKILL)

    results = process_on_two_workers(tmp_path / "in", tmp_path / "out", kill_first_worker)
    (failure,) = (result for result in results if not result.ok)
    assert "worker stopped" in failure.error and len(list(tmp_path.glob("out/*.mp4"))) == 2


def test_a_callback_that_raises_stops_every_worker(tiny_clip, workers, tmp_path, capfd):
    def cancel_at_render(update):
        if update.stage == "render":
            raise InterruptedError("enough")

    add_copies(tiny_clip, 2)
    with pytest.raises(InterruptedError, match="enough"):
        process_on_two_workers(tiny_clip.parent, tmp_path / "out", cancel_at_render)
    assert {worker.exitcode for worker in workers} == {0}
    assert not list(tmp_path.glob("out/.*")) and capfd.readouterr().err == ""


def test_a_script_with_no_main_guard_runs_once(tiny_clip, tmp_path):
    add_copies(tiny_clip, 1)
    script = tmp_path / "script.py"
    script.write_text(f"""
import sys
from pathlib import Path
from blurguard import Settings
from blurguard.batch.discovery import discover_jobs
from blurguard.batch.runner import BatchConfig, run_jobs

jobs = discover_jobs([Path(sys.argv[1])], Path(sys.argv[2]), "auto")
print(sum(result.ok for result in run_jobs(jobs, Settings(jobs=2), None, {ALWAYS_PROCESSES})))
""")
    command = [sys.executable, script, tiny_clip.parent, tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "2\n"
