"""Shim for `svmqp.problems.arguments.embedding`."""

import sys

from svmqp.problems.arguments.embedding import LARGEST_KERNEL_VALUE as LARGEST_KERNEL_VALUE
from svmqp.problems.arguments.embedding import VERIFIED_ROWS as VERIFIED_ROWS
from svmqp.problems.arguments.embedding import Embedding as Embedding
from svmqp.problems.arguments.embedding import Treatment as Treatment

# Tests patch this module's globals.
sys.modules[__name__] = sys.modules["svmqp.problems.arguments.embedding"]
