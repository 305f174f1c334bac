"""What a formulation is given, and what it may declare.

A formulation declares `primal`, `dual` or both. Every other method is optional: it tells the
toolkit something that only the variant knows, and has a generic default.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol, TypeAlias

import cvxpy as cp
import numpy as np
from numpy.typing import NDArray

from formulations.equality import same_value
from formulations.errors import InputError

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any
"""A two-dimensional NumPy array or SciPy sparse array."""


@dataclass(frozen=True)
class Data:
    """The training rows that have a positive weight."""

    X: Matrix
    y: Array
    """±1 for two classes, 0 … k − 1 for several, the targets for regression, and otherwise ones."""
    weight: Array
    rows: Array
    """The caller's row number of each row."""
    extras: Mapping[str, Array] = field(default_factory=dict)
    """The caller's per-row arrays, such as a group."""
    k: int = 0
    """The number of classes, if there are classes."""

    @property
    def n(self) -> int:
        return len(self.rows)

    @property
    def total(self) -> float:
        """Σ weight, which stands for n in the textbook formulas."""
        return float(self.weight.sum())


class Function(Protocol):
    """The unknown g(x) = ⟨w, φ(x)⟩ + b of a primal."""

    @property
    def values(self) -> cp.Expression:
        """⟨w, φ(xᵢ)⟩ for each row."""

    @property
    def norm2(self) -> cp.Expression:
        """‖w‖²."""

    @property
    def norm(self) -> cp.Expression:
        """‖w‖."""

    @property
    def b(self) -> cp.Variable:
        """The intercept. A primal that does not use it has none."""

    @property
    def diag(self) -> Array:
        """k(xᵢ, xᵢ) for each row."""

    @property
    def w(self) -> cp.Expression:
        """The weights themselves; linear kernel only."""

    def at(self, Z: Matrix) -> cp.Expression:
        """⟨w, φ(z)⟩ at points that are not training rows."""

    def outputs(self, k: int) -> "Function":
        """k functions on this kernel, which take this one's place: `values` is n × k, `b` has k
        entries, `w` is d × k, and `norm2` is the sum."""

    def another(self, name: str, kernel: Any = None, on: str | None = None) -> "Function":
        """A further function, by default with the solve's kernel on X. `on` names the entry of
        `extras` that holds its points."""


class KernelMatrix(Protocol):
    """The kernel matrix of a dual."""

    def quad(self, coef: cp.Expression) -> cp.Expression:
        """coefᵀK·coef. The argument is the solution's `coef`, sign included.

        With a column for each of several outputs, it is the sum over them.
        """

    @property
    def diag(self) -> Array:
        """k(xᵢ, xᵢ) for each row."""

    def at(self, Z: Matrix) -> "KernelMatrix":
        """Appends these points to the matrix, so that `coef` has entries for them too."""

    def another(self, name: str, kernel: Any = None, on: str | None = None) -> "KernelMatrix":
        """The kernel matrix of a further function."""


@dataclass(frozen=True)
class NewRows:
    """The rows at which a fitted model is to be evaluated."""

    g: Array
    """`f.values + f.b` at these rows."""
    X: Matrix
    extras: Mapping[str, Array]
    variables: Mapping[str, Array]
    """The solution's, by the declaration's names; also "f.norm2", and "NAME.norm2" for each
    further function."""
    functions: Mapping[str, Array]
    """Each further function's `values + b` at these rows, computed only if it is read."""


@dataclass(frozen=True)
class Fit:
    """A solved problem, on the rows of `Data`."""

    g: Array
    """g(xᵢ), intercept included."""
    b: Any
    """A number or, with several outputs, a vector."""
    norm2: float
    pull: Array
    """What each row's own constraints add to its `coef`; zero outside the support."""
    on_margin: Array
    """Whether each row sits exactly at a kink of its loss."""
    variables: Mapping[str, Array]
    multipliers: Mapping[str, Array]
    margin: float = float("nan")
    """The value of y·g at the kink of every row's loss; NaN if there is no single one."""
    alpha: Array | None = None
    """For two classes: the multipliers of each row's terms that push g towards its class."""

    @property
    def active(self) -> Array:
        """Whether each row has any `pull`."""
        return np.asarray(self.pull.reshape(len(self.pull), -1).any(axis=1))


@dataclass(frozen=True)
class Failure:
    """What is known about a solve that ended without a certificate."""

    ray: Array | None
    """A direction of `coef` along which the dual grows without bound, if one was found."""
    features: Callable[[], Matrix]
    """Computes Φ with ΦΦᵀ = K; for the linear kernel this is X."""
    linear: bool


