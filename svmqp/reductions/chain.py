"""A program's Lagrangian dual as a `Form`, with the way back to the declaration's own terms."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from formulations.errors import NoSolutionError
from svmqp.kernels.fused import LinearGram
from svmqp.kernels.gram import CombinedGram, Gram, dense
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.dual import Form
from svmqp.problems.problem import Problem
from svmqp.reductions.losses import conjugate_losses
from svmqp.reductions.repeats import merge_duplicates
from svmqp.reductions.slacks import eliminate_slacks
from svmqp.runtime.settings import require_memory


class Reduction(Protocol):
    """A smaller program with the same optimum."""

    reduced: Problem

    def multipliers(self, reduced: Array) -> Array:
        """The larger program's multipliers."""

    def complete(self, z: Array, reduced: Array, multipliers: Array) -> None:
        """Fill in the variables that were eliminated."""


def reductions(program: Problem) -> list[Reduction]:
    """The steps that remove each row's own variables, and with them n equalities of the dual."""
    steps: list[Reduction] = [*eliminate_slacks(program)]
    steps += conjugate_losses(steps[-1].reduced if steps else program)
    # A loss with no kink and no curvature leaves no term at all, and a form needs a variable.
    return [step for step in steps if step.reduced.terms.size]


@dataclass(frozen=True)
class _Shift:
    """Features moved by their mean μ, with a scalar taking up ⟨μ, w⟩."""

    column: int
    rate: float
    total: float
    """Σcoef, which the scalar's equality fixes."""
    mean: Array


