"""The structured SVM, which learns to predict argmax over y of ⟨w, Ψ(x, y)⟩.

    minimise    ½‖w‖² + C Σᵢ ξᵢ
    subject to  ⟨w, Ψ(xᵢ, yᵢ) − Ψ(xᵢ, y)⟩ ≥ Δ(yᵢ, y) − ξᵢ  for every i and y.

A model (`model`, `labelling`, `enumerated`) declares Ψ, Δ and inference. A learner
(`cutting_planes`, `block_coordinate`) uses inference to find the constraints that matter.
`certificate` checks the result against all outputs, and `estimator` joins the three.
"""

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
