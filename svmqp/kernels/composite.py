"""Kernel matrices that are made of others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.kernels import tuning
from svmqp.kernels.gram import Gram, distinct_points


class _Meeting(NamedTuple):
    """The rows and columns of a request that fall in one part, and their places in the request."""

    part: Gram
    down: Any
    across: Any
    rows: Array
    columns: Array


class BlockDiagonalGram(Gram):
    """Several functions as one, in the direct sum of their feature spaces."""

    def __init__(self, parts: Sequence[Gram]) -> None:
        super().__init__(np.concatenate([part.diag for part in parts]))
        sizes = [len(part.diag) for part in parts]
        self.parts, self.starts = parts, np.cumsum([0, *sizes])
        self.part_of = np.repeat(np.arange(len(parts), dtype=np.int16), sizes)
        self.lengths = np.concatenate([part.lengths for part in parts])
        self.entry_cost = max(part.entry_cost for part in parts)

    def _places(self, points: Array) -> list[Any]:
        """For each part, where its points stand among these."""
        if (points[1:] >= points[:-1]).all():
            return [
                slice(*ends) for ends in pairwise(np.searchsorted(points, self.starts).tolist())
            ]
        part = self.part_of[points]
        ends = np.cumsum(np.bincount(part, minlength=len(self.parts)))
        return np.split(np.argsort(part, kind="stable"), ends[:-1])

    def _meeting(self, rows: Array, columns: Array) -> Iterator[_Meeting]:
        places = self._places(rows), self._places(columns)
        for part, start, down, across in zip(self.parts, self.starts, *places, strict=False):
            if len(own := rows[down]) and len(others := columns[across]):
                yield _Meeting(part, down, across, own - start, others - start)

    def diagonal_blocks(self, rows: Array, columns: Array) -> list[tuple[slice, slice]]:
        return [(meeting.down, meeting.across) for meeting in self._meeting(rows, columns)]

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        own = self.part_of[rows[0]] if len(rows) else 0
        start, end = self.starts[own : own + 2]
        if all(
            start <= p.min(initial=start) and p.max(initial=start) < end for p in (rows, columns)
        ):
            return self.parts[own].block(rows - start, columns - start, dtype)
        result, places = (
            np.zeros((len(rows), len(columns))),
            np.arange(max(len(rows), len(columns))),
        )
        for part, down, across, some, others in self._meeting(rows, columns):
            result[np.ix_(places[down], places[across])] = part.block(some, others, dtype)
        return result

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        result, sharing = np.zeros(len(rows)), defaultdict(list)
        for meeting in self._meeting(rows, columns):
            sharing[meeting.part].append(meeting)
        for part, meetings in sharing.items():
            every = zip(*((m.rows, m.columns) for m in meetings), strict=True)
            down, across = (distinct_points(np.concatenate(own), len(part.diag)) for own in every)
            apart = sum(len(m.rows) * max(len(m.columns), tuning.LANES) for m in meetings)
            apart_cost = apart * part.entry_cost + len(meetings) * tuning.CALL_COST
            shared = part.entry_cost + tuning.STREAMED + len(meetings) * tuning.COLUMN_COST
            if len(meetings) == 1 or apart_cost < len(down[0]) * len(across[0]) * shared:
                for m in meetings:
                    result[m.down] = part.product(m.rows, m.columns, weights[m.across], dtype)
                continue
            # Outputs on one kernel share each tile of it.
            table = np.zeros((len(across[0]), len(meetings)))
            outputs = np.repeat(np.arange(len(meetings)), [len(m.columns) for m in meetings])
            table[across[1], outputs] = np.concatenate([weights[m.across] for m in meetings])
            values = part.product(down[0], across[0], table, dtype).T.copy()
            places = np.split(down[1], np.cumsum([len(m.rows) for m in meetings[:-1]]))
            for own, place, m in zip(values, places, meetings, strict=True):
                result[m.down] = own[place]
        return result

    def entries(self, rows: Array, columns: Array) -> Array:
        result = np.zeros(len(rows))
        pairs = np.flatnonzero(self.part_of[rows] == self.part_of[columns])
        for part, start, own in zip(
            self.parts, self.starts, self._places(rows[pairs]), strict=False
        ):
            if len(some := pairs[own]):
                result[some] = part.entries(rows[some] - start, columns[some] - start)
        return result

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
