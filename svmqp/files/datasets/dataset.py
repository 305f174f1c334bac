"""Rows read from a file, and how to read another file in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas

from formulations.contract import Array, Matrix


@dataclass(frozen=True)
class DataColumns:
    """What the columns of X stand for. A model file keeps it."""

    count: int
    names: tuple[str, ...] | None = None
    """A table's column names; None where features are numbered."""
    target: str | None = None
    first_index: int | None = None
    """The LIBSVM index of the first column, where that is known."""


@dataclass(frozen=True)
class Dataset:
    """The rows of a data file that are in use."""

    X: Matrix
    y: Array | None
    columns: DataColumns
    rows: Array
    """Each row's place among the data rows of the file, from 0."""
    notes: tuple[str, ...] = ()
    """What was left out or assumed."""
    extras: Mapping[str, Array] = field(default_factory=dict)
    label_order: Sequence[str] | None = None
    """Text labels from the lowest to the highest, where the file says or they are numerals."""

    @property
    def named_X(self) -> Any:
        """X, as a DataFrame if its columns have names."""
        if self.columns.names is None:
            return self.X
        return pandas.DataFrame(self.X, columns=list(self.columns.names), copy=False)

    def subset(self, keep: Array | slice) -> "Dataset":
        """The rows that this mask or slice selects."""
        y = None if self.y is None else self.y[keep]
        extras = {key: value[keep] for key, value in self.extras.items()}
        return replace(self, X=self.X[keep], y=y, rows=self.rows[keep], extras=extras)


def whole_if_exact(y: Array) -> Array:
    """y as integers if all its entries are whole, so that the label 1 is not shown as 1.0."""
    is_whole = (y == np.round(y)) & (np.abs(y) < 2**53)
    return y.astype(np.int64) if is_whole.all() else y
