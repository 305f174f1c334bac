"""From the optimum of one problem to a starting point for a related one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.affine import scatter
from svmqp.problems.inputs import Inputs
from svmqp.problems.iterate import Iterate, violation
from svmqp.problems.problem import named
from svmqp.solvers.native.solver import suits_interior_point
from svmqp.solving.model import Model
from svmqp.solving.solution import Solution

FEW_WRONG = 60
"""With more variables on the wrong bound, a fresh interior-point run beats the active set."""


@dataclass(frozen=True)
class Earlier:
    """What an optimum passes on, by the caller's row numbers."""

    coef: Array
    variables: Mapping[str, Array]
    multipliers: Mapping[str, Array]
    end: Array
    """+1 or −1 where coef is as large or as small as its bounds allow, and not zero."""
    values: Array | None = None
    """K·coef, if the kernel is to stay the same; NaN where it is not known."""
    travel: float = 0.0
    """Σ|Δcoef| since the values were last computed afresh."""

    @classmethod
    def of(cls, solution: Solution) -> "Earlier":
        coef = solution.pull if solution.coef is None else solution.coef
        return cls(coef, solution.variables, solution.multipliers, np.zeros(len(coef)))

    @classmethod
    def at(cls, model: Model, iterate: Iterate) -> "Earlier":
        claim, program, spread = (
            model.claim(iterate, exact=False),
            model.program,
            model.inputs.spread,
        )
        coef, (least, most) = claim.coef, _coef_range(model)
        slack = 1e-13 * np.abs(coef)
        end = (1.0 * (coef >= most - slack) - (coef <= least + slack)) * (coef != 0)
        variables = named(program.variables, claim.z)
        if program.intercept is not None:
            variables["b"] = claim.z[program.intercept]
        values = None
        if "values" in vars(iterate) and _carries_values(model):
            form, values = iterate.form, np.full(len(coef), np.nan)
            values[form.point[form.live > 0]] = iterate.values[form.live > 0]
            copies = model.inputs.gram.copies
            values = spread(values if copies is None else values[copies], np.nan)
        multipliers = named(program.constraints, claim.multipliers)
        return cls(spread(coef), variables, multipliers, spread(end), values, iterate.travel)

    def taken(self, rows: Array) -> "Earlier":
        """For a problem whose rows were these; −1 stands for a new row."""
        return replace(
            self,
            coef=np.append(self.coef, 0.0)[rows],
            end=np.append(self.end, 0.0)[rows],
            values=None if self.values is None else np.append(self.values, np.nan)[rows],
        )

    def kept(self, inputs: Inputs, rows: Array) -> "Earlier":
        """With no coef outside these rows, and values to match. `inputs` is the problem it solved."""
        leaving = (self.coef != 0) & ~np.isin(np.arange(len(self.coef)), rows)
        if not leaving.any():
            return self
        gram, gone, values = inputs.gram, np.flatnonzero(leaving[inputs.data.rows]), self.values
        if values is not None:
            values = values - inputs.spread(gram.product(gram.everything, gone, self.coef[leaving]))
        travel = self.travel + float(np.abs(self.coef[leaving]).sum())
        return replace(
            self, coef=self.coef * ~leaving, end=self.end * ~leaving, values=values, travel=travel
        )

    def resized(self, n: int) -> "Earlier":
        rows = np.arange(n)
        return self.taken(np.where(rows < len(self.coef), rows, -1))


def _coef_range(model: Model) -> tuple[Array, Array]:
    """The least and the greatest coef that each row's own terms allow."""
    form, row, n = model.dual.unmerged, model.dual.row, model.inputs.data.n
    own = row >= 0
    least, most = (scatter(row[own], bound[own], n) for bound in (form.lower, form.upper))
    if not model.program.ridge:
        return least, most
    return least + form.base[:n], most + form.base[:n]


def _carries_values(model: Model) -> bool:
    """Whether the form's values are those of the inputs's own kernel, and costly to compute."""
    form = model.form
    plain = (
        not (model.dual.shift or model.inputs.spectrum) and len(form.base) == model.inputs.data.n
    )
    return plain and form.gram.features is None


def warm_iterate(model: Model, earlier: Earlier) -> Iterate | None:
    """A point near the earlier optimum, or None if a cold start will be quicker.

    Coefficients on a bound follow it, and the others grow in proportion, because they are what
    cancels the first ones' sum.
    """
    rows, form = model.inputs.data.rows, model.form
    before, end = earlier.coef[rows], earlier.end[rows]
    least, most = _coef_range(model)
    bound = np.where(end > 0, most, least)
    follows = np.flatnonzero((end != 0) & np.isfinite(bound) & (bound * before > 0))
    growth = float(np.median(bound[follows] / before[follows])) if len(follows) else 1.0
    growth = 1.0 if abs(growth - 1) < 1e-13 else growth
    coef = growth * before
    coef[follows] = bound[follows]

    multipliers = {name: growth * value for name, value in earlier.multipliers.items()}
    iterate = model.iterate_at(coef, None, earlier.variables, multipliers)
    x = np.clip(iterate.x, form.lower, form.upper)
    if iterate.w is not None and (x != iterate.x).any():
        iterate.w = None
    iterate.jump(x, iterate.y)
    if earlier.values is not None and _carries_values(model):
        _carry(model, iterate, growth * before, growth * earlier.values[rows])
        iterate.travel += growth * earlier.travel
    # Grown far past the best multiple of itself, a point is further from the optimum than 0 is.
    if growth > 2 and form.target @ x < 0.6 * (iterate.values @ x):
        return None
    return None if suits_interior_point(form) and wrongly_bound(iterate) > FEW_WRONG else iterate


def wrongly_bound(iterate: Iterate) -> int:
    """How many variables the gradient would take off their bounds."""
    form = iterate.form
    steep = violation(iterate.gradient(), iterate.x, form.lower, form.upper)
    return int(np.count_nonzero((steep > 1e-9 * form.level(iterate.y)) & ~iterate.free()))


def _carry(model: Model, iterate: Iterate, coef: Array, values: Array) -> None:
    """Set the iterate's values from `values` = K·coef, with kernel work only for what differs."""
    form, copies = iterate.form, model.inputs.gram.copies
    now = form.coefficients(iterate.x)
    change = now - (coef if copies is None else scatter(copies, coef, len(coef)))
    changed = np.flatnonzero(np.abs(change) > 4 * EPS * np.abs(now))
    if 2 * len(changed) > np.count_nonzero(now):
        return
    at = np.where(form.live > 0, values[form.point], 0.0)
    at += form.product(changed, change[changed])
    if len(unknown := np.flatnonzero(np.isnan(at))):
        at[unknown] = form.subset(unknown).product(form.gram.everything, now)
    iterate.values, iterate.travel = at, float(np.abs(change).sum() + np.abs(now).sum())
