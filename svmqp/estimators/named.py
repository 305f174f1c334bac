"""The estimators that scikit-learn has, by its names and parameters, and the LS-SVMs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from formulations import (
    EpsilonTube,
    Formulation,
    HardMargin,
    HardTube,
    InputError,
    LeastSquares,
    LeastSquaresRegression,
    NuMargin,
    NuTube,
    OneClass,
    SoftMargin,
    SquaredHinge,
)
from formulations.contract import Array
from svmqp.driver.solution import Solution
from svmqp.estimators import export
from svmqp.estimators.layout import SupportLayout
from svmqp.estimators.parameters import named_kernel, require_choice
from svmqp.estimators.parts import Sample
from svmqp.estimators.probability import ProbabilityClassifier
from svmqp.estimators.single import BaseDetector, BaseRegressor
from svmqp.kernels.functions import Gamma, Kernel


@dataclass(eq=False, repr=False, kw_only=True)
class NamedKernel(SupportLayout):
    """A kernel by scikit-learn's name and parameters, or a kernel object or function."""

    kernel: Any = "rbf"
    degree: int = 3
    gamma: Gamma = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    cache_size: float = 200
    """This and `shrinking` tune LIBSVM, and have no effect here."""

    def make_kernel(self) -> Kernel:
        if isinstance(self.kernel, Kernel):
            self._refuse_second_values()
        return named_kernel(self.kernel, self.degree, self.gamma, self.coef0)

    def _refuse_second_values(self) -> None:
        """Refuse a parameter that was set here, but that the kernel object would override."""
        for name in ("degree", "gamma", "coef0"):
            value = getattr(self, name)
            is_default = np.array_equal(value, getattr(NamedKernel, name))
            agrees = np.array_equal(value, getattr(self.kernel, name, value))
            if not (is_default or agrees):
                raise InputError(
                    f"{name} is {value!r}, but the kernel {self.kernel} has its own. Give it in "
                    f"the kernel, or as kernel__{name}."
                )

    @property
    def _gamma(self) -> Any:
        """The number that gamma came to in the fit. Programs for scikit-learn read it here."""
        return getattr(self.predictor_.f.kernel, "gamma", 0.0)


@dataclass(eq=False, repr=False, kw_only=True)
class _NamedClassifier(ProbabilityClassifier, NamedKernel):
    break_ties: bool = False
    """Accepted for scikit-learn's sake: ties always go by confidence."""

    def to_sklearn(self, probability: bool = False) -> Any:
        """scikit-learn's own fitted classifier, with the same predictions and decision values.

        With `multiclass="ovr"` it is a `OneVsRestClassifier`. It has no `predict_proba`, since
        LIBSVM's probabilities would differ. `probability=True` gives a `CalibratedClassifierCV`
        with this model's probabilities instead; its `predict` takes the likeliest class.
        """
        return export.classifier(self, probability)


@dataclass(eq=False, repr=False, kw_only=True)
class _NamedRegressor(BaseRegressor, NamedKernel):
    def to_sklearn(self) -> Any:
        """scikit-learn's own fitted regressor, with the same predictions."""
        return export.regressor(self)


@dataclass(eq=False, repr=False, kw_only=True)
class SVC(_NamedClassifier):
    """C-support vector classification, with scikit-learn's parameters and attributes.

    It solves `SoftMargin`; `SquaredHinge` with `loss="squared_hinge"`; or `HardMargin` with
    `C=inf`.
    """

    C: float = 1.0
    loss: str = "hinge"

    def make_formulation(self) -> Formulation:
        require_choice("loss", self.loss, "hinge", "squared_hinge")
        if math.inf == self.C:
            return HardMargin()
        return SoftMargin(self.C) if self.loss == "hinge" else SquaredHinge(self.C)


@dataclass(eq=False, repr=False, kw_only=True)
class NuSVC(_NamedClassifier):
    """ν-support vector classification. It solves `NuMargin`, and divides g by the margin ρ."""

    nu: float = 0.5

    def make_formulation(self) -> Formulation:
        return NuMargin(self.nu)


@dataclass(eq=False, repr=False, kw_only=True)
class LSSVC(_NamedClassifier):
    """The least-squares SVM classifier, which solves `LeastSquares`."""

    C: float = 1.0

    def make_formulation(self) -> Formulation:
        return LeastSquares(self.C)


@dataclass(eq=False, repr=False, kw_only=True)
class SVR(_NamedRegressor):
    """ε-support vector regression. It solves `EpsilonTube` or, with `C=inf`, `HardTube`."""

    C: float = 1.0
    epsilon: float = 0.1

    def make_formulation(self) -> Formulation:
        return HardTube(self.epsilon) if math.inf == self.C else EpsilonTube(self.C, self.epsilon)


@dataclass(eq=False, repr=False, kw_only=True)
class NuSVR(_NamedRegressor):
    """ν-support vector regression, which solves `NuTube`."""

    C: float = 1.0
    nu: float = 0.5

    def make_formulation(self) -> Formulation:
        return NuTube(self.C, self.nu)


@dataclass(eq=False, repr=False, kw_only=True)
class LSSVR(_NamedRegressor):
    """The least-squares SVM regressor, which solves `LeastSquaresRegression`."""

    C: float = 1.0

    def make_formulation(self) -> Formulation:
        return LeastSquaresRegression(self.C)


@dataclass(eq=False, repr=False, kw_only=True)
class OneClassSVM(BaseDetector, NamedKernel):
    """The one-class SVM. It solves `OneClass`, and multiplies g by νn, as LIBSVM does."""

    nu: float = 0.5

    def make_formulation(self) -> Formulation:
        return OneClass(self.nu)

    def to_sklearn(self) -> Any:
        """scikit-learn's own fitted `OneClassSVM`, with the same predictions and scores."""
        return export.detector(self)

    def _units(self, solutions: Sequence[Solution], sample: Sample) -> Array:
        formulation = solutions[0].formulation
        assert isinstance(formulation, OneClass)
        return np.array([formulation.nu * sample.weight.sum()])
