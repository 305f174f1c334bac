"""Shim for `svmqp.problems.arguments.tables`."""

from svmqp.problems.arguments.tables import columns_of as columns_of
from svmqp.problems.arguments.tables import names_of as names_of
from svmqp.problems.arguments.tables import stated_order as stated_order
