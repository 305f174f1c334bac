"""Silence for a library that prints to `sys.stdout` whatever it is told."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO


class _MutedStream:
    """Passes everything on to `stream`, except what the thread that made it writes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._thread = threading.current_thread()

    def write(self, text: str) -> int:
        if threading.current_thread() is self._thread:
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def muting_this_thread() -> Iterator[None]:
    """Drop what this thread prints. `contextlib.redirect_stdout` would drop every thread's text."""
    stream = sys.stdout
    muted: Any = _MutedStream(stream)
    if stream is not None:
        sys.stdout = muted
    try:
        yield
    finally:
        if sys.stdout is muted:  # Another thread may have put in a stream of its own since.
            sys.stdout = stream
