"""Running tasks that report progress events and can be cancelled.

Cancellation is cooperative: a task's event callback raises, and the task unwinds.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from typing import Any

from blurguard.errors import Cancelled
from blurguard.runtime.executors import RemoteCallback, ResultT, is_worker_process
from blurguard.runtime.tuning import release_freed_memory
from blurguard.utils.threads import get_core_count, set_core_limit

HEARTBEAT_INTERVAL_SECONDS = 0.2
MIN_WORKER_CORES = 2

# Takes a progress event, or None as a heartbeat. It raises to cancel the task.
EventCallback = Callable[[Any], None]
Task = Callable[[EventCallback], ResultT]


def run_task(
    executor: Executor, task: Task[ResultT], on_event: EventCallback, concurrency: int = 1
) -> ResultT:
    """Run the picklable `task` on `executor`, and return its result.

    `on_event` receives the task's events, and heartbeats while the task is queued or on a cluster.
    A local worker process sizes its thread pools for 1 / `concurrency` of the cores.
    """
    core_count = max(-(-get_core_count() // concurrency), MIN_WORKER_CORES)
    callback = RemoteCallback(on_event)
    future = executor.submit(_execute_task, task, callback, core_count)
    try:
        while not wait([future], HEARTBEAT_INTERVAL_SECONDS).done:
            if not future.running():
                callback(None)
    except BaseException:
        callback.cancel()
        if not future.cancel():
            wait([future])  # until it has removed its partial files
        raise
    return future.result()


def _execute_task(task: Task[ResultT], on_event: EventCallback, core_count: int) -> ResultT:
    if is_worker_process():
        set_core_limit(core_count)
    release_freed_memory()  # what the previous task freed
    return task(on_event)


def iter_task_results(
    tasks: Sequence[Task[ResultT]], on_event: Callable[[int, Any], None], thread_count: int
) -> Generator[ResultT, None, None]:
    """Yield the results of `tasks` in order, calling `on_event(task_index, event)` meanwhile.

    The tasks run on `thread_count` threads; with 0, each runs on the calling thread when its
    result is requested. An exception from a task or from `on_event`, an interrupt, or closing the
    generator cancels all tasks. The first exception is raised once they have stopped.
    """
    errors: list[BaseException] = []

    def run(task_index: int) -> ResultT:
        def report(event: object) -> None:
            if errors:
                raise Cancelled
            try:
                on_event(task_index, event)
            except BaseException as error:
                errors.append(error)
                # Not `error` itself, which the task could handle as a failure of its own.
                raise Cancelled from error

        try:
            if errors:
                raise Cancelled
            return tasks[task_index](report)
        except BaseException as error:
            errors.append(error)
            raise

    threads = ThreadPoolExecutor(thread_count) if thread_count else None
    task_indexes = range(len(tasks))
    try:
        yield from threads.map(run, task_indexes) if threads else map(run, task_indexes)
    except BaseException as error:
        errors.append(error)
        if isinstance(error, GeneratorExit) or error is errors[0]:
            raise
        raise errors[0] from None
    finally:
        if threads:
            threads.shutdown(cancel_futures=True)
