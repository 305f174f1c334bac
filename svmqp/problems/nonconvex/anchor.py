"""A point of a non-convex problem: the true value of each expression there, and its tangents."""

from collections.abc import Mapping
from typing import Any

import cvxpy as cp
import numpy as np

from formulations import Classification
from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.kernels.gram import dense
from svmqp.problems.declarations.affine_expressions import constant_value
from svmqp.problems.declarations.placeholders import FunctionPlaceholder
from svmqp.problems.general_form.problem import Problem
from svmqp.problems.nonconvex.majorant import NonconvexProblem, quoted
from svmqp.problems.nonconvex.tangents import MIXED, Tangent, tangent
from svmqp.problems.tolerances import NEGLIGIBLE


class Anchor:
    """The point at which the next convex problem is built.

    Args:
        problem: Any convex problem that was built from `source`, for its functions' kernels.
        variables: By the id of each cvxpy variable, with the placeholders among them. One that is
            missing is as near zero as its sign or its bounds allow.
        directions: By function, its w if the kernel is linear, and otherwise its coef on every
            point. Either has a column for each output. One that is missing is zero.
    """

    def __init__(
        self,
        source: NonconvexProblem,
        problem: Problem,
        variables: Mapping[int, Array],
        directions: Mapping[str, Array],
    ) -> None:
        self.source = source
        self._embeddings = {f.name: f.embedding for f in problem.functions}
        self._variables = dict(variables)
        self._directions = dict(directions)
        for f in source.functions:
            self._drop_if_noise(f)
        self._values: dict[int, Any] = {}
        model = source.functions[0]
        self._level = float(max(np.abs(self.value(part)).max() for part in (model.values, model.b)))

    def _drop_if_noise(self, f: FunctionPlaceholder) -> None:
        """Take w for zero if it is rounding error, so that its direction decides no tangent."""
        noise = NEGLIGIBLE * (np.ptp(f.inputs.data.y) or 1.0)
        known = [part.id for part in f.at_points if part.id in self._variables]
        if known and all(np.abs(self._variables[key]).max() <= noise for key in known):
            self._directions.pop(f.name, None)
            for part in f.in_feature_space:
                self._variables.pop(part.id, None)

    @property
    def objective(self) -> float:
        """The true objective, as one that is minimised."""
        return self.source.sign * float(np.ravel(self.value(self.source.objective))[0])

    @property
    def at_zero(self) -> bool:
        """Whether the model's w is zero."""
        return self._norm2(self.source.functions[0]) == 0

    def value(self, e: Any) -> Any:
        """An expression of `source` at this point. No cvxpy variable is changed."""
        if id(e) not in self._values:
            self._values[id(e)] = self._evaluate(e)
        return self._values[id(e)]

    def _evaluate(self, e: Any) -> Any:
        if e.is_constant():
            return constant_value(e)
        if id(e) in self.source.norms:
            f, power = self.source.norms[id(e)]
            return np.asarray(self._norm2(f) ** (power / 2))
        if not e.args:
            known = self._variables.get(e.id)
            return dense(e.project(np.zeros(e.shape))) if known is None else known
        with np.errstate(all="ignore"):
            value = dense(e.numeric([self.value(argument) for argument in e.args]))
        return np.reshape(value, e.shape, order="F")

    def _norm2(self, f: FunctionPlaceholder) -> float:
        """‖w‖², which for a kernel is coefᵀK·coef."""
        direction = self._directions.get(f.name)
        if direction is None:
            return 0.0
        if f.rows.linear:
            return float(np.vdot(direction, direction))
        values = np.concatenate([self.value(part) for part in f.at_points])
        return max(float(np.vdot(direction, values.reshape(direction.shape))), 0.0)

    def tangent(self, e: Any, side: int = 0) -> Tangent:
        """The tangent of an atom or of a power of ‖w‖. `side` is as in `tangents`."""
        if id(e) in self.source.norms:
            return self._norm_tangent(*self.source.norms[id(e)], side)
        arguments = [dense(self.value(argument)) for argument in e.args]
        if side and self.at_zero and isinstance(e, cp.maximum | cp.minimum):
            # Every piece is a valid bound, so a side may leave a plateau as if all were tied.
            arguments = [np.zeros(e.shape)] * len(arguments)
        touching = tangent(e, arguments, self._level, side)
        if touching is None:
            unknown = np.concatenate([np.ravel(self.value(u)) for u in e.args if u.variables()])
            raise DeclarationError(
                f"svmqp found no finite tangent of {quoted(e)}, whose argument is between "
                f"{unknown.min():g} and {unknown.max():g} at the current point. Add "
                "a small constant to that argument, or give a warm_start inside the atom's domain."
            )
        return touching

    def _norm_tangent(self, f: FunctionPlaceholder, power: int, side: int) -> Tangent:
        """‖w‖ ≥ ⟨u, w⟩/‖u‖ and ‖w‖² ≥ 2⟨u, w⟩ − ‖u‖², where u is the current w.

        w = 0 is a tie, each of whose sides takes a unit vector for u.
        """
        embedding = self._embeddings[f.name]
        at_zero = self._norm2(f) == 0
        if at_zero:
            coef = _opening_coef(f, len(embedding.weight), side)
            u = embedding.points.T @ coef if f.rows.linear else coef
        else:
            u = self._directions[f.name]
        # The bounds hold only with the true ‖u‖, and a start's values may be of another kernel.
        norm2 = float(np.vdot(u, u if f.rows.linear else embedding.gram.times(u)))
        if norm2 <= 0 or (at_zero and not side):
            u = 0 * u
            norm2 = 0.0
        elif at_zero:
            u = u / norm2**0.5
            norm2 = 1.0

        slopes = 2 * u if power == 2 else u / (norm2**0.5 or 1.0)
        slopes = slopes.reshape(-1, *f.shape)
        parts = [slopes] if f.rows.linear else by_variable(f, slopes)
        offset = np.asarray(-norm2 if power == 2 else 0.0)
        return Tangent(tuple(parts), offset, ties=int(at_zero))


def by_variable(f: FunctionPlaceholder, at_points: Array) -> list[Array]:
    """Split an array over all of a function's points: the rows, and then each `at(Z)`."""
    return np.split(at_points, np.cumsum([part.shape[0] for part in f.at_points[:-1]], dtype=int))


def _opening_coef(f: FunctionPlaceholder, n_points: int, side: int) -> Array:
    """The coef of a direction out of w = 0: between the classes' means, or else at random."""
    data = f.inputs.data
    coef = np.random.default_rng(0).normal(size=(n_points, int(np.prod(f.shape))))
    if side == MIXED:
        return coef
    if isinstance(f.inputs.formulation, Classification) and not f.shape:
        class_totals = np.where(data.y > 0, data.weight @ (data.y > 0), data.weight @ (data.y < 0))
        coef[:] = 0
        coef[: data.n, 0] = data.y * data.weight / class_totals
    return side * coef
