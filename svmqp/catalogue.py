"""The package `formulations`, as a module of svmqp.

The lazy imports in `__init__.pyi` must be relative, so they reach the formulations through here.
"""

from formulations import *  # noqa: F403
