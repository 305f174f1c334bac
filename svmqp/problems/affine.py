"""Shim for `svmqp.problems.general_form.affine`."""

from svmqp.problems.general_form.affine import Affine as Affine
from svmqp.problems.general_form.affine import exact_solution as exact_solution
from svmqp.problems.general_form.affine import scatter as scatter
from svmqp.problems.general_form.affine import scatter_max as scatter_max
