"""Shim for `svmqp.problems.general_form.problem`."""

from svmqp.problems.general_form.problem import Block as Block
from svmqp.problems.general_form.problem import Function as Function
from svmqp.problems.general_form.problem import Point as Point
from svmqp.problems.general_form.problem import Problem as Problem
from svmqp.problems.general_form.problem import RowLosses as RowLosses
from svmqp.problems.general_form.problem import by_block as by_block
from svmqp.problems.general_form.problem import named as named
