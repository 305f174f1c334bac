"""KKT reports on other people's problems and models.

`check_kkt` takes a solved cvxpy problem. `audit` takes a fitted model: `sources` and `scikit`
describe it as a `ForeignModel`, `matching` finds its support vectors among the rows, `points` makes
it a point of its problem, and `comparison` checks that point. Both may need `multipliers` fitted,
and `check_kkt` may need `conic_multipliers`.
"""

from svmqp.auditing.cvxpy_problems import check_kkt
from svmqp.auditing.fitted_models import audit
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.auditing.report import AuditReport

__all__ = ["AuditReport", "ForeignFunction", "ForeignModel", "audit", "check_kkt"]
