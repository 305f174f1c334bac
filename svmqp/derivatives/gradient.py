"""The gradient of one number in all the arguments of a solve."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError, NoSolutionError, Regression
from formulations.contract import Array
from svmqp.derivatives.adjoint import Adjoint
from svmqp.derivatives.differences import pull_back, spread
from svmqp.derivatives.forward import Derivative
from svmqp.derivatives.kernel_slopes import slopes
from svmqp.derivatives.linearisation import Linearisation
from svmqp.derivatives.parameters import DATA
from svmqp.derivatives.rule import Rule
from svmqp.derivatives.stencil import NotSmoothError
from svmqp.derivatives.ties import evenly
from svmqp.derivatives.tolerances import AGREED, BAND, TIED
from svmqp.derivatives.variation import Variation
from svmqp.driver.predictor import Named
from svmqp.errors import NotCertifiedError, NotDifferentiableError
from svmqp.kernels.gram import dense, first_copies, row_norms2
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import require_memory
from svmqp.runtime.threads import computing


class Parameters(Named):
    """It does not list one that is at the edge of its range, and reading that says why."""

    def __getitem__(self, name: str) -> Any:
        return self.get_one(name)

    def __repr__(self) -> str:
        return repr(dict(self))


def _along_some(along: Callable[[Array], Array], inside: Array, step: Array) -> Array:
    """`along` a step in only the entries where `inside` holds."""
    whole = np.zeros(inside.shape)
    whole[inside] = step
    return along(whole)


class Gradient:
    """In `parameters`, `X`, `y`, `sample_weight` and `X_new`. Arrays are found when first read."""

    def __init__(
        self,
        at: Linearisation,
        variation: Variation,
        rule: Rule,
        upstream: Array,
        derivative: Callable[[str, Array], Derivative],
        from_zero: Callable[[], Array],
    ) -> None:
        """`from_zero` gives the gradient in the weights where none is quite zero."""
        self._at, self._variation, self._rule, self._upstream = at, variation, rule, upstream
        self._derivative, self._from_zero, self._inputs = derivative, from_zero, variation.inputs
        self._read = {key: rule.gradient(upstream, key) for key in list(rule.reads)}
        self._adjoints: dict[bytes, Adjoint] = {}
        if not at.weak.any():
            self._adjoint(at.free)
        listed: dict[str, Any] = {}
        self.parameters = Parameters("parameter", listed, cache(self._in_parameter))
        for name, (_, value) in variation.parameters.items():
            with suppress(NotSmoothError):
                listed[name] = np.ndim(value) or self.parameters[name]

    def __repr__(self) -> str:
        return f"Gradient(parameters={self.parameters})"

    def _adjoint(self, tight: Array) -> Adjoint:
        if (key := tight.tobytes()) not in self._adjoints:
            self._adjoints[key] = Adjoint(self._at, self._rule, self._read, tight)
        return self._adjoints[key]

    def _trial(self, unit: Array) -> Array | None:
        """At a degenerate point, a gradient exists if the derivative in a random direction does."""
        draw = np.random.default_rng(0)
        return unit * draw.uniform(-1, 1, unit.shape) if self._at.degenerate else None

    @computing()
    def _in(self, name: str, unit: Array, trial: Array | None) -> Array:
        if trial is None:
            return self._by_adjoint(name, unit, self._adjoint(self._at.free))
        derivative = self._derivative(name, trial)
        rates = self._upstream * derivative.under(self._rule)
        if not unit.shape:
            return np.asarray(rates.sum() / trial)
        gradient = self._by_adjoint(name, unit, self._adjoint(derivative.tight))
        parts = np.append(gradient * trial, -rates)
        rounding = TIED * self._at.level * np.abs(self._upstream).sum()
        if abs(parts.sum()) > AGREED * np.abs(parts).sum() + rounding:
            raise self._at.refusal(name, self._at.weak)
        return gradient

    def _by_adjoint(self, name: str, unit: Array, adjoint: Adjoint) -> Array:
        variation = self._variation
        if gamma := variation.plain_gamma(name):
            sums = [pairing.in_gamma(gamma) for pairing in adjoint.pairings]
            return np.asarray(np.sum(sums, axis=0) if unit.shape else sum(map(np.sum, sums)))

        on_X = [pairing for pairing in adjoint.pairings if name == "X" and not pairing.f.on]
        if on_X and self._rule.plain and variation.only_in_kernel(name):
            gradient = np.zeros(unit.shape)
        elif name in DATA or not unit.shape:
            gradient = pull_back(self._along(name, adjoint), unit)
        else:
            gradient = self._by_bands(name, unit, adjoint)
        return np.asarray(gradient + sum(pairing.in_points[: len(unit)] for pairing in on_X))

    def _by_bands(self, name: str, unit: Array, adjoint: Adjoint) -> Array:
        """Entries of like size move together, since larger ones would hide the smaller's effect."""
        bands = np.floor(np.log(unit / unit.min()) / np.log(BAND))
        if not bands.any():
            return pull_back(self._along(name, adjoint), unit)
        gradient = np.zeros(unit.shape)
        for band in np.unique(bands):
            inside = bands == band
            along = partial(_along_some, self._along(name, adjoint), inside)
            gradient[inside] = pull_back(along, unit[inside])
        return gradient

    def _along(self, name: str, adjoint: Adjoint) -> Callable[[Array], Array]:
        """A function from a step in this argument to the terms of the sum's rate."""
        variation, rule = self._variation, self._rule
        straight = None

        def along(step: Array) -> Array:
            # The first direction is random, so what is straight along it is so along all.
            nonlocal straight
            stencil = variation.stencil(name, step, simplified=False, straight=bool(straight))
            if straight is None:
                straight = stencil.straight
            if name not in ("X", "y") and adjoint.parts_repeats(stencil):
                raise self._at.refusal(name)
            if rule.plain:
                return adjoint.along(stencil)
            direct = rule.rate(lambda t: rule({}, variation.moved(name, t * step)), stencil.far)
            return np.append(adjoint.along(stencil), np.vdot(self._upstream, direct))

        return along

    def _in_parameter(self, name: str) -> Any:
        unit = self._variation.unit(name := self._variation.named(name))
        gradient = self._in(name, unit, self._trial(unit))
        return gradient if gradient.shape else float(gradient)

    def _in_rows(self, name: str, unit: Array) -> Array:
        """For X or y, in which repeated rows on the margin have a gradient if they stay repeats."""
        data, square = self._inputs.data, self._inputs.embedding.precomputed and name == "X"
        trial = self._trial(unit)
        trial = trial + trial.T if square and trial is not None else trial
        rows = self._at.rows(self._at.repeats)
        try:
            gradient = self._in(name, unit, trial)
        except NotDifferentiableError:
            if trial is None or (copies := first_copies(np.c_[dense(data.X), data.y])) is None:
                raise
            gradient = self._in(name, unit, trial[copies][:, copies] if square else trial[copies])
            gradient = evenly(gradient, copies, data.weight)
            gradient = evenly(gradient.T, copies, data.weight) if square else gradient
            repeated = data.rows[np.bincount(copies)[copies] > 1]
            rows = np.intersect1d(repeated, self._at.rows(self._at.free | self._at.weak))
        if len(rows):
            warnings.warn(
                f"Rows {rows} are repeats on the margin. The gradient in {name} holds as long as "
                "each row moves together with its copies.",
                stacklevel=4,
            )
        return gradient

    def _through_scale(self) -> tuple[float, float, Array]:
        """A gamma of "scale" is 1/(d·Var X). The gradient in d·Var X, X's mean, and the shares."""
        data, variation = self._inputs.data, self._variation
        slope = sum(self.parameters[name] * variation.value(name) ** 2 for name in variation.scaled)
        share = data.weight / data.total
        return -slope, float((share @ data.X).mean()), share

    @cached_property
    def X(self) -> Array:
        """Dense, since a zero has a gradient too. For a precomputed kernel it is symmetric."""
        inputs, square = self._inputs, self._inputs.embedding.precomputed
        require_memory(*inputs.shape, "The gradient in X", "Use fewer features")
        X = dense(inputs.data.X).astype(np.float64, copy=False)
        gradient = self._in_rows("X", spread(X.ravel()).reshape(X.shape) if square else spread(X))
        if self._variation.scaled:
            slope, mean, share = self._through_scale()
            gradient += 2 * slope * (X - mean) * share[:, None]
        return inputs.spread(inputs.spread(gradient + gradient.T).T / 2 if square else gradient)

    @cached_property
    def y(self) -> Array | None:
        """None unless it is a regression."""
        if not isinstance(self._inputs.formulation, Regression):
            return None
        return self._inputs.spread(self._in_rows("y", spread(self._inputs.data.y)))

    @cached_property
    def sample_weight(self) -> Array:
        """At a weight of zero it is from the right, or NaN if such rows cannot enter gradually."""
        data, X = self._inputs.data, self._inputs.data.X
        gradient = self._in("sample_weight", data.weight, self._trial(data.weight))
        if self._variation.scaled:
            slope, mean, share = self._through_scale()
            by_parts = sparse.issparse(X)
            squares = row_norms2(X) - 2 * mean * X.sum(axis=1) if by_parts else row_norms2(X - mean)
            gradient += slope * (squares - share @ squares) / data.total
        gradient = self._inputs.spread(gradient, np.nan)
        if data.n < len(gradient):
            with suppress(InputError, NoSolutionError, NotCertifiedError, NotDifferentiableError):
                gradient = np.where(np.isnan(gradient), self._from_zero(), gradient)
        return gradient

    @cached_property
    @computing()
    def X_new(self) -> Array:
        rule, point = self._rule, self._at.point
        require_memory(rule.X.shape[0], rule.X.shape[1], "The gradient in X_new", "Give fewer rows")
        X, gradient = dense(rule.X).astype(np.float64, copy=False), np.zeros(rule.X.shape)
        for f, w in zip(self._at.problem.functions, point.w, strict=True):
            if f.on or ("function", f.name) not in self._read:
                continue
            weights, coef = self._read["function", f.name].reshape(len(X), -1), point.coef[f.values]
            if w is not None or f.embedding.precomputed:
                gradient += weights @ (self._inputs.spread(coef) if w is None else w).T
            else:
                gradient += slopes(f.embedding.kernel, X, f.embedding.points, weights, coef, False)
        form = sparse.csr_array if sparse.issparse(rule.X) else np.asarray

        def along(step: Array) -> Array:
            return np.asarray(self._upstream * rule.rate(lambda t: rule({}, X=form(X + t * step))))

        return gradient if rule.plain else gradient + pull_back(along, spread(X))
