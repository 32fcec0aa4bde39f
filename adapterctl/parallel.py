"""Run jobs on worker threads, with results in order and a prompt stop."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import islice
from typing import Self, TypeVar

from adapterctl.errors import UsageError

Job = TypeVar("Job")
Result = TypeVar("Result")

Progress = Callable[[int, int], None]
"""Called from worker threads with the bytes done so far and the total."""

_DEFAULT_THREAD_LIMIT = 8  # More than this and the disk, not the processor, is the limit.
_JOBS_AHEAD_PER_THREAD = 8  # Bounds the memory of results that wait behind a slow job.


def _default_threads() -> int:
    cores = os.cpu_count() or 1
    if sys.platform == "linux":  # No other system can say which cores are ours.
        cores = len(os.sched_getaffinity(0))
    return min(cores, _DEFAULT_THREAD_LIMIT)


class Workers:
    """A thread pool. Leaving its ``with`` block stops each running job at its next `advance`."""

    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        if threads is not None and threads < 1:
            raise UsageError(f"The thread count must be at least 1, not {threads}.")
        self._threads = threads or _default_threads()
        self._pool = ThreadPoolExecutor(self._threads, "adapterctl")
        self._progress = progress
        self._lock = threading.Lock()
        self._stopped = False
        self._done = self._total = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """On an error, wait for the jobs to stop before whatever they write to is cleared away."""
        try:
            yield
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        self._stopped = True
        self._pool.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Starts on the first jobs at once, and on more as the results are taken."""
        futures = (self._pool.submit(work, job) for job in jobs)
        waiting = deque(islice(futures, self._threads * _JOBS_AHEAD_PER_THREAD))

        def results() -> Iterator[Result]:
            while waiting:
                waiting.extend(islice(futures, 1))
                yield waiting.popleft().result()

        return results()

    def expect(self, nbytes: int) -> None:
        self._total += nbytes

    def advance(self, nbytes: int = 0) -> None:
        if self._stopped:
            raise CancelledError
        if self._progress and nbytes:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)
