"""What a backend is given, and what it gives back."""

from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from formulations.contract import Array, Matrix

Status = Literal["solved", "inaccurate", "limit", "infeasible", "unbounded", "failed"]


@dataclass(frozen=True)
class QP:
    """min ½xᵀPx + qᵀx  subject to  lower ≤ Ax ≤ upper.

    P (symmetric, both triangles) and A are SciPy CSC matrices. An equality has lower = upper, and
    a missing bound is infinite.
    """

    P: Matrix
    q: Array
    A: Matrix
    lower: Array
    upper: Array


@dataclass(frozen=True)
class Limits:
    """The caller's limits; None leaves the backend's own default."""

    time_limit: float | None = None
    max_iter: int | None = None


@dataclass(frozen=True, eq=False)
class RawPoint:
    """A backend's answer. The certificate takes none of it on trust."""

    x: Array | None
    y: Array | None = None
    """Multipliers with Px + q + Aᵀy = 0, if the backend has them."""
    status: Status = "solved"
    iterations: int = 0


@runtime_checkable
class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def solve(self, qp: QP, limits: Limits) -> RawPoint: ...
