"""Prefetching, which overlaps a worker's reads with its computation."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

_PREFETCH_COUNT = 32
_SLOW_READ_SECONDS = 0.001
_SLOW_READS_TO_START = 4


class Prefetcher:
    """Runs reads in the calling thread until several in a row are slow, and from then on in a thread pool.

    A thread costs more than reading a file from the page cache. Set `is_slow` for an object store. A cold
    disk or a network mount can only be detected by timing its reads.
    """

    def __init__(self, *, is_slow: bool) -> None:
        self._slow_read_count = _SLOW_READS_TO_START if is_slow else 0
        self._pool = ThreadPoolExecutor(_PREFETCH_COUNT)

    def __call__[T](self, reads: Iterable[Callable[[], T]]) -> Iterator[Callable[[], T]]:
        """Yield, for each of `reads` in order, a function that returns its result or raises its error."""
        reads = iter(reads)
        while self._slow_read_count < _SLOW_READS_TO_START and (read := next(reads, None)):
            yield partial(self._time_read, read)
        yield from prefetch_calls(self._pool, reads, _PREFETCH_COUNT)

    def _time_read[T](self, read: Callable[[], T]) -> T:
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        result = read()
        blocked_seconds = time.perf_counter() - wall_start - (time.thread_time() - cpu_start)
        self._slow_read_count = self._slow_read_count + 1 if blocked_seconds > _SLOW_READ_SECONDS else 0
        return result


def prefetch_calls[T](
    pool: ThreadPoolExecutor, calls: Iterable[Callable[[], T]], max_pending: int
) -> Iterator[Callable[[], T]]:
    """Submit `calls` to `pool`, at most `max_pending` in advance, and yield their `result` methods."""
    futures: deque[Future[T]] = deque()
    for call in calls:
        futures.append(pool.submit(call))
        if len(futures) > max_pending:
            yield futures.popleft().result
    while futures:
        yield futures.popleft().result
