"""The package `formulations`, under a name that the relative imports of the stub can reach."""

from formulations import *  # noqa: F403
