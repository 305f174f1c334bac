"""How the optimum would move if a sum over new rows were added to the objective.

The KKT matrix is symmetric, so the rate of that sum in any argument of the solve is the mixed
derivative of the Lagrangian, in the argument and along this one adjoint point.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.differences import Stencil
from svmqp.derivatives.kernel_slopes import expansion, middle, slopes
from svmqp.derivatives.linearisation import Change, Linearisation
from svmqp.derivatives.rule import Key, Rule
from svmqp.derivatives.second_order import loss_slopes
from svmqp.derivatives.tolerances import AGREED, TIED
from svmqp.derivatives.variation import kernel_rate, point_rates
from svmqp.kernels.functions import RBF, Kernel
from svmqp.kernels.gram import dense, stacked
from svmqp.problems.problem import Function, Problem
from svmqp.runtime.lazy import cached_property


@dataclass
class Pairing:
    """One function's part that depends on its kernel: Σ left ⊙ (k(rows, points) @ coef)."""

    f: Function
    new: Matrix
    left: Array
    coef: Array
    linear: tuple[Array, Array] | None
    """For the linear kernel, two factors of the gradient in the points."""

    @cached_property
    def rows(self) -> Matrix:
        return stacked([self.f.embedding.points, self.new])

    def under(self, kernel: Kernel) -> float:
        used = np.flatnonzero(self.left.any(axis=1))
        values = expansion(kernel, self.rows[used], self.f.embedding.points, self.coef)
        return float(np.vdot(self.left[used], values))

    @cached_property
    def _in_both(self) -> tuple[Array, Array]:
        """The gradients in the rows and in the points, as if those were apart."""
        kernel, points = self.f.embedding.kernel, self.f.embedding.points
        in_rows = slopes(kernel, self.rows, points, self.left, self.coef, True)
        return in_rows, slopes(kernel, points, self.rows, self.coef, self.left, True)

    @cached_property
    def in_points(self) -> Array:
        n = len(self.coef)
        if self.linear or self.f.embedding.precomputed:
            left, right = self.linear or (self.left[:n], self.coef)
            return np.asarray(left @ right.T)
        return np.asarray(self._in_both[0][:n] + self._in_both[1])

    def in_gamma(self, name: str) -> Any:
        kernel, points = self.f.embedding.kernel, self.f.embedding.points
        if type(kernel) is not RBF or not np.all(kernel.gamma):
            return slopes(kernel, self.rows, points, self.left, self.coef, False, name).sum(axis=0)
        # Scaling gamma is stretching all points, by the square root.
        rows = dense(self.rows) - middle(points)
        stretch = sum(np.einsum("ij,ij->j", rows[: len(own)], own) for own in self._in_both)
        return stretch / np.array(kernel.gamma) / 2


class Adjoint:
    def __init__(
        self, at: Linearisation, rule: Rule, upstream: Mapping[Key, Array], tight: Array
    ) -> None:
        """`upstream` has the sum's gradient in each thing that the rule reads."""
        problem, point, self.at = at.problem, at.point, at
        cost, values, cost_of_w = np.zeros(problem.width), np.zeros(problem.width), {}
        for key, columns in rule.columns(at, tight).items():
            cost[columns] += upstream[key] if key[0] == "variable" else upstream[key].sum(axis=0)
        reads = []
        for f, w in zip(problem.functions, point.w, strict=True):
            kernel, points = f.embedding.kernel, f.embedding.points
            weights = upstream.get(("function", f.name), np.empty(0)).reshape(-1, f.values.shape[1])
            new = rule.argument(f.name) if len(weights) else points[:0]
            square = float(upstream.get(("variable", f"{f.name}.norm2"), 0))
            reads.append((f, new, weights, square))
            if w is None:
                own = expansion(kernel, new.T if f.embedding.precomputed else points, new, weights)
                values[f.values] = -(own + 2 * square * point.z[f.values]) / f.ridge
            else:
                cost_of_w[f] = new.T @ weights + 2 * square * w
        none = np.zeros(problem.terms.size)
        rate = at.rate(
            Change(cost, values, cost_of_w, none, none, none, np.zeros(len(reads))), tight
        )
        self._z, self._multipliers = at.declared(rate)

        forces = problem.cost + problem.terms.adjoint(point.multipliers, problem.width)
        pulls = problem.terms.adjoint(rate.multipliers, problem.width)
        self.pairings: list[Pairing] = []
        self._overlaps = np.zeros(len(reads))
        """⟨w, its rate⟩ for each function."""
        for j, (f, new, weights, square) in enumerate(reads):
            w, dw, coef, left = point.w[j], rate.w[j], point.coef[f.values], pulls[f.values]
            if w is None or dw is None:
                self._overlaps[j], linear = np.vdot(coef, rate.z[f.values]), None
            else:
                self._overlaps[j] = np.vdot(w, dw)
                linear = np.hstack([left, forces[f.values]]), np.hstack([w, dw])
            left = np.vstack([left + (square + rate.ridges[j] / 2) * coef, weights])
            self.pairings.append(Pairing(f, new, left, coef, linear))

    def _terms(self, problem: Problem) -> Array:
        """The Lagrangian's derivative along the adjoint point, as the terms of a sum.

        This is the problem as declared, in which each term is apt to depend on one row alone.
        """
        point, first = self.at.outcome.declared, self.at.outcome.reduction.declaration.problem
        residual = problem.terms(point.z) - problem.curvature * point.multipliers * ~first.in_curve
        rates = problem.terms._replace(offset=0 * residual)(self._z)
        on_bound = [point.multipliers == first.lower, point.multipliers == first.upper]
        multipliers = np.select(on_bound, [problem.lower, problem.upper], point.multipliers)
        if first.curves:
            multipliers[first.in_curve] = loss_slopes(problem, first.terms(point.z))[first.in_curve]
        ridges = [f.ridge for f in problem.functions] * self._overlaps
        terms = self._multipliers * residual + multipliers * rates
        return np.concatenate([terms, problem.cost * self._z, ridges])

    @cached_property
    def _trade(self) -> Array:
        trade = replace(self.at.point, z=0 * self._z, multipliers=self.at.trade())
        return self.at.declared(trade)[1]

    def parts_repeats(self, stencil: Stencil[Problem]) -> bool:
        """Whether the rate would depend on how repeats share their multipliers."""
        if not self.at.repeats.any():
            return False
        terms = self._trade * stencil(lambda own: own.terms(self.at.outcome.declared.z))
        rounding = TIED * self.at.level * np.abs(self._trade).max()
        return bool(abs(terms.sum()) > AGREED * np.abs(terms).sum() + rounding)

    def along(self, stencil: Stencil[Problem]) -> Array:
        """The terms of the sum's rate, but for the kernels' dependence on the training rows."""
        rates, n = [stencil(self._terms)], self.at.problem.n_rows
        for j, own in enumerate(self.pairings):
            moves, still = point_rates(stencil, j, n), np.zeros(len(own.coef) - n)
            rates.append(still if moves is None else (own.in_points[n:] * moves).sum(axis=1))
            rates.append(kernel_rate(stencil, j, own.under))
        return np.hstack(rates)
