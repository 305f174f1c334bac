"""A inputs, read and dualised: the link between a declaration's terms and a solver's point."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from formulations.contract import Array, Formulation
from formulations.errors import InputError
from svmqp.certificate.checker import Checked, Claim, check_model
from svmqp.certificate.convexity import clip_spectrum, convexity
from svmqp.certificate.report import INDEFINITE
from svmqp.errors import DeclarationError, IndefiniteKernelError
from svmqp.kernels.extended import can_extend
from svmqp.kernels.gram import Gram
from svmqp.problems.affine import scatter
from svmqp.problems.inputs import Inputs
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import named
from svmqp.problems.symbolic import read_dual, read_primal
from svmqp.reductions.chain import Dual


class Model:
    def __init__(self, inputs: Inputs, side: str, convexity: str = "") -> None:
        """Reads the declaration of that side."""
        self.inputs, self.side, self.convexity = inputs, side, convexity
        self._declaring = inputs
        self.program = read_primal(inputs) if side == "primal" else read_dual(inputs)
        self.dual = Dual(self.program, inputs.gram)
        self.form = self.dual.form

    @classmethod
    def of(cls, inputs: Inputs, indefinite: str = "error") -> "Model":
        """The model that certificates refer to: the primal, or the dual if that is all there is."""
        if indefinite not in ("error", "clip", "stationary"):
            raise InputError(f'indefinite is {indefinite!r}; give "error", "clip" or "stationary".')
        sides = [side for side in ("primal", "dual") if inputs.formulation.declares(side)]
        if not sides:
            raise DeclarationError(
                f"{type(inputs.formulation).__name__} declares nothing; give it a primal or a dual."
            )
        model = cls(inputs, sides[0])
        try:
            model.convexity = convexity(inputs, model.dual.gram)
        except IndefiniteKernelError:
            if indefinite == "error":
                raise
            if indefinite == "clip":
                return cls.of(clip_spectrum(inputs))
            model.convexity = INDEFINITE
        return model

    def declared_dual(self) -> "Model":
        """The hand-written dual, less the optional methods, which read the primal's variables."""
        model = Model(self.inputs, "dual", self.convexity)
        model.inputs = replace(self.inputs, formulation=Formulation())
        return model

    def extended(self, support: int) -> "Model | None":
        """The same model with its kernel products in long double, where that can be had."""
        inputs = self.inputs
        if inputs.linear or inputs.extended or not inputs.kernel.positive:
            return None
        if not can_extend(inputs.kernel, inputs.data.X, support):
            return None
        model = Model(replace(self._declaring, extended=True), self.side, self.convexity)
        model.inputs = replace(inputs, extended=True)
        return model

    def claim(self, iterate: Iterate, exact: bool) -> Claim:
        dual = self.dual
        stages = dual.multipliers(dual.reduced_multipliers(iterate.x))
        coef = dual.reduced.pull(stages[0])[: self.inputs.data.n] / dual.ridge
        z, w = dual.scalars(iterate.y, iterate.w, coef)
        if exact and w is not None and self.program.n_values > len(coef):
            w = self._pinned(w, stages[0])
        complete = (
            partial(dual.complete, stages=stages)
            if exact
            else partial(self._best_slacks, stages[0])
        )
        return Claim(coef, w, z, stages[-1], exact, complete)

    def _pinned(self, w: Array, reduced: Array) -> Array:
        """A weight that a term of its own holds at a kink is exactly there: L1's zeros are zero."""
        program, n = self.dual.reduced, self.inputs.data.n
        terms, w = program.terms, w.copy()
        holds = (program.lower < reduced) & (reduced < program.upper) & (program.curvature == 0)
        holds &= np.bincount(terms.rows, minlength=terms.size) == 1
        on_w = (n <= terms.columns) & (terms.columns < program.n_values)
        rows, columns, values, offset = terms.entries(holds[terms.rows] & on_w)
        w[columns - n] = -offset[rows] / values + 0.0
        return w

    def _best_slacks(self, reduced: Array, z: Array) -> None:
        """Inexact multipliers do not say which constraints are tight, but the values do."""
        program = self.dual.reduced
        self.dual.complete(
            z, self.dual.multipliers(program.best_response(program.terms(z), reduced))
        )

    def check(self, claim: Claim, tol: float) -> Checked:
        return check_model(self.inputs, self.program, claim, tol, self.convexity)

    def restated(self, iterate: Iterate, source: "Model") -> Iterate:
        """The source's point as a point of this model, with the least multipliers for its coef."""
        claim, program = source.claim(iterate, exact=False), source.program
        scalars = named(program.variables, claim.z)
        if program.intercept is not None:
            scalars["b"] = claim.z[program.intercept]
        return self.iterate_at(
            claim.coef, claim.w, scalars, named(program.constraints, claim.multipliers)
        )

    def cancels(self, iterate: Iterate) -> bool:
        """Whether a row's multipliers offset each other, as α and α* may in a tube of no width."""
        form, x = self.form, iterate.x
        if form.size <= len(form.base):
            return False
        tight = iterate.free() | (np.abs(iterate.gradient()) <= 1e-3 * form.level(iterate.y))
        up, down = (
            scatter(form.point, form.live * (tight & side), len(form.base))
            for side in (x > 0, x < 0)
        )
        return bool((up * down).any())

    def iterate_at(
        self,
        coef: Array,
        w: Array | None,
        variables: Mapping[str, Array],
        multipliers: Mapping[str, Array],
    ) -> Iterate:
        """The point with this coef, whatever made it; it is outside the box if coef requires that.

        Scalars such as b, and the multipliers of constraints that couple rows, go by name.
        """
        dual, program, form = self.dual, self.program, self.dual.unmerged
        given, z = (
            np.zeros(max(dual.reduced.origin.max() + 1, program.terms.size)),
            np.zeros(program.width),
        )
        for blocks, known, vector in (
            (program.constraints, multipliers, given),
            (program.variables, variables, z),
        ):
            for block in blocks:
                if block.name in known and np.shape(known[block.name]) == block.shape:
                    vector[block.span] = np.ravel(known[block.name], order="F")
        own = dual.row >= 0
        x = np.clip(
            -given[dual.reduced.origin] * ~own * dual.scale / dual.ridge, form.lower, form.upper
        )
        missing = coef - dual.reduced.pull(-x * dual.ridge / dual.scale)[: len(coef)] / dual.ridge

        # A row's terms take up its coef in the order of their kinks, and the last takes the rest.
        for sign, bound in ((1, form.upper), (-1, form.lower)):
            waiting = np.flatnonzero(own & (sign * missing[dual.row] > 0))
            waiting = waiting[np.lexsort((-sign * form.target[waiting], dual.row[waiting]))]
            while len(waiting):
                rows = dual.row[waiting]
                first = np.append(True, rows[1:] != rows[:-1])
                turn, last = waiting[first], np.append(first[1:], True)[first]
                wanted = x[turn] + missing[rows[first]]
                over = sign * (wanted - bound[turn])
                full = (np.abs(over) <= 1e-13 * np.abs(wanted)) | ((over > 0) & ~last)
                new = np.where(full, bound[turn], wanted)
                missing[rows[first]] = np.where(over > 1e-13 * np.abs(wanted), wanted - new, 0.0)
                x[turn], waiting = new, waiting[~first]
        if (spare := form.live == 0).any() and program.ridge:
            fix = np.linalg.lstsq(form.E[:, spare], form.e - form.E @ x)[0]
            fix[np.abs(fix) <= 1e-13 * np.abs(x).sum()] = 0
            x[spare] = np.clip(x[spare] + fix, form.lower[spare], form.upper[spare])

        if w is None and self.inputs.linear:
            w = coef @ self.inputs.gram.features
        y = dual.prices_of(z, w, coef)
        if w is not None and dual.shift:
            w = w - dual.shift.total * dual.shift.mean
        x = dual.merge.merge(x) if dual.merge else x
        return Iterate(self.form, x, y, w if program.ridge else None)

    def explicit_gram(self) -> Gram:
        """The Gram matrix to write out: K, unless only its centred form is convex."""
        try:
            convexity(self.inputs, self.inputs.gram)
        except IndefiniteKernelError:
            if not self.dual.shift or self.dual.shift.total:
                raise
            return self.dual.gram
        return self.inputs.gram
