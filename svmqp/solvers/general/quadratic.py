"""A general backend as the solver of a QP: it is given one side as matrices."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.errors import BackendError
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.problem import Point, UnknownFunction
from svmqp.reductions.chain import Reduction, centring
from svmqp.reductions.dualisation import block_diagonal
from svmqp.runtime.clock import working_time
from svmqp.solvers.backend import QP, Backend, Limits, RawPoint
from svmqp.solvers.general.saddle import Export, Saddle
from svmqp.solvers.general.units import expected_units
from svmqp.solvers.general.writing import WrittenOut
from svmqp.solvers.solver import Approximation

NARROWED_BOX = 1e4
"""The widest box, in scaled units, for a second try. Solvers call a problem with a very wide box
unbounded, and the finish can widen it again."""
LARGEST_POINT = 1e50
"""A backend's point beyond this is a ray, or nonsense, and would overflow in the finish."""


@dataclass(frozen=True)
class General:
    """The solver that gives a backend the primal or the dual of a QP."""

    backend: Backend
    side: str
    takes_start = False

    @property
    def name(self) -> str:
        return self.backend.name

    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        """The backend's point. If it gives none, it is asked again with narrower boxes."""
        started = working_time()
        scaled = _ScaledSaddle(reduction, self.side)
        for saddle in scaled.saddle, _narrowed(scaled.saddle):
            export = Export(saddle, self.side)
            raw = self.backend.solve(export.qp, limits.after(working_time() - started))
            vectors = self._vectors(raw, export.qp)
            if vectors is not None:
                iterate = scaled.iterate(*export.point(*vectors))
                return Approximation(raw, iterate, interior=True)
            if limits.reached(raw, working_time() - started):
                break
        return Approximation(raw, None)

    def _vectors(self, raw: Any, qp: QP) -> tuple[Array, Array] | None:
        """The backend's x and y, if they are usable."""
        if not isinstance(raw, RawPoint):
            raise BackendError(
                f"{self.name} returned {type(raw).__name__}; a backend returns a RawPoint."
            )
        if raw.x is None:
            return None
        x = np.asarray(raw.x, np.float64)
        y = np.zeros(len(qp.upper)) if raw.y is None else np.asarray(raw.y, np.float64)
        if x.shape != qp.q.shape or y.shape != qp.upper.shape:
            raise BackendError(
                f"{self.name} returned x of shape {x.shape} and y of {y.shape}, "
                f"but A is {qp.A.shape}."
            )
        finite = np.abs(np.append(x, y)).max() < LARGEST_POINT
        return (x, y) if finite and raw.status not in ("infeasible", "unbounded") else None


def _narrowed(saddle: Saddle) -> Saddle:
    """Cut the multipliers' finite bounds to `NARROWED_BOX`, and so the slacks' costs too."""

    def cut(bound: Array) -> Array:
        return np.where(np.isfinite(bound), np.clip(bound, -NARROWED_BOX, NARROWED_BOX), bound)

    f = replace(saddle.f, cost=np.minimum(saddle.f.cost, NARROWED_BOX))
    g = replace(saddle.g, lower=cut(saddle.g.lower), upper=cut(saddle.g.upper))
    return Saddle(f, saddle.A, g)


class _ScaledSaddle:
    """The `saddle` that one side is exported from, in its units, and the way back to the `Dual`.

    The primal has the declaration's own variables and constraints. The dual has no slacks.

    A dual can do without a factor of K. Write a function by its values v, so that its ridge is
    max {cᵀv − cᵀKc/(2·ridge)} over c: K is then the Hessian of the ridge's multipliers.
    """

    def __init__(self, reduction: Reduction, side: str) -> None:
        self._reduction = reduction
        self._side = side
        self._centring = centring(reduction.declaration.problem) if side == "primal" else None
        source = self._centring.reduced if self._centring else reduction.centred
        factors = [function.embedding.gram.factor() for function in source.functions]
        self._kernels: dict[int, Matrix] = {}
        for place, function in enumerate(source.functions):
            if side == "dual" and _suits_kernel(function, factors[place]):
                factors[place], self._kernels[place] = _on_distinct_points(function)
        self._written = WrittenOut(source, factors)
        self._units = expected_units(self._written, reduction, self._kernels)

        problem = self._units.scaled(self._written.problem)
        saddle = Saddle.of(problem)
        self.saddle = replace(saddle, g=replace(saddle.g, hessian=self._hessian(problem.curvature)))

    def _hessian(self, curvature: Array) -> Matrix:
        """The Hessian in λ: diag(curvature), with each ridge's block times K if it has that."""
        of_source = curvature[: self._written.source.terms.size]
        blocks = [sparse.diags_array(of_source, format="csr")]
        for place, terms in self._written.ridge_terms.items():
            size, outputs = terms.shape
            block = self._kernels.get(place, sparse.eye_array(size, format="csr"))
            blocks += [curvature[terms[0, 0]] * block] * outputs  # A ridge's terms share one unit.
        return block_diagonal(blocks)

    def iterate(self, z: Array, multipliers: Array) -> Iterate:
        """The point of the `Dual`, from a z and a λ of the scaled saddle."""
        written, source = self._written, self._written.source
        z = z * self._units.z
        multipliers = multipliers * self._units.multipliers
        coef = source.coef(multipliers[: source.terms.size])
        w: list[Array | None] = []
        for place, function in enumerate(source.functions):
            points, features = function.embedding.points.shape
            if not function.embedding.linear:
                w.append(None)
            elif not function.ridge or self._side == "primal":
                w.append(z[written.weights[place]])
            elif place in self._kernels or features >= points:
                w.append(function.weights_from(coef))
            else:  # The dual's own variables for w: on few features, Σcᵢxᵢ may cancel.
                w.append(multipliers[written.ridge_terms[place]] / function.ridge)
        point = Point(written.to_source @ z, multipliers[: source.terms.size], coef, tuple(w))
        if self._centring:
            point = self._reduction.simplify(self._centring.invert(point))
        else:
            point = self._reduction.uncentred(point)
        return self._reduction.iterate_at(point)


def _suits_kernel(function: UnknownFunction, factor: Matrix) -> bool:
    """Whether K can stand for the factor, and its one triangle has fewer entries."""
    needs_no_w = bool(function.ridge) and not len(function.weights)
    return needs_no_w and len(function.values) ** 2 / 2 < factor.size


def _on_distinct_points(function: UnknownFunction) -> tuple[Matrix, Matrix]:
    """The matrix that gives each point the value of its first copy, and K on those copies."""
    gram = function.embedding.gram
    first = gram.everything if gram.copies is None else gram.copies
    points, group = np.unique(first, return_inverse=True)
    n = len(points)
    # SciPy's conversion of a dense array takes ten times as long as this.
    entries = gram.block(points, points).flatten()
    index = sparse.get_index_dtype(maxval=n * n)
    columns = np.tile(np.arange(n, dtype=index), n)
    starts = n * np.arange(n + 1, dtype=index)
    K = sparse.csr_array((entries, columns, starts), (n, n))
    K.eliminate_zeros()
    return sparse.eye_array(n, format="csr")[group], K
