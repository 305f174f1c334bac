"""Shim for `svmqp.problems.declarations.check_model_variables`."""

from svmqp.problems.declarations.check_model_variables import (
    unpredicted_variable as unpredicted_variable,
)
