"""Opening the files that users name."""

import bz2
import gzip
import lzma
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from formulations import InputError

Name: TypeAlias = str | os.PathLike[str]
ENCODING = "utf-8-sig"
"""UTF-8, with or without a byte-order mark."""
_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class FileError(InputError):
    """A file is not what it should be. The message says where."""


def plain_suffix(path: Path) -> str:
    """The suffix in lower case, past that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


@contextmanager
def reading_text(path: Path, encoding: str = ENCODING) -> Iterator[IO[str]]:
    with _COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding=encoding) as file:
        try:
            yield file
        except UnicodeError as error:
            raise FileError(
                f"{path} is not {encoding.removesuffix('-sig')} text ({error}). If it is text, "
                "name its encoding, such as --encoding cp1252 or --encoding utf-16."
            ) from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise FileError(f"{path} is damaged or cut short: {error}.") from None


@contextmanager
def writing(name: Name) -> Iterator[IO[bytes]]:
    """A file that takes the place of `name` only once it is complete and on disk."""
    if Path(name).exists() and not Path(name).is_file():  # A pipe or device cannot be replaced.
        with open(name, "wb") as file:
            yield file
        return
    path = Path(name).resolve()
    if not path.parent.is_dir():
        raise FileError(f"Cannot write {name}: there is no folder {path.parent}.")
    partial = path.with_name(f".svmqp-{secrets.token_hex(8)}")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
