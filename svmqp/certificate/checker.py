"""Checks a point against its data and declaration, with g computed afresh from the kernel."""

from dataclasses import dataclass, replace

import numpy as np

from formulations.contract import Array
from svmqp.certificate.conditions import Check, Values, condition, weights_condition
from svmqp.certificate.evaluation import reading_faults
from svmqp.certificate.independent import kernel_faults, worst
from svmqp.certificate.level import level_of
from svmqp.certificate.report import HIGHEST_FLOOR, Condition, KKTReport
from svmqp.certificate.tolerances import CANCELLING_SUM, MARGIN, NEGLIGIBLE_ROUNDING
from svmqp.certificate.transposition import transposition_faults
from svmqp.kernels.extended import ATTAINABLE, LONG_EPS
from svmqp.kernels.gram import EPS
from svmqp.problems.declaration import Declaration
from svmqp.problems.problem import Function, Point
from svmqp.problems.tolerances import TINY


@dataclass(frozen=True)
class Checked:
    report: KKTReport
    point: Point
    level: float
    """The size of g that the residuals were measured against."""


class Checker:
    """Takes the functions' coef and w, and trusts nothing else that a solver has computed."""

    def __init__(self, declaration: Declaration, point: Point, convexity: str) -> None:
        self.declaration, self.problem, self.convexity = declaration, declaration.problem, convexity
        self._coef, self._w = point.coef, point.w
        self._values = values = np.zeros(self.problem.n_values)
        self._faults: list[Condition] | None = None
        self.norms: list[float] = []
        """‖w‖² of each function."""
        for function, w in zip(self.problem.functions, point.w, strict=True):
            gram, coef = function.embedding.gram, point.coef[function.values]
            if w is None:
                products = gram.times(coef if function.shape else coef[:, 0])
                values[function.values] = products.reshape(coef.shape)
                self.norms.append(float(np.vdot(coef, products)))
            else:
                values[function.values] = gram.features @ w
                values[function.weights] = w[: len(function.weights)]
                self.norms.append(float(np.vdot(w, w)))

    def with_values(self, point: Point) -> Point:
        z = np.concatenate([self._values, point.z[len(self._values) :]])
        if not self.problem.is_qp:
            for function, norm2 in zip(self.problem.functions, self.norms, strict=True):
                for column, power in function.norms:
                    z[column] = max(norm2, 0.0) ** (power / 2)
            # Until the slacks are restored, a loss may be outside its domain.
            z = np.nan_to_num(self.problem.with_curves(z), nan=np.nan, posinf=0.0)
        return Point(z, point.multipliers, self._coef, self._w)

    def check(self, point: Point, tol: float, exact: bool) -> Checked:
        """`exact` says that a multiplier which is off its bound at all claims a tight term."""
        point, problem = self.with_values(point), self.problem
        if problem.curves:
            point = replace(point, z=problem.with_curves(point.z))
        y, rows = self.declaration.inputs.data.y, self.declaration.inputs.data.rows
        level = level_of(self.declaration, point, self.norms[0])
        unit, rounding = np.full(problem.n_values, level), np.zeros(problem.width)
        net, gross = problem.forces(point.multipliers)
        found, penalty, dual_penalty, vanishes = [], 0.0, 0.0, True
        for function, w, norm2 in zip(problem.functions, point.w, self.norms, strict=True):
            coef, gram = point.coef[function.values], function.embedding.gram
            for values, own in zip(function.values.T, (coef if w is None else w).T, strict=True):
                rounding[values] = gram.rounding(own, NEGLIGIBLE_ROUNDING * tol * level)
            if function.embedding.extended:
                rounding[function.values] /= ATTAINABLE
            if len(function.weights):
                unit[function.weights] /= function.feature_sizes()[:, None]
            prefix = "" if function is problem.functions[0] else f"{function.name}."
            ridge = quadratic = function.ridge
            if function.norms:
                weights = problem.weights(point.multipliers)
                ridge = function.ridge_at(weights, norm2)
                quadratic += sum(2 * weights[own] for own, power in function.norms if power == 2)
                moved = rounding[function.values] * np.abs(coef) if w is None else EPS * w**2
                for column, power in function.norms:
                    rounding[column] = moved.sum() * (norm2 or 1.0) ** (power / 2 - 1)
                if ridge == np.inf:
                    found.append(_held_at_zero(function, weights, net, gross, f"{prefix}w"))
                    continue
            if ridge or w is None:
                error = np.abs(ridge * coef - net[function.values]).max(axis=1)
                error /= gross[function.values].max() + TINY
                found += [condition("stationarity", f"{prefix}coef", error, MARGIN * EPS, rows)]
            dual_norm2, zero = norm2, not norm2
            if w is not None:
                in_w, dual_norm2, zero = _stationarity_in_w(function, ridge, w, net, gross)
                found.append(in_w._replace(subject=f"{prefix}w"))
            penalty += function.ridge / 2 * norm2
            dual_penalty += quadratic / 2 * dual_norm2
            vanishes &= zero
        # With no constant in any constraint, w sets the level. If w is rounding error, so is that.
        if vanishes and y.any() and not (problem.curves or problem.terms.offset.any()):
            rounding[: len(unit)] += unit

        values = Values(unit, rounding, penalty, dual_penalty)
        check = Check(problem, point.z, point.multipliers, values, tol, exact)
        primal, dual, gap = check.objectives()
        found = [*check.constraints(rows), *found, *check.stationarity(rows), gap]
        if any(function.embedding.extended for function in problem.functions):
            found = _measured(found, 2 * EPS * float(np.abs(self._values).max()) / level)
        if self._faults is None:  # Later points differ from the first only in b and the like.
            self._faults = kernel_faults(self.declaration, point, level)
            self._faults += reading_faults(self.declaration, point, self.norms)
            if (columns := self.declaration.dual_columns) is not None:
                self._faults += worst(transposition_faults(self.declaration, columns))
        if np.isfinite([primal, dual]).all():  # An overflow is no fault of the reading.
            found += self._faults
        return Checked(KKTReport(tuple(found), tol, primal, dual, self.convexity), point, level)


