"""The one way in which loops are compiled."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import numba.extending
from numba.core import event

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise; infinite bounds must keep their meaning.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def compiled(function: F) -> F:
    """Compile on first call, cache on disk, and release the GIL."""
    dispatcher = numba.njit(nogil=True, fastmath=FAST_MATH, error_model="numpy")(function)
    # numba refuses if it can write neither beside the code nor in the user's own cache folder.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM's own terms. Its callers leave out the first argument."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))


@cache
def _announce() -> None:
    if sys.stderr is not None:
        print("svmqp: compiling its inner loops, once if they can be cached.", file=sys.stderr)


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the one-off pause. A cache hit sends no compile event."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("svmqp."):
            _announce()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
