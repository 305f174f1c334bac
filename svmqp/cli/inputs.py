"""From the options to data, a formulation and a kernel."""

from argparse import Namespace
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from scipy import sparse
from sklearn import datasets
from sklearn.preprocessing import StandardScaler

import formulations
from formulations import Formulation, InputError, NoveltyDetection, Ordinal, Regression
from formulations.tasks import LABELLED
from svmqp.cli.arguments import BUNDLED, given
from svmqp.cli.naming import KERNELS, build
from svmqp.files.cells import Labels, Selection
from svmqp.files.dataset import Columns, Dataset, whole_if_exact
from svmqp.files.libsvm_data import read_libsvm
from svmqp.files.streams import ENCODING, SHOWN_ITEMS, listed, plain_suffix
from svmqp.files.tables import read_table
from svmqp.kernels.functions import Kernel
from svmqp.kernels.gram import dense
from svmqp.problems.validation import order_by_value

CENTRED_CELLS = 2**24
"""Up to this many cells, sparse data are made dense so that --scale can centre them."""
SPARSE_RATIO = 3
"""So are larger data with no more cells than this for each value: dense, they take little more."""
FEW_CLASSES, MANY_CLASSES = 10, 100
"""Between these, a target is taken for classes if it has two rows to each."""
TABLE_SUFFIXES = (".csv", ".tsv", ".arff")
_TABLE_OPTIONS = [field.name for field in fields(Selection)]
_OPTIONS = {
    "table": ("format", *_TABLE_OPTIONS),
    "LIBSVM file": ("format", "encoding", "first_index"),
    "bundled set": (),
}


def _is_bundled(name: str) -> bool:
    return name.replace("_", "-") in BUNDLED and not Path(name).is_file()


def read(
    options: Namespace, labels: Labels, needs_target: bool, like: Columns | None = None
) -> Dataset:
    """DATA; with `like`, in the columns of a model."""
    path, source = Path(options.data), _source(options, like)
    asked = {key: value for key, value in vars(options).items() if value is not None}
    if source == "table":
        settings = {key: asked[key] for key in _TABLE_OPTIONS if key in asked}
        selection = Selection(labels=labels, needs_target=needs_target, **settings)
        data = _table_like(path, selection, like) if like else read_table(path, selection)
    elif source == "bundled set":
        data = _bundled(options.data)
    else:
        if like and "first_index" in asked:
            like = replace(like, first_index=asked["first_index"])
        data = read_libsvm(path, like, options.encoding or ENCODING)
    return _of_classes(data, options.classes) if options.classes else data


def _source(options: Namespace, like: Columns | None) -> str:
    """What DATA is, after a check that the options suit it."""
    path = Path(options.data)
    table = plain_suffix(path) in TABLE_SUFFIXES or options.target is not None
    table |= bool(like and like.names)
    source = "table" if (options.format == "csv" if options.format else table) else "LIBSVM file"
    if _is_bundled(options.data):
        source = "bundled set"
    elif source == "LIBSVM file" and like and like.names:
        raise InputError("The model was fitted on named columns, which LIBSVM data do not have.")
    elif not path.exists():
        raise InputError(f"There is no file {path}. The bundled sets are {', '.join(BUNDLED)}.")
    for key in sorted({key for keys in _OPTIONS.values() for key in keys} - {*_OPTIONS[source]}):
        if vars(options).get(key) is not None:
            hint = " For a table, add --format csv." * (source == "LIBSVM file")
            raise InputError(
                f"--{key.replace('_', '-')} does not apply: {path} is a {source}.{hint}"
            )
    try:
        "".encode(options.encoding or ENCODING)
    except LookupError:
        raise InputError(f"--encoding is {options.encoding!r}; give one such as cp1252.") from None
    if (options.skip_rows or 0) < 0:
        raise InputError(f"--skip-rows is {options.skip_rows}; give 0 or more.")
    return source


def _table_like(path: Path, selection: Selection, like: Columns) -> Dataset:
    features = selection.features or like.names or ()
    if len(features) != like.count:
        raise InputError(
            f"The model has {like.count} features{'' if like.names else ' without names'}; name "
            f"that many of the columns of {path}, in order, with --features."
        )
    target, needed = selection.target or like.target, selection.needs_target or selection.target
    if not needed and target in features:  # A file with no header may lack the model's target.
        target = None
    selection = replace(selection, features=features, target=target, needs_target=bool(needed))
    return replace(read_table(path, selection), columns=like)


def _bundled(name: str) -> Dataset:
    bunch = getattr(datasets, f"load_{name.replace('-', '_')}")()
    names = tuple(map(str, bunch.feature_names))
    y = whole_if_exact(bunch.target)
    return Dataset(bunch.data, y, Columns(len(names), names, "target"), np.arange(len(y)))


def _of_classes(data: Dataset, wanted: list[str]) -> Dataset:
    if data.y is None:
        raise InputError("--classes needs labels; name their column with --target.")
    classes = np.unique(data.y).tolist()
    return data.subset(np.isin(data.y, [_label(name, classes) for name in wanted]))


