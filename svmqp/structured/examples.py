"""A model together with its training examples: all that a learner sees of either."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.errors import TooLargeError
from svmqp.problems.validation import LARGEST_VALUE
from svmqp.runtime.settings import GB, settings
from svmqp.structured.constraints import Constraints, objects

if TYPE_CHECKING:
    from svmqp.structured.model import StructuredModel

MOST_CONSTRAINTS = 200_000
"""Each takes a call of Ψ, so a longer list takes minutes to build."""
LONGEST_COUNT = 1e24
"""A message gives a larger count in powers of ten."""
ROW_BYTES, ENTRY_BYTES = 100, 24
"""A constraint's own records, and two sparse entries for each nonzero of Ψ."""


def inference_for(rescaling: str) -> str:
    """The model's method that finds the most violated constraint."""
    return "slack_rescaled_inference" if rescaling == "slack" else "loss_augmented_inference"


def items(values: Any, name: str) -> Sequence[Any]:
    """One item for each example; those of a matrix or a data frame are its rows."""
    if sparse.issparse(values):
        return list(sparse.csr_array(values))
    if hasattr(values, "__array__"):
        values = np.asarray(values)
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InputError(f"{name} is {values!r}; give a list with one item for each example.")
    return list(values)


def require_one_output_each(n_inputs: int, n_outputs: int) -> None:
    if n_inputs != n_outputs or not n_inputs:
        raise InputError(
            f"X has {n_inputs} examples and y has {n_outputs}; give at least one example, and one "
            "output for each."
        )


class Examples:
    """Calls the model one example at a time. A model may supply a faster subclass."""

    def __init__(self, model: "StructuredModel", X: Any, y: Any) -> None:
        self.model, self.X, self.y = model, items(X, "X"), items(y, "y")
        require_one_output_each(len(self.X), len(self.y))
        self.n = len(self.y)
        self.size = int(np.prod(np.shape(model.joint_feature(self.X[0], self.y[0]))))
        self._truth = self._features(np.arange(self.n), self.y)
        for i, truth in enumerate(self.y):
            if (loss := model.loss(truth, truth)) != 0:
                raise InputError(
                    f"The loss of example {i}'s true output against itself is {loss!r}, not 0."
                )

    def _features(self, owner: Array, outputs: Iterable[Any]) -> Matrix:
        columns, entries = [np.empty(0, np.intp)], [np.empty(0)]
        for i, output in zip(owner, outputs, strict=True):
            psi = self.model.joint_feature(self.X[i], output)
            if sparse.issparse(psi):
                psi = psi.tocoo().reshape(1, -1)
                size, used, values = psi.shape[1], psi.col, psi.data
            else:
                psi = np.asarray(psi, np.float64).ravel()
                size, used = psi.size, psi.nonzero()[0]
                values = psi[used]
            if size != self.size or not size:
                raise InputError(
                    f"joint_feature has {size} entries for example {i} with output {output!r}, and "
                    f"{self.size} for the first example; return vectors of one positive length."
                )
            columns.append(used)
            entries.append(values)
        starts = np.cumsum([len(used) for used in columns])
        data = np.concatenate(entries)
        if (wrong := np.flatnonzero(~(np.abs(data) < LARGEST_VALUE))).size:
            raise InputError(
                f"joint_feature returned {data[wrong[0]]} for example "
                f"{owner[np.searchsorted(starts, wrong[0], 'right') - 1]}; return finite numbers."
            )
        return sparse.csr_array((data, np.concatenate(columns), starts), (len(owner), self.size))

    def constraints(self, owner: Array, outputs: Iterable[Any]) -> Constraints:
        outputs = objects(outputs)
        loss = np.array(
            [self.model.loss(self.y[i], y) for i, y in zip(owner, outputs, strict=True)], np.float64
        )
        if (wrong := np.flatnonzero(~((loss >= 0) & (loss < LARGEST_VALUE)))).size:
            k = wrong[0]
            raise InputError(
                f"The loss is {loss[k]} for example {owner[k]} with output {outputs[k]!r}; return "
                "a finite number, 0 or more."
            )
        return Constraints(
            self._truth[owner] - self._features(owner, outputs), owner, loss, outputs
        )

    def most_violating(self, w: Array, rescaling: str) -> Iterable[Any]:
        """Each example's output with the largest violation."""
        infer = getattr(self.model, inference_for(rescaling))
        return [infer(x, y, w) for x, y in zip(self.X, self.y, strict=True)]

    def predictions(self, w: Array) -> Any:
        return self.model.predict(self.X, w)

    def count(self, limit: int) -> int | None:
        """The number of wrong outputs, or None if the model cannot list them. Where they have to
        be walked through, the count stops at limit + 1."""
        count = 0
        try:
            for x in self.X:
                if (own := self.model.n_outputs(x)) is None:
                    own = sum(1 for _ in islice(self.model.outputs(x), max(limit + 2 - count, 0)))
                    if count + own - 1 > limit:
                        return limit + 1
                count += own - 1
        except NotImplementedError:
            return None
        return count

    def bytes_for(self, count: int) -> int:
        """An estimate of the memory that so many constraints take."""
        return count * (ROW_BYTES + ENTRY_BYTES * int(self._truth.nnz) // self.n)

    def listing(self) -> Constraints:
        """The constraint of every pair, in the order of the examples, true outputs included."""
        outputs = [list(self.model.outputs(x)) for x in self.X]
        owner = np.repeat(np.arange(self.n), [len(own) for own in outputs])
        listed = self.constraints(owner, (y for own in outputs for y in own))
        if (lacking := np.setdiff1d(np.arange(self.n), owner[listed.trivial])).size:
            raise InputError(
                f"The true output of example {lacking[0]}, {self.y[lacking[0]]!r}, is not among "
                "its candidate outputs; correct it, or add it to them."
            )
        return listed

    def enumerate(self, max_constraints: int = MOST_CONSTRAINTS) -> Constraints:
        """The constraint of every wrong output, or a refusal before any of them is built."""
        if (count := self.count(max_constraints)) is None:
            raise InputError(
                f"{type(self.model).__name__} does not list its outputs; give it a method "
                "outputs(x), or use a learner that needs only inference."
            )
        if count > max_constraints or self.bytes_for(count) > settings.memory_limit:
            memory = f"{settings.memory_limit / GB:.3g} GB of memory"
            limit = f"{max_constraints:,}" if count > max_constraints else memory
            figure = f"{count:,}" if count < LONGEST_COUNT else f"{Decimal(count):.3e}"
            bound = "at least " if count == max_constraints + 1 else ""
            raise TooLargeError(
                f"The enumerated problem has {bound}{figure} "
                f"constraints, over the limit of {limit}. StructuredSVM's other learners generate "
                "only those that matter.",
                count=count,
                size=self.bytes_for(count),
            )
        listed = self.listing()
        listed = listed[~listed.trivial]
        listed.X.sort_indices()
        return listed
