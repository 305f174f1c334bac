"""Prints Markdown tables of svmqp, at its defaults, against its peers at theirs."""

import argparse
import os
import platform
import statistics
import tempfile
from dataclasses import replace
from unittest.mock import patch

from tabulate import tabulate

from benchmarks import related
from benchmarks.speed.cases import GROUPS
from benchmarks.speed.measure import measure, python_seconds

FIRST_SCRIPT = """
import numpy
from {} import SVC
X = numpy.random.default_rng(0).normal(size=(3000, 5))
for kernel in "rbf", "linear":
    SVC(kernel=kernel).fit(X, X[:, 0] > X[:, 1] ** 2).predict(X)
"""
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
}
"""For svmqp alone: the peers keep whatever the processor has."""
PREDICTING = "kernel", "multiclass"


def show(title, rows):
    table = tabulate(rows, "keys", "github", disable_numparse=True)
    print(f"\n### {title}\n\n{table}", flush=True)


def ratio(found, tool, key, peers=None):
    """The fastest of the peers' times over svmqp's."""
    others = [found[peer][key] for peer in peers or found if peer != tool and peer in found]
    return min(others) / found[tool][key] if others else None


def times(value):
    return "" if value is None else f"{value:.3g}x"


def summarise(label, ratios):
    if ratios := [value for value in ratios if value is not None]:
        mean = statistics.geometric_mean(ratios)
        print(f"\n{label}: geometric mean {times(mean)}, least {times(min(ratios))}.", flush=True)


def run_group(name, options):
    results = [
        (case, measure(case, options.data, options.repeats, name in PREDICTING))
        for case in GROUPS[name]
    ]
    rows = []
    for case, found in results:
        cells = {
            tool.replace(
                case.tool, "svmqp"
            ): f"{m['seconds']:.3g} s, {m['megabytes']:.0f} MB, {m['violation']:.0e}"
            for tool, m in found.items()
        }
        rows.append(
            {"case": case.name, "ratio": times(ratio(found, case.tool, "seconds")), **cells}
        )
    show(f"{name}: median time, peak memory, KKT violation", rows)
    summarise("Against the fastest peer", [ratio(f, c.tool, "seconds") for c, f in results])
    if name == "kernel" and platform.machine() in ("x86_64", "AMD64"):
        with patch.dict(os.environ, AVX2):
            alone = [measure(replace(c, peers=()), options.data, 1) for c, _ in results]
        ratios = [
            ratio(f | own, c.tool, "seconds") for (c, f), own in zip(results, alone, strict=True)
        ]
        summarise("The same, with svmqp compiled for AVX2 alone", ratios)
    if name in PREDICTING:
        for key in ("seconds", "predict", "one row"):
            for peer in ("scikit-learn", "intelex"):
                label = f"{key.replace('seconds', 'fit')} against {peer}"
                summarise(label, [ratio(f, c.tool, key, [peer]) for c, f in results])


def run_startup(options):
    codes = "import svmqp", "import cvxpy, sklearn.base"
    runs = [[python_seconds(code) for code in codes] for _ in range(options.repeats + 2)]
    seconds = dict(zip(codes, map(statistics.median, zip(*runs, strict=True)), strict=True))
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NUMBA_CACHE_DIR": empty}
        for label in ("a first script: an RBF and a linear fit", "the same, once compiled"):
            seconds[label] = python_seconds(FIRST_SCRIPT.format("svmqp"), environment)
    seconds["the same with scikit-learn"] = python_seconds(FIRST_SCRIPT.format("sklearn.svm"))
    show("start-up", [{"what": what, "seconds": f"{s:.3g}"} for what, s in seconds.items()])


def run_accuracy(options):
    """Time against measured violation on magic, as the peers' tolerance is tightened."""
    from matplotlib.figure import Figure

    magic = next(case for case in GROUPS["kernel"] if case.name == "magic")
    curves = {}
    for tol in (1e-1, 1e-3, 1e-5, 1e-7):
        peer, *others = magic.peers
        tightened = replace(
            magic, tool=peer, peers=others, parameters=magic.parameters | {"tol": tol}
        )
        for tool, found in measure(tightened, options.data, 1).items():
            curves.setdefault(tool, []).append((found["violation"], found["seconds"]))
    own = measure(replace(magic, peers=()), options.data, options.repeats)["svmqp"]
    curves["svmqp, default"] = [(own["violation"], own["seconds"])]

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for tool, points in curves.items():
        axes.loglog(*zip(*points, strict=True), "o-", label=tool)
    axes.invert_xaxis()
    axes.set(xlabel="measured KKT violation", ylabel="seconds")
    axes.set_title("magic, RBF: the peers at tol = 1e-1, 1e-3, 1e-5 and 1e-7", fontsize=10)
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(options.plot, dpi=120)
    print(f"\nTime against accuracy: {options.plot}")


def main():
    special = {"related": related.run, "start-up": run_startup, "accuracy": run_accuracy}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--data", help="a folder of NAME.svm.xz files; without it, generated data")
    parser.add_argument(
        "--only", nargs="+", choices=[*GROUPS, *special], default=[*GROUPS, *special]
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", default="accuracy.png", help="where the accuracy plot goes")
    options = parser.parse_args()
    for name in options.only:
        special[name](options) if name in special else run_group(name, options)


if __name__ == "__main__":
    main()
