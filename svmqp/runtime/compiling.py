"""The one way in which loops are compiled."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from svmqp.runtime.clock import compiling
from svmqp.runtime.code_cache import cache_on_disk
from svmqp.runtime.waiting import holding_ctrl_c

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise; infinite bounds must keep their meaning.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def compiled(function: F, **options: Any) -> F:
    """Decorate a loop so that numba compiles it on first call, caches it and releases the GIL."""
    if numba.config.DISABLE_JIT:
        return function
    options |= {"nogil": True, "fastmath": FAST_MATH, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    cache_on_disk(dispatcher)
    dispatcher.compile = _compiling()(dispatcher.compile)
    return cast(F, dispatcher)


def compiled_in_place(function: F) -> F:
    """Decorate as `compiled` does, for a loop that allocates no arrays.

    With no references to count, it compiles sooner, and threads that share an array do not contend
    for its count.
    """
    return compiled(function, _nrt=False)


def subroutine(function: F, **options: Any) -> F:
    """Decorate a step that allocates no arrays, and that only compiled code calls.

    It needs no entry from Python, and is cached as a part of its caller.
    """
    options |= {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(fastmath=FAST_MATH, error_model="numpy", **options)(function))


def inlined(function: F) -> F:
    """Decorate a `subroutine` of an innermost loop, whose values must stay in the registers."""
    return subroutine(function, forceinline=True)


@contextmanager
def _compiling() -> Iterator[None]:
    """Surround a compilation: stop the clock, tell the user, and hold Ctrl-C until between passes.

    LLVM's callbacks would swallow the KeyboardInterrupt. Loading from the cache sends neither of
    the two events.
    """
    with (
        compiling,
        holding_ctrl_c() as hear,
        event.install_listener("numba:run_pass", _AtStart(hear)),
        event.install_listener("numba:compile", _AtStart(_announce)),
    ):
        yield
        gc.collect(1)  # The compiler's garbage would otherwise be collected on a solve's time.


@cache
def _announce() -> None:
    """Tell the user, once in a process, why the first fit pauses."""
    if sys.stderr is not None:
        print("svmqp: compiling its inner loops, once if they can be cached.", file=sys.stderr)


class _AtStart(event.Listener):  # type: ignore[misc]
    """Calls `action` whenever one of the compiler's events starts."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_start(self, started: Any) -> None:
        self.action()

    def on_end(self, ended: Any) -> None:
        pass
