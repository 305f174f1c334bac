"""Opening the files that users name, and quoting their contents in error messages."""

import bz2
import errno
import gzip
import lzma
import os
import secrets
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from formulations import InputError

Name: TypeAlias = str | os.PathLike[str]
ENCODING = "utf-8-sig"
"""UTF-8, with or without a byte-order mark."""
SHOWN_CHARACTERS = 60
SHOWN_ITEMS = 12
"""A message quotes no more of a file than fits a few lines."""
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class FileError(InputError):
    """A file is not what it should be. The message says where."""


def shown(item: object) -> str:
    """The item as a message quotes it, with long text cut short."""
    if isinstance(item, str):
        item = item.strip()[:SHOWN_CHARACTERS]
    return repr(item)


def listed(items: Sequence[object]) -> str:
    """The first few items, quoted, between commas."""
    quoted = [shown(item) for item in items[:SHOWN_ITEMS]]
    if len(items) > SHOWN_ITEMS:
        quoted.append("...")
    return ", ".join(quoted)


def plain_suffix(path: Path) -> str:
    """The suffix in lower case, without that of any compression: ".csv" for data.CSV.gz."""
    if path.suffix.lower() in _COMPRESSED:
        path = Path(path.stem)
    return path.suffix.lower()


@contextmanager
def reading_text(path: Path, encoding: str = ENCODING) -> Iterator[IO[str]]:
    """Open a text file, which may be compressed. A fault in decoding raises `FileError`."""
    opener = _COMPRESSED.get(path.suffix.lower(), open)
    with opener(path, "rt", encoding=encoding) as file:
        try:
            yield file
        except UnicodeError as error:
            raise FileError(
                f"{path} is not {encoding.removesuffix('-sig')} text ({error}). If it is text, "
                "name its encoding, such as --encoding cp1252 or --encoding utf-16."
            ) from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise FileError(f"{path} is damaged or cut short: {error}.") from None


def require_writable(name: Name) -> None:
    """Raise an error unless `writing` may write to this name.

    A rename would replace a file that is marked read-only, so the mark is heeded here.
    """
    path = Path(name).resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise FileError(f"Cannot write {name}; name a file in a folder that exists.")
    if path.is_file() and not (os.access(path, os.W_OK) and path.stat().st_mode & _WRITABLE):
        raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(name))
    if not _is_stream(name) and not os.access(path.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "The file's folder is read-only", os.fspath(name))


def _is_stream(name: Name) -> bool:
    """Whether this is a pipe or a device, which cannot be replaced by a rename."""
    return Path(name).exists() and not Path(name).is_file()


@contextmanager
def writing(name: Name) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `name` only once it is complete and on disk."""
    require_writable(name)
    if _is_stream(name):
        with open(name, "wb") as file:
            yield file
        return
    path = Path(name).resolve()
    partial = path.with_name(f".svmqp-{secrets.token_hex(8)}")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        # The message should name the user's file, and not the temporary one.
        if error.errno and error.filename in (None, os.fspath(partial)):
            raise OSError(error.errno, error.strerror, os.fspath(name)) from None
        raise
    finally:
        if partial.exists():
            partial.unlink()
