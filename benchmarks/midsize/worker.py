"""Solves problems in a process of its own, which is replaced when one overruns or crashes."""

import multiprocessing
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import cvxpy as cp
import numpy as np
from numba.core import event

import svmqp
from benchmarks.midsize.cases import CASES, LinearFit
from benchmarks.midsize.problems import generate

HIGHEST_FLOOR = 1e-5
"""svmqp certifies nothing if rounding alone could hide a larger residual than this."""
REPEAT_UNDER = 1.0
"""A solve that compiled has also paid for imports. Under so many seconds, it is timed again."""
POLL_SECONDS = 0.05


def build(key, folder):
    """The problem of a seed, or of a case's name."""
    return CASES[key](folder) if isinstance(key, str) else generate(key, folder)


class Stopwatch(event.Listener):
    """A clock that stands still while numba compiles or loads code. Both processes read it."""

    def __init__(self, shared):
        self.shared = shared  # The seconds of past pauses, and the start of this one or 0.
        self.depth = 0
        self.lock = threading.Lock()

    @property
    def paused_seconds(self):
        return self.shared[0]

    def read(self):
        paused, since = self.shared[:]
        return (since or time.monotonic()) - paused

    def on_start(self, _):
        with self.lock:
            self.depth += 1
            if self.depth == 1:
                self.shared[1] = time.monotonic()

    def on_end(self, _):
        with self.lock:
            self.depth -= 1
            if self.depth == 0:
                paused, since = self.shared[:]
                self.shared[:] = paused + time.monotonic() - since, 0.0


def _refusal(error):
    best = getattr(error, "best", None)
    if isinstance(error, svmqp.NoSolutionError):
        return "no solution"
    if isinstance(error, svmqp.NotCertifiedError) and best and best.kkt.floor > HIGHEST_FLOOR:
        return "rounding"
    return "refused"


def with_svmqp(problem):
    try:
        model = problem.solve()
    except (svmqp.InputError, svmqp.BackendError) as error:
        backend = getattr(getattr(error, "best", None), "backend", "unknown")
        message = f"{type(error).__name__}: {error}"
        return {"outcome": _refusal(error), "backend": backend, "message": message}
    if isinstance(problem, LinearFit):
        report, backend = model.kkt_, "native"
    else:
        report, backend = model.kkt, model.backend
    outcome = "certified" if report.ok else "refused"
    return {"outcome": outcome, "backend": backend, "objective": float(report.primal_objective)}


def with_peer(problem):
    """Plain cvxpy on Clarabel, which comes nearest to svmqp's accuracy. The factor is timed."""
    if isinstance(problem, LinearFit):
        problem.in_scikit_learn()
        return {"outcome": "scikit-learn"}
    try:
        plain = problem.in_cvxpy()
        plain.solve(cp.CLARABEL)
    except (cp.SolverError, svmqp.InputError) as error:
        return {"outcome": "failed", "message": f"{type(error).__name__}: {error}"}
    return {"outcome": plain.status, "objective": float(plain.solution.opt_val)}


def _timed(tool, problem, stopwatch):
    start = stopwatch.read()
    try:
        result = tool(problem)
    except Exception as error:
        result = {"outcome": "crashed", "message": f"{type(error).__name__}: {error}"}
    return result | {"seconds": stopwatch.read() - start}


def _warm_up():
    X = np.random.default_rng(0).normal(size=(300, 4))
    y = X[:, 0] + X[:, 1] ** 2 > 1
    for kernel in svmqp.Linear(), svmqp.RBF():
        svmqp.solve(svmqp.SoftMargin(), X, y, kernel)
    svmqp.problem(svmqp.SoftMargin(), X, y).solve(cp.CLARABEL)


def _serve(pipe, shared, folder):
    """For each request, send the problem's description, and then the result."""
    warnings.simplefilter("ignore")
    stopwatch = Stopwatch(shared)
    event.register("numba:compiler_lock", stopwatch)
    _warm_up()
    while True:
        tool, key = pipe.recv()
        problem = build(key, folder)
        pipe.send(repr(problem))
        paused = stopwatch.paused_seconds
        result = _timed(tool, problem, stopwatch)
        if stopwatch.paused_seconds > paused and result["seconds"] < REPEAT_UNDER:
            result = _timed(tool, problem, stopwatch)
        pipe.send(result)


class Worker:
    def __init__(self, folder, cap):
        self.folder, self.cap = folder, cap
        self.process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.stopwatch = Stopwatch(context.RawArray("d", 2))
        arguments = far_end, self.stopwatch.shared, self.folder
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        far_end.close()

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None

    def run(self, tool, key):
        """The result of `with_svmqp` or `with_peer`, with its seconds and peak memory."""
        if self.process is None:
            self._start()
        self.pipe.send((tool, key))
        description = self.pipe.recv()
        self._reset_peak()
        result = self._wait()
        result |= {"key": key, "problem": description, "megabytes": self._peak_megabytes()}
        if result["outcome"] in ("overran", "crashed"):
            self.close()
        return result

    def _wait(self):
        start = self.stopwatch.read()
        while not self.pipe.poll(POLL_SECONDS):
            if self.stopwatch.read() - start > self.cap:
                return {"outcome": "overran", "seconds": self.cap}
        try:
            return self.pipe.recv()
        except EOFError:
            seconds = self.stopwatch.read() - start
            return {"outcome": "crashed", "seconds": seconds, "message": "The process died."}

    def _reset_peak(self):
        with suppress(OSError):
            Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def _peak_megabytes(self):
        """Of the whole process, libraries and data included. It is known on Linux only."""
        with suppress(OSError):
            for line in Path(f"/proc/{self.process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM"):
                    return int(line.split()[1]) / 1e3
        return np.nan
