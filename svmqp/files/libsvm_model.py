"""The model files that LIBSVM's svm-train writes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

import formulations
from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.auditing.foreign import ForeignModel
from svmqp.files.libsvm_data import in_columns, parse_rows
from svmqp.files.streams import FileError, Name, reading_text
from svmqp.kernels.functions import RBF, Kernel, Linear, Polynomial, Sigmoid

_FORMULATIONS: dict[str, Any] = {
    "c_svc": formulations.SoftMargin,
    "nu_svc": formulations.NuMargin,
    "one_class": formulations.OneClass,
    "epsilon_svr": formulations.EpsilonTube,
    "nu_svr": formulations.NuTube,
}
_KERNELS: dict[str, Any] = {
    "linear": Linear,
    "polynomial": Polynomial,
    "rbf": RBF,
    "sigmoid": Sigmoid,
}


@dataclass(frozen=True, eq=False)
class LibsvmModel:
    """The file's contents. It records neither C, ν and ε nor any class weights."""

    svm_type: str
    kernel: Kernel
    sv_coef: Array
    rho: Array
    vectors: Matrix
    """With index i in column i."""
    labels: list[int] | None
    counts: list[int] | None

    def described(
        self,
        shape: tuple[int, int],
        *,
        first_index: int = 1,
        class_weight: Mapping[Any, float] | None = None,
        **parameters: float,
    ) -> ForeignModel:
        """The model for `svmqp.audit`, on training data X of this shape.

        `parameters` are those of C, nu and epsilon that it was trained with. One that is left out
        is worked out from the coefficients or else is svm-train's default, and the report says so.
        """
        kind = _FORMULATIONS[self.svm_type]
        own = [field.name for field in fields(kind)]
        if foreign := [name for name in parameters if name not in own]:
            raise InputError(f"A {self.svm_type} model has no {foreign[0]}; it has {own}.")
        if class_weight and (
            self.svm_type != "c_svc" or set(class_weight) - set(self.labels or ())
        ):
            raise InputError(
                f"LIBSVM weights the classes of a c_svc model only. This is a {self.svm_type} with "
                f"classes {self.labels}, and the weights are for {list(class_weight)}."
            )
        notes = []
        for name in own:
            if name not in parameters:
                implied = self._implied(name, shape[0], parameters, class_weight or {})
                parameters[name] = float(f"{implied:.12g}") if implied else getattr(kind, name)
                source = "its coefficients imply" if implied else "is svm-train's default"
                notes.append(
                    f"The file does not record {name}. This audit takes {parameters[name]:g}, "
                    f"which {source}; if it was another, give it."
                )
        vectors = in_columns(self.vectors, first_index, shape[1])
        if vectors.nnz < self.vectors.nnz:
            raise InputError(
                f"The model has features that the data, with {shape[1]}, lack. Give the data that "
                "it was trained on."
            )
        model = ForeignModel.from_libsvm(
            kind(**parameters),
            self.kernel,
            self.sv_coef,
            self.rho,
            vectors,
            labels=self.labels,
            counts=self.counts,
            class_weight=class_weight,
        )
        return replace(model, notes=notes)

    def _implied(
        self, name: str, n: int, known: Mapping[str, float], class_weight: Mapping[Any, float]
    ) -> float | None:
        """The largest coefficient is taken to be at its bound, and their sum follows from ν."""
        size = np.abs(self.sv_coef)
        if not size.any() or name == "epsilon" or (name == "nu" and len(size) > 1):
            return None
        if name == "C":
            weights = [class_weight.get(label, 1.0) for label in self.labels or []] or [1.0]
            return float((size / np.repeat(weights, self.counts or size.shape[1])).max())
        bound = {"one_class": 1.0, "nu_svc": size.max()}.get(self.svm_type) or known["C"]
        return min(float(size.sum() / (bound * n)), 1.0)


def is_libsvm_model(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(8) == b"svm_type"


def read_libsvm_model(file: Name) -> LibsvmModel:
    path, header = Path(file), {}
    with reading_text(path) as lines:
        number = 0
        for line in lines:
            number += 1
            key, *values = line.split() or [""]
            if key == "SV" or (number == 1 and key != "svm_type"):
                break
            header[key] = values
        body = [line.split() for line in lines] if header else []
    if header.get("kernel_type") == ["precomputed"]:
        raise FileError(
            f"{path} has a precomputed kernel. Describe it in Python, with "
            "svmqp.auditing.ForeignModel.from_libsvm."
        )
    try:
        return _model(header, [cells for cells in body if cells], path, number + 1)
    except FileError:
        raise
    except (KeyError, IndexError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise FileError(f"{path} is not a whole LIBSVM model: {cause.rstrip('.')}.") from None


def _model(
    header: dict[str, list[str]], body: list[list[str]], path: Path, first_line: int
) -> LibsvmModel:
    (svm_type,), kind = header["svm_type"], _KERNELS[header["kernel_type"][0]]
    if svm_type not in _FORMULATIONS:
        raise KeyError(svm_type)
    settings = {f.name: (int if f.type is int else float)(header[f.name][0]) for f in fields(kind)}
    classes, total = int(header["nr_class"][0]), int(header["total_sv"][0])
    if len(body) != total:
        raise ValueError(f"it announces {total} support vectors, and holds {len(body)}")
    labels = counts = None
    if svm_type.endswith("svc"):
        labels, counts = ([int(value) for value in header[key]] for key in ("label", "nr_sv"))
        if not (len(labels) == len(counts) == classes and sum(counts) == total):
            raise ValueError("label and nr_sv do not match nr_class and total_sv")
    rho = np.array(header["rho"], np.float64)
    if classes < 2 or len(rho) != classes * (classes - 1) // 2:
        raise ValueError(f"it has {len(rho)} values of rho for {classes} classes")
    coef = np.array([cells[: classes - 1] for cells in body], np.float64).reshape(
        total, classes - 1
    )
    rows = (" ".join(["0", *cells[classes - 1 :]]) for cells in body)
    vectors = parse_rows(rows, path, first_line)[0]
    return LibsvmModel(svm_type, kind(**settings), coef.T, rho, vectors, labels, counts)
