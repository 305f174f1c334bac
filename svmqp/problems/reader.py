"""Shim for `svmqp.problems.declarations.convex_atoms`."""

import sys

from svmqp.problems.declarations.convex_atoms import Reader as Reader

# Tests patch this module's globals.
sys.modules[__name__] = sys.modules["svmqp.problems.declarations.convex_atoms"]
