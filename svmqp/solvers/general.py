"""A general backend as a solver: it is given one side of the problem as a QP."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from formulations.contract import Array
from svmqp.errors import BackendError
from svmqp.problems.iterate import Iterate
from svmqp.reductions.chain import Reduction
from svmqp.solvers.backend import Backend, Limits, RawPoint
from svmqp.solvers.qp import DeclaredPrimal, ReducedDual
from svmqp.solvers.solver import Approximation
from svmqp.solvers.tuning import LARGEST_POINT, NARROWED_BOX


@dataclass(frozen=True)
class General:
    backend: Backend
    side: str
    takes_start = False

    @property
    def name(self) -> str:
        return self.backend.name

    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        started = time.perf_counter()
        # Solvers call a problem with a very wide box unbounded; the finish can widen it again.
        for cap in (np.inf, NARROWED_BOX):
            posed = (DeclaredPrimal if self.side == "primal" else ReducedDual)(reduction, cap)
            raw = self.backend.solve(posed.qp, limits.after(time.perf_counter() - started))
            x, y = self._vectors(raw, posed.qp.A.shape)
            if x is not None:
                return Approximation(raw, posed.iterate(x, y), interior=True)
            if limits.reached(raw, time.perf_counter() - started):
                break
        return Approximation(raw, None)

    def _vectors(self, raw: Any, shape: tuple[int, int]) -> tuple[Array | None, Array]:
        """The backend's x, if it is usable, and its y."""
        if not isinstance(raw, RawPoint):
            raise BackendError(
                f"{self.name} returned {type(raw).__name__}; a backend returns a RawPoint."
            )
        y = np.zeros(shape[0]) if raw.y is None else np.asarray(raw.y, np.float64)
        if raw.x is None:
            return None, y
        x = np.asarray(raw.x, np.float64)
        if (y.shape, x.shape) != (shape[:1], shape[1:]):
            raise BackendError(
                f"{self.name} returned x of shape {x.shape} and y of {y.shape}, but A is {shape}."
            )
        finite = np.abs(np.append(x, y)).max() < LARGEST_POINT
        return x if finite and raw.status not in ("infeasible", "unbounded") else None, y