class Formulation:
    """Derive from one of the classes in `formulations.tasks`, or from `Structured`."""

    rowwise: ClassVar[bool] = False
    """The author's statement that the problem is a fixed part plus each row's own terms.

    A row's terms may depend on its own `X`, `y`, `weight`, `extras` and `f.diag`, and on `data.k`.
    Nothing may depend on other rows, their number or their order, as `data.total` or a mean does.
    One reading then serves all problems whose rows are of the same kinds.
    """

    rowwise_given_total: ClassVar[bool] = False
    """The same statement for a problem that also uses `data.total`, as the ν forms do.

    One reading then serves all such problems that have the same total.
    """

    convex: ClassVar[bool] = True
    """False lets the primal have atoms whose curvature is wrong for their place.

    The concave-convex procedure then finds a stationary point, which need not be the optimum.
    """

    grouped_by: ClassVar[str | None] = None
    """The name of an extra whose equal values join rows into one example, such as a bag.

    A weight then counts as repeats of the whole example, whose rows must all have that weight.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """Withdraw an inherited statement from a class that has code which its author never saw."""
        super().__init_subclass__(**options)
        for statement in "rowwise", "rowwise_given_total":
            author = next(base for base in cls.__mro__ if statement in vars(base))
            if any(_may_change_terms(base) for base in cls.__mro__ if base not in author.__mro__):
                setattr(cls, statement, False)
        # `dataclass` keeps these if the class itself has them. Its own would fail on an array.
        if cls.__eq__ is Formulation.__eq__ and cls.__hash__ is Formulation.__hash__:
            for name in "__eq__", "__hash__":
                setattr(cls, name, vars(Formulation)[name])

    def __eq__(self, other: object) -> bool:
        """A dataclass compares by its fields, arrays among them, and any other by identity."""
        mine = _compared_fields(self)
        if mine is None or type(other) is not type(self):
            return NotImplemented
        return same_value(mine, _compared_fields(other))

    def __hash__(self) -> int:
        """That of a frozen dataclass comes from the fields that are one number or text each."""
        values = _compared_fields(self)
        if values is None:
            return object.__hash__(self)
        if not _dataclass_options(self).frozen:
            raise TypeError(f"{type(self).__name__} is unhashable; give it frozen=True.")
        return hash(tuple(filter(np.isscalar, values)))

    def __repr__(self) -> str:
        """As a dataclass prints, for a class that is none. It heads every report."""
        shown = [f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_"]
        return f"{type(self).__name__}({', '.join(shown)})"

    def primal(self, f: Function, data: Data) -> cp.Problem:
        """A problem in the unknown function `f` and any variables of its own."""
        raise NotImplementedError

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        """A problem with the primal's optimal value.

        Name each variable after the primal constraint that it prices, and label the equality
        that gives the intercept `b`.
        """
        raise NotImplementedError

    def declares(self, method: str) -> bool:
        """Whether this formulation has its own `primal`, `dual`, `evaluate` or the like."""
        if method == "dual" and not self.convex:
            return False  # No dual has a non-convex primal's value, least of all an inherited one.
        return getattr(type(self), method) is not getattr(Formulation, method)

    def evaluate(self, new: NewRows) -> Array:
        """g at new rows, where that is not `f.values + f.b`."""
        return new.g

    def check(self, data: Data) -> None:
        """Raise `InputError` if the data rule out a solution. Runs before any kernel work."""

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float | None:
        """The size of g that residuals are measured against; None reads it off the constraints."""
        return None

    def on_margin(self, data: Data, fit: Fit) -> Array:
        """Which rows count as on the margin, of those that have a tight constraint."""
        return fit.on_margin

    def roles(self, data: Data, fit: Fit) -> Array:
        """A word or two for each row's place in the solution."""
        return np.where(fit.active, "support", "inactive")

    def columns(self, data: Data, fit: Fit) -> dict[str, Array]:
        """Further columns of the per-row view."""
        return {"coef": fit.pull, "g": fit.g}

    def summary(self, data: Data, fit: Fit) -> dict[str, float]:
        """Figures that a reader of this variant's solution looks for."""
        return {}

    def score(self, data: Data, g: Array) -> float:
        """How well a regression's g suits these rows, where R² would not say; higher is better."""
        raise NotImplementedError

    def log_odds(self, g: Array) -> Array:
        """The log-odds that g models: of the later class or, with several outputs, of each."""
        raise NotImplementedError

    def explain(self, data: Data, failure: Failure) -> InputError | None:
        """The cause of a failure in the variant's own terms, or None for the generic message."""
        return None

    def decision(self, g: Array, diag: Callable[[], Array]) -> Array:
        """The decision values, from g(x) and, if needed, k(x, x)."""
        return g


def _dataclass_options(instance: Any) -> Any:
    """The arguments of its class's `@dataclass`; None if it has none."""
    return getattr(instance, "__dataclass_params__", None)


def _compared_fields(instance: Any) -> list[Any] | None:
    """The values by which a dataclass compares; None if it is none, or has `eq=False`."""
    options = _dataclass_options(instance)
    if not (options and options.eq):
        return None
    return [getattr(instance, member.name) for member in fields(instance) if member.compare]


def _may_change_terms(cls: type) -> bool:
    """Whether the class defines a method or property, other than one that reads a solved fit."""
    for name, member in vars(cls).items():
        is_code = callable(member) or hasattr(member, "__get__")
        after_solve = name in vars(Formulation) and name not in ("primal", "dual", "check")
        if is_code and not after_solve and not name.startswith("__"):
            return True
    return False


def is_rowwise(formulation: Formulation, given_total: bool = False) -> bool:
    """Whether `rowwise` holds or, with `given_total`, at least `rowwise_given_total`.

    The class counts too, since a dataclass field is inherited. The terms of a non-convex
    formulation depend on the point, and through it on all rows.
    """
    cls = type(formulation)
    stated = cls.rowwise and formulation.rowwise
    if given_total and not stated:
        stated = cls.rowwise_given_total and formulation.rowwise_given_total
    return bool(formulation.convex and stated)
