"""The rows that an incremental estimator holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.kernels.gram import dense


def _in_one_type(old: Matrix, new: Matrix) -> tuple[Matrix, Matrix]:
    """Convert two arrays to one type that holds both exactly, or raise an error.

    NumPy's common type may round long integers.
    """
    common = np.result_type(old.dtype, new.dtype)
    for dtype in (common, old.dtype, new.dtype):
        if _holds(dtype, old) and _holds(dtype, new):
            return old.astype(dtype), new.astype(dtype)
    raise InputError(
        f"The rows held are {old.dtype} and the new ones {new.dtype}, and neither type holds both "
        "exactly. Give every row in one type."
    )


def _holds(dtype: np.dtype[Any], rows: Matrix) -> bool:
    """Whether this type holds every entry exactly."""
    values = rows.data if sparse.issparse(rows) else rows
    with np.errstate(invalid="ignore"):
        converted = values.astype(dtype)
    # Python compares an integer with a float exactly, and NumPy does not.
    return bool(dtype == values.dtype or converted.tolist() == values.tolist())


def _stacked(old: Matrix, new: Matrix) -> Matrix:
    """Stack the new rows below the old ones. The result is sparse if the old rows are."""
    if old.dtype != new.dtype:
        old, new = _in_one_type(old, new)
    if sparse.issparse(old):
        return sparse.vstack([old, sparse.csr_array(new)], format="csr")
    return np.vstack([old, dense(new)])


def _joined(name: str, old: Array, new: Array) -> Array:
    """Append the new per-row values, such as labels, to the old ones.

    Text beside numbers is refused, since NumPy would make it all text.
    """
    if sparse.issparse(old) or sparse.issparse(new):
        return _stacked(old, new)  # type: ignore[no-any-return]
    is_text = {part.dtype.kind in "SU" for part in (old, new) if part.dtype != object}
    if len(is_text) > 1 or old.shape[1:] != new.shape[1:]:
        raise InputError(
            f"{name} has values such as {new[:1].tolist()[0]!r}, but the rows held have such as "
            f"{old[:1].tolist()[0]!r}; give one kind."
        )
    if {old.dtype.kind, new.dtype.kind} in ({"i", "u"}, {"i", "f"}, {"u", "f"}):
        old, new = _in_one_type(old, new)
    return np.concatenate([old, new])


@dataclass(frozen=True, eq=False)
class Held:
    """The rows of a stream, oldest first."""

    X: Matrix
    y: Array | None
    weight: Array
    extras: Mapping[str, Array]
    arrival: Array
    """Each row's place in the whole stream, counted from 0."""
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """`column_names` of the first rows."""

    def __len__(self) -> int:
        return len(self.weight)

    def taken(self, rows: Array) -> "Held":
        """A copy that holds only these rows."""
        y = None if self.y is None else self.y[rows]
        extras = {key: value[rows] for key, value in self.extras.items()}
        return Held(self.X[rows], y, self.weight[rows], extras, self.arrival[rows], self.columns)

    def followed_by(self, new: "Held") -> "Held":
        """A copy with the `new` rows appended. They must have the same extras."""
        if set(new.extras) != set(self.extras):
            raise InputError(
                f"extras has {list(new.extras)}, but the rows held have {list(self.extras)}; give "
                "the same for every row."
            )
        X = _stacked(self.X, new.X)
        y = None if self.y is None or new.y is None else _joined("y", self.y, new.y)
        weight = np.concatenate([self.weight, new.weight])
        extras = {
            key: _joined(f"extras[{key!r}]", value, new.extras[key])
            for key, value in self.extras.items()
        }
        arrival = np.concatenate([self.arrival, new.arrival])
        return Held(X, y, weight, extras, arrival, self.columns)

    def without(self, rows: Any) -> "Held":
        """A copy without these rows, given as positions or as a mask."""
        chosen = np.ravel(rows)
        kept = np.ones(len(self), bool)
        try:
            kept[chosen if chosen.size else []] = False
        except IndexError as error:
            raise InputError(
                f"rows must be positions among the {len(self)} rows held, or a mask over them: "
                f"{error}."
            ) from None
        return self.taken(np.flatnonzero(kept))
