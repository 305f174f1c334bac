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
    """Unlike an event or a closure, this can be sent to another process."""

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
        outer = cancelled.get()
        cancelled.set(lambda: self.over or outer())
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
    """`work` on each item. An error or Ctrl-C also stops the solves in the other threads.

    A long run shows a progress bar with this `label`, on a screen only. `brief` items are not
    worth threads, but still go to a backend that the user chose. `most_threads` bounds
    the items that this process works on at once.
    """
    if len(items) == 1:
        return [work(items[0])]
    backend, workers = get_active_backend(prefer="threads")
    in_main = threading.current_thread() is threading.main_thread()
    job = _Job(work)
    with ExitStack() as stack:
        stack.callback(setattr, job, "over", True)
        results: Iterable[Result]
        if not chosen_backend():
            # A thread of a pool already has no more than its share of the cores.
            in_pool = (backend.nesting_level or _in_job.get()) and not in_main
            asked = get_active_backend()[1]  # With `prefer`, joblib answers 1 whatever was asked.
            cap = settings.threads if asked is None else backend.effective_n_jobs(asked)
            workers = min(settings.threads, cap, most_threads or len(items), len(items))
            if brief or in_pool or workers == 1:
                results = map(job, items)
            else:  # joblib polls its threads, which would add up to 10 ms.
                threads = ThreadPoolExecutor(workers, "svmqp job")
                stack.callback(threads.shutdown, wait=False, cancel_futures=True)
                results = map(awaited, [submitted(threads, job, item) for item in items])
        else:
            streamed = "generator" if backend.supports_return_generator else "list"
            pool = joblib.Parallel(workers or settings.threads, return_as=streamed)
            results = pool(joblib.delayed(job)(item) for item in items)
        hidden = None if in_main and not (backend.nesting_level or _in_job.get()) else True
        return list(
            tqdm(results, label, len(items), leave=False, delay=QUIET_SECONDS, disable=hidden)
        )
