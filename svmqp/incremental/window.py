"""The rows that an incremental estimator holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.kernels.gram import dense


def _joined(name: str, old: Array, new: Array) -> Array:
    """NumPy would turn numbers into text to join them to text."""
    kinds = {part.dtype.kind in "SU" for part in (old, new) if part.dtype != object}
    if len(kinds) > 1 or old.shape[1:] != new.shape[1:]:
        raise InputError(
            f"{name} has values such as {new[:1].tolist()[0]!r}, but the rows held have such as "
            f"{old[:1].tolist()[0]!r}; give one kind."
        )
    return np.concatenate([old, new])


@dataclass(frozen=True, eq=False)
class Held:
    """Oldest first."""

    X: Matrix
    y: Array | None
    weight: Array
    extras: Mapping[str, Array]
    arrival: Array
    """Each row's place in the whole stream, counted from 0."""

    def __len__(self) -> int:
        return len(self.weight)

    def taken(self, rows: Array) -> "Held":
        """A copy of these rows."""
        y = None if self.y is None else self.y[rows]
        extras = {key: value[rows] for key, value in self.extras.items()}
        return Held(self.X[rows], y, self.weight[rows], extras, self.arrival[rows])

    def followed_by(self, new: "Held") -> "Held":
        if set(new.extras) != set(self.extras):
            raise InputError(
                f"extras has {list(new.extras)}, but the rows held have {list(self.extras)}; give "
                "the same for every row."
            )
        if sparse.issparse(self.X):
            X = sparse.vstack([self.X, sparse.csr_array(new.X)], format="csr")
        else:
            X = np.vstack([self.X, dense(new.X)])
        return Held(
            X,
            None if self.y is None or new.y is None else _joined("y", self.y, new.y),
            np.concatenate([self.weight, new.weight]),
            {
                key: _joined(f"extras[{key!r}]", value, new.extras[key])
                for key, value in self.extras.items()
            },
            np.concatenate([self.arrival, new.arrival]),
        )

    def without(self, rows: Any) -> "Held":
        chosen, kept = np.ravel(rows), np.ones(len(self), bool)
        try:
            kept[chosen if chosen.size else []] = False
        except IndexError as error:
            raise InputError(
                f"rows must be positions among the {len(self)} rows held, or a mask over them: "
                f"{error}."
            ) from None
        return self.taken(np.flatnonzero(kept))
