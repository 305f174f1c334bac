"""The points that a fitted model keeps, each of them once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import dense, first_copies


@dataclass(frozen=True, eq=False)
class Points:
    """Some rows of a pool, which the problems of one model share. No pool is the caller's array."""

    pool: Matrix
    places: Array
    rows: Array
    """Each point's row number in the caller's data; −1 for one that is no training row."""
    on: str | None = None
    """The entry of `extras` that those rows are in; None for X."""

    @classmethod
    def of(cls, source: Matrix, chosen: Array, rows: Array, on: str | None = None) -> "Points":
        """A copy of source[chosen]. `rows` has the caller's number for each row of `source`."""
        return cls(source[chosen], np.arange(len(chosen)), rows[chosen], on)

    def matrix(self) -> Matrix:
        whole = np.array_equal(self.places, np.arange(self.pool.shape[0]))
        return self.pool if whole else self.pool[self.places]

    def released(self) -> "Points":
        """Without the copies of training rows, until `pooled` brings them back."""
        others = self.rows < 0
        return Points(self.pool[self.places[others]], np.cumsum(others) - 1, self.rows, self.on)


def pooled(
    members: Sequence[tuple[Points, Array]], source: Matrix, leading: Array
) -> tuple[Matrix, list[Points]]:
    """One pool that starts with source[leading], and each member as a view of it.

    A member comes with the row of `source` that each row of its own problem is.
    """
    rows = np.concatenate([leading[:0], *(own[points.rows] for points, own in members)])
    other = np.concatenate([leading[:0], *(points.rows for points, _ in members)]) < 0
    trailing = np.bincount(rows[~other], minlength=source.shape[0]) > 0
    trailing[leading] = False
    order = np.append(leading, trailing.nonzero()[0])
    place = np.empty(source.shape[0], np.intp)
    place[order] = np.arange(len(order))
    pool, places = source[order], place[rows]
    if other.any():  # Points such as a Universum's recur in every problem.
        others = sparse.vstack([sparse.csr_array(p.released().pool) for p, _ in members], "csr")
        copies = first_copies(others)
        distinct, which = np.unique(
            np.arange(other.sum()) if copies is None else copies, return_inverse=True
        )
        places[other], others = len(order) + which, others[distinct]
        if sparse.issparse(pool):
            pool = sparse.vstack([pool, others], "csr")
        else:
            pool = np.vstack([pool, dense(others)])
    views, start = [], 0
    for points, _ in members:
        views.append(Points(pool, places[start : start + len(points.rows)], points.rows, points.on))
        start += len(points.rows)
    return pool, views
