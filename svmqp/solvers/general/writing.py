"""Writes each function of a problem as a matrix times variables, which leaves no kernel."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.curves import Curve, PowerLoss
from svmqp.problems.general_form.problem import Block, Problem, UnknownFunction


class WrittenOut:
    """`problem` is `source` with values = factor·w for each function, and so with no functions.

    Its z is each w, output after output; the source's other variables; and a place for each ‖w‖.
    Its terms are the source's, followed by each w: once for a ridge, and once for a norm.
    """

    def __init__(self, source: Problem, factors: Sequence[Matrix]) -> None:
        self.source = source
        self.factors = factors
        self.weights: list[Array] = []
        """The entries of z that are each function's w, with a column for each output."""
        self.n_weights = 0
        for function, factor in zip(source.functions, factors, strict=True):
            shape = factor.shape[1], function.values.shape[1]
            entries = self.n_weights + np.arange(shape[0] * shape[1])
            self.weights.append(entries.reshape(shape, order="F"))
            self.n_weights += len(entries)
        self._shift = self.n_weights - source.n_values  # How far the other variables move.
        self._first_norm = source.width + self._shift  # The index of the first function's ‖w‖.
        self.to_source = self._substitution()
        """The matrix that turns this z into the source's."""

        A = sparse.coo_array(source.terms.matrix(source.width) @ self.to_source)
        rows = A.row.astype(np.intp)
        columns = A.col.astype(np.intp)
        self._terms = [Affine(rows, columns, A.data, source.terms.offset)]
        self._curvatures = [source.curvature]
        self._curves = [c._replace(columns=c.columns + self._shift) for c in source.curves]
        self.ridge_terms: dict[int, Array] = {}
        """By the place of each function that has a ridge: the terms whose residual is its w."""
        for place, function in enumerate(source.functions):
            self._add_penalties(place, function)
        self.problem = self._assembled()

    def _substitution(self) -> Matrix:
        """The matrix that gives the source's z: factor·w for the values, and a copy of the rest."""
        source = self.source
        others = np.arange(source.n_values, source.width)
        triplets = [(others, others + self._shift, np.ones(len(others)))]
        for function, factor, w in zip(source.functions, self.factors, self.weights, strict=True):
            factor = sparse.coo_array(factor)
            for values, columns in zip(function.values.T, w.T, strict=True):
                triplets.append((values[factor.row], columns[factor.col], factor.data))
            if len(function.weights):
                triplets.append((function.weights.ravel(), w.ravel(), np.ones(w.size)))
        rows, columns, entries = map(np.concatenate, zip(*triplets, strict=True))
        shape = source.width, self._first_norm + len(source.functions)
        return sparse.csr_array((entries, (rows, columns)), shape)

    def _add_penalties(self, place: int, function: UnknownFunction) -> None:
        """Add the terms for a function's ridge, and the curves for its ‖w‖ and ‖w‖²."""
        entries = self.weights[place]
        w = Affine.select(int(entries[0, 0]), entries.size)
        if function.ridge:
            terms = self._add_terms(w, 1 / function.ridge)
            self.ridge_terms[place] = terms.reshape(entries.shape, order="F")
        stand_ins = {power: column + self._shift for column, power in function.norms}
        if not stand_ins:
            return
        length = stand_ins.get(1, self._first_norm + place)
        self._curves.append(Curve(None, self._add_terms(w), np.full(w.size, length)))
        if 2 in stand_ins:
            term = self._add_terms(Affine.select(length, 1))
            self._curves.append(Curve(PowerLoss(2), term, np.array([stand_ins[2]])))

    def _add_terms(self, residuals: Affine, curvature: float = 1.0) -> Array:
        """Append terms whose multipliers are free, and return their numbers."""
        first = sum(part.size for part in self._terms)
        self._terms.append(residuals)
        self._curvatures.append(np.full(residuals.size, curvature))
        return first + np.arange(residuals.size)

    def _assembled(self) -> Problem:
        """The problem with all the terms and curves that have been collected."""
        source = self.source
        terms = Affine.stack(self._terms)
        free = np.full(terms.size - source.terms.size, np.inf)
        variables = [Block("w", 0, (self.n_weights,))]
        for block in source.variables:
            if block.start >= source.n_values:
                variables.append(block._replace(start=block.start + self._shift))
        # The blocks of terms need no names: they only say which terms share a unit.
        starts = source.origin.searchsorted([block.start for block in source.constraints])
        cuts = np.union1d(starts, np.cumsum([part.size for part in self._terms]))
        return Problem(
            terms=terms,
            lower=np.append(source.lower, -free),
            upper=np.append(source.upper, free),
            curvature=np.concatenate(self._curvatures),
            cost=source.cost @ self.to_source,
            constant=source.constant,
            variables=tuple(variables),
            constraints=tuple(Block("", start, (end - start,)) for start, end in pairwise(cuts)),
            origin=np.arange(terms.size),
            declared_curves=tuple(self._curves),
            declared_cones=tuple(source.cones),
        )
