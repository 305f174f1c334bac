"""Shim for `svmqp.problems.dual_form.coefficient_map`."""

from svmqp.problems.dual_form.coefficient_map import SHORT_COLUMN as SHORT_COLUMN
from svmqp.problems.dual_form.coefficient_map import TILE_ENTRIES as TILE_ENTRIES
from svmqp.problems.dual_form.coefficient_map import CoefficientMap as CoefficientMap
from svmqp.problems.dual_form.coefficient_map import Selection as Selection
from svmqp.problems.dual_form.coefficient_map import SparseMap as SparseMap
