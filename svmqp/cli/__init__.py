"""The `svmqp` command."""

from svmqp.cli.running import main

__all__ = ["main"]
