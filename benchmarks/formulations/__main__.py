"""Prints Markdown tables of svmqp, certified at its defaults, against the fastest peer."""

import argparse
import math
import statistics
import time

import cvxpy as cp
from tabulate import tabulate

from benchmarks.formulations.cases import GROUPS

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


def measure(name, call, peers, repeats):
    call()  # Loading compiled code is start-up.
    seconds, found = timed(call, repeats)
    report = getattr(found, "kkt_", None) or found.kkt
    row = {"case": name, "svmqp": f"{seconds:.3g} s", "violation": f"{report.worst:.0e}"}
    times = {}
    for peer, theirs in peers.items():
        try:
            taken, value = timed(theirs, repeats)
        except cp.SolverError:
            continue
        if not isinstance(value, float) or math.isclose(
            value, report.primal_objective, rel_tol=AGREEMENT
        ):
            times[peer] = taken
    if times:
        best = min(times, key=times.get)
        row |= {"peer": f"{best}: {times[best]:.3g} s", "speed": f"{times[best] / seconds:.3g}x"}
    return row


def main():
    groups = {group.__name__: group for group in GROUPS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formulations", description=__doc__)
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
