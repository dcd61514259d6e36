"""`concurrent.futures.Executor`s for the calling thread, worker processes and a Dask cluster."""

import logging
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import LifoQueue
from threading import Lock
from types import SimpleNamespace
from typing import Any, TypeVar
from weakref import WeakSet

from blurguard.errors import Cancelled, SetupError, WorkerError, describe_cause
from blurguard.runtime.tuning import SINGLE_BLAS_THREAD_ENV, configure_process
from blurguard.utils.threads import get_core_count

logger = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

POLL_INTERVAL_SECONDS = 0.05
IDLE_TIMEOUT_SECONDS = 30  # an idle worker then exits, so that none outlives a killed parent
CONNECT_TIMEOUT_SECONDS = 10
CANCEL_TIMEOUT_SECONDS = 60  # for a cluster's cancelled tasks to stop
MAX_DEFAULT_WORKERS = 16
MAX_CLUSTER_TASKS = 128  # fixed, because the scheduler queues tasks and workers come and go

_shared_executors: dict[tuple[str | None, int], Executor] = {}
_reference_counts: Counter[tuple[str | None, int]] = Counter()
_shared_executors_lock = Lock()

_parent_connection: Connection | None = None  # set only in a local worker process
_parent_connection_lock = Lock()


class RemoteCallback:
    """A task argument that lets the task call `on_event` in the submitting process.

    Events from a local worker process arrive through a pipe. Those from a Dask worker are dropped.
    The event None is a heartbeat, which only gives `on_event` an opportunity to raise.
    """

    def __init__(self, on_event: Callable[[Any], None]) -> None:
        self._on_event = on_event
        self._is_cancelled = False

    def __call__(self, event: object) -> None:
        self.raise_if_cancelled()
        self._on_event(event)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_send_to_parent,)

    def cancel(self) -> None:
        """Make the task's next call raise `Cancelled`."""
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise Cancelled


class InlineExecutor(Executor):
    """Runs each task on the calling thread, inside `submit`."""

    def submit(self, fn: Callable[..., ResultT], /, *args: Any, **kwargs: Any) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)
        return future


