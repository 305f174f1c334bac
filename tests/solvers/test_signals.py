"""OSQP and SCS replace the process's handler of Ctrl-C while they run."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It has no fork, and no SIGINT.")

SETUP = """
import os, signal, sys, threading, time, warnings
import numpy as np
import svmqp
from examples.gallery.robust_svm import RobustMargin

warnings.simplefilter("ignore")
signal.signal(signal.SIGINT, signal.default_int_handler)
X, y = np.random.default_rng(0).normal(size=(100, 5)), np.arange(100) % 2
ENDLESS = {
    "osqp": svmqp.Cvxpy("OSQP", eps_abs=1e-30, eps_rel=0, max_iter=10**9),
    "scs": svmqp.Cvxpy("SCS", eps=0.0, max_iters=10**9),
}

def solve(backend, formulation=svmqp.SoftMargin(1e4)):
    return svmqp.solve(formulation, X, y, svmqp.RBF(0.05), backend=backend, polish=False)

def heard(work):
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        work()
    except KeyboardInterrupt:
        return True
    return False

solve("osqp"), solve("scs", RobustMargin())
"""

CTRL_C = """
assert heard(lambda: solve(ENDLESS["scs"]))
assert heard(lambda: solve(ENDLESS["scs"], RobustMargin()))
assert heard(lambda: time.sleep(5))
"""

SETTING_UP = """
import scs

def announced(*arguments, set_up=scs.SCS, **options):
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    return set_up(*arguments, **options)

scs.SCS = announced
X, y = np.random.default_rng(0).normal(size=(1500, 5)), np.arange(1500) % 2
try:
    svmqp.solve(svmqp.SoftMargin(), X, y, svmqp.RBF(1.0), backend=ENDLESS["scs"])
except KeyboardInterrupt:
    os._exit(0)
os._exit(1)
"""

FORK = """
threading.Thread(target=solve, args=[ENDLESS["osqp"]], daemon=True).start()
time.sleep(0.5)
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(0 if solve("osqp").raw.x is not None and heard(lambda: time.sleep(5)) else 1)
os._exit(1 if os.waitpid(child, 0)[1] else 0)
"""


@pytest.mark.parametrize(
    "program",
    [CTRL_C, SETTING_UP, FORK],
    ids=["Ctrl-C in SCS", "Ctrl-C while SCS sets up", "a fork beside OSQP"],
)
def test_a_program_ends_well(program, pytestconfig):
    command = [sys.executable, "-c", SETUP + program]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
