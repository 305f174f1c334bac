"""How the optimum would move if a sum over new rows were added to the objective.

The KKT matrix is symmetric, so the rate of that sum in any argument of the solve is the mixed
derivative of the Lagrangian, in the argument and along this one adjoint point.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.kernel_slopes import expansion, middle, slopes
from svmqp.derivatives.linearisation import Change, Linearisation
from svmqp.derivatives.parameters import same_kernel
from svmqp.derivatives.rule import Key, Rule
from svmqp.derivatives.second_order import loss_slopes
from svmqp.derivatives.stencil import Stencil
from svmqp.derivatives.tolerances import AGREED, TIED
from svmqp.derivatives.variation import kernel_rate, point_rates, term_rates
from svmqp.kernels.functions import RBF
from svmqp.kernels.gram import dense, stacked
from svmqp.problems.affine import Affine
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

    def rate_through_kernel(self, stencil: Stencil[Problem], j: int) -> float:
        """This part's rate as the kernel of function j moves, and the points stay."""
        if same_kernel(stencil.make(0.0).functions[j], stencil.neighbour.functions[j]):
            return 0.0
        used = np.flatnonzero(self.left.any(axis=1))
        return float(np.sum(self.left[used] * kernel_rate(stencil, j, self.rows[used], self.coef)))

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

    def _term_rates(self, stencil: Stencil[Problem]) -> Array:
        """The rate of the Lagrangian's derivative along the adjoint point, as the terms of a sum.

        With the adjoint point (z′, λ′), a term is λ′·(Az + offset − s·λ) + λ·Az′. This is the
        problem as declared, in which each term is apt to depend on one row alone.
        """
        point, declared = self.at.outcome.declared, stencil.make(0.0)
        on_bound = [point.multipliers == declared.lower, point.multipliers == declared.upper]
        arguments = declared.terms(point.z)

        def multipliers(problem: Problem) -> Array:
            """Those on a bound follow it, and those of a smooth loss follow its slope."""
            found = np.select(on_bound, [problem.lower, problem.upper], point.multipliers)
            if declared.curves:
                found[declared.in_curve] = loss_slopes(problem, arguments)[declared.in_curve]
            return found

        def along_adjoint(terms: Affine) -> Array:
            return terms._replace(offset=np.zeros(terms.size))(self._z)

        rates = term_rates(stencil)
        softening = stencil(lambda problem: problem.curvature) * ~declared.in_curve
        terms = self._multipliers * (rates(point.z) - softening * point.multipliers)
        terms += stencil(multipliers) * along_adjoint(declared.terms)
        terms += multipliers(declared) * along_adjoint(rates)
        costs = stencil(lambda problem: problem.cost) * self._z
        ridges = stencil(lambda problem: np.array([f.ridge for f in problem.functions]))
        return np.concatenate([terms, costs, ridges * self._overlaps])

    @cached_property
    def _trade(self) -> Array:
        trade = replace(self.at.point, z=0 * self._z, multipliers=self.at.trade())
        return self.at.declared(trade)[1]

    def parts_repeats(self, stencil: Stencil[Problem]) -> bool:
        """Whether the rate would depend on how repeats share their multipliers."""
        if not self.at.repeats.any():
            return False
        terms = self._trade * term_rates(stencil)(self.at.outcome.declared.z)
        rounding = TIED * self.at.level * np.abs(self._trade).max()
        return bool(abs(terms.sum()) > AGREED * np.abs(terms).sum() + rounding)

    def along(self, stencil: Stencil[Problem]) -> Array:
        """The terms of the sum's rate, but for the kernels' dependence on the training rows."""
        rates: list[Any] = [self._term_rates(stencil)]
        n = self.at.problem.n_rows
        for j, own in enumerate(self.pairings):
            moves, still = point_rates(stencil, j, n), np.zeros(len(own.coef) - n)
            rates.append(still if moves is None else (own.in_points[n:] * moves).sum(axis=1))
            rates.append(own.rate_through_kernel(stencil, j))
        return np.hstack(rates)
