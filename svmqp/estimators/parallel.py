"""Independent solves, on threads or on whatever backend joblib has been given."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import joblib
from joblib.parallel import get_active_backend

from svmqp.runtime.settings import settings

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) == 1:
        return [work(items[0])]
    # One of joblib's own threads already has no more than its share of the cores.
    in_pool = get_active_backend()[0].nesting_level and (
        threading.current_thread() is not threading.main_thread()
    )
    pool = joblib.Parallel(1 if in_pool else min(settings.threads, len(items)), prefer="threads")
    return list(pool(joblib.delayed(work)(item) for item in items))
