"""Derived duals, and KKT reports on other people's problems and models."""

from svmqp.analysis.auditing import audit
from svmqp.analysis.derivation import DerivedDual, derive_dual
from svmqp.analysis.findings import AuditReport
from svmqp.analysis.foreign import ForeignFunction, ForeignModel
from svmqp.analysis.problems import check_kkt

__all__ = [
    "AuditReport",
    "DerivedDual",
    "ForeignFunction",
    "ForeignModel",
    "audit",
    "check_kkt",
    "derive_dual",
]
