"""numba's cache of compiled code, made safe against upgrades, damaged files and full disks.

numba stamps a function by its own file alone, though it compiles in the functions and constants
that come from other files. Here the stamp covers every file of the package that the function's
module imports, directly or not. This module and `kernels/lanes.py` use numba's private parts.
"""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from numba.core.caching import FunctionCache, IndexDataCacheFile

# Parsing every file would slow each start. A match too many, as in a docstring, does no harm.
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


class _Source(NamedTuple):
    digest: bytes
    imports: frozenset[str]
    """Dotted names within the package. Some are modules, and others are names in a module."""


@cache
def _source(module: str) -> _Source | None:
    """The hash of a module's file, and its imports from its own package; None if it has no file.

    Each file is read once, at import, so a later edit cannot give the code that is already running
    a newer stamp.
    """
    package, *parts = module.split(".")
    stem = Path(sys.modules[package].__path__[0], *parts)
    if stem.is_dir():
        file = stem / "__init__.py"
        parent = module
    else:
        file = stem.with_suffix(".py")
        parent = module.rpartition(".")[0]
    if not file.is_file():
        return None
    content = file.read_bytes()
    names = _imported_names(content.decode(), parent)
    internal = frozenset(name for name in names if name.startswith(f"{package}."))
    return _Source(hashlib.sha256(content).digest(), internal)


def _imported_names(source: str, parent: str) -> Iterator[str]:
    """The dotted names that the source imports. Relative ones start at the package `parent`."""
    for origin, listed in _IMPORT.findall(source):
        names = re.findall(r"\w[\w.]*", listed)
        if origin:
            origin = resolve_name(origin, parent)
            yield origin
            yield from (f"{origin}.{name}" for name in names)
        else:
            yield from names


@cache
def _stamp(module: str) -> str:
    """A hash of this module's source, and of all that it imports within its package."""
    digests: dict[str, bytes] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        source = _source(name)
        if source and name not in digests:
            digests[name] = source.digest
            pending.extend(source.imports)
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()


class _Files(IndexDataCacheFile):  # type: ignore[misc]
    """One function's index and code. What cannot be read is compiled again, and replaced.

    numba writes the index before the code, and reuses file names. After a failed write the index
    would point to older code, so each file of code says what it was compiled for.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (self._source_stamp, key, data))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # Unpickling a damaged file can raise anything.
            stamp, saved_key, data = super().load(key)
            if (stamp, saved_key) == (self._source_stamp, key):
                return data
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's cache of one function, with the stamp and the files of this module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _stamp(function.__module__)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # The code still runs; the next process compiles it again.
            super().save_overload(signature, compiled)


def cache_on_disk(dispatcher: Any) -> None:
    """Cache the compiled code of a function of a package, if its source and a folder are there."""
    function = dispatcher.py_func
    package = sys.modules.get(str(function.__module__).partition(".")[0])
    if not (hasattr(package, "__path__") and _source(function.__module__)):
        return
    # numba refuses if it can write neither beside the code nor in the user's own cache folder.
    with suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
