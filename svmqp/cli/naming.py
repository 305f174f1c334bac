"""Formulations and kernels by name, with an option for each of their dataclass fields."""

import ast
import re
import sys
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, get_args

import formulations
from formulations import Formulation, InputError, NoveltyDetection, Regression
from formulations.tasks import LABELLED
from svmqp.kernels import functions

USER_MODULE = "svmqp_user_formulation"
TASKS = (*get_args(LABELLED), Regression, NoveltyDetection)
KERNELS = {name: kind for name, kind in functions.KERNELS.items() if name != "precomputed"}
FORMULATIONS: dict[str, Any] = {
    re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower(): kind
    for task in TASKS
    for name, kind in sorted(vars(formulations).items())
    if isinstance(kind, type) and issubclass(kind, task) and is_dataclass(kind)
}


def parameters(kind: Any) -> list[Field[Any]]:
    return [field for field in fields(kind) if field.init] if is_dataclass(kind) else []


def formulation_class(name: str) -> Any:
    """`soft-margin`, `SoftMargin` or `file.py:Class`."""
    if ":" in name or name.endswith(".py"):
        return _from_file(name)
    for known, kind in FORMULATIONS.items():
        if re.sub("[-_]", "", name.lower()) == known.replace("-", ""):
            return kind
    raise InputError(
        f"There is no formulation {name!r} for rows of features. Give one of "
        f"{', '.join(FORMULATIONS)}, or your own as file.py:Class."
    )


def _from_file(name: str) -> Any:
    file, _, wanted = name.rpartition(":")
    spec = spec_from_file_location(USER_MODULE, file)
    if not (file.endswith(".py") and spec and spec.loader):
        raise InputError(f"--formulation is {name!r}; give your own as file.py:Class.")
    module = sys.modules[USER_MODULE] = module_from_spec(spec)
    # As when the file is run as a script, it can import its neighbours.
    sys.path.append(str(Path(file).resolve().parent))
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
    found = {
        key: kind
        for key, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, TASKS) and kind not in TASKS
    }
    if wanted not in found:
        raise InputError(
            f"{file} has no class {wanted!r} that derives from one of svmqp's "
            f"{', '.join(task.__name__ for task in TASKS)}. It has: {', '.join(found) or 'none'}."
        )
    return found[wanted]


def _value(field: Field[Any], text: str) -> Any:
    """A Python literal, a number, or else the text itself, for the class to accept or refuse."""
    kind = str(getattr(field.type, "__name__", field.type))
    if kind == "str":
        return text
    if field.name == "kernel" and text in KERNELS:
        return KERNELS[text]()
    if kind == "bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return {"float": float, "int": int}.get(kind, ast.literal_eval)(text)
    except (ValueError, SyntaxError):
        if kind in ("float", "int", "bool"):
            wanted = {"float": "a number", "int": "a whole number", "bool": "true or false"}[kind]
            raise InputError(f"{field.name} is {text!r}; give {wanted}.") from None
        return text


def build(kind: Any, given: Mapping[str, str]) -> Any:
    """An instance from the text of its options, all of which must apply to it."""
    own = {field.name: field for field in parameters(kind)}
    what = f"{kind.__name__}{'' if issubclass(kind, Formulation) else ' kernel'}"
    if foreign := [name for name in given if name not in own]:
        takes = ", ".join(f"--{name}" for name in own) or "no parameters"
        choice = "--formulation" if issubclass(kind, Formulation) else "--kernel"
        raise InputError(
            f"--{foreign[0]} does not apply: {what} takes {takes}. Leave it out, or choose another "
            f"{choice}."
        )
    for name, field in own.items():
        if name not in given and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{what} has no default for {name}; give --{name}.")
    return kind(**{name: _value(own[name], text) for name, text in given.items()})
