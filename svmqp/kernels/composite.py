"""Kernel matrices that are made of others."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import Gram


class BlockDiagonalGram(Gram):
    """Several functions as one, in the direct sum of their feature spaces."""

    def __init__(self, parts: Sequence[Gram]) -> None:
        super().__init__(np.concatenate([part.diag for part in parts]))
        sizes = [len(part.diag) for part in parts]
        self.parts, self.starts = parts, np.cumsum([0, *sizes])
        self.part_of = np.repeat(np.arange(len(parts), dtype=np.int16), sizes)
        self.lengths = np.concatenate([part.lengths for part in parts])
        self.entry_cost = max(part.entry_cost for part in parts)

    def _places(self, points: Array) -> list[Array]:
        """For each part, where its points stand among these."""
        part = self.part_of[points]
        ends = np.cumsum(np.bincount(part, minlength=len(self.parts)))
        return np.split(np.argsort(part, kind="stable"), ends[:-1])

    def _meeting(self, rows: Array, columns: Array) -> Iterator[tuple[Gram, int, Array, Array]]:
        places = self._places(rows), self._places(columns)
        for part, start, down, across in zip(self.parts, self.starts, *places, strict=False):
            if len(down) and len(across):
                yield part, start, down, across

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        result = np.zeros((len(rows), len(columns)))
        for part, start, down, across in self._meeting(rows, columns):
            own = part.block(rows[down] - start, columns[across] - start, dtype)
            result[np.ix_(down, across)] = own
        return result

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        result = np.zeros(len(rows))
        for part, start, down, across in self._meeting(rows, columns):
            own = rows[down] - start, columns[across] - start
            result[down] = part.product(*own, weights[across], dtype)
        return result

    def entries(self, rows: Array, columns: Array) -> Array:
        result, same = np.zeros(len(rows)), self.part_of[rows] == self.part_of[columns]
        pairs = np.flatnonzero(same)
        for part, start, own, _ in self._meeting(rows[pairs], columns[pairs]):
            result[pairs[own]] = part.entries(rows[pairs[own]] - start, columns[pairs[own]] - start)
        return result

    def explicit(self, points: Array) -> Matrix:
        parts = self._meeting(points, points)
        return sparse.block_diag(
            [part.explicit(points[own] - start) for part, start, own, _ in parts]
        )

    def rounding(self, coef: Array, negligible: float) -> Array:
        pieces = zip(self.parts, np.split(coef, self.starts[1:-1]), strict=True)
        return np.concatenate([part.rounding(own, negligible) for part, own in pieces])


class BorderedGram(Gram):
    """The points of `base`, followed by a few combinations of many of them."""

    def __init__(self, base: Gram, combinations: Matrix) -> None:
        self.base, self.n, self.entry_cost = base, len(base.diag), base.entry_cost
        side = np.column_stack([base.times(row) for row in combinations.toarray()])
        self.border = np.vstack([side, combinations @ side])
        super().__init__(np.concatenate([base.diag, self.border[self.n :].diagonal()]))
        if base.copies is not None:
            self.copies = np.append(base.copies, self.everything[self.n :])

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        result = self.base.block(rows * (rows < self.n), columns * (columns < self.n), dtype)
        down, across = rows >= self.n, columns >= self.n
        result[:, across] = self.border[np.ix_(rows, columns[across] - self.n)]
        result[down] = self.border[np.ix_(columns, rows[down] - self.n)].T
        return result

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        plain, extra = columns < self.n, rows >= self.n
        result = self.base.product(rows * ~extra, columns[plain], weights[plain], dtype)
        result[extra] = weights[plain] @ self.border[np.ix_(columns[plain], rows[extra] - self.n)]
        return np.asarray(
            result + self.border[np.ix_(rows, columns[~plain] - self.n)] @ weights[~plain]
        )
