"""Shim for `svmqp.problems.declarations.placeholders`."""

from svmqp.problems.declarations.placeholders import MODEL as MODEL
from svmqp.problems.declarations.placeholders import FunctionPlaceholder as FunctionPlaceholder
from svmqp.problems.declarations.placeholders import KernelPlaceholder as KernelPlaceholder
from svmqp.problems.declarations.placeholders import Placeholder as Placeholder
