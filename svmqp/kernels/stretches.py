"""Many blocks of a kernel matrix, listed in flat arrays that compiled code can take."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from formulations.contract import Array


class Stretches(NamedTuple):
    """A list of blocks of K, called stretches, for problems that are solved side by side.

    `rows` and `columns` hold the indices of one block after another.
    """

    rows: Array
    columns: Array
    ends: Array
    """ends[k] is where block k starts in `rows`, in `columns`, and in a flat array of all the
    blocks' entries. One more row has the three totals."""

    @classmethod
    def of(cls, rows: Array, row_ends: Array, columns: Array, column_ends: Array) -> "Stretches":
        """The list in which block k has rows[row_ends[k] : row_ends[k + 1]], and columns alike."""
        ends = np.zeros((len(row_ends), 3), np.int64)
        ends[:, 0], ends[:, 1] = row_ends, column_ends
        sizes = ends[1:] - ends[:-1]
        ends[1:, 2] = (sizes[:, 0] * sizes[:, 1]).cumsum()
        return cls(rows, columns, ends)

    @classmethod
    def one(cls, rows: Array, columns: Array) -> "Stretches":
        """The list that holds the single block K[rows][:, columns]."""
        height = len(rows)
        width = len(columns)
        return cls(rows, columns, np.array([[0, 0, 0], [height, width, height * width]]))

    def without_repeats(self) -> tuple["Stretches", Array | slice]:
        """These blocks without each row that repeats the one above it, and where each row went.

        They stay as they are unless a quarter of the rows would go.
        """
        is_new = np.ones(len(self.rows) + 1, bool)
        is_new[1:-1] = self.rows[1:] != self.rows[:-1]
        if 4 * np.count_nonzero(is_new) > 3 * len(is_new):
            return self, slice(None)
        is_new[self.ends[:, 0]] = True
        place = is_new.cumsum() - 1
        rows = self.rows[is_new[:-1]]
        return Stretches.of(rows, place[self.ends[:, 0]], self.columns, self.ends[:, 1]), place[:-1]

    def spans(self) -> list[tuple[slice, slice]]:
        """Each block's slice of the rows, and of the columns."""
        corners = pairwise(self.ends.tolist())
        return [(slice(start[0], end[0]), slice(start[1], end[1])) for start, end in corners]
