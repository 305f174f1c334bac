"""Waits for a long compiled call without being held by it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from svmqp.runtime.clock import Clock

T = TypeVar("T")

BRIEF = 3e8
"""Up to here, in rows × columns × rank, a decomposition ends within a fraction of a second."""


def interruptibly(work: Callable[[], T], clock: Clock, cost: float = float("inf")) -> T:
    """The result of `work`, which must release the GIL. Ctrl-C and the clock are heard meanwhile.

    A factorisation cannot be stopped half way, so it is then left to end by itself. An executor's
    thread would hold up the interpreter's exit until it had.
    """
    if cost <= BRIEF:
        return work()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="svmqp call", daemon=True).start()
    while not wait([future], 0.05).done:
        clock.tick()
    return future.result()
