"""Shim for `svmqp.problems.dual_form.simplices`."""

from svmqp.problems.dual_form.simplices import MANY as MANY
from svmqp.problems.dual_form.simplices import Simplices as Simplices
