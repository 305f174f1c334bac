"""A model fitted elsewhere, described without reference to the library that fitted it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from formulations import Formulation, InputError, MultiClassification, NuMargin, OneClass
from formulations.contract import Array, Data, Matrix
from svmqp.kernels.functions import Kernel, Linear


@dataclass(frozen=True, eq=False)
class ForeignFunction:
    """g(x) = Σ coefᵢ·k(xᵢ, x) + b, or ⟨w, x⟩ + b: the answer to one problem.

    With k outputs, `coef` and `w` have k columns, and `b` has k entries.
    """

    coef: Array | None = None
    """One per row of X; or one per support vector, if `vectors` or `rows` is given."""
    b: Any = 0.0
    w: Array | None = None
    vectors: Matrix | None = None
    """The support vectors, which are looked up in X."""
    rows: Array | None = None
    """Their row numbers. Beside `vectors`, these are only the first place to look."""
    classes: tuple[Any, ...] | None = None
    """The labels where g < 0 and where g > 0; None for the first means all the others.
    By default, y's two labels in sorted order. For one problem on all classes, all of them."""
    class_weight: Mapping[Any, float] = field(default_factory=dict)
    """Multiplies the weight of each row with that label."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The primal's own, such as rho. Any left out are taken from the optimum."""
    functions: Mapping[str, "ForeignFunction"] = field(default_factory=dict)
    """The further functions. Any left out are taken from the optimum."""
    others: tuple[Matrix, Array] | None = None
    """The points of `f.at` that it uses, and their coef. If None, `coef` goes on with them all."""

    def scaled(self, factor: float) -> "ForeignFunction":
        """The function times a factor."""

        def times_factor(part: Any) -> Any:
            return None if part is None else np.multiply(part, factor)

        return replace(
            self, coef=times_factor(self.coef), w=times_factor(self.w), b=times_factor(self.b)
        )


@dataclass(frozen=True, eq=False)
class ForeignModel:
    """What `audit` needs: the problem that a model claims to solve, and its answer."""

    formulation: Formulation
    kernel: Kernel = field(default_factory=Linear)
    functions: Sequence[ForeignFunction] = ()
    """One, or one for each pair of classes, or one for each class against the rest."""
    libsvm_units: bool = False
    """Whether ν-SVC and one-class coefficients are scaled as LIBSVM and scikit-learn do it."""
    n_rows: int | None = None
    """How many rows it was fitted on, if known."""
    notes: Sequence[str] = ()
    """Lines for the report's heading."""
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The column names of the tables that it was fitted on, if known."""

    @classmethod
    def from_libsvm(  # noqa: PLR0913
        cls,
        formulation: Formulation,
        kernel: Kernel,
        sv_coef: Array,
        rho: Array,
        vectors: Matrix | None = None,
        rows: Array | None = None,
        labels: Sequence[Any] | None = None,
        counts: Sequence[int] | None = None,
        class_weight: Mapping[Any, float] | None = None,
    ) -> Self:
        """From the fields of LIBSVM's `svm_model`, in its own layout, signs and units.

        Args:
            sv_coef: Of shape (classes − 1, support vectors), or (1, support vectors).
            rho: Minus the intercept of each pair of classes.
            vectors: The support vectors; None for a precomputed kernel.
            rows: Their row numbers in X, from 0; needed for a precomputed kernel.
            labels: A classifier's classes, in the model's order.
            counts: How many support vectors each of them has.
        """
        sv_coef = np.atleast_2d(sv_coef)
        rho = np.ravel(rho)
        if labels is None or counts is None:
            only = ForeignFunction(sv_coef[0], -rho[0], vectors=vectors, rows=rows)
            return cls(formulation, kernel, [only], libsvm_units=True)
        of_class = np.split(np.arange(sv_coef.shape[1]), np.cumsum(counts)[:-1])
        functions = []
        for (i, j), offset in zip(combinations(range(len(labels)), 2), rho, strict=True):
            # A support vector has a coefficient against each class but its own, in their order.
            coef = np.concatenate([sv_coef[j - 1, of_class[i]], sv_coef[i, of_class[j]]])
            used = np.concatenate([of_class[i], of_class[j]])[coef != 0]
            functions.append(
                ForeignFunction(
                    coef[coef != 0],
                    -offset,
                    vectors=None if vectors is None else vectors[used],
                    rows=None if rows is None else np.asarray(rows)[used],
                    classes=(labels[j], labels[i]),
                    class_weight=class_weight or {},
                )
            )
        return cls(formulation, kernel, functions, libsvm_units=True)

    @classmethod
    def from_liblinear(
        cls,
        formulation: Formulation,
        w: Array,
        b: Array,
        labels: Sequence[Any],
        class_weight: Mapping[Any, float],
    ) -> Self:
        """From LIBLINEAR's weights, in the order of its `labels`.

        `w` has a column, and `b` an entry, for each label; or for the second of two alone.
        """

        def function(outputs: Any, classes: Any, weights: Mapping[Any, float]) -> ForeignFunction:
            return ForeignFunction(
                b=b[outputs], w=w[:, outputs], classes=tuple(classes), class_weight=weights
            )

        if isinstance(formulation, MultiClassification):
            functions = [function(np.argsort(labels), sorted(labels), class_weight)]
        elif len(labels) == 2:
            functions = [function(np.array(0), labels, class_weight)]
        else:  # A class is weighted in its own problem only, and not among the rest.
            functions = [
                function(np.array(place), (None, label), {label: class_weight.get(label, 1.0)})
                for place, label in enumerate(labels)
            ]
        return cls(formulation, Linear(), functions)

    def in_textbook_units(self, function: ForeignFunction, data: Data) -> ForeignFunction:
        """One of the model's functions, with LIBSVM's scaling undone."""
        if not self.libsvm_units:
            return function
        if isinstance(self.formulation, OneClass):
            return function.scaled(1 / (self.formulation.nu * data.total))
        if isinstance(self.formulation, NuMargin) and function.coef is not None:
            # LIBSVM has divided by ρ, which Σα = ν gives back.
            total = np.abs(function.coef).sum()
            if not total:
                raise InputError("Every coefficient of this ν-SVC is zero, so it has no margin.")
            rho = self.formulation.nu / total
            return replace(function.scaled(rho), variables={"rho": rho})
        return function