def _label(text: str, classes: list[Any]) -> Any:
    known = {str(label): label for label in classes}
    name = text if text in known else text.strip().removeprefix("+")
    if name not in known:
        raise InputError(f"There is no class {text!r}; the labels include {listed(list(known))}.")
    return known[name]


def class_weights(entries: list[str] | None, classes: list[Any]) -> dict[Any, float] | str | None:
    if entries is None or entries == ["balanced"]:
        return entries[0] if entries else None
    pairs = [entry.rpartition("=") for entry in entries]
    try:
        weights = [float(weight) for _, _, weight in pairs]
    except ValueError:
        raise InputError(f"--class-weight is {entries}; give LABEL=NUMBER,...") from None
    return {_label(pair[0], classes): w for pair, w in zip(pairs, weights, strict=True)}


def describe(options: Namespace, data: Dataset) -> list[str]:
    count = data.columns.count
    return [
        f"{options.data}: {len(data.rows):,} rows, {count:,} feature{'s' * (count > 1)}",
        *data.notes,
    ]


@dataclass(frozen=True)
class Problem:
    formulation: Formulation
    kernel: Kernel
    data: Dataset
    scaler: StandardScaler | None
    X: Any
    """Scaled, if there is a scaler."""
    y: Any
    """For an `Ordinal`, an ordered Categorical."""
    lines: list[str]

    @classmethod
    def of(cls, options: Namespace) -> "Problem":
        regression = _is_bundled(options.data) and options.data == "diabetes"
        kind = options.kind or (formulations.EpsilonTube if regression else formulations.SoftMargin)
        formulation = build(kind, given(options, "formulation"))
        kernel = build(KERNELS[options.kernel], given(options, "kernel"))
        unlabelled = isinstance(formulation, NoveltyDetection) and options.target is None
        labels: Labels = "numbers" if isinstance(formulation, Regression) else "either"
        data = read(options, labels, needs_target=not unlabelled)
        lines = describe(options, data)
        scaler, X, y = None, data.named_X, data.y
        if isinstance(formulation, LABELLED):
            lines.append(_classes_line(data, chosen=options.kind is not None))
        if isinstance(formulation, Ordinal):
            grades = _grades(data, options.classes)
            y = pandas.Categorical(data.y, grades, ordered=True)
            lines[-1] = f"Grades, lowest first: {', '.join(_sizes(data, grades))}"
        if options.scale:
            cells = data.X.shape[0] * data.X.shape[1]
            centre = not sparse.issparse(X) or cells <= max(CENTRED_CELLS, SPARSE_RATIO * X.nnz)
            scaler = StandardScaler(with_mean=centre)
            X = scaler.fit_transform(dense(X) if centre and sparse.issparse(X) else X)
            lines[0] += ", standardised" if centre else ", scaled to unit variance and left sparse"
        return cls(formulation, kernel, data, scaler, X, y, lines)

    def facts(self, options: Namespace) -> dict[str, Any]:
        rows, features = self.data.X.shape
        return {"data": options.data, "rows": rows, "features": features, "notes": self.data.notes}


def _grades(data: Dataset, wanted: list[str] | None) -> list[Any]:
    """The labels, lowest first: numbers by value, and words as --classes or the file lists them."""
    assert data.y is not None
    labels = np.unique(data.y).tolist()
    if data.y.dtype != object:
        return list(labels)
    if wanted and order_by_value(labels) is None:
        return list(dict.fromkeys(_label(name, labels) for name in wanted))
    if data.label_order is None:
        raise InputError(
            f"The labels {listed(labels)} do not say which grade is higher. List them from the "
            "lowest to the highest, as in --classes low,medium,high."
        )
    return [label for label in dict.fromkeys(data.label_order) if label in labels]


def _sizes(data: Dataset, labels: list[Any]) -> list[str]:
    return [f"{label} ({np.count_nonzero(data.y == label):,})" for label in labels]


def _classes_line(data: Dataset, chosen: bool) -> str:
    """Real targets taken for classes would make thousands of meaningless problems."""
    assert data.y is not None
    classes, counts = np.unique(data.y, return_counts=True)
    many = len(classes) > min(MANY_CLASSES, max(FEW_CLASSES, len(data.y) / 2))
    if data.y.dtype.kind == "f" or (many and not chosen):
        raise InputError(
            f"The target has {len(classes):,} different values, such as {classes[:3].tolist()}, "
            "which do not look like classes. For regression give --formulation epsilon-tube"
            + ("." if data.y.dtype.kind == "f" else "; for classes, --formulation soft-margin.")
        )
    # The smallest come first, because a misspelt label shows as a class of its own.
    sizes = _sizes(data, classes[np.argsort(counts, kind="stable")[:SHOWN_ITEMS]].tolist())
    if len(classes) > SHOWN_ITEMS:
        sizes.append("...")
    return f"Classes: {', '.join(sizes)}"
