"""Model files: a zip archive of one JSON document and its arrays' bytes, with no pickle."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from formulations import InputError
from svmqp.files.dataset import Columns
from svmqp.files.member_types import require_members, require_types
from svmqp.files.own_code import CodeNeeded, Describing, Supplying
from svmqp.files.schema import RECORDS
from svmqp.files.streams import FileError, Name, writing
from svmqp.files.values import UnknownRecord, Writer, read_bytes, read_value
from svmqp.files.version_1 import migrating
from svmqp.files.withholding import for_sharing

FORMAT, VERSION, DOCUMENT, ARRAYS = "svmqp model", 3, "model.json", "arrays.bin"
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, MemoryError),
    *(LookupError, ValueError, TypeError, AttributeError, OverflowError),
)


@dataclass(frozen=True)
class Saved:
    model: Any
    columns: Columns | None
    """Of the file that the command line fitted it on."""


def save(model: Any, file: Name) -> None:
    """Write a Solution, a fitted estimator or a Pipeline of scalers and one, with its certificate.

    The file appears whole or not at all. Of a formulation or kernel of your own it holds the name.
    Of the training rows it holds the support vectors; a stream's file holds all of them.
    """
    write_model(Saved(model, None), file)


def load(file: Name, *, formulation: Any = None, kernel: Any = None, model: Any = None) -> Any:
    """Read what `save` wrote. Nothing that the file names is imported or run.

    Args:
        formulation: Your own class, or an instance. Prediction needs it only if it has its own
            `evaluate` or `decision`; solving again and auditing always do.
        kernel: Your own function or kernel, if the model was fitted with one. If there are
            several, a dict of them by name.
        model: Likewise a `StructuredSVM`'s model, unless that is a `Chain` or `Multiclass`.
    """
    return read_model(file, Supplying(formulation, kernel, model)).model


def write_model(saved: Saved, file: Name) -> None:
    if not hasattr(saved.model, "predict"):
        raise InputError(f"model is a {type(saved.model).__name__}; call save(model, file).")
    if isinstance(saved.model, BaseEstimator):
        check_is_fitted(saved.model)
    writer = Writer(RECORDS, Describing())
    document = {"format": FORMAT, "version": VERSION, "written by": f"svmqp {version('svmqp')}"}
    document |= {"columns": writer(saved.columns), "model": writer(for_sharing(saved.model))}
    with (
        writing(file) as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(DOCUMENT, json.dumps(document | {"arrays": writer.table}, allow_nan=False))
        with archive.open(ARRAYS, "w", force_zip64=True) as member:
            for array in writer.arrays:
                member.write(array.ravel().view(np.uint8).data)


def read_model(file: Name, supplying: Supplying) -> Saved:
    with open(file, "rb") as stream:
        try:
            saved = _read(zipfile.ZipFile(stream), file, supplying)
        except (CodeNeeded, FileError):
            raise
        except UnknownRecord as error:
            raise FileError(f"{file} cannot be read: {error}. Upgrade svmqp.") from None
        except _DAMAGE as error:
            raise FileError(
                f"{file} is not an svmqp model file, or is damaged or cut short ({error})."
            ) from error
    if supplying.unused:
        unused = min(supplying.unused)
        raise InputError(f"The model in {file} has no {unused} of your own; give no {unused}.")
    return saved


def _read(archive: zipfile.ZipFile, file: Name, supplying: Supplying) -> Saved:
    document = json.loads(archive.read(DOCUMENT))
    if document["format"] != FORMAT:
        raise ValueError(f"its format is {document['format']!r}")
    if document["version"] > VERSION:
        raise FileError(
            f"{file} is in the newer format version {document['version']}, from "
            f"{document.get('written by')}; this release reads up to {VERSION}. Upgrade svmqp."
        )

    @cache
    def array(number: int) -> Any:
        if document["version"] > 1:
            return read_value(document["arrays"][number], readers)
        return np.load(io.BytesIO(archive.read(f"{number}.npy")), allow_pickle=False)

    readers: dict[str, Any] = {record.name: record.read for record in RECORDS} | {
        "array": array,
        "own formulation": supplying.own_formulation,
        "own kernel": partial(supplying.own, "kernel"),
        "own model": supplying.own_model,
    }
    # A member is read whole, so that its checksum is tested before it is parsed.
    if document["version"] > 1:
        readers["bytes"] = partial(read_bytes, archive.read(ARRAYS))
    else:
        readers = migrating(readers)
    read_solution = readers["Solution"]
    read_structured = readers["StructuredSVM"]

    def solution(**members: Any) -> Any:
        return supplying.with_its_verdict(supplying.with_its_kernel(read_solution(**members)))

    def structured(**members: Any) -> Any:
        return supplying.structured_with_its_verdict(read_structured(**members))

    readers |= {"Solution": solution, "StructuredSVM": structured}
    members = {name: read_value(document[name], readers) for name in ("model", "columns")}
    require_members("model file", members)
    require_types(list(members.values()))
    return Saved(**members)
