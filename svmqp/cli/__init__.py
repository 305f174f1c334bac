"""The `svmqp` command.

`running` parses the `arguments` and calls `run` in the module of that command: `fit`, `compare`,
`predict` or `audit`. Each `run` returns whether its result is certified.
"""

from collections.abc import Sequence

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status.

    The imports come inside, so that Ctrl-C is quiet from the start.
    """
    try:
        from svmqp.runtime.waiting import holding_ctrl_c

        with holding_ctrl_c():
            from svmqp.cli.running import run
        return run(argv)
    except KeyboardInterrupt:
        return INTERRUPTED