class IsolatedProcessExecutor(Executor):
    """Runs tasks in up to `max_workers` processes, each started when it is first needed.

    A worker's death fails every future of a loky pool, so each worker has a pool of its own, and
    a crash fails one task, with a `WorkerError`. `multiprocessing` is not used, because it would
    import the user's script in each worker. Workers log at the level of the `blurguard` logger,
    through this process's handlers.
    """

    def __init__(self, max_workers: int) -> None:
        self._supervisors = ThreadPoolExecutor(max_workers)
        self._workers = [_WorkerProcess() for _ in range(max_workers)]
        self._idle_workers: LifoQueue[_WorkerProcess] = LifoQueue()  # prefers a started worker
        for worker in self._workers:
            self._idle_workers.put(worker)

    def submit(self, fn: Callable[..., ResultT], /, *args: Any, **kwargs: Any) -> Future[ResultT]:
        """Schedule `fn`. One of `args` may be a `RemoteCallback`."""
        callbacks = (argument for argument in args if isinstance(argument, RemoteCallback))
        callback = next(callbacks, RemoteCallback(lambda event: None))
        return self._supervisors.submit(self._run, partial(fn, *args, **kwargs), callback)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop the workers. It waits for running tasks regardless of `wait`."""
        self._supervisors.shutdown(cancel_futures=cancel_futures)
        with ThreadPoolExecutor(len(self._workers)) as threads:  # each process is slow to exit
            list(threads.map(_WorkerProcess.stop, self._workers))

    def _run(self, function: Callable[[], ResultT], callback: RemoteCallback) -> ResultT:
        callback(None)  # may cancel a task that has been queued, before a process starts for it
        worker = self._idle_workers.get_nowait()  # there is one for each supervisor thread
        try:
            return worker.run(function, callback)
        finally:
            self._idle_workers.put(worker)


class _WorkerProcess:
    """A loky pool of one process, and its event pipe. It restarts after a failed task."""

    def __init__(self) -> None:
        self._pool: Executor | None = None

    def run(self, function: Callable[[], ResultT], callback: RemoteCallback) -> ResultT:
        pool = self._pool = self._pool or self._start_pool()
        log_level = logging.getLogger("blurguard").getEffectiveLevel()
        try:
            future = pool.submit(_call_with_log_level, function, log_level)
            while not future.done() or self._connection.poll():
                callback.raise_if_cancelled()
                if self._connection.poll(POLL_INTERVAL_SECONDS):
                    _dispatch_message(self._connection.recv(), callback)
            return future.result()
        except BaseException as error:
            self.stop()
            if isinstance(error, BrokenExecutor):
                logger.info("a worker process died: %s", describe_cause(error))
                raise WorkerError(
                    "its worker stopped, perhaps out of memory: try fewer --jobs"
                ) from error
            raise

    def stop(self) -> None:
        """Close the pipe and wait. A running task unwinds at its next event, so it cleans up."""
        if self._pool:
            self._connection.close()
            self._pool.shutdown()
        self._pool = None

    def _start_pool(self) -> Executor:
        from loky import ProcessPoolExecutor
        from loky.backend.context import LokyContext

        context = LokyContext()  # not by name: joblib's vendored loky registers the same name
        self._connection, worker_connection = context.Pipe()
        return ProcessPoolExecutor(
            1,
            context=context,
            timeout=IDLE_TIMEOUT_SECONDS,
            initializer=_initialize_worker,
            initargs=(worker_connection,),
            env=SINGLE_BLAS_THREAD_ENV,
        )


def _dispatch_message(message: object, callback: RemoteCallback) -> None:
    if not isinstance(message, logging.LogRecord):
        callback(message)
    elif (record_logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
        record_logger.handle(message)


def _initialize_worker(connection: Connection) -> None:
    from logging.handlers import QueueHandler

    global _parent_connection
    _parent_connection = connection
    configure_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C by closing the pipe
    log_queue: Any = SimpleNamespace(put_nowait=_send_log_record)
    package_logger = logging.getLogger("blurguard")
    package_logger.addHandler(QueueHandler(log_queue))
    package_logger.propagate = False


def _call_with_log_level(function: Callable[[], ResultT], log_level: int) -> ResultT:
    logging.getLogger("blurguard").setLevel(log_level)
    return function()


def _send_to_parent(message: object) -> None:
    assert _parent_connection is not None
    try:
        with _parent_connection_lock:
            _parent_connection.send(message)
    except OSError as error:
        raise Cancelled from error


def _send_log_record(record: logging.LogRecord) -> None:
    with suppress(Cancelled):  # logging must not interrupt a task that is cleaning up
        _send_to_parent(record)


def is_worker_process() -> bool:
    """Return whether this process belongs to an `IsolatedProcessExecutor`."""
    return _parent_connection is not None


class DaskExecutor(Executor):
    """Runs tasks on the Dask cluster at the address `scheduler`, whose workers see the same paths.

    Dask resubmits a dead worker's task, which is safe because every file is written atomically.
    `Client.get_executor` is not used: its future stays pending forever if fetching the result
    fails, and it drops the reason for a cancellation.
    """

    def __init__(self, scheduler: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise SetupError("--scheduler needs the `cluster` extra") from error
        try:
            self._client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SetupError(f"no Dask scheduler answers at {scheduler}") from error
        self._futures: WeakSet[Future[Any]] = WeakSet()
        self._cancelled_keys: set[str] = set()

    def submit(self, fn: Callable[..., ResultT], /, *args: Any, **kwargs: Any) -> Future[ResultT]:
        """Schedule `fn`. The future is pending, and so cancellable, until the task has ended.

        A `RemoteCallback` in `args` raises `Cancelled` in the task once the future is cancelled,
        or this process has died.
        """
        # The class is a placeholder, which the worker replaces.
        arguments = [RemoteCallback if isinstance(arg, RemoteCallback) else arg for arg in args]
        key = f"blurguard-{secrets.token_hex(16)}"
        task = partial(_run_on_dask_worker, partial(fn, **kwargs), arguments)
        dask_future = self._client.submit(task, key=key)
        future: Future[ResultT] = Future()

        def release_task(done_future: Future[ResultT]) -> None:
            if done_future.cancelled():
                self._cancelled_keys.add(key)
            dask_future.release()

        self._futures.add(future)
        future.add_done_callback(release_task)
        dask_future.add_done_callback(partial(_copy_dask_result, future))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel the unfinished tasks, wait for them, and disconnect, whatever the arguments."""
        for future in list(self._futures):  # a closed client may never run their callbacks
            future.cancel()
        try:
            self._wait_for_cancelled_tasks()
        except Exception as error:  # a lost scheduler raises errors of many types
            logger.warning("cancelled tasks may still be running: %s", describe_cause(error))
        finally:
            self._client.close()

    def _wait_for_cancelled_tasks(self) -> None:
        """Wait until they have removed their partial files, and can publish nothing more."""
        deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
        has_task = partial(_has_dask_task, self._cancelled_keys)
        while self._cancelled_keys and any(self._client.run(has_task, on_error="ignore").values()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"they did not stop within {CANCEL_TIMEOUT_SECONDS} s")
            time.sleep(POLL_INTERVAL_SECONDS)


