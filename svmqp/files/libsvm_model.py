"""The model files that LIBSVM's svm-train and LIBLINEAR's train write."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import formulations
from formulations import InputError
from formulations.contract import Array, Matrix
from formulations.tasks import LABELLED
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.files.libsvm_data import in_columns, parse_rows
from svmqp.files.streams import FileError, Name, reading_text
from svmqp.kernels.functions import KERNELS, Kernel, Linear, Precomputed

Weights = Mapping[Any, float]
_FORMULATIONS: dict[str, Any] = {
    "c_svc": formulations.SoftMargin,
    "nu_svc": formulations.NuMargin,
    "one_class": formulations.OneClass,
    "epsilon_svr": formulations.EpsilonTube,
    "nu_svr": formulations.NuTube,
}
_SOLVERS: dict[str, Any] = {
    "L2R_L2LOSS_SVC": formulations.PenalisedIntercept,
    "L2R_L2LOSS_SVC_DUAL": formulations.PenalisedIntercept,
    "L2R_L1LOSS_SVC_DUAL": partial(formulations.PenalisedIntercept, squared=False),
    "L1R_L2LOSS_SVC": partial(formulations.PenalisedIntercept, l1=True),
    "L2R_LR": formulations.PenalisedLogistic,
    "L2R_LR_DUAL": formulations.PenalisedLogistic,
    "L1R_LR": partial(formulations.PenalisedLogistic, l1=True),
    "MCSVM_CS": formulations.CrammerSinger,
    "L2R_L2LOSS_SVR": partial(formulations.PenalisedTube, squared=True),
    "L2R_L2LOSS_SVR_DUAL": partial(formulations.PenalisedTube, squared=True),
    "L2R_L1LOSS_SVR_DUAL": formulations.PenalisedTube,
    "ONECLASS_SVM": lambda intercept_scaling: formulations.OneClass(),
}


@dataclass(frozen=True, eq=False)
class ModelFile(ABC):
    """A file's contents. It records neither C, ν and ε nor any class weights."""

    svm_type: str
    """For LIBLINEAR, the solver's name."""
    kernel: Kernel
    labels: list[int] | None
    formulation: Any
    """With default values for those."""

    def described(
        self,
        shape: tuple[int, int],
        *,
        first_index: int = 1,
        class_weight: Weights | None = None,
        **parameters: float,
    ) -> ForeignModel:
        """The model for `svmqp.audit`, on training data X of this shape.

        `parameters` are those of C, nu and epsilon that it was trained with. One that is left out
        is worked out from the coefficients or else is the default, and the report says so.
        """
        own = [name for name in ("C", "nu", "epsilon") if hasattr(self.formulation, name)]
        if foreign := [name for name in parameters if name not in own]:
            raise InputError(f"A {self.svm_type} model has no {foreign[0]}; it has {own}.")
        weights, notes = class_weight or {}, []
        if weights and ("C" not in own or set(weights) - set(self.labels or ())):
            raise InputError(
                f"Only a classifier with C weights its classes. This is a {self.svm_type} with "
                f"classes {self.labels}, and the weights are for {list(weights)}."
            )
        for name in [name for name in own if name not in parameters]:
            implied = self._implied(name, shape[0], parameters, weights)
            parameters[name] = float(f"{implied or getattr(self.formulation, name):.12g}")
            source = "its coefficients imply" if implied else "is the training program's default"
            notes.append(
                f"The file does not record {name}. This audit takes {parameters[name]:g}, which "
                f"{source}; if it was another, give it."
            )
        model = self._model(replace(self.formulation, **parameters), shape[1], first_index, weights)
        return replace(model, notes=notes)

    def _implied(self, name: str, n: int, known: Mapping[str, float], weights: Weights) -> float:
        """Zero if the file gives no hint."""
        return 0.0

    @abstractmethod
    def _model(self, formulation: Any, width: int, first: int, weights: Weights) -> ForeignModel:
        """On data with `width` features, which have indices from `first`."""


@dataclass(frozen=True, eq=False)
class LibsvmModel(ModelFile):
    sv_coef: Array
    rho: Array
    vectors: Matrix
    """With index i in column i. For a precomputed kernel, index 0 has the serial number."""
    counts: list[int] | None

    def _model(self, formulation: Any, width: int, first: int, weights: Weights) -> ForeignModel:
        vectors = rows = None
        if isinstance(self.kernel, Precomputed):
            rows = _serials(self.vectors) - 1
        elif (vectors := in_columns(self.vectors, first, width)).nnz < self.vectors.nnz:
            raise _too_few_features(width)
        answer = self.sv_coef, self.rho, vectors, rows, self.labels, self.counts
        return ForeignModel.from_libsvm(formulation, self.kernel, *answer, weights)

    def _implied(self, name: str, n: int, known: Mapping[str, float], weights: Weights) -> float:
        """The largest coefficient is taken to be at its bound, and their sum follows from ν."""
        size = np.abs(self.sv_coef)
        if not size.any() or name == "epsilon" or (name == "nu" and len(size) > 1):
            return 0.0
        if name == "C":
            factors = [weights.get(label, 1.0) for label in self.labels or []] or [1.0]
            return float((size / np.repeat(factors, self.counts or size.shape[1])).max())
        bound = {"one_class": 1.0, "nu_svc": size.max()}.get(self.svm_type) or known["C"]
        return min(float(size.sum() / (bound * n)), 1.0)


