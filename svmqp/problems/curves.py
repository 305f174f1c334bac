"""Shim for `svmqp.problems.general_form.curves`."""

from svmqp.problems.general_form.curves import LAST_STEP as LAST_STEP
from svmqp.problems.general_form.curves import LEAST_EXPONENT as LEAST_EXPONENT
from svmqp.problems.general_form.curves import PROXIMAL_STEPS as PROXIMAL_STEPS
from svmqp.problems.general_form.curves import Conic as Conic
from svmqp.problems.general_form.curves import Curve as Curve
from svmqp.problems.general_form.curves import Exponential as Exponential
from svmqp.problems.general_form.curves import Logistic as Logistic
from svmqp.problems.general_form.curves import Loss as Loss
from svmqp.problems.general_form.curves import Power as Power
