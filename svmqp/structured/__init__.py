"""The structured SVM: models, learners that know nothing of them, and a certificate."""

from formulations import Structured, StructuredMargin
from svmqp.structured.certificate import StructuredReport, Support, Violation
from svmqp.structured.constraints import Constraints
from svmqp.structured.enumerated import Enumerated
from svmqp.structured.estimator import StructuredSVM
from svmqp.structured.labelling import Chain, Multiclass
from svmqp.structured.model import StructuredModel, all_constraints
from svmqp.structured.training import InferenceError

__all__ = [
    "Chain",
    "Constraints",
    "Enumerated",
    "InferenceError",
    "Multiclass",
    "Structured",
    "StructuredMargin",
    "StructuredModel",
    "StructuredReport",
    "StructuredSVM",
    "Support",
    "Violation",
    "all_constraints",
]
