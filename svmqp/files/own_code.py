"""A user's classes and functions. A file holds their names; only the caller supplies their code."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

import formulations
from formulations import Data, Formulation, InputError
from svmqp.certificate.report import Condition
from svmqp.driver.solution import Solution
from svmqp.files.fingerprints import fingerprint
from svmqp.files.member_types import require_members
from svmqp.kernels.functions import Kernel, calls_function
from svmqp.structured import StructuredModel, StructuredSVM

TRIED_ROWS, KERNEL_TOL = 8, 1e-5
"""A kernel that is given to `load` is tried on a few rows. It may well compute in float32."""
_TASKS = {
    "classification": formulations.Classification,
    "multi-classification": formulations.MultiClassification,
    "ordinal": formulations.Ordinal,
    "regression": formulations.Regression,
    "novelty detection": formulations.NoveltyDetection,
    "structured": formulations.Structured,
}


@dataclass(frozen=True, repr=False)
class _Absent(Formulation):
    """Stands in for a user's formulation: enough to predict, and not to solve."""

    task: str
    name: str
    parameters: dict[str, Any] | None
    code: str | None
    """The `fingerprint` of the class that it stands in for."""

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in (self.parameters or {}).items())
        return f"{self.name}({settings})"

    def check(self, data: Data) -> None:
        raise _needed(self.name, "solve or audit")

    def slack_price(self) -> float | None:
        raise _needed(self.name, "solve")

    def __reduce__(self) -> tuple[Any, ...]:
        return _absent, (self.task, self.name, self.parameters, self.code)


_ABSENT = {task: type("_Absent", (_Absent, base), {}) for task, base in _TASKS.items()}


def _absent(
    task: str, name: str, parameters: dict[str, Any] | None, code: str | None = None
) -> Any:
    return _ABSENT[task](task, name, parameters, code)


class CodeNeeded(InputError):
    """The caller has to supply a class or function that the model was fitted with."""


def _needed(name: str, purpose: str) -> CodeNeeded:
    return CodeNeeded(
        f"A model file holds no code, and this one needs the class {name} to {purpose}. Give it: "
        f"svmqp.load(file, formulation={name}), or --formulation file.py:{name}."
    )


class Describing:
    """Describes what the schema has no record for, or refuses it."""

    def __init__(self) -> None:
        self.kernels: dict[str, Any] = {}
        self._described: dict[int, dict[str, Any]] = {}

    def _formulation(self, formulation: Any) -> dict[str, Any]:
        if id(formulation) not in self._described:  # Every class pair has the same one.
            absent = isinstance(formulation, _Absent)
            code = formulation.code if absent else fingerprint(formulation)
            self._described[id(formulation)] = _described(formulation) | {"code": code}
        return self._described[id(formulation)]

    def __call__(self, thing: Any) -> tuple[str, dict[str, Any]]:
        for task, base in _TASKS.items():
            if isinstance(thing, base):
                return "own formulation", {"task": task, **self._formulation(thing)}
        name = getattr(thing, "__name__", type(thing).__name__)
        if isinstance(thing, StructuredModel):
            return "own model", {"name": name, "code": fingerprint(thing)}
        if isinstance(thing, Kernel) or callable(thing):
            if self.kernels.setdefault(name, thing) != thing:
                raise InputError(
                    f"This model holds two functions of your own that are both named {name}, so "
                    "`load` could not tell them apart. Define each once, under its own name."
                )
            return "own kernel", {"name": name}
        raise InputError(
            f"A {type(thing).__module__}.{name} cannot be saved without pickle. Save a Solution, "
            "one of svmqp's estimators (of a search, its best_estimator_) or a Pipeline of scalers "
            "and one of those. If it is a parameter, replace it first with set_params."
        )


def _described(formulation: Any) -> dict[str, Any]:
    if isinstance(formulation, _Absent):
        return {"name": formulation.name, "parameters": formulation.parameters, "decides": False}
    kind, parameters = type(formulation), None
    if is_dataclass(formulation):
        found = {f.name: getattr(formulation, f.name) for f in fields(kind) if f.init}
        parameters = found if all(map(_is_data, found.values())) else None
    decides = formulation.declares("evaluate") or formulation.declares("decision")
    return {"name": kind.__name__, "parameters": parameters, "decides": decides}


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    if isinstance(value, Kernel):
        return not calls_function(value)
    numbers = hasattr(value, "flags") and value.dtype.kind in "biuf"
    return numbers or isinstance(value, str | int | float | None)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(np.array_equal(a, b) or (np.any(a != a) and np.array_equal(a, b, equal_nan=True)))


def _withdrawn(report: Any, name: str) -> Any:
    """The report, with one more condition that fails."""
    edited = Condition("code unchanged since the fit", name, np.inf, 0.0)
    return replace(report, conditions=(*report.conditions, edited))


