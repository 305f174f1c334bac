"""Shim for `svmqp.problems.arguments.validation`."""

from svmqp.problems.arguments.validation import LARGEST_VALUE as LARGEST_VALUE
from svmqp.problems.arguments.validation import Extras as Extras
from svmqp.problems.arguments.validation import OmittedExtras as OmittedExtras
from svmqp.problems.arguments.validation import checked_extras as checked_extras
from svmqp.problems.arguments.validation import checked_labels as checked_labels
from svmqp.problems.arguments.validation import checked_matrix as checked_matrix
from svmqp.problems.arguments.validation import checked_numbers as checked_numbers
from svmqp.problems.arguments.validation import checked_table as checked_table
from svmqp.problems.arguments.validation import checked_targets as checked_targets
from svmqp.problems.arguments.validation import checked_weights as checked_weights
from svmqp.problems.arguments.validation import column_names as column_names
from svmqp.problems.arguments.validation import grade_order as grade_order
from svmqp.problems.arguments.validation import new_extras as new_extras
from svmqp.problems.arguments.validation import one_per_row as one_per_row
from svmqp.problems.arguments.validation import one_value_per_row as one_value_per_row
from svmqp.problems.arguments.validation import order_by_value as order_by_value
from svmqp.problems.arguments.validation import require_same_columns as require_same_columns
