"""How an optimum moves with its problem: derivatives at one point, and whole paths."""

from svmqp.derivatives.at_optimum import Sensitivity, sensitivity
from svmqp.derivatives.paths import ExactPath, exact_path

__all__ = ["ExactPath", "Sensitivity", "exact_path", "sensitivity"]
