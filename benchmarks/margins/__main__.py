"""Prints Markdown tables of svmqp, certified at its defaults, against its peers."""

import argparse
import math
import statistics
import time

import cvxpy as cp
from tabulate import tabulate

from benchmarks.margins.cases import GROUPS

AGREEMENT = 1e-3
"""A solver in cvxpy counts only if its objective is this close to the certified one."""
ENOUGH_SECONDS = 1.0


def timed(call, repeats):
    """The median seconds, and the result."""
    times = []
    while len(times) < repeats and sum(times) < ENOUGH_SECONDS:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def peer_seconds(call, optimum, repeats):
    try:
        seconds, value = timed(call, repeats)
    except cp.SolverError:
        return math.inf
    wrong = isinstance(value, float) and not math.isclose(value, optimum, rel_tol=AGREEMENT)
    return math.inf if wrong else seconds


def measure(name, call, peers, repeats):
    call()  # Loading compiled code is start-up.
    seconds, found = timed(call, repeats)
    report = getattr(found, "kkt_", None) or found.kkt
    row = {"case": name, "svmqp": f"{seconds:.3g} s", "violation": f"{report.worst:.0e}"}
    for peer, calls in peers.items():
        calls = calls if isinstance(calls, list) else [calls]
        best = min(peer_seconds(theirs, report.primal_objective, repeats) for theirs in calls)
        row[peer] = f"{best:.3g} s, {best / seconds:.3g}x" if best < math.inf else "no answer"
    return row


def main():
    groups = {group.__name__: group for group in GROUPS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.margins", description=__doc__)
    parser.add_argument("--data", help="a folder of NAME.svm.xz files; without it, generated data")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        rows = [measure(*case, options.repeats) for case in groups[name](options.data)]
        table = tabulate(rows, "keys", "github", disable_numparse=True)
        print(f"\n### {name}\n\n{groups[name].__doc__}\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
