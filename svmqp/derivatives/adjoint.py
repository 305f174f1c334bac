"""Reverse mode: one linear solve that gives a loss's derivative in every argument of a solve.

The loss is S = Σ upstream ⊙ decision values. Let L(u, θ) be the Lagrangian, with u = (z, λ). The
*adjoint point* ū = (z̄, λ̄) is the rate of the optimum as t·S is added to the objective:

    ∇²L · ū = −∇S.

The KKT matrix ∇²L is symmetric, so for any argument θ

    dS/dθ = ∂/∂θ (ūᵀ∇L) + ∂S/∂θ.

The terms, costs and ridges give ūᵀ∇L the part

    λ̄ᵀ(Az + offset − sλ) + λᵀA·z̄ + costᵀz̄ + Σ ridge·⟨w, w̄⟩,

and all that depends on a function's kernel or points, in it and in S, is one `KernelSum`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.decision_rule import DecisionRule, Key
from svmqp.derivatives.kernel_slopes import (
    Kinked,
    expansion,
    gradient_in_gamma,
    gradient_in_points,
    median_point,
)
from svmqp.derivatives.linearisation import Change, Linearisation, PointRate
from svmqp.derivatives.second_order import linear_part, loss_slopes
from svmqp.derivatives.stencil import Stencil
from svmqp.derivatives.tolerances import AGREED, TIED
from svmqp.derivatives.variation import (
    kernel_rate,
    loss_value_rates,
    point_rates,
    ridge_rates,
    same_kernel,
    term_rates,
)
from svmqp.kernels.functions import RBF
from svmqp.kernels.gram import dense, stacked
from svmqp.problems.general_form.problem import Problem, UnknownFunction
from svmqp.runtime.lazy import cached_property


@dataclass
class KernelSum:
    """Σ left ⊙ (k(rows, points) @ coef), for one function f."""

    f: UnknownFunction
    new: Matrix
    left: Array
    coef: Array
    linear_factors: tuple[Array, Array] | None
    """For the linear kernel, U and V such that the gradient in the points is U·Vᵀ."""
    kinks: Kinked

    @cached_property
    def rows(self) -> Matrix:
        """The function's points, followed by the new rows."""
        return stacked([self.f.embedding.points, self.new])

    def rate_through_kernel(self, stencil: Stencil[Problem], j: int) -> float:
        """The sum's rate as the kernel moves and the points stay. f is the problem's function j."""
        if same_kernel(stencil.make(0.0).functions[j], stencil.neighbour.functions[j]):
            return 0.0
        used = np.flatnonzero(self.left.any(axis=1))
        return float(np.sum(self.left[used] * kernel_rate(stencil, j, self.rows[used], self.coef)))

    @cached_property
    def _in_each_argument(self) -> tuple[Array, Array]:
        """The gradients in the first and in the second argument of k(rows, points)."""
        kernel = self.f.embedding.kernel
        points = self.f.embedding.points
        in_first = gradient_in_points(kernel, self.rows, points, self.left, self.coef, self.kinks)
        in_second = gradient_in_points(kernel, points, self.rows, self.coef, self.left, self.kinks)
        return in_first, in_second

    @cached_property
    def in_points(self) -> Array:
        """The gradient in the function's points, which stand in both arguments of k."""
        n = len(self.coef)
        if self.linear_factors:
            U, V = self.linear_factors
            return np.asarray(U @ V.T)
        if self.f.embedding.precomputed:
            return np.asarray(self.left[:n] @ self.coef.T)
        in_first, in_second = self._in_each_argument
        return np.asarray(in_first[:n] + in_second)

    def in_gamma(self, name: str) -> Array:
        """The gradient in the kernel's gamma of this name, with an entry for each feature."""
        kernel = self.f.embedding.kernel
        points = self.f.embedding.points
        if type(kernel) is not RBF or not np.all(kernel.gamma):
            return gradient_in_gamma(kernel, self.rows, points, self.left, self.coef, name)
        # An RBF kernel depends on √γⱼ·xⱼ, so that 2γⱼ·∂/∂γⱼ = Σ xⱼ·∂/∂xⱼ over all points.
        centred = dense(self.rows) - median_point(points)
        radial = sum(
            np.einsum("ij,ij->j", centred[: len(gradient)], gradient)
            for gradient in self._in_each_argument
        )
        return np.asarray(radial / np.array(kernel.gamma) / 2)


