"""Shim for `svmqp.problems.declarations.row_matching`."""

from svmqp.problems.declarations.row_matching import NO_ROW as NO_ROW
from svmqp.problems.declarations.row_matching import has_support as has_support
from svmqp.problems.declarations.row_matching import with_rows_found as with_rows_found
