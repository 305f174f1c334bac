"""The optima and the adjoints of small problems that differ only in their kernel matrix.

A declaration that does not look at the rows has the same terms r = Az + offset in all episodes that
have the same labels. So it is read once, and they differ only in K. Split A into its columns V on
the values and F on the free variables v. With coef = −(cost_V + Vᵀλ)/ridge, the dual is

    min ½λᵀ(Q + s)λ − (offset − V·K·cost_V/ridge)ᵀλ   subject to   −Fᵀλ = cost_F   and λ in its box,

where Q = VKVᵀ/ridge, s is the curvature, and v are the multipliers of the equalities. If a loss S
has the gradients c̄ in coef and b̄ in v, its adjoint point (see `adjoint`) solves

    [ Q + s   −F ] [ λ̄ ]   [ −V·c̄/ridge ]
    [ −Fᵀ      0 ] [ v̄ ] = [ b̄           ]      on the terms whose λ is off its bounds,

and ∂S/∂K = (Vᵀλ̄)·coefᵀ. At a tie this is the gradient of the piece that the solver has ended on.
"""

from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.certificate.reading_check import misreadings
from svmqp.derivatives.middle import Middle, middle_of_one
from svmqp.derivatives.null_space import solve_saddles
from svmqp.derivatives.variation import Variation, ridge_rates, term_rates
from svmqp.driver.intercepts import Gauge, intercept_range
from svmqp.driver.small.stacks import SLICE_ENTRIES, solve_stack
from svmqp.problems.declarations.check_model_variables import unpredicted_variable
from svmqp.problems.declarations.check_prediction_rule import contradiction
from svmqp.problems.declarations.declaration import Declaration
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.problems.tolerances import JOINED
from svmqp.reductions.chain import Reduction, ReductionChain, simplification
from svmqp.runtime.threads import map_slices

MOST_TERMS = 500
"""With more, dense algebra on all terms costs more than a solve of its own."""


class EpisodePoints(NamedTuple):
    """A z and a λ for each episode, as rows."""

    z: Array
    multipliers: Array

    def take(self, episodes: Array) -> "EpisodePoints":
        """Those of some episodes."""
        return EpisodePoints(self.z[episodes], self.multipliers[episodes])

    def point(self, episode: int) -> Point:
        """One episode's z and λ, which are all that the range of b depends on."""
        return Point(self.z[episode], self.multipliers[episode], np.zeros(0), (None,))