@dataclass(frozen=True, eq=False)
class LiblinearModel(ModelFile):
    w: Array
    """Features × classes, or one column for two classes or none."""
    b: Array

    def _model(self, formulation: Any, width: int, first: int, weights: Weights) -> ForeignModel:
        w, b = np.zeros((max(width, len(self.w) + 1), self.w.shape[1])), self.b
        w[1 - first :][: len(self.w)] = self.w
        if w[width:].any():
            raise _too_few_features(width)
        if not self.labels:
            only = ForeignFunction(b=b, w=w[:width])
            return ForeignModel(formulation, functions=[only], libsvm_units=True)
        labels = self.labels[::-1] if len(b) == 1 else self.labels  # w is positive for the first.
        return ForeignModel.from_liblinear(formulation, w[:width], b, labels, weights)


def _too_few_features(width: int) -> InputError:
    return InputError(
        f"The model has features that the data, with {width}, lack. Give the data that it was "
        "trained on."
    )


def _serials(rows: Matrix) -> Array:
    return np.asarray(in_columns(rows, 0, 1).toarray().ravel().astype(int))


def kernel_matrix(rows: Matrix) -> Matrix:
    """K, from the rows of a data file for `svm-train -t 4`."""
    if not np.array_equal(_serials(rows), np.arange(1, (n := rows.shape[0]) + 1)):
        raise InputError(
            "The model has a precomputed kernel, so each row of the data must start with its "
            "serial number, 0:1, 0:2 and so on, in order. Give the file that it was trained on."
        )
    return in_columns(rows, 1, n).toarray()


def is_libsvm_model(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len("solver_type")).startswith((b"svm_type", b"solver_type"))


def read_libsvm_model(file: Name) -> ModelFile:
    path, header = Path(file), {}
    with reading_text(path) as lines:
        number = 0
        for line in lines:
            number += 1
            key, *values = line.split() or [""]
            if key in ("SV", "w") or (number == 1 and key not in ("svm_type", "solver_type")):
                break
            header[key] = values
        body = [cells for line in lines if (cells := line.split())] if header else []
    linear = "solver_type" in header
    try:
        return _linear_model(header, body) if linear else _model(header, body, path, number + 1)
    except FileError:
        raise
    except (KeyError, IndexError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        library = "LIBLINEAR" if linear else "LIBSVM"
        raise FileError(f"{path} is not a whole {library} model: {cause.rstrip('.')}.") from None


def _linear_model(header: dict[str, list[str]], body: list[list[str]]) -> LiblinearModel:
    (solver,) = header["solver_type"]
    d, bias = int(header["nr_feature"][0]), float(header["bias"][0])
    formulation = _SOLVERS[solver](intercept_scaling=max(bias, 0.0))
    labels = list(map(int, header["label"])) if isinstance(formulation, LABELLED) else None
    k = len(labels) if labels and (len(labels) > 2 or solver == "MCSVM_CS") else 1
    if (w := np.array(body, np.float64)).shape != (shape := (d + (bias >= 0), k)):
        raise ValueError(f"it announces weights of shape {shape}, and holds {w.shape}")
    b = -np.array(header["rho"], float) if solver == "ONECLASS_SVM" else bias * w[d:].sum(axis=0)
    return LiblinearModel(solver, Linear(), labels, formulation, w[:d], b + 0.0)


def _model(
    header: dict[str, list[str]], body: list[list[str]], path: Path, first_line: int
) -> LibsvmModel:
    (svm_type,), kind = (
        header["svm_type"],
        KERNELS[header["kernel_type"][0].replace("polynomial", "poly")],
    )
    formulation = _FORMULATIONS[svm_type]()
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
    coef = np.array([cells[: classes - 1] for cells in body], float).reshape(total, classes - 1)
    rows = (" ".join(["0", *cells[classes - 1 :]]) for cells in body)
    vectors = parse_rows(rows, path, first_line)[0]
    return LibsvmModel(
        svm_type, kind(**settings), labels, formulation, coef.T, rho, vectors, counts
    )