def _measured(found: list[Condition], storage_error: float) -> list[Condition]:
    """Residuals from long double are known better than float64's floor says. They may pass if,
    with the error of that measurement added, they stay under the highest floor."""
    error = storage_error + 2 * max(c.floor for c in found) * LONG_EPS / EPS
    if not error < HIGHEST_FLOOR / 2:
        return found
    capped = [c._replace(floor=min(c.floor, HIGHEST_FLOOR - error)) for c in found]
    return capped if max(c.residual for c in found) <= HIGHEST_FLOOR - error else found


def _held_at_zero(
    function: Function, weights: Array, net: Array, gross: Array, subject: str
) -> Condition:
    """w = 0 is stationary if the pull on it is within the weight on ‖w‖."""
    weight = next(float(weights[column]) for column, power in function.norms if power == 1)
    gram, own = function.embedding.gram, net[function.values]
    size = float(np.linalg.norm(gram.lengths @ gross[function.values])) + TINY
    if (pull := function.weights_from(net)) is not None:
        length, error = float(np.linalg.norm(pull)), EPS * size
    else:
        length = max(float(np.vdot(own, gram.times(own))), 0.0) ** 0.5
        error = EPS * size**2 / max(length, weight)
    unit = max(length, weight)
    floor = MARGIN * error / unit if length + MARGIN * error > weight else 0.0
    return condition("dual feasibility", subject, np.array([(length - weight) / unit]), floor, None)


def _stationarity_in_w(
    function: Function, ridge: float, w: Array, net: Array, gross: Array
) -> tuple[Condition, float, bool]:
    """ridge·w = Σ netᵢxᵢ, feature by feature; the dual's ‖w‖²; and whether w may as well be 0."""
    features = function.embedding.gram.features
    assert features is not None
    used = np.flatnonzero(gross[function.values].any(axis=1))
    rows, values = features[used], function.values[used]
    total, size = rows.T @ net[values], abs(rows).T @ gross[values]
    if len(function.weights):
        total, size = total + net[function.weights], size + gross[function.weights]
    w, total = w.ravel(), total.ravel()
    found, size = weights_condition(ridge * w, total, size.ravel(), len(used))
    if not ridge:
        return found, 0.0, False
    # Where the sum cancels, the w within its rounding error is as good a value of it as any.
    error = CANCELLING_SUM * size / ridge
    nearest = np.clip(w, total / ridge - error, total / ridge + error)
    return found, float(nearest @ nearest), bool((np.abs(w) <= error).all())
