"""Equalities that are really slack inequalities, such as |Σαᵢyᵢxᵢⱼ| < 1 for each weight that an L1
penalty holds at zero. Setting them aside leaves a dense system of the size of the model."""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual import FEW_EQUALITIES
from svmqp.problems.iterate import Iterate


def idle_equalities(iterate: Iterate, allowed: Array | bool = True) -> tuple[Array, Array]:
    """The equalities that have a free variable all to themselves, and those variables."""
    form = iterate.form
    if len(form.e) <= FEW_EQUALITIES:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    candidates = np.flatnonzero(iterate.free() & (form.live == 0) & (form.curvature == 0) & allowed)
    present = (form.E != 0)[:, candidates]
    alone = present.sum(axis=0) == 1
    rows, first = np.unique(present.argmax(axis=0)[alone], return_index=True)
    return rows, candidates[alone][first]


class WithoutIdle:
    """`inner` is the problem without them; their multipliers follow from their own variables."""

    def __init__(self, iterate: Iterate, rows: Array, own: Array) -> None:
        form = iterate.form
        self.outer, self.rows, self.own = iterate, rows, own
        self.kept = np.setdiff1d(np.arange(form.size), own)
        self.equalities = np.setdiff1d(np.arange(len(form.e)), rows)
        self.y = np.zeros(len(form.e))
        self.y[rows] = form.target[own] / form.E[rows, own]
        rest = replace(
            form,
            target=form.target - self.y @ form.E,
            E=form.E[self.equalities],
            e=form.e[self.equalities],
        )
        x, y = iterate.x[self.kept], iterate.y[self.equalities]
        self.inner = Iterate(rest.subset(self.kept), x, y, iterate.w)

    def restore(self) -> Array:
        """Carry the inner point over. Returns the variables whose equality was not idle."""
        form, x = self.outer.form, np.zeros(self.outer.form.size)
        x[self.kept], self.y[self.equalities] = self.inner.x, self.inner.y
        wanted = (form.e - form.E @ x)[self.rows] / form.E[self.rows, self.own]
        x[self.own] = np.clip(wanted, form.lower[self.own], form.upper[self.own])
        self.outer.w = self.inner.w
        self.outer.jump(x, self.y)
        return np.asarray(self.own[x[self.own] != wanted])
