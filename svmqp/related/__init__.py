"""Many related problems, each solved from the last one's optimum."""

from svmqp.related.paths import Path, path

__all__ = ["Path", "path"]
