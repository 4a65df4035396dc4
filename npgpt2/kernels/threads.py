"""A thread pool over single-threaded BLAS, so that the work between matmuls uses every core too."""

import ctypes
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from npgpt2.runtime.memory import BUFFER_SIZE

T = TypeVar("T")
R = TypeVar("R")

# This many elements fit a core's cache, and take longer to read than a thread takes to wake.
CHUNK_ELEMENTS = 1 << 18

# Held while BLAS's threads run, or their count changes. A fork waits for it: OpenBLAS stops its threads
# before a fork, and a matmul in progress would never finish.
lock = threading.RLock()
_saved_thread_counts: list[int] = []  # of each library, while it is set to 1


@functools.cache
def get_blas_libraries() -> list[Any]:
    """Return threadpoolctl's controller for each BLAS library that is loaded."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _ThreadControl(NamedTuple):
    """The functions that get and set a BLAS library's thread count."""

    get: Callable[[], int]
    set: Callable[[int], object]


@functools.cache
def _get_blas_thread_controls() -> list[_ThreadControl]:
    """Return a control for each BLAS library, or none unless every thread count is process-wide.

    That holds for OpenBLAS with pthreads. BLIS reports pthreads too, but its count is thread-local.
    OpenBLAS is called directly, since threadpoolctl would let only one thread change the count.
    """
    controls = []
    for library in get_blas_libraries():
        if library.internal_api != "openblas" or library.threading_layer != "pthreads":
            return []
        getter = next(symbol for symbol in library.check_symbols if hasattr(library.dynlib, symbol))
        dll = ctypes.PyDLL(library.filepath)  # unlike CDLL, it does not release the GIL
        controls.append(_ThreadControl(dll[getter], dll[getter.replace("_get_", "_set_")]))
    return controls


def can_control_blas_threads() -> bool:
    """Return whether the pool can replace BLAS's threads. If not, only unsplit matmuls run in parallel."""
    return bool(_get_blas_thread_controls())


def get_thread_count() -> int:
    """Return the pool's thread count: BLAS's current limit, or 1 if that cannot be controlled."""
    with lock:
        return min([control.get() for control in _get_blas_thread_controls()], default=1)


class _ThreadPool:
    """A low-overhead thread pool: `concurrent.futures` would add 50 microseconds to a matmul of 100."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.size = 0

    def map(self, function: Callable[[T], R], items: Sequence[T], worker_count: int) -> list[R]:
        """Call `function` once on each item, on the calling thread and up to `worker_count` others."""
        worker_count = self._start_workers(worker_count)
        if worker_count < 1:
            return list(map(function, items))
        results: list[Any] = [None] * len(items)
        pending = deque(range(len(items)))  # popleft is atomic without the GIL too; an iterator is not
        outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

        def process_items() -> None:
            while True:
                try:
                    index = pending.popleft()
                except IndexError:
                    return
                results[index] = function(items[index])

        def run_task() -> None:
            try:
                process_items()
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

        try:
            for _ in range(worker_count):
                self.tasks.put(run_task)
            process_items()
            for _ in range(worker_count):
                if error := outcomes.get():
                    raise error
        finally:
            pending.clear()  # after an error or Ctrl-C, the workers start no further item
        return results

    def _start_workers(self, worker_count: int) -> int:
        """Grow the pool to `worker_count` threads, and return how many of those exist."""
        while self.size < worker_count:
            try:
                threading.Thread(target=self._run_worker, name="npgpt2", daemon=True).start()
            except RuntimeError:  # the platform has no threads, or the process is at its limit
                return self.size
            self.size += 1
        return worker_count

    def _run_worker(self) -> None:
        np.seterr(all="ignore")  # as in the calling thread: results are checked instead
        np.setbufsize(BUFFER_SIZE)
        while True:
            self.tasks.get()()


def _reset_after_fork() -> None:
    _ThreadPool.__init__(_pool)  # the child has no workers
    lock.release()


_pool = _ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_reset_after_fork)


def split_range(size: int, parts: int, multiple: int = 1) -> list[slice]:
    """Split range(size) into at most `parts` slices. Each starts at a multiple of `multiple`."""
    step = math.ceil(max(size, 1) / (max(parts, 1) * multiple)) * multiple
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each of `items`, computed on up to `get_thread_count()` threads.

    BLAS is limited to one thread meanwhile. `function` must not call `parallel_map`.
    """
    with lock:
        _restore_thread_counts()  # in case Ctrl-C interrupted the previous restore
        thread_counts = [control.get() for control in _get_blas_thread_controls()]
        if min(thread_counts, default=1) > 1:
            try:
                _saved_thread_counts[:] = thread_counts
                for control in _get_blas_thread_controls():
                    control.set(1)
                return _pool.map(function, items, min(*thread_counts, len(items)) - 1)
            finally:
                _restore_thread_counts()
    return list(map(function, items))


def _restore_thread_counts() -> None:
    for control, thread_count in zip(_get_blas_thread_controls(), _saved_thread_counts, strict=False):
        if control.get() == 1:  # otherwise the user has set it meanwhile
            control.set(thread_count)
    _saved_thread_counts.clear()
