"""Times each tool in a process of its own, so that its memory and threads are its own too."""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec

from benchmarks.speed import data

ENOUGH_SECONDS = 5
"""A tool that has run this long on a case is not run on it again."""
PREDICTED_ROWS = 2000

_state = {}


def _timed(call, at_least=0.0):
    """Seconds a call, as the median of enough calls to last `at_least`."""
    times = []
    while not times or sum(times) < at_least:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _prepare(tool, case, folder):
    from benchmarks.speed import tools

    warnings.simplefilter("ignore")
    X, y = data.load(case.source, folder, **case.loading)
    _state.update(tool=tool, case=case, X=X, y=y, tools=tools)
    # Imports, and the loading of compiled code, are start-up: that has a table of its own.
    rows = 300 if tool.startswith("cvxpy") or " " in tool else 2500
    tools.fit(tool, case, X[:rows], y[:rows])
    if tool == "svmqp":  # All rows may need a loop that those few do not.
        tools.fit(tool, case, X[: 20 * rows], y[: 20 * rows])


def _fit():
    def call():
        _state.pop("fitted", None)
        _state["fitted"] = _state["tools"].fit(*(_state[key] for key in ("tool", "case", "X", "y")))

    return _timed(call, at_least=0.2)


def _peak_megabytes():
    if sys.platform == "linux":  # ru_maxrss starts from the parent's peak there.
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _afterwards(predict):
    (model, answer), X = _state["fitted"], _state["X"]
    found = {"megabytes": _peak_megabytes()}
    if predict:
        many, one = X[:PREDICTED_ROWS], X[:1]
        model.predict(one)
        found["predict"] = _timed(lambda: model.predict(many), at_least=0.3)
        found["one row"] = _timed(lambda: model.predict(one), at_least=0.05)
    violation = _state["tools"].violation(_state["case"], model, answer, X, _state["y"])
    return found | {"violation": violation}


def measure(case, folder, repeats, predict=False):
    """For each tool: median seconds over interleaved repeats, peak memory and KKT violation."""
    tools = [case.tool, *(p for p in case.peers if p != "intelex" or find_spec("sklearnex"))]
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {tool: stack.enter_context(ProcessPoolExecutor(1, spawn)) for tool in tools}
        for ready in [
            worker.submit(_prepare, tool, case, folder) for tool, worker in workers.items()
        ]:
            ready.result()
        times = {tool: [] for tool in tools}
        for _ in range(repeats):
            for tool, worker in workers.items():
                if sum(times[tool]) < ENOUGH_SECONDS:
                    times[tool].append(worker.submit(_fit).result())
        return {
            tool: {"seconds": statistics.median(times[tool]), "runs": len(times[tool])}
            | worker.submit(_afterwards, predict).result()
            for tool, worker in workers.items()
        }


def python_seconds(code, environment=None):
    command = [sys.executable, "-c", code]
    return _timed(lambda: subprocess.run(command, check=True, env=environment, capture_output=True))
