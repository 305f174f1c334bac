"""Independent solves, on threads or on whatever backend joblib has been given."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

import joblib
import sklearn
from joblib.parallel import ThreadingBackend, get_active_backend
from tqdm.auto import tqdm

from svmqp.runtime.clock import QUIET_SECONDS, cancelled
from svmqp.runtime.settings import Settings, configure, settings
from svmqp.runtime.threads import submitted
from svmqp.runtime.waiting import awaited

Item = TypeVar("Item")
Result = TypeVar("Result")

_in_job: ContextVar[bool] = ContextVar("in_job", default=False)


@dataclass(eq=False)
class _Job:
    """`work` with the caller's settings, and a flag that cancels it once the map is `over`.

    Unlike an event or a closure, this can be sent to another process.
    """

    work: Callable[[Any], Any]
    over: bool = False
    process: int = field(default_factory=os.getpid)
    memory_limit: float = field(default_factory=lambda: settings.memory_limit)
    sklearn_config: dict[str, Any] = field(default_factory=sklearn.get_config)
    """scikit-learn keeps its configuration for each thread."""

    def __call__(self, item: Any) -> Any:
        # Another process keeps its own limit only if the caller has set none.
        carried = os.getpid() != self.process and self.memory_limit != Settings.memory_limit
        limit = self.memory_limit if carried else None
        with configure(memory_limit=limit), sklearn.config_context(**self.sklearn_config):
            return copy_context().run(self._watched, item)

    def _watched(self, item: Any) -> Any:
        """Run `work` so that its solves stop once the map is over, or the caller is cancelled."""
        caller_is_cancelled = cancelled.get()
        cancelled.set(lambda: self.over or caller_is_cancelled())
        _in_job.set(True)
        return self.work(item)


def chosen_backend() -> bool:
    """Whether the user has given joblib something other than threads."""
    return not isinstance(get_active_backend(prefer="threads")[0], ThreadingBackend)


def parallel_map(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    label: str = "",
    brief: bool = False,
    most_threads: int | None = None,
) -> list[Result]:
    """Return `work(item)` for each item, in parallel. An error or Ctrl-C stops every thread.

    A long run shows a progress bar with this `label`, on a screen only. `brief` items are not worth
    threads, but still go to a backend that the user chose. `most_threads` bounds the items that
    this process works on at once.
    """
    if len(items) <= 1:
        return [work(item) for item in items]
    backend, _ = get_active_backend(prefer="threads")
    nested = backend.nesting_level or _in_job.get()
    in_main = threading.current_thread() is threading.main_thread()
    job = _Job(work)
    with ExitStack() as stack:
        stack.callback(setattr, job, "over", True)
        if chosen_backend():
            results = _on_chosen_backend(job, items)
        elif brief or (nested and not in_main):  # A pool's thread has only its share of the cores.
            results = map(job, items)
        else:
            results = _on_threads(job, items, most_threads or len(items), stack)
        hidden = True if nested or not in_main else None  # With None, tqdm looks for a screen.
        return list(
            tqdm(results, label, len(items), leave=False, delay=QUIET_SECONDS, disable=hidden)
        )


def _on_chosen_backend(job: _Job, items: Sequence[Any]) -> Iterable[Any]:
    """Yield the job's result for each item, in order, from the joblib backend that the user set."""
    backend, workers = get_active_backend(prefer="threads")
    return_as = "generator" if backend.supports_return_generator else "list"
    pool = joblib.Parallel(workers or settings.threads, return_as=return_as)
    results: Iterable[Any] = pool(joblib.delayed(job)(item) for item in items)
    return results


def _on_threads(job: _Job, items: Sequence[Any], most: int, stack: ExitStack) -> Iterable[Any]:
    """Yield the job's result for each item, in order, from a pool of at most `most` threads.

    `stack` closes the pool. joblib's own pool would add up to 10 ms by polling.
    """
    workers = min(settings.threads, most, len(items))
    _, asked = get_active_backend()  # With `prefer`, joblib answers 1 whatever was asked.
    if asked is not None:
        backend, _ = get_active_backend(prefer="threads")
        workers = min(workers, backend.effective_n_jobs(asked))
    if workers == 1:
        return map(job, items)
    pool = ThreadPoolExecutor(workers, "svmqp job")
    stack.callback(pool.shutdown, wait=False, cancel_futures=True)
    return map(awaited, [submitted(pool, job, item) for item in items])
