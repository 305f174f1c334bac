"""Derived duals, and KKT reports on other people's problems and models."""

from svmqp.analysis.auditing import audit
from svmqp.analysis.findings import AuditReport
from svmqp.analysis.foreign import ForeignFunction, ForeignModel

__all__ = ["AuditReport", "ForeignFunction", "ForeignModel", "audit"]