@dataclass
class Supplying:
    """Puts the caller's code where the file names it."""

    formulation: Any = None
    kernel: Any = None
    model: Any = None

    def __post_init__(self) -> None:
        self.unused = {name for name, code in vars(self).items() if code is not None}
        self._kernel_tried = False
        self._names: dict[str, str] = {}
        self._code: str | None = None
        self._edited = False

    def own_formulation(
        self,
        task: str,
        name: str,
        parameters: dict[str, Any] | None,
        decides: bool,
        code: str | None = None,
    ) -> Any:
        """The caller's formulation, or a stand-in. Files before version 3 have no `code`."""
        require_members(
            "own formulation",
            {"name": name, "parameters": parameters, "decides": decides, "code": code},
        )
        if self.formulation is None:
            if decides:
                raise _needed(name, "predict")
            return _absent(task, name, parameters, code)
        self.unused.discard("formulation")
        instance = self._instance(task, name, parameters)
        self._compare(instance, code)
        return instance

    def own_model(self, name: str, code: str | None = None) -> Any:
        """The caller's structured model."""
        require_members("own model", {"name": name, "code": code})
        model = self.own("model", name)
        self._compare(model, code)
        return model

    def _compare(self, given: Any, code: str | None) -> None:
        if code is not None:
            self._code = self._code or fingerprint(given)
            self._edited = self._code != code

    def _instance(self, task: str, name: str, parameters: dict[str, Any] | None) -> Any:
        given = self.formulation
        kind = given if isinstance(given, type) else type(given)
        if kind.__name__ != name or not issubclass(kind, _TASKS[task]):
            raise CodeNeeded(f"The model was fitted with {name}, and not with {kind.__name__}.")
        if given is not kind:
            now = _described(given)["parameters"] or {}
            for key, value in (parameters or {}).items():
                if key in now and not _same(now[key], value):
                    raise CodeNeeded(
                        f"The model was fitted with {key}={value!r}, and not with {now[key]!r}. "
                        f"Give the class {name}, or an instance with the parameters of the fit."
                    )
            return given
        if parameters is None and not inspect.signature(kind).parameters:
            return kind()
        try:
            return kind(**parameters)  # type: ignore[arg-type]
        except TypeError:
            raise CodeNeeded(
                f"{name} cannot be built from the parameters in the file, {parameters}. Give an "
                "instance of it, and not the class."
            ) from None

    def with_its_verdict(self, solution: Solution) -> Solution:
        """The solution, not certified if the caller's formulation is no longer that of the fit."""
        if not self._edited:
            return solution
        name = type(solution.formulation).__name__
        note = (
            f"{name} has been edited since the fit, or runs on another version of Python, so the "
            "stored certificate may be of another problem. Audit the model, or fit it again."
        )
        return replace(solution, kkt=_withdrawn(solution.kkt, name), note=note)

    def structured_with_its_verdict(self, estimator: StructuredSVM) -> StructuredSVM:
        """The same for a structured model of the caller's."""
        if self._edited:
            estimator.kkt_ = _withdrawn(estimator.kkt_, type(estimator.model).__name__)
        return estimator

    def with_its_kernel(self, solution: Solution) -> Solution:
        """The solution, unless the kernel that the caller gave misses its stored values."""
        f = solution.predictor.f
        if self._kernel_tried or not (f.points and calls_function(f.kernel) and any(f.rows >= 0)):
            return solution
        self._kernel_tried, tried = True, np.flatnonzero(f.rows >= 0)[:TRIED_ROWS]
        points, weights = f.points.matrix(), np.asarray(f.weights)
        K = f.kernel(points[tried], points)
        error = np.abs(K @ weights - solution.values[f.rows[tried]])
        if (error > KERNEL_TOL * (np.abs(K) @ np.abs(weights)).max()).any():
            raise CodeNeeded(
                f"With the kernel given, g at the support vectors is off by {error.max():.3g}. "
                "Give the function that the model was fitted with, with the same parameters."
            )
        return solution

    def own(self, part: str, name: str) -> Any:
        """The "kernel" or the structured "model"."""
        code = getattr(self, part)
        if isinstance(code, Mapping):
            code = code.get(name)
        elif (first := self._names.setdefault(part, name)) != name:
            raise CodeNeeded(
                f"This model needs both {first} and {name}. Give them by name: "
                f"svmqp.load(file, {part}={{{first!r}: ..., {name!r}: ...}})."
            )
        if code is None:
            raise CodeNeeded(
                f"A model file holds no code, and this one needs the {part} {name}. Give it: "
                f"svmqp.load(file, {part}=...)."
            )
        self.unused.discard(part)
        return code
