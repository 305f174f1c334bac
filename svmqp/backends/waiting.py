"""Waits for a compiled solver without being held by it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from svmqp.runtime.clock import Clock

T = TypeVar("T")


def result_within(work: Callable[[], T], seconds: float) -> T | None:
    """The result of `work`, or None once the time is up. Ctrl-C is heard meanwhile.

    A solver cannot be stopped in the middle of a factorisation, so it is left to end by itself.
    An executor's thread would hold up the interpreter's exit until then.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="svmqp backend", daemon=True).start()
    deadline, clock = time.perf_counter() + seconds, Clock()
    while not wait([future], 0.05).done:
        clock.tick()
        if time.perf_counter() > deadline:
            return None
    return future.result()