class Dual:
    def __init__(self, program: Problem, gram: Gram) -> None:
        self.program = program
        self.steps = reductions(program)
        self.reduced = reduced = self.steps[-1].reduced if self.steps else program
        terms, n, n_values = reduced.terms, len(gram.diag), reduced.n_values
        if (reduced.lower > reduced.upper).any():
            raise NoSolutionError("The dual is infeasible: a lower bound is above its upper bound.")
        on_values, on_scalars = reduced.value_terms(), terms.entries(terms.columns >= n_values)

        in_use = np.bincount(on_scalars.columns, minlength=reduced.width) + (reduced.cost != 0)
        self.columns = n_values + np.flatnonzero(in_use[n_values:])
        require_memory(
            len(self.columns),
            terms.size,
            f"A dual with {len(self.columns):,} equalities",
            "Let each row's loss depend on one residual, which leaves a box",
        )
        E = np.zeros((len(self.columns), terms.size))
        E[np.searchsorted(self.columns, on_scalars.columns), on_scalars.rows] = on_scalars.values

        offset, copies = terms.offset, gram.copies
        self.shift: _Shift | None = None
        if (absorber := self._absorber(on_values, E, n)) and (centred := gram.centred()):
            gram, overlap, mean = centred
            self.shift = _Shift(*absorber, mean)
            offset = on_values(self.shift.total * np.concatenate([overlap, mean])[:n_values])
        self.gram = gram
        """On the rows, centred if the problem allows it: where convexity has to hold."""

        gram, stretch = gram.remembering(), np.ones(n_values)
        if n_values > n:
            gram, stretch[n:] = _with_unit_vectors(gram)
        on_values = on_values._replace(values=on_values.values / stretch[on_values.columns])
        self.ridge = reduced.ridge or 1.0
        base, e = -reduced.cost[:n_values] / stretch, -reduced.cost[self.columns]

        # x = −λ·scale/ridge is the term's share of coef.
        count = np.bincount(on_values.rows, minlength=terms.size)
        self.single = count == 1
        self.scale = scatter(on_values.rows, np.abs(on_values.values), terms.size)
        own = on_values.entries(self.single[on_values.rows])
        self.scale[own.rows] = own.values
        point, live = np.zeros(terms.size, np.intp), count > 0
        point[own.rows] = own.columns
        self.row = np.where(self.single & (point < n), point, -1)
        """The row of the data that each term is about, or −1."""
        if not live.all():
            typical = np.abs(E[:, live] / self.scale[live]).max(axis=1, initial=0)[:, None]
            size = np.abs(E[:, ~live] / np.where(typical > 0, typical, 1)).max(axis=0, initial=0)
            self.scale[~live] = np.where(size > 0, size, 1)

        if not reduced.ridge:
            # With no ‖w‖² the weights are free scalars like b, and each gives an equality.
            assert gram.features is not None
            require_memory(
                gram.features.shape[1], terms.size, "A formulation without f.norm2", "Add f.norm2"
            )
            E = np.vstack([E, dense(on_values.matrix(n_values) @ gram.features).T])
            e = np.concatenate([e, base @ gram.features])
            gram, base, point, live = (
                LinearGram(np.zeros((1, 1))),
                np.zeros(1),
                point * 0,
                live & False,
            )
            copies = None
        elif (coupled := count > 1).any():
            mixtures = on_values.times(1 / self.scale).only(coupled).matrix(n_values)
            gram = _with_mixtures(gram, mixtures)
            point[coupled] = n_values + np.arange(mixtures.shape[0])
            base = np.concatenate([base, np.zeros(mixtures.shape[0])])

        ends = [-bound * self.scale / self.ridge + 0.0 for bound in (reduced.lower, reduced.upper)]
        self._ends = ends
        self.unmerged = Form(
            gram=gram,
            point=point,
            live=live.astype(np.float64),
            target=-offset / self.scale,
            curvature=reduced.curvature * self.ridge / self.scale**2,
            lower=np.minimum(*ends),
            upper=np.maximum(*ends),
            E=E / self.scale,
            e=-e / self.ridge,
            base=base / self.ridge,
        )
        self.merge = None if copies is None else merge_duplicates(self.unmerged, copies)
        self.form = self.merge.reduced if self.merge else self.unmerged

    def _absorber(self, on_values: Affine, E: Array, n: int) -> tuple[int, float, float] | None:
        """The scalar, if any, that can undo the addition of a constant to every value."""
        program = self.reduced
        if program.intercept is None or program.intercept not in self.columns:
            return None
        column = int(np.searchsorted(self.columns, program.intercept))
        on_rows = on_values.entries(on_values.columns < n)
        response = scatter(on_rows.rows, on_rows.values, on_rows.size)
        slack = 1e-14 * scatter(on_rows.rows, np.abs(on_rows.values), on_rows.size)
        largest = np.argmax(np.abs(E[column]))
        if not E[column, largest]:
            return None
        rate = float(response[largest] / E[column, largest])
        if (np.abs(response - rate * E[column]) > slack).any():
            return None
        drift = float(rate * program.cost[program.intercept] - program.cost[:n].sum())
        if not program.ridge:
            return None if drift else (column, rate, 0.0)
        return column, rate, drift / program.ridge

    def reduced_multipliers(self, x: Array) -> Array:
        x = self.merge.split(x) if self.merge else x
        multipliers = -x * self.ridge / self.scale + 0.0
        for end, bound in zip(self._ends, (self.reduced.lower, self.reduced.upper), strict=True):
            multipliers = np.where(x == end, bound, multipliers)
        return multipliers

    def multipliers(self, reduced: Array) -> list[Array]:
        """The multipliers of every stage, from the reduced program's to the declared one's."""
        stages = [reduced]
        for step in reversed(self.steps):
            stages.append(step.multipliers(stages[-1]))
        return stages

    def complete(self, z: Array, stages: list[Array]) -> None:
        for step, reduced, full in zip(reversed(self.steps), stages, stages[1:], strict=False):
            step.complete(z, reduced, full)

    def scalars(self, y: Array, w: Array | None, coef: Array) -> tuple[Array, Array | None]:
        """z with its shared variables set, and w, for the features as the caller gave them."""
        if not self.reduced.ridge:
            w = y[len(self.columns) :]
        z = np.zeros(self.program.width)
        z[self.columns] = y[: len(self.columns)]
        if shift := self.shift:
            w = None if w is None else w + shift.total * shift.mean
            z[self.columns[shift.column]] -= shift.rate * (shift.mean @ (coef if w is None else w))
        return z, w

    def prices_of(self, z: Array, w: Array | None, coef: Array) -> Array:
        """The inverse of `scalars`."""
        y = z[self.columns]
        if shift := self.shift:
            y[shift.column] += shift.rate * (shift.mean @ (coef if w is None else w))
        return y if self.reduced.ridge or w is None else np.concatenate([y, w])


def _stack(top: Matrix, bottom: Matrix) -> Matrix:
    if sparse.issparse(top):
        return sparse.vstack([top, bottom], format="csr")
    require_memory(
        top.shape[0] + bottom.shape[0], top.shape[1], "This formulation", "Pass sparse X"
    )
    return np.vstack([top, dense(bottom)])


def _with_unit_vectors(gram: Gram) -> tuple[Gram, Array]:
    """Appends a point sⱼeⱼ for each weight, with sⱼ such that its value is in the units of g."""
    assert gram.features is not None
    size = dense(abs(gram.features).max(axis=0)).ravel()
    size = np.where(size > 0, size, 1.0)
    return LinearGram(_stack(gram.features, sparse.diags_array(size, format="csr"))), size


def _with_mixtures(gram: Gram, mixtures: Matrix) -> Gram:
    """Appends a point for each term that couples several rows."""
    if gram.features is None:
        return CombinedGram(gram, mixtures)
    return LinearGram(_stack(gram.features, mixtures @ gram.features))
