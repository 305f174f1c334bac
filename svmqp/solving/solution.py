"""What a solve returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from formulations import Formulation
from formulations.contract import Array
from svmqp.certificate.report import KKTReport
from svmqp.errors import DeclarationError
from svmqp.kernels.functions import Kernel
from svmqp.runtime.lazy import cached_property
from svmqp.solvers.finish.degeneracy import Tight
from svmqp.solvers.protocol import RawPoint
from svmqp.solving.predictor import Predictor
from svmqp.tabular import Tabular


@dataclass(frozen=True)
class Stats:
    iterations: int = 0
    """The backend's own."""
    finish_steps: int = 0
    seconds: Mapping[str, float] = field(default_factory=dict)
    """For "read", "backend", "finish" and "certificate"."""

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())


@dataclass(frozen=True, repr=False, eq=False)
class Solution(Tabular):
    """Both sides of a solved problem, in textbook units and by the caller's row numbers."""

    predictor: Predictor
    kkt: KKTReport
    w: Array | None
    """None unless the kernel is linear."""
    coef: Array | None
    """g(x) = Σ coef[i]·k(xᵢ, x) + b. None if the formulation uses `f.w`."""
    b_interval: tuple[float, float]
    """Every intercept in it is optimal."""
    norm2: float
    values: Array
    """⟨w, φ(xᵢ)⟩ for each row, without b; NaN for a row of weight zero."""
    pull: Array
    """What each row's own constraints add to its coef."""
    support: Array
    on_margin: Array
    shared: Array
    """Repeated rows whose multipliers could be split between them in another way."""
    multipliers: Mapping[str, Array]
    variables: Mapping[str, Array]
    summary: Mapping[str, float]
    strictly_convex: bool
    """Whether the objective has a ‖w‖² term, which makes w unique."""
    finished: bool
    """Whether the active set is exact. If not, the support is the backend's guess."""
    side: str
    backend: str
    note: str
    """Why `auto` did not take the native backend."""
    raw: RawPoint
    stats: Stats
    tight: Tight
    stray_intercept: str = ""

    @property
    def formulation(self) -> Formulation:
        return self.predictor.formulation

    @property
    def kernel(self) -> Kernel:
        return self.predictor.kernel

    @property
    def b(self) -> float:
        return self.predictor.b

    @property
    def primal_objective(self) -> float:
        return self.kkt.primal_objective

    @property
    def dual_objective(self) -> float:
        return self.kkt.dual_objective

    @property
    def gap(self) -> float:
        return self.kkt.gap

    @property
    def margin_width(self) -> float:
        """2/‖w‖, times ρ where the margin is at y·g = ρ."""
        return self.summary.get("margin width", 2 / self.norm2**0.5 if self.norm2 > 0 else np.inf)

    @property
    def roles(self) -> Array:
        """Each row's place in the solution; "unused" for a row of weight zero."""
        roles = np.full(len(self.values), "unused", object)
        roles[self.kkt.row_view["row"]] = self.kkt.row_view["role"]
        return roles

    @property
    def ties(self) -> Array:
        """Rows on the margin with no multiplier, and repeated rows that share one."""
        return np.union1d(np.setdiff1d(self.on_margin, self.support), self.shared)

    @cached_property
    def unique(self) -> bool:
        """Whether no other multipliers are optimal."""
        return not len(self.shared) and not self.tight.tradable()

    def decision_function(self, X: Any) -> Array:
        return self.predictor.decision_function(X)

    def require_intercept(self) -> None:
        """Refuse to predict with a g whose intercept the declaration keeps somewhere else."""
        if self.stray_intercept:
            name = type(self.formulation).__name__
            raise DeclarationError(f"{name} cannot predict: {self.stray_intercept}.")

    def predict(self, X: Any) -> Array:
        self.require_intercept()
        return self.predictor.predict(X)

    def heading(self) -> list[str]:
        lines = [f"{self.formulation} with {self.kernel}: {self.side} on {self.backend}"]
        return [*lines, *filter(None, [self.note]), *self.kkt.heading()]

    def records(self) -> list[dict[str, Any]]:
        low, high = self.b_interval
        figures = {
            "primal objective": self.primal_objective,
            "dual objective": self.dual_objective,
            "b": self.b,
            **({"optimal b": f"[{low:.9g}, {high:.9g}]"} if low < high else {}),
            "support vectors": len(self.support),
            "on the margin": len(self.on_margin),
            **({"ties": len(self.ties)} if len(self.ties) else {}),
            **self.summary,
        }
        return [{"figure": name, "value": value} for name, value in figures.items()]
