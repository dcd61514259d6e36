"""Batches on a Dask cluster."""

import signal
import subprocess
import sys

from helpers import assert_only_subject_visible, read_frames, run_ffmpeg

import blurguard
from blurguard import Settings

FILE_COUNT = 3  # one more than there are workers
TIMEOUT_SECONDS = 300

# A preload script that makes a worker kill itself halfway through encoding its first file.
CRASH_WHILE_ENCODING = """
import signal
from blurguard.pipeline import render

def crash_halfway(fraction):
    if fraction > 0.5:
        signal.raise_signal(signal.SIGKILL)

render.make_stage_reporter = lambda *arguments: crash_halfway
"""


def start_worker(scheduler_address, working_directory, *extra_options):
    options = [*extra_options, "--nthreads", "1", "--no-nanny", "--host", "127.0.0.1"]
    options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", "dask", "worker", scheduler_address, *options]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=working_directory)


def test_a_cluster_finishes_every_file_once_although_a_worker_is_killed(short_clip, tmp_path):
    from distributed import Client, LocalCluster

    for index in range(FILE_COUNT - 1):  # with distinct hashes, so that they share no plan
        copy = short_clip.with_name(f"{index}.mp4")
        run_ffmpeg("-i", short_clip, "-metadata", f"title={index}", "-c", "copy", copy)
    output_directory = tmp_path / "out"
    local = {"host": "127.0.0.1", "processes": False, "protocol": "tcp"}
    local |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=0, **local) as cluster:
        address = cluster.scheduler_address
        preload = tmp_path / "crash.py"
        preload.write_text(CRASH_WHILE_ENCODING)
        workers = [
            start_worker(address, tmp_path, "--preload", preload),
            start_worker(address, tmp_path),
        ]
        try:
            with Client(address, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=TIMEOUT_SECONDS)
            settings = Settings(scheduler=address)
            results = blurguard.process(short_clip.parent, output_directory, settings)
            assert workers[0].poll() == -signal.SIGKILL
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert [result.error for result in results] == [None] * FILE_COUNT
    input_names = sorted(path.name for path in short_clip.parent.iterdir())
    assert sorted(path.name for path in output_directory.iterdir()) == input_names
    source_frame = read_frames(short_clip)[0]
    for result in results:
        frames = read_frames(result.output)
        assert len(frames) == 21
        assert_only_subject_visible(source_frame, frames[0])
