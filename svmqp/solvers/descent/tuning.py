from svmqp.solvers.descent.accuracy import DEPTH as DEPTH
from svmqp.solvers.descent.shrinking import COORDINATE_PENALTY as COORDINATE_PENALTY
