"""Threads over compiled loops, with single-threaded BLAS inside.

Work is cut into pieces by its size alone, so results do not depend on the number of threads.
"""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

from svmqp.runtime.settings import settings

T = TypeVar("T")

_lock = threading.Lock()
_depth: Counter[int] = Counter()
"""For each thread that is `computing`, how many such blocks it is inside."""
_blocked: set[int] = set()
"""The threads that wait for a lock in `holding`."""
_threads_before: list[int] = []
"""What each BLAS library had when the first of those threads came in."""


@cache
def _controller(user_api: str) -> Any:
    """The handle by which the threads of the loaded libraries of this kind are limited."""
    return ThreadpoolController().select(user_api=user_api)


def _set_blas_threads(counts: list[int]) -> None:
    """Give each BLAS library its number of threads.

    Once a thread has set OpenBLAS, threadpoolctl ignores all others until that thread leaves a
    `limit` block. The first thread to compute need not be the last, so the block here ends at once.
    """
    with _controller("none").limit():
        for library, count in zip(_controller("blas").lib_controllers, counts, strict=True):
            library.set_num_threads(count)


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    """The pool of helper threads, which all solves share."""
    return ThreadPoolExecutor(size, thread_name_prefix="svmqp")


_forked = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_forked.set)


def share() -> int:
    """The number of threads that one solve may use: an equal share among those now running."""
    running = max(len(_depth) - len(_blocked), 1)
    return max(settings.threads // running, 1)


def library_share() -> int:
    """The number of threads to allow another library, such as Clarabel, in its own pool.

    It is 1 in a forked child, which inherits that pool without its threads.
    """
    return 1 if _forked.is_set() else share()


@contextmanager
def computing() -> Iterator[None]:
    """Hold BLAS at one thread until the last computing thread has left, then restore it."""
    me = threading.get_ident()
    with _lock:
        if not _depth:
            libraries = _controller("blas").lib_controllers
            _threads_before[:] = [library.get_num_threads() for library in libraries]
            _set_blas_threads([1] * len(libraries))
        _depth[me] += 1
    try:
        yield
    finally:
        with _lock:
            _depth[me] -= 1
            if not _depth[me]:
                del _depth[me]
            if not _depth:
                _set_blas_threads(_threads_before)


@contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """Take the lock, and lend this solve's share of the threads to the others while it waits."""
    me = threading.get_ident()
    _blocked.add(me)
    try:
        with lock:
            _blocked.discard(me)
            yield
    finally:
        _blocked.discard(me)


def submitted(pool: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Submit `work(*arguments)` to the pool, or run it at once if the pool has been closed.

    Python closes every pool when the main thread ends, though other threads may go on fitting.
    """
    with suppress(RuntimeError):
        return pool.submit(work, *arguments)
    done: Future[T] = Future()
    done.set_result(work(*arguments))
    return done


def map_slices(work: Callable[[slice], T], length: int, step: int) -> list[T]:
    """Return `work(piece)` for each slice of `step` entries of range(length), in order.

    The slices are shared among this solve's threads, of which the calling thread is one.
    """
    slices = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    helpers = min(share(), len(slices)) - 1
    if helpers <= 0:
        return [work(piece) for piece in slices]
    pending = deque(enumerate(slices))
    results: dict[int, T] = {}

    def drain() -> None:
        """Work on pending slices until none is left."""
        try:
            while True:
                try:
                    position, piece = pending.popleft()
                except IndexError:
                    return
                results[position] = work(piece)
        finally:
            pending.clear()  # After an error or Ctrl-C, the other threads stop at their next piece.

    futures = [submitted(_pool(settings.threads - 1), drain) for _ in range(helpers)]
    drain()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[position] for position in range(len(slices))]
