"""Shim for `svmqp.problems.declarations.cvxpy_problem`."""

from svmqp.problems.declarations.cvxpy_problem import Reading as Reading