def _run_on_dask_worker(function: Callable[..., ResultT], arguments: list[Any]) -> ResultT:
    """Dask cannot interrupt a running task. It only sets the task's state on the worker."""
    from distributed import get_worker

    worker = get_worker()
    task_state = worker.state.tasks[worker.get_current_task()]

    def raise_if_cancelled(_event: object) -> None:
        if task_state.state == "cancelled":
            raise Cancelled

    return function(*(raise_if_cancelled if arg is RemoteCallback else arg for arg in arguments))


def _has_dask_task(keys: set[str], dask_worker: Any) -> bool:
    """`Client.run` passes `dask_worker` by that name."""
    return not keys.isdisjoint(dask_worker.state.tasks)


def _copy_dask_result(future: Future[Any], dask_future: Any) -> None:
    from distributed import KilledWorker
    from distributed.client import FutureCancelledError

    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(dask_future.result())
    except (KilledWorker, FutureCancelledError) as error:
        future.set_exception(WorkerError(f"failed on the cluster: {describe_cause(error)}"))
    except BaseException as error:
        future.set_exception(error)


def get_default_worker_count() -> int:
    """Return half the core count, because one video keeps two cores busy.

    The count is capped, because memory use grows in proportion to it.
    """
    return min(max(get_core_count() // 2, 1), MAX_DEFAULT_WORKERS)


def count_task_slots(scheduler: str | None, worker_count: int | None) -> int:
    """Return how many tasks to keep submitted to the `open_shared_executor` of these arguments."""
    if scheduler:
        return MAX_CLUSTER_TASKS
    # In a program that embeds or bundles Python, `sys.executable` is that program.
    can_spawn = Path(sys.executable or "").name.lower().startswith("python")
    return (worker_count or get_default_worker_count()) if can_spawn else 1


@contextmanager
def open_shared_executor(scheduler: str | None, worker_count: int | None) -> Iterator[Executor]:
    """Yield an executor for the Dask `scheduler`, or else for `worker_count` local processes.

    Concurrent and nested calls with equal arguments share one executor, so that the files and
    stages of a run share its workers. The last to exit shuts it down.
    """
    key = scheduler, count_task_slots(scheduler, worker_count)
    with _shared_executors_lock:
        if key not in _shared_executors:
            _shared_executors[key] = _create_executor(*key)
        _reference_counts[key] += 1
    try:
        yield _shared_executors[key]
    finally:
        with _shared_executors_lock:
            _reference_counts[key] -= 1
            if not _reference_counts[key]:
                _shared_executors.pop(key).shutdown()


def _create_executor(scheduler: str | None, slot_count: int) -> Executor:
    if scheduler:
        return DaskExecutor(scheduler)
    return IsolatedProcessExecutor(slot_count) if slot_count > 1 else InlineExecutor()
