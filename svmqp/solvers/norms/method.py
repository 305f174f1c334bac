"""Sequential quadratic programming for second-order cones, after Luo and Wächter (2024).

Each round replaces every norm by its tangent, and solves the resulting QP by the native methods,
from the last optimum. Only the norms are approximated, and all kinks are kept. That is Newton's
method on the norms, so the error is squared in each of the last rounds. Five to ten are usual, and
the first need only a rough answer. Unlike theirs, it keeps one cut for each norm and has no line
search, so nothing proves that it converges from afar. The certificate judges, and a general backend
takes over if it has to.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import lsqr

from formulations.contract import Array
from svmqp.problems.dual_form.dual import Dual, Level
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.problem import Point, Problem, UnknownFunction
from svmqp.problems.tolerances import SAME
from svmqp.reductions.chain import Reduction
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.clock import Clock
from svmqp.solvers.attainment import require_attained, require_no_free_ray
from svmqp.solvers.feasible_start import cold_start
from svmqp.solvers.finish import finish
from svmqp.solvers.native import MOST_COUPLING, Stages, is_near
from svmqp.solvers.newton.rays import Unbounded
from svmqp.solvers.newton.smooth_losses import with_exact_slopes, with_losses
from svmqp.solvers.newton.working_sets import newton
from svmqp.solvers.norms.model import TangentModel

NEAR = 1e-2
"""From this error on, each QP is solved exactly. Before, it is solved to the error's square."""
ROUGHEST = 0.1
"""The accuracy of the first QPs, relative to the level."""
ROUGH_ROUNDS = 15
"""Rough answers can keep the error from falling, so later rounds are exact whatever it is."""
MOST_ROUNDS = 40
"""Twice what the hardest problems take."""
MOST_UNSOLVED = 3
"""So many QPs that could not be solved end the method, since each may have taken long."""
ROUNDING = 1e-6
"""An error below this that does not halve in a round is rounding error."""


def has_norms(problem: Problem) -> bool:
    """Whether the problem has a Euclidean norm: of a function's w, or of some residuals."""
    return bool(problem.norm_curves) or problem.has_norms_of_w


def norm_obstacle(problem: Problem, dual: Dual) -> str | None:
    """Why this method does not suit a problem with norms, if it does not."""
    all_linear = all(function.embedding.linear for function in problem.functions)
    if all_linear and not problem.has_norms_of_w:
        return "it has second-order cones and no kernel, which suits a sparse factorisation"
    in_norms = np.zeros(problem.terms.size, bool)
    norms = sum(len(function.norms) for function in problem.functions)
    for curve in problem.norm_curves:
        in_norms[curve.terms] = True
        norms += len(np.unique(curve.columns))
    # A norm adds the equalities of N and t, and its cut joins those of all the variables inside.
    joined = np.flatnonzero(abs(dual.E) @ in_norms)
    count = len(np.union1d(dual.coupling, joined)) + 2 * norms
    if count > MOST_COUPLING:
        return f"its cones make {count:,} equalities share variables, which suits a factorisation"
    return None


