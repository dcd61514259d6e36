"""Thread helpers: the core count, a thread-safe cache, prefetching and an ordered parallel map."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from threading import Lock
from typing import ParamSpec, TypeVar, cast

T = TypeVar("T")
P = ParamSpec("P")

MAX_PARALLEL_THREADS = 8  # bounds memory: each thread holds a frame

_core_limit: int | None = None


def set_core_limit(core_count: int) -> None:
    """Make `get_core_count` return `core_count`, in a worker process that shares the machine."""
    global _core_limit
    _core_limit = core_count


def get_core_count() -> int:
    """Return the number of cores that this process may use, within its affinity and CPU quota."""
    if _core_limit:
        return _core_limit
    from loky import cpu_count

    return int(cpu_count())


def cache_with_lock(function: Callable[P, T]) -> Callable[P, T]:
    """Return `function` memoized. Unlike `functools.cache`, concurrent calls compute only once."""
    lock = Lock()
    cached_function = cast(Callable[P, T], cache(function))

    def call_with_lock(*args: P.args, **kwargs: P.kwargs) -> T:
        with lock:
            return cached_function(*args, **kwargs)

    return call_with_lock


def prefetch(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """Yield `items`, which a background thread produces up to `depth` items in advance.

    No item may be None. An exception from `items` is raised in the consumer.
    """
    with closing(items), ThreadPoolExecutor(1) as executor:
        iterator: Iterator[T] = items
        pending = [executor.submit(next, iterator, None) for _ in range(depth)]
        try:
            while (item := pending.pop(0).result()) is not None:
                pending.append(executor.submit(next, iterator, None))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)


def run_in_parallel(calls: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """Yield the results of `calls` in order. Unlike `Executor.map`, this reads `calls` lazily."""
    thread_count = min(get_core_count(), MAX_PARALLEL_THREADS)
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for call in calls:
            pending.append(executor.submit(call))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
