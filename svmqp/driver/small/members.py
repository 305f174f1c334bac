"""The problems of a family, each of which is some of the same rows with labels and weights."""

from dataclasses import dataclass, replace

import numpy as np

from formulations import Data, Formulation
from formulations.contract import Array
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.small_duals import starts_of
from svmqp.runtime.lazy import cached_property


@dataclass(frozen=True, eq=False)
class Members:
    """Member p has the *entries* starts[p]:starts[p + 1] of `rows`, `y` and `weight`."""

    starts: Array
    rows: Array
    """Positions in the `data` of the family's inputs, increasing within each member."""
    y: Array
    """As in `Data`."""
    weight: Array
    """Above zero."""
    renumbered: bool = False
    """Whether a member's solution numbers its rows from 0, as that of a class pair does. Otherwise
    it goes by the numbers of all rows, as if the others had the weight zero."""

    @classmethod
    def whole(cls, data: Data) -> "Members":
        """One member, which has all of these rows."""
        return cls(np.array([0, data.n]), np.arange(data.n), data.y.copy(), data.weight.copy())

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def sizes(self) -> Array:
        """The number of rows of each member."""
        return np.asarray(self.starts[1:] - self.starts[:-1])

    @cached_property
    def largest(self) -> int:
        """The most rows that a member has."""
        return int(self.sizes.max())

    def span(self, p: int) -> slice:
        """The entries of member p."""
        return slice(self.starts[p], self.starts[p + 1])

    def entries(self, chosen: Array) -> tuple[Array, Array]:
        """The entries of the chosen members, whose numbers increase, and where each starts."""
        if len(chosen) == len(self):
            return np.arange(len(self.rows)), self.starts
        sizes = self.sizes[chosen]
        starts = starts_of(sizes)
        return np.arange(starts[-1]) + (self.starts[chosen] - starts[:-1]).repeat(sizes), starts

    def inputs(self, p: int, formulation: Formulation, all_rows: Inputs) -> Inputs:
        """The inputs that `solve` would make of member p, under this formulation."""
        span = self.span(p)
        rows = self.rows[span]
        inputs = all_rows if len(rows) == all_rows.data.n else all_rows.on_rows(rows)
        data = inputs.data
        numbers = np.arange(len(rows)) if self.renumbered else data.rows
        data = Data(data.X, self.y[span], self.weight[span], numbers, data.extras, data.k)
        shape = data.X.shape if self.renumbered else inputs.shape
        return replace(inputs, formulation=formulation, data=data, shape=shape)
