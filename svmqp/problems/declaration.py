"""Shim for `svmqp.problems.declarations.declaration`."""

import sys

from svmqp.problems.declarations.declaration import Declaration as Declaration
from svmqp.problems.declarations.declaration import declare as declare

# Tests patch this module's globals.
sys.modules[__name__] = sys.modules["svmqp.problems.declarations.declaration"]
