"""Many related problems, each solved from the last one's optimum."""

from svmqp.related.paths import Path, path
from svmqp.related.selection import Search, search

__all__ = ["Path", "Search", "path", "search"]
