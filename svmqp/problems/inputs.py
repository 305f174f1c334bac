"""Shim for `svmqp.problems.arguments.inputs`."""

from svmqp.problems.arguments.inputs import Inputs as Inputs
from svmqp.problems.arguments.inputs import prepare as prepare
from svmqp.problems.arguments.inputs import require_formulation as require_formulation
