"""The executors, and running cancellable tasks on them."""

import logging
import os
import platform
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from unittest.mock import mock_open

import pytest

import blurguard
from blurguard.errors import SetupError, WorkerError
from blurguard.runtime.executors import (
    DaskExecutor,
    InlineExecutor,
    IsolatedProcessExecutor,
    get_default_worker_count,
    open_shared_executor,
)
from blurguard.runtime.tasks import iter_task_results, run_task

TIMEOUT_SECONDS = 120


def discard_event(*arguments):
    pass


@pytest.fixture(scope="module")
def process_executor():
    """One worker. Its tasks are local functions, which loky pickles by value."""
    with IsolatedProcessExecutor(1) as executor:
        yield executor


def start_cluster(worker_count):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "processes": False, "protocol": "tcp"}
    local |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    return LocalCluster(n_workers=worker_count, threads_per_worker=1, **local)


@pytest.fixture(scope="module")
def dask_cluster():
    with start_cluster(1) as cluster:
        yield cluster


def test_a_worker_process_delivers_events_and_enabled_log_records(process_executor, caplog):
    def report_and_log(on_event):
        on_event(0.5)
        logging.getLogger("blurguard.example").info("info from %d", os.getpid())
        logging.getLogger("blurguard.example").debug("debug")
        return os.getpid()

    events = []
    with caplog.at_level(logging.INFO, "blurguard"):
        worker_pid = run_task(process_executor, report_and_log, events.append)
    assert worker_pid != os.getpid() and list(filter(None, events)) == [0.5]
    assert caplog.messages == [f"info from {worker_pid}"]
    caplog.clear()
    run_task(process_executor, report_and_log, discard_event)
    assert caplog.messages == []


def test_a_crash_fails_one_task_and_not_the_queued_one(process_executor):
    crashing, queued = process_executor.submit(os._exit, 1), process_executor.submit(pow, 2, 3)
    assert isinstance(crashing.exception(TIMEOUT_SECONDS), WorkerError)
    assert queued.result(TIMEOUT_SECONDS) == 8


def test_a_cancelled_task_cleans_up_before_the_error_is_raised(process_executor, tmp_path):
    marker = tmp_path / "cleaned-up"

    def report_forever(on_event):
        try:
            while True:
                on_event(0.5)
        finally:
            marker.touch()

    def cancel(event):
        if event:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run_task(process_executor, report_forever, cancel)
    assert marker.exists()


def test_a_queued_task_is_cancelled_through_a_heartbeat():
    calls, release = [], Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(release.wait, TIMEOUT_SECONDS)
        with pytest.raises(ZeroDivisionError):
            run_task(executor, calls.append, lambda event: 1 / 0)
        release.set()
    assert calls == []


def test_the_worker_count_respects_a_container_cpu_quota(monkeypatch):
    from loky.backend import context

    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr("os.path.exists", lambda path: path == "/sys/fs/cgroup/cpu.max")
    monkeypatch.setattr(context, "open", mock_open(read_data="600000 100000"), raising=False)
    assert get_default_worker_count() == 3


def test_nested_users_share_one_executor():
    with open_shared_executor(None, 2) as outer:
        with open_shared_executor(None, 2) as inner:
            assert inner is outer
        with open_shared_executor(None, 1) as single:
            assert isinstance(single, InlineExecutor)
    with pytest.raises(RuntimeError, match="shutdown"):
        outer.submit(int)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators retain less")
def test_memory_freed_by_one_task_is_released_before_the_next():
    def measure_resident_bytes(on_event=None):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    blocks = [b"x" * 100_000 + bytes([index % 256]) for index in range(1500)]
    blocks = blocks[::50]  # these pin the freed blocks between them
    before = measure_resident_bytes()
    assert run_task(InlineExecutor(), measure_resident_bytes, discard_event) < before - 100e6


def test_a_failure_in_a_later_task_cancels_the_earlier_ones():
    def report_forever(on_event):
        while True:
            on_event(0.5)

    with pytest.raises(ZeroDivisionError):
        list(iter_task_results([report_forever, lambda on_event: 1 / 0], discard_event, 2))


@pytest.mark.parametrize("thread_count", [0, 1])
def test_a_task_cannot_swallow_the_error_of_its_callback(thread_count):
    def handle_errors(on_event):
        try:
            on_event(0.5)
        except Exception:
            return "failed"

    with pytest.raises(ZeroDivisionError):
        list(iter_task_results([handle_errors], lambda index, event: 1 / 0, thread_count))


def test_without_threads_a_task_runs_only_when_its_result_is_requested():
    calls = []
    results = iter_task_results([calls.append] * 3, discard_event, 0)
    next(results)
    results.close()
    assert len(calls) == 1


def test_a_dask_task_returns_its_result_or_raises_its_error(dask_cluster):
    with DaskExecutor(dask_cluster.scheduler_address) as executor:
        assert run_task(executor, lambda on_event: on_event(0.5) or 7, discard_event) == 7
        with pytest.raises(ZeroDivisionError):
            run_task(executor, lambda on_event: 1 / 0, discard_event)


def test_a_dask_result_that_cannot_be_fetched_fails_its_future(dask_cluster):
    class Unloadable:
        def __reduce__(self):
            return divmod, (1, 0)

    with DaskExecutor(dask_cluster.scheduler_address) as executor:
        assert executor.submit(lambda: Unloadable()).exception(TIMEOUT_SECONDS)


def test_shutdown_cancels_an_unfinished_dask_task(dask_cluster):
    with DaskExecutor(dask_cluster.scheduler_address) as executor:
        future = executor.submit(int, resources={"unavailable": 1})
    assert future.cancelled()


def test_a_running_dask_task_stops_before_shutdown_returns(dask_cluster, tmp_path):
    started_marker, stopped_marker = tmp_path / "started", tmp_path / "stopped"

    def report_forever(on_event):
        started_marker.touch()
        try:
            while started_marker.exists():
                on_event(0.5)
        finally:
            stopped_marker.touch()

    def interrupt_once_started(event):
        if started_marker.exists():
            raise KeyboardInterrupt

    try:
        with pytest.raises(KeyboardInterrupt), DaskExecutor(dask_cluster.scheduler_address) as pool:
            run_task(pool, report_forever, interrupt_once_started)
        assert stopped_marker.exists()
    finally:
        started_marker.unlink()


def test_losing_the_scheduler_raises_a_worker_error():
    with start_cluster(0) as cluster, DaskExecutor(cluster.scheduler_address) as executor:
        future = executor.submit(int)
        cluster.close()
        with pytest.raises(WorkerError, match="failed on the cluster"):
            future.result(TIMEOUT_SECONDS)


def test_an_unreachable_scheduler_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("blurguard.runtime.executors.CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as reserved:  # bound but not listening, so connections are refused
        reserved.bind(("127.0.0.1", 0))
        settings = blurguard.Settings(scheduler=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
        with pytest.raises(SetupError, match="no Dask scheduler"):
            blurguard.process(tmp_path / "a.mp4", None, settings)
