"""Penalties and losses as researchers write them, some in more than one way."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

import svmqp

PENALTIES = {
    "ridge": lambda f: (f.norm2 / 2, []),
    "‖w‖₁": lambda f: (cp.norm1(f.w), []),
    "elastic net": lambda f: (cp.norm1(f.w) + f.norm2 / 2, []),
    "fused": lambda f: (cp.norm1(f.w) / 2 + cp.norm1(cp.diff(f.w)) / 2, []),
    "w ≥ 0": lambda f: (f.norm2 / 2, [f.w >= 0]),
    "‖w‖₁ by bounds": lambda f: (cp.sum(t := cp.Variable(f.w.shape)), [f.w <= t, -t <= f.w]),
    "‖w‖₁ ≤ 3": lambda f: (0, [cp.norm1(f.w) <= 3]),
    "‖w‖∞": lambda f: (10 * cp.norm_inf(f.w), []),
    "monotone w": lambda f: (f.norm2 / 2, [cp.diff(f.w) >= 0]),
    "none": lambda f: (0, []),
}


def _slack_equalities(r):
    xi, surplus = cp.Variable(r.size, nonneg=True), cp.Variable(r.size, nonneg=True)
    return cp.sum(xi), [xi - surplus == r]


def _through_copies(r):
    copy, xi = cp.Variable(r.size), cp.Variable(r.size)
    return cp.sum(xi), [copy == r, xi >= copy, xi >= 0]


def _largest_slacks(r):
    xi = cp.Variable(r.size, nonneg=True)
    return cp.sum_largest(xi, r.size // 2), [xi >= r]


def _worst_group(r):
    losses = cp.reshape(cp.pos(r), (r.size // 10, 10), order="C")
    return 10 * cp.max(cp.sum(losses, axis=0)), []


def _free_margin(r):
    rho = cp.Variable()
    return cp.sum(cp.maximum(cp.abs(r) - rho, 0)) + r.size * cp.pos(rho) / 2, []


def _smooth_slacks(r):
    xi = cp.Variable(r.size, nonneg=True)
    return cp.sum(xi) + cp.sum_squares(cp.diff(xi)), [xi >= r]


LOSSES = {
    "hinge": lambda r: (cp.sum(cp.pos(r)), []),
    "squared hinge": lambda r: (cp.sum_squares(cp.pos(r)), []),
    "hinge by equalities": _slack_equalities,
    "hinge through copies": _through_copies,
    "a constraint for each row": lambda r: (
        cp.sum(xi := cp.Variable(r.size, nonneg=True)),
        [xi[i] >= r[i] for i in range(r.size)],
    ),
    "max": lambda r: (10 * cp.max(cp.pos(r)) + cp.sum(cp.pos(r)) / 10, []),
    "sum_largest": lambda r: (cp.sum_largest(cp.pos(r), r.size // 2), []),
    "sum_largest of slacks": _largest_slacks,
    "worst group": _worst_group,
    "worst of each pair": lambda r: (cp.sum(cp.maximum(r[::2], r[1::2], 0)), []),
    "a free tube": _free_margin,
    "smooth slacks": _smooth_slacks,
    "a budget": lambda r: (0, [cp.sum(cp.pos(r)) <= 0.6 * r.size]),
    "running sums": lambda r: (cp.sum(cp.pos(r)) + cp.norm1(cp.cumsum(r)) / r.size, []),
    "huber": lambda r: (cp.sum(cp.huber(r, 0.5)), []),
}


@dataclass(frozen=True)
class Written(svmqp.Classification):
    penalty: str = "ridge"
    loss: str = "hinge"

    def primal(self, f, data):
        penalty, on_w = PENALTIES[self.penalty](f)
        loss, on_rows = LOSSES[self.loss](1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(penalty + loss), on_w + on_rows)


def noisy_rows(rows, features=20_000, words=40):
    """Sparse rows of unit length, with a tenth of the labels flipped."""
    rng = np.random.default_rng(1)
    places = np.arange(rows).repeat(words), rng.integers(features, size=rows * words)
    values = rng.random(rows * words), np.array(places, np.int32)
    X = normalize(sparse.csr_matrix(values, (rows, features)))
    return X, np.sign(X @ rng.normal(size=features)) * np.where(rng.random(rows) < 0.1, -1, 1)
