"""Shim for `svmqp.problems.declarations.check_prediction_rule`."""

from svmqp.problems.declarations.check_prediction_rule import CLEARLY as CLEARLY
from svmqp.problems.declarations.check_prediction_rule import REMEDY as REMEDY
from svmqp.problems.declarations.check_prediction_rule import RowKinks as RowKinks
from svmqp.problems.declarations.check_prediction_rule import contradiction as contradiction
