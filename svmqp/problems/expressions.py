"""Shim for `svmqp.problems.declarations.affine_expressions`."""

import sys

from svmqp.problems.declarations.affine_expressions import LARGE_EXPRESSION as LARGE_EXPRESSION
from svmqp.problems.declarations.affine_expressions import NODES_PER_TICK as NODES_PER_TICK
from svmqp.problems.declarations.affine_expressions import WORDS_PER_ENTRY as WORDS_PER_ENTRY
from svmqp.problems.declarations.affine_expressions import flat as flat
from svmqp.problems.declarations.affine_expressions import positions as positions
from svmqp.problems.declarations.affine_expressions import reading_within as reading_within
from svmqp.problems.declarations.affine_expressions import refuse as refuse
from svmqp.problems.declarations.affine_expressions import stated as stated

# Tests patch this module's globals.
sys.modules[__name__] = sys.modules["svmqp.problems.declarations.affine_expressions"]
