"""KKT reports on other people's problems and models."""

from svmqp.auditing.cvxpy_problems import check_kkt
from svmqp.auditing.fitted_models import audit
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.auditing.report import AuditReport

__all__ = ["AuditReport", "ForeignFunction", "ForeignModel", "audit", "check_kkt"]