class SharedTerms:
    """One reading of a declaration, in dense arrays, for all episodes with the same labels."""

    def __init__(self, declaration: Declaration, steps: ReductionChain) -> None:
        """`steps` simplify the declared problem."""
        problem: Problem = steps.reduced
        self.declaration = declaration
        self._steps = steps
        self.problem = problem
        self.f = problem.functions[0]
        self.A = problem.terms.matrix(problem.width).toarray()
        self._unit = np.where(problem.slopes > 0, problem.slopes, 1.0)
        """Each term's residual for a change of 1 in g."""
        self.level = float(np.abs(problem.terms.offset / self._unit).max())

        # Each term is about one row, so Q is a part of K times the products of the terms' slopes.
        self._rows = np.maximum(problem.term_rows, 0)
        on_values = self.A[:, self.f.values] / self._unit[:, None, None]
        self._slopes = on_values[np.arange(len(self.A)), self._rows]
        """Each term's slopes in its row's outputs, over its unit."""
        self._products = self._slopes @ self._slopes.T / self.f.ridge
        self._curvature = problem.curvature / self._unit**2
        self._E = -self.A[:, problem.free_columns].T / self._unit
        self._gauge: Gauge | None = None
        """It is the same on every face, and is found on the first."""

    @classmethod
    def read(cls, declaration: Declaration) -> "SharedTerms | None":
        """None unless it is a small QP in one function, that does not look at the rows' features.

        No term may be about more than one row.
        """
        steps = simplification(declaration.problem)
        problem = steps.reduced
        f, *others = problem.functions
        one_kernel = f.ridge and not others and len(f.columns) == problem.n_rows
        reads_rows = "X" in declaration.reads or declaration.placeholders[0].reads_diag
        by_row = ((problem.term_rows >= 0) | (problem.slopes == 0)).all()
        small = problem.terms.size <= MOST_TERMS
        # With no offset, as in a ν form, only the solution tells how large g is.
        has_scale = problem.terms.offset.any()
        if reads_rows or not (problem.is_qp and one_kernel and by_row and small and has_scale):
            return None
        reading = declaration.reading
        if misreadings(reading, np.ones(reading.problem.width)):
            return None
        if declaration.refusal or unpredicted_variable(declaration, problem):
            return None
        return cls(declaration, steps)

    def predicts(self, point: Point) -> bool:
        """Whether values + b is the rule that the terms imply, as a solve judges it at a point."""
        return not contradiction(self.declaration, self._steps.invert(point).z)

    def solve(self, K: Array, tol: float) -> tuple[EpisodePoints, Array]:
        """The certified optima, with b in its middle; and which kernel matrices have one."""
        problem = self.problem
        f = self.f
        unit = self._unit
        count = len(K)
        lower = problem.lower * unit
        upper = problem.upper * unit
        values_of_cost = K @ problem.cost[f.values] / f.ridge
        x, free_variables, certified = solve_stack(
            Q=self._hessian(K),
            target=problem.terms.offset / unit - self._on_terms(values_of_cost),
            lower=lower,
            upper=upper,
            curvature=self._curvature,
            E=self._E,
            e=problem.cost[problem.free_columns],
            tol=tol,
        )
        on_bound = [x == lower, x == upper]
        multipliers = np.select(on_bound, [problem.lower, problem.upper], x / unit)

        points = EpisodePoints(np.zeros((count, problem.width)), multipliers)
        points.z[:, f.values] = K @ self.coef(multipliers)
        points.z[:, problem.free_columns] = free_variables
        points = points.take(certified)
        if f.intercept.size and certified.any():
            self._centre_intercepts(points)
        return points, certified

    def _centre_intercepts(self, points: EpisodePoints) -> None:
        """Put each episode's b where a solve returns it."""
        if self._gauge is None:
            self._gauge = Middle(self.problem, points.point(0), False, self.level).gauge
        points.z[:] = [self._gauge.fixed(z) for z in points.z]
        loose = np.flatnonzero(self._may_have_range(points))
        if len(self._E) == 1:
            shifts, _ = middle_of_one(self.problem, self.A, *points.take(loose))
            points.z[loose, self.problem.free_columns] += shifts
            return
        for episode in loose.tolist():
            points.z[episode] = intercept_range(self.problem, points.point(episode)).z

    def _may_have_range(self, points: EpisodePoints) -> Array:
        """The episodes whose tight terms may leave the free variables a move besides the gauge."""
        assert self._gauge
        E = self._E * self.problem.between(points.multipliers)[:, None]
        ranks = np.linalg.matrix_rank(E @ self._E.T, rtol=JOINED, hermitian=True)
        return np.asarray(ranks + self._gauge.shifts.shape[1] < len(self._E))

    def _hessian(self, K: Array) -> Array:
        """Q in the variables x = λ·unit, for each of a stack of K."""
        Q = K.take(self._rows, axis=-1).take(self._rows, axis=-2)
        Q *= self._products
        return Q

    def coef(self, multipliers: Array) -> Array:
        """−(cost + Aᵀλ)/ridge on the values, as episodes × rows × outputs."""
        cost = self.problem.cost[self.f.values]
        return np.asarray(-(cost + self.forces(multipliers)) / self.f.ridge)

    def _on_terms(self, values: Array) -> Array:
        """V·values over each term's unit, from an array of episodes × rows × outputs."""
        return np.asarray(np.einsum("pjk,jk->pj", values[:, self._rows], self._slopes))

    def adjoints(
        self, K: Array, points: EpisodePoints, in_coef: Array, in_b: Array
    ) -> EpisodePoints:
        """Each episode's adjoint point, for a loss with these gradients in coef and in b."""
        problem = self.problem
        f = self.f
        tight = problem.between(points.multipliers)
        bottom = np.zeros((len(K), len(self._E)))
        x = np.zeros(tight.shape)
        if f.intercept.size:
            bottom, x = self._forces_on_intercepts(points, in_b)
        bottom -= x @ self._E.T
        top = self._on_terms(-(K @ self.forces(x / self._unit) + in_coef) / f.ridge)
        z = np.zeros(points.z.shape)

        def solve_slice(part: slice) -> None:
            """Add the tight terms' part of x for these episodes, and set their v̄."""
            H = self._hessian(K[part])
            np.einsum("pii->pi", H)[:] += self._curvature
            of_tight, of_free = solve_saddles(H, self._E, tight[part], top[part], bottom[part])
            x[part] += of_tight
            z[part, problem.free_columns] = of_free

        map_slices(solve_slice, len(K), max(SLICE_ENTRIES // problem.terms.size**2, 1))
        multipliers = x / self._unit
        z[:, f.values] = -(K @ self.forces(multipliers) + in_coef) / f.ridge
        return EpisodePoints(z, multipliers)

    def _forces_on_intercepts(self, points: EpisodePoints, in_b: Array) -> tuple[Array, Array]:
        """Each episode's b̄ on the free variables, and the x̄ of the terms that limit b's range.

        Those terms hold b in its middle, so they bear the part of b̄ that no tight term can.
        """
        assert self._gauge
        problem = self.problem
        costs = np.zeros(points.z.shape)
        costs[:, self.f.intercept] = in_b[:, None]
        bottom = np.array([self._gauge.neutral(cost) for cost in costs])[:, problem.free_columns]
        x = np.zeros(points.multipliers.shape)
        loose = np.flatnonzero(self._may_have_range(points))
        if len(self._E) == 1:
            _, slopes = middle_of_one(problem, self.A, *points.take(loose))
            x[loose] = bottom[loose] * slopes * self._unit
            return bottom, x
        for episode in loose.tolist():
            point = points.point(episode)
            middle = Middle(problem, point, False, self.level)
            conditions = middle.conditions.matrix(problem.terms.size).toarray() * self._unit
            on_tight = self._E[:, problem.between(point.multipliers)]
            columns = np.hstack([self._E @ conditions.T, on_tight])
            shares = np.linalg.lstsq(columns, bottom[episode])[0]
            x[episode] = shares[: len(conditions)] @ conditions
        return bottom, x

    def forces(self, multipliers: Array) -> Array:
        """Vᵀλ, as episodes × rows × outputs."""
        return np.asarray((multipliers @ self.A)[:, self.f.values])

    def in_parameter(self, name: str, points: EpisodePoints, adjoints: EpisodePoints) -> float:
        """∂S/∂θ for one number θ of the formulation, summed over the episodes.

        It is the rate of  λ̄ᵀ(Az + offset − sλ) + (cost + Aᵀλ)ᵀz̄ + ridge·coefᵀz̄,  in which each λ
        that is on a bound follows it.
        """
        problem = self.problem
        variation = Variation(Reduction(self.declaration), self.declaration.inputs.kernel)
        name = variation.usual_name(name)
        step = variation.unit(name)
        rate_of = variation.stencil(name, step, simplified=True)
        z, multipliers = points

        terms = term_rates(rate_of)
        A_rate = terms.matrix(problem.width).toarray()
        lower_rate = rate_of(lambda moved: np.where(np.isinf(problem.lower), 0, moved.lower))
        upper_rate = rate_of(lambda moved: np.where(np.isinf(problem.upper), 0, moved.upper))
        on_bound = [multipliers == problem.lower, multipliers == problem.upper]
        multiplier_rates = np.select(on_bound, [lower_rate, upper_rate], 0.0)

        excess_rates = z @ A_rate.T + terms.offset - problem.curvature * multiplier_rates
        excess_rates -= rate_of(lambda moved: moved.curvature) * multipliers
        force_rates = multipliers @ A_rate + multiplier_rates @ self.A
        force_rates += rate_of(lambda moved: moved.cost)
        force_rates[:, self.f.values] += ridge_rates(rate_of)[0] * self.coef(multipliers)
        total = np.vdot(adjoints.multipliers, excess_rates) + np.vdot(adjoints.z, force_rates)
        return float(total / step)
