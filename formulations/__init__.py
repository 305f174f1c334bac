"""Margin formulations in plain cvxpy: the contract, and one file per variant."""

from formulations.contract import Data, Failure, Fit, Formulation, Function, KernelMatrix, NewRows
from formulations.epsilon_tube import EpsilonTube
from formulations.errors import InputError, NoSolutionError
from formulations.hard_margin import HardMargin
from formulations.least_squares import LeastSquares
from formulations.least_squares_regression import LeastSquaresRegression
from formulations.nu_margin import NuMargin
from formulations.nu_tube import NuTube
from formulations.one_class import OneClass
from formulations.penalised_intercept import PenalisedIntercept
from formulations.soft_margin import SoftMargin
from formulations.squared_hinge import SquaredHinge
from formulations.structured_margin import Structured, StructuredMargin
from formulations.svdd import SVDD
from formulations.tasks import (
    Classification,
    MultiClassification,
    NoveltyDetection,
    Ordinal,
    Regression,
)

__all__ = [
    "SVDD",
    "Classification",
    "Data",
    "EpsilonTube",
    "Failure",
    "Fit",
    "Formulation",
    "Function",
    "HardMargin",
    "InputError",
    "KernelMatrix",
    "LeastSquares",
    "LeastSquaresRegression",
    "MultiClassification",
    "NewRows",
    "NoSolutionError",
    "NoveltyDetection",
    "NuMargin",
    "NuTube",
    "OneClass",
    "Ordinal",
    "PenalisedIntercept",
    "Regression",
    "SoftMargin",
    "SquaredHinge",
    "Structured",
    "StructuredMargin",
]
