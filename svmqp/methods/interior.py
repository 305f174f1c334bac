"""Mehrotra's interior-point method for a linear kernel with far more rows than features.

Each step solves the normal equations in (w, y), so it costs n·d² whatever C is.
"""

import numpy as np
import scipy.linalg
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.duality.form import Form
from svmqp.methods.iterate import Iterate
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.runtime.compiling import compiled
from svmqp.runtime.threads import map_slices

MAX_STEPS = 200
ACCURACY = 1e-11


@compiled
def _sparse_normal(data: Array, indices: Array, indptr: Array, weight: Array, out: Array) -> None:
    for i in range(len(weight)):
        end = indptr[i + 1]
        for p in range(indptr[i], end):
            row, factor = out[indices[p]], weight[i] * data[p]
            for q in range(p, end):
                row[indices[q]] += factor * data[q]


class _Design:
    """B = [Φ, Eᵀ], stored in the way that makes BᵀΘB cheapest."""

    def __init__(self, form: Form) -> None:
        Phi = form.features()
        n, d = Phi.shape
        if not sparse.issparse(Phi) and d > 32 and np.count_nonzero(Phi) < 0.15 * n * d:
            Phi = sparse.csr_array(Phi)
        self.B: Matrix
        if sparse.issparse(Phi):
            self.B = sparse.hstack([Phi, sparse.csr_array(form.E.T)], format="csr")
            self.B.sort_indices()
            self._pattern = self.B.indices.astype(np.uint32), self.B.indptr.astype(np.uint64)
        else:
            self.B = np.hstack([Phi, form.E.T])
        self.d, self.width = d, self.B.shape[1]

    def normal(self, weight: Array) -> Array:
        """BᵀΘB; only the upper triangle is meaningful."""
        B, width = self.B, self.width

        def part(rows: slice) -> Array:
            total = np.zeros((width, width))
            if sparse.issparse(B):
                indices, indptr = self._pattern
                _sparse_normal(B.data, indices, indptr[rows.start :], weight[rows], total)
                return total
            for start in range(rows.start, rows.stop, tile := max(32768 // width, 512)):
                some = slice(start, min(start + tile, rows.stop))
                scaled = B[some] * np.sqrt(weight[some, None])
                total += scaled.T @ scaled
            return total

        step = max(-(-len(weight) // 8), 8192)
        return np.asarray(sum(map_slices(part, len(weight), step)))


@compiled
def _linearise(state: Array, sides: Array, softness: Array, least: float, weight: Array) -> float:
    """Set each variable's weight in the normal equations; returns Σ slack × multiplier."""
    below, above, z_below, z_above = state[0], state[1], state[2], state[3]
    has_lower, has_upper, gap = sides[0], sides[1], 0.0
    for j in range(len(weight)):
        weight[j] = 1 / (softness[j] + z_below[j] / below[j] + z_above[j] / above[j] + least)
        gap += z_below[j] * below[j] * has_lower[j] + z_above[j] * above[j] * has_upper[j]
    return gap


@compiled
def _direction(state: Array, sides: Array, aims: Array, dx: Array, out: Array) -> float:
    """The change in slacks and multipliers that goes with dx; returns the longest step."""
    steepest = 1e-10
    for side in range(2):
        slack, z, present, aim = state[side], state[2 + side], sides[side], aims[side]
        d_slack, d_z, sign = out[side], out[2 + side], 1.0 - 2 * side
        for j in range(len(dx)):
            d_slack[j] = sign * dx[j] * present[j]
            d_z[j] = (aim[j] - z[j] * d_slack[j]) / slack[j] - z[j]
        for j in range(len(dx)):
            if -d_slack[j] > steepest * slack[j]:
                steepest = -d_slack[j] / slack[j]
            if -d_z[j] > steepest * z[j]:
                steepest = -d_z[j] / z[j]
    return 1 / steepest


def interior_point(form: Form, clock: Clock) -> tuple[Iterate, bool]:
    """The last iterate, and whether a limit cut the method short."""
    design = _Design(form)
    B, d = design.B, design.d
    sides = np.isfinite([form.lower, form.upper]) & (form.lower < form.upper)
    pinned = form.lower == form.upper
    level = form.level(np.zeros(len(form.e))) or 1.0
    width = np.where(sides.all(axis=0), form.upper - form.lower, 2 * level / form.curvature)
    x = np.where(sides[0], form.lower + width / 2, np.where(sides[1], form.upper - width / 2, 0.0))
    x = np.where(pinned, form.lower, x)
    # Rows: the slacks to the lower and upper bounds, then their multipliers. A missing bound has
    # slack 1 and multiplier 0 throughout.
    state = np.vstack([np.where(sides, width / 2, 1.0), sides * level])
    sides, count = sides.astype(np.float64), max(int(sides.sum()), 1)
    wanted = np.concatenate([-(form.base @ form.gram.features), form.e])
    u, ridge = np.zeros(design.width), np.arange(design.width) < d
    weight, change, aims = np.empty(form.size), np.empty_like(state), np.zeros_like(sides)
    shortfall, limited = 1.0, False

    with np.errstate(all="ignore"):
        for _ in range(MAX_STEPS):
            size = float(np.abs(x).max())
            gap = _linearise(state, sides, form.softness, 1e-13 * level / (size or 1.0), weight)
            weight[pinned] = 0
            scale = (form.level(u[d:]) or level) * float(np.abs(x).sum())
            if (gap <= ACCURACY * scale and shortfall < 1e-9) or gap < 1e-30 * level * size > 0:
                break
            g = B @ u + form.softness * x - form.target
            imbalance = x @ B - ridge * u - wanted
            normal = design.normal(weight)
            diagonal = normal.reshape(-1)[:: design.width + 1]
            diagonal += ridge + 1e-15 * diagonal + 1e-300
            factor, failed = scipy.linalg.lapack.dpotrf(normal.T, lower=True)
            if failed:
                break

            aims.fill(0)
            for corrector in (False, True):
                force = aims[0] / state[0] - aims[1] / state[1] - g if corrector else -g
                du, _ = scipy.linalg.lapack.dpotrs(
                    factor, imbalance + (weight * force) @ B, lower=True
                )
                dx = weight * (force - B @ du)
                step = min(0.995 * _direction(state, sides, aims, dx, change), 1.0)
                if not corrector:
                    np.multiply(change[:2], change[2:], out=aims)
                    predicted = (1 - step) * gap + step**2 * float(aims.sum())
                    centring = min(max(predicted, 0) / (gap or 1.0), 1.0) ** 3 * gap / count
                    aims *= -step
                    aims += centring * sides
            if not (np.isfinite(du).all() and step > 1e-12):
                break
            x, u = x + step * dx, u + step * du
            change *= step
            state += change
            shortfall *= 1 - step
            try:
                clock.tick(1)
            except LimitReached:
                limited = True
                break
    return Iterate(form, x, u[d:], u[:d]), limited