class SequentialQP:
    """The `Method` for a problem with norms."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction = reduction
        self.steps = 0
        # The reductions gave a ridge to each function that has only a norm.
        narrowed = reduction.dualisation.problem
        pairs = zip(narrowed.functions, reduction.simplified.functions, strict=True)
        functions = tuple(replace(function, ridge=declared.ridge) for function, declared in pairs)
        level = reduction.dual.level(np.zeros(len(reduction.dual.e))) or 1.0
        ridge = _first_ridge(reduction.dualisation, level)
        self._model = TangentModel(replace(narrowed, functions=functions), ridge, level)
        self._rounds = 0
        self._unsolved = 0
        self._error = math.inf
        self._accuracy_met = math.inf

    def refine(self, accuracy: float, clock: Clock) -> bool:
        """Take rounds until each norm's error is at most `accuracy`, and say whether it is."""
        accuracy = max(accuracy, SAME)
        while accuracy < self._accuracy_met and self._rounds < MOST_ROUNDS:
            if self._unsolved >= MOST_UNSOLVED or math.isnan(self._error):
                break
            previous = self._error
            exact = previous < NEAR or self._rounds >= ROUGH_ROUNDS
            aim = accuracy if exact else min(previous**2, ROUGHEST)
            if not self._round(aim, exact, clock):
                self._unsolved += 1
            if exact and self._error <= accuracy:
                self._accuracy_met = accuracy
            elif exact and previous / 2 <= self._error < ROUNDING:
                break
        return self._accuracy_met <= accuracy

    def _round(self, accuracy: float, exact: bool, clock: Clock) -> bool:
        """Solve the next QP, measure the point where that ends, and say whether it was solved."""
        start = self._model.advance() if self._rounds else None
        self._rounds += 1
        step = _dualised(self._model)
        stages = Stages(step.restrict(start) if start else cold_start(step.reduced), clock)
        try:
            if stages.dual.losses:
                return self._solve_with_losses(step, stages.iterate, accuracy, clock)
            return self._solve_exactly(stages, accuracy) if exact else stages.run(enough=accuracy)
        except Unbounded as unbounded:
            # Beside another function, one with a huge ridge could pass for one that cannot move.
            if self._rounds == 1 or len(step.problem.functions) == 1:
                raise Unbounded(self._in_own_dual(step, unbounded.ray)) from None
            return False
        finally:
            self._error = self._model.measure(step.invert(with_exact_slopes(stages.iterate)))

    def _solve_exactly(self, stages: Stages, accuracy: float) -> bool:
        """Get near the QP's optimum, unless the start is near already, and finish."""
        if not is_near(stages.iterate):
            stages.run()
        stages.iterate.undecided = None  # No certificate follows, to check the other variables.
        finished = finish(stages.iterate, accuracy, stages.clock)
        self.steps += finished.steps
        return finished.solved

    def _solve_with_losses(
        self, step: Dualisation, iterate: Iterate, accuracy: float, clock: Clock
    ) -> bool:
        """Take Newton steps. A ray of the QP's free variables, t among them, is the problem's."""
        finished = newton(iterate, accuracy, clock, warm=self._rounds > 1)
        self.steps += finished.steps
        if not finished.solved:
            require_no_free_ray(step, iterate.y)
        require_attained(step, iterate)
        return finished.solved

    def _in_own_dual(self, step: Dualisation, ray: Array) -> Array:
        """A ray of the QP's dual as one of the problem's, through their multipliers."""
        whole = self.reduction.dualisation
        return np.asarray(self._model.multipliers(ray / step.scale) * whole.scale)

    @np.errstate(all="ignore")  # A point that is far off may be outside a loss's domain.
    def point(self) -> Point:
        """The last optimum, as a point of the simplified problem."""
        reduction = self.reduction
        point = reduction.widened(self._model.solution())
        for place in self._model.slack_functions():
            _use_least_coef(reduction.simplified.functions[place], point.w[place], point.coef)
        return point


def _use_least_coef(function: UnknownFunction, w: Array | None, coef: Array) -> None:
    """Give a linear function the shortest coef with Xᵀcoef = w, in place."""
    if w is not None and not len(function.weights):
        for values, of_output in zip(function.values.T, w.T, strict=True):
            coef[values] = lsqr(function.embedding.points.T, of_output, atol=0, btol=0)[0]


def _first_ridge(step: Dualisation, level: float) -> float:
    """The ridge at which a typical row can move g by the level, as in a soft margin with C = 1."""
    dual = step.reduced
    sizes = np.abs([dual.lower, dual.upper, dual.widths])[:, dual.M.in_kernel]
    widths = sizes.max(axis=0, where=np.isfinite(sizes), initial=0)
    widths = widths[widths > 0]
    if not len(widths):
        return step.ridge
    return step.ridge * float(np.median(widths)) * dual.typical_diagonal / level


def _dualised(model: TangentModel) -> Dualisation:
    """The dual of the model's QP, with its smooth losses. The tangents have no say in its level."""
    step = Dualisation(model.qp())
    dual = with_losses(step) if step.problem.curves else step.reduced
    own_terms = dual.M.in_kernel & (np.arange(dual.size) < model.size)
    step.reduced = replace(dual, level=Level.of(dual.target, dual.E, own_terms))
    return step
