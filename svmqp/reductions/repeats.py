"""Merges the variables of repeated rows, which makes a repeat the same thing as a weight."""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import first_copies
from svmqp.problems.affine import scatter
from svmqp.problems.dual import Form


class DuplicateMerge:
    """Copies share their merged value in proportion to their boxes, whatever the backend did."""

    def __init__(self, form: Form, first: Array) -> None:
        leaders = first == np.arange(form.size)
        self.form, self.group = form, (np.cumsum(leaders) - 1)[first]
        self.count = int(leaders.sum())
        soft = form.curvature > 0
        give = np.divide(1, form.curvature, out=np.ones(form.size), where=soft)
        self.reduced = replace(
            form.subset(np.flatnonzero(leaders)),
            lower=self.merge(form.lower),
            upper=self.merge(form.upper),
            curvature=soft[leaders] / self.merge(give),
        )
        self._shares = [
            share / self.merge(share)[self.group]
            for bound in (form.lower, form.upper)
            for share in [np.where(np.isfinite(bound) & (bound != 0), np.abs(bound), give)]
        ]

    def merge(self, x: Array) -> Array:
        return scatter(self.group, x, self.count)

    def split(self, merged: Array) -> Array:
        total = merged[self.group]
        x = total * np.where(total < 0, *self._shares)
        x = np.where(total == self.reduced.lower[self.group], self.form.lower, x)
        return np.where(total == self.reduced.upper[self.group], self.form.upper, x)

    def ambiguous(self, merged: Array) -> Array:
        """Which of the original variables could trade value with a copy."""
        reduced = self.reduced
        inside = (reduced.lower < merged) & (merged < reduced.upper) & (reduced.curvature == 0)
        return np.asarray((inside & (np.bincount(self.group) > 1))[self.group])


def merge_duplicates(form: Form, copies: Array) -> DuplicateMerge:
    """`copies` gives, for each of the first points, the first one equal to it."""
    alias = np.concatenate([copies, form.gram.everything[len(copies) :]])
    form = replace(form, point=alias[form.point])
    bounds = np.column_stack([form.lower, form.upper])
    finite = np.isfinite(bounds)
    # Soft copies stay in proportion only if their boxes shrink as their curvature grows.
    reach = np.where(finite, bounds, 0) * form.curvature[:, None]
    apart = (form.live == 0) | (form.lower > 0) | (form.upper < 0)
    kind = np.column_stack([finite, bounds == 0, form.curvature > 0]) @ 2.0 ** np.arange(5)
    identity = np.where(apart, -1 - np.arange(form.size), form.point)
    key = np.column_stack([identity, kind, form.target, reach, form.E.T])
    first = first_copies(key)
    return DuplicateMerge(form, np.arange(form.size) if first is None else first)