class _Dependence(NamedTuple):
    """How S depends on one function: as Σ weights ⊙ values at `new` + norm2_weight·‖w‖²."""

    new: Matrix
    weights: Array
    norm2_weight: float

    @classmethod
    def of(
        cls, f: UnknownFunction, rule: DecisionRule, upstream: Mapping[Key, Array]
    ) -> "_Dependence":
        """Read it from `upstream`, the gradient of S in each thing that the rule reads."""
        weights = upstream.get(("function", f.name), np.empty(0)).reshape(-1, f.values.shape[1])
        new = rule.argument(f.name) if len(weights) else f.embedding.points[:0]
        return cls(new, weights, float(upstream.get(("variable", f"{f.name}.norm2"), 0)))


class Adjoint:
    """The adjoint point of one loss S, with exactly the `tight` terms tight."""

    def __init__(
        self, kkt: Linearisation, rule: DecisionRule, upstream: Mapping[Key, Array], tight: Array
    ) -> None:
        """`upstream` has the gradient of S in each thing that the rule reads."""
        self._kkt = kkt
        problem = kkt.problem
        cost = np.zeros(problem.width)
        for key, columns in rule.columns(kkt, tight).items():
            kind, _ = key  # A function's columns are its b, which is added at every new row.
            cost[columns] += upstream[key] if kind == "variable" else upstream[key].sum(axis=0)
        dependences = [_Dependence.of(f, rule, upstream) for f in problem.functions]

        adjoint = kkt.rate(self._change_by_loss(cost, dependences), tight)
        self._z, self._multipliers = kkt.declared(adjoint)
        self._at_ends = adjoint.at_ends
        self.reads_range = bool(adjoint.at_ends.any())
        """Whether S depends on the middle of a range, which adds the terms `through_ends`."""
        self._w_products = np.array([self._w_product(j, adjoint) for j in range(len(dependences))])
        self.kernel_sums = [
            self._kernel_sum(j, dependence, adjoint) for j, dependence in enumerate(dependences)
        ]

    def along(self, stencil: Stencil[Problem]) -> Array:
        """Terms that add up to dS/dθ, for the θ that the stencil moves.

        They leave out the kernel's dependence on the training rows, which is `in_points` of the
        `kernel_sums`, and the decision rule's own dependence on θ.
        """
        n = self._kkt.problem.n_rows
        rates: list[Any] = [self._rates_of_coefficients(stencil)]
        for j, kernel_sum in enumerate(self.kernel_sums):
            of_other_points = point_rates(stencil, j, first=n)
            if of_other_points is None:
                rates.append(np.zeros(len(kernel_sum.coef) - n))
            else:
                rates.append((kernel_sum.in_points[n:] * of_other_points).sum(axis=1))
            rates.append(kernel_sum.rate_through_kernel(stencil, j))
        return np.hstack(rates)

    def through_ends(self, stencil: Stencil[Problem]) -> Array:
        """The terms of dS/dθ for the moving ends of b's range, on the simplified problem's stencil.

        Each is a term's force on b, times the rate of its distance from its kink while z stays.
        """
        point = self._kkt.point
        simplified = stencil.make(0.0)

        def excess(moved: Problem) -> Array:
            """r − curvature·λ, in which a multiplier on a bound follows it."""
            multipliers = _following_bounds(point.multipliers, simplified, moved)
            return np.asarray(moved.terms(point.z) - moved.tight_residuals(multipliers))

        of_losses = loss_value_rates(stencil, self._kkt.second_order.arguments)
        rates = stencil(excess) + linear_part(simplified.terms)(of_losses)
        return np.asarray(self._at_ends * rates)

    def separates_repeats(self, stencil: Stencil[Problem]) -> bool:
        """Whether dS/dθ would depend on how repeated rows share their multipliers."""
        kkt = self._kkt
        if not (kkt.strict and kkt.repeats.any()):
            return False
        terms = self._resharing * term_rates(stencil)(kkt.outcome.declared.z)
        rounding = TIED * kkt.level * np.abs(self._resharing).max()
        return bool(abs(terms.sum()) > AGREED * np.abs(terms).sum() + rounding)

    @cached_property
    def _resharing(self) -> Array:
        """A random change of the declared multipliers that keeps each set of repeats' total."""
        kkt = self._kkt
        _, multipliers = kkt.declared(replace(kkt.point, z=0 * self._z, multipliers=kkt.trade()))
        return multipliers

    def _change_by_loss(self, cost: Array, dependences: list[_Dependence]) -> Change:
        """The change that adds S to the objective. `cost` is its gradient in the free variables."""
        problem = self._kkt.problem
        point = self._kkt.point
        values = np.zeros(problem.width)
        cost_of_w = {}
        for f, w, dependence in zip(problem.functions, point.w, dependences, strict=True):
            new, weights, norm2_weight = dependence
            if w is not None:
                cost_of_w[f] = new.T @ weights + 2 * norm2_weight * w
                continue
            # A cost ⟨q, w⟩ shifts w by −q/ridge, and so the values by −⟨q, φ⟩/ridge.
            points = new.T if f.embedding.precomputed else f.embedding.points
            q_values = expansion(f.embedding.kernel, points, new, weights)
            q_values = q_values + 2 * norm2_weight * point.z[f.values]
            values[f.values] = -q_values / f.ridge
        zeros = np.zeros(problem.terms.size)
        return Change(cost, values, cost_of_w, zeros, zeros, zeros, np.zeros(len(dependences)))

    def _w_product(self, j: int, adjoint: PointRate) -> float:
        """⟨w, w̄⟩ of function j."""
        point = self._kkt.point
        w = point.w[j]
        adjoint_w = adjoint.w[j]
        if w is not None and adjoint_w is not None:
            return float(np.vdot(w, adjoint_w))
        values = self._kkt.problem.functions[j].values
        return float(np.vdot(point.coef[values], adjoint.z[values]))

    def _kernel_sum(self, j: int, dependence: _Dependence, adjoint: PointRate) -> KernelSum:
        """The part of ūᵀ∇L + S that depends on the kernel of function j.

        It is Σ left ⊙ k(rows, points)·coef. At a training point, left is Aᵀλ̄ + μ·coef, where μ is
        the total weight on ‖w‖². At a new row, it is the gradient of S in the value there.
        """
        problem = self._kkt.problem
        point = self._kkt.point
        f = problem.functions[j]
        coef = point.coef[f.values]
        forces = adjoint.multipliers + adjoint.at_ends
        adjoint_gradient = problem.terms.adjoint(forces, problem.width)[f.values]

        w = point.w[j]
        adjoint_w = adjoint.w[j]
        linear_factors = None
        if w is not None and adjoint_w is not None:
            gradient = problem.weights(point.multipliers)[f.values]
            linear_factors = np.hstack([adjoint_gradient, gradient]), np.hstack([w, adjoint_w])

        norm2_weight = dependence.norm2_weight + adjoint.ridges[j] / 2
        left = np.vstack([adjoint_gradient + norm2_weight * coef, dependence.weights])
        kinks: Kinked = "off the diagonal" if self._kkt.strict else "none"
        return KernelSum(f, dependence.new, left, coef, linear_factors, kinks)

    def _rates_of_coefficients(self, stencil: Stencil[Problem]) -> Array:
        """The rate of ūᵀ∇L through each term, each cost and each ridge, one after the other.

        They are those of the declared problem, in which a term is apt to depend on one row alone.
        """
        point = self._kkt.outcome.declared
        declared = stencil.make(0.0)
        arguments = declared.terms(point.z)
        weights = declared.weights(point.multipliers)

        def multipliers(moved: Problem) -> Array:
            """Those on a bound follow it, and those of a smooth loss follow its slope."""
            followed = _following_bounds(point.multipliers, declared, moved)
            slopes = loss_slopes(moved, arguments, weights)
            for _, terms, _ in declared.loss_curves:
                followed[terms] = slopes[terms]
            return followed

        rates = term_rates(stencil)
        curvature_rates = stencil(lambda moved: moved.curvature) * ~declared.in_curve
        excess_rates = rates(point.z) - curvature_rates * point.multipliers
        excess_rates += linear_part(declared.terms)(loss_value_rates(stencil, arguments))
        of_terms = self._multipliers * excess_rates
        of_terms += stencil(multipliers) * linear_part(declared.terms)(self._z)
        of_terms += multipliers(declared) * linear_part(rates)(self._z)
        of_costs = stencil(lambda moved: moved.cost) * self._z
        of_ridges = ridge_rates(stencil) * self._w_products
        return np.concatenate([of_terms, of_costs, of_ridges])


def _following_bounds(multipliers: Array, problem: Problem, moved: Problem) -> Array:
    """The multipliers, with each that is on a bound of `problem` put on that bound of `moved`."""
    on_bound = [multipliers == problem.lower, multipliers == problem.upper]
    return np.select(on_bound, [moved.lower, moved.upper], multipliers)
