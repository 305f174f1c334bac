"""Runs the SVM tests of the installed scikit-learn on svmqp, and counts the failures by cause.

Further arguments go to pytest. The exit status is 1 if a failure has no known cause.
"""

import os
import sys
from collections import Counter
from functools import wraps

import pytest
import sklearn
from sklearn import svm
from tabulate import tabulate

import svmqp
from benchmarks.dropin.causes import INTERNALS, cause_of
from svmqp.estimators import Estimator


class Tally:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.unexplained: list[str] = []
        self.fitted = False

    def pytest_configure(self) -> None:
        for name in svm.__all__:
            setattr(svm, name, getattr(svmqp, name))
        fit = Estimator.fit

        @wraps(fit)
        def noting(*arguments, **keywords):
            self.fitted = True
            return fit(*arguments, **keywords)

        Estimator.fit = noting

    def pytest_runtest_setup(self) -> None:
        self.fitted = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            test, message = report.nodeid.partition("::")[2], report.longrepr.reprcrash.message
            if (cause := cause_of(test, message)) is None:
                self.unexplained.append(f"{test}: {message}")
            else:
                self.counts[f"fails: {'departure, ' * (cause != INTERNALS)}{cause}"] += 1
        elif report.skipped:
            self.counts["skipped"] += 1
        elif report.when == "call":
            self.counts["passes" if self.fitted else "passes, but fits nothing with svmqp"] += 1


def main() -> int:
    os.environ["SKLEARN_SKIP_NETWORK_TESTS"] = "1"
    tally = Tally()
    quiet = ["-q", "--tb=no", "-rN", "--disable-warnings", "-p", "no:cacheprovider"]
    suite = ["-c", os.devnull, "--pyargs", "sklearn.svm.tests"]
    status = pytest.main([*suite, *quiet, *sys.argv[1:]], [tally])
    rows = [*tally.counts.most_common(), ("fails: no known cause", len(tally.unexplained))]
    print(tabulate(rows, [f"scikit-learn {sklearn.__version__}", "tests"]))
    print(*tally.unexplained, sep="\n\n")
    ran = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    return int(bool(tally.unexplained) or not ran)


if __name__ == "__main__":
    sys.exit(main())
