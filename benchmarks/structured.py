"""The structured SVM on the OCR letters: python benchmarks/structured.py DATA_FOLDER

Times plain block-coordinate Frank-Wolfe (Lacoste-Julien et al., 2013) and the default learner on
fold 1, then trains on nine folds in a fresh process for its peak memory and test error.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numba
import numpy as np
from tabulate import tabulate

import svmqp
from formulations.contract import Array
from svmqp.runtime.compiling import FAST_MATH
from svmqp.structured.viterbi import viterbi

LETTERS, C = 26, 0.1
Words = tuple[list[Array], list[Array]]


def load(folder: Path, fold: int) -> tuple[Words, Words]:
    """The words of one fold, and those of the other nine."""
    with np.load(folder / "ocr_letters.npz") as file:
        cuts, chosen = file["offsets"][1:-1], file["folds"] == fold
        X, y = np.split(file["pixels"], cuts), np.split(file["labels"], cuts)
    one, nine = (
        ([X[i] for i in words], [y[i] for i in words])
        for words in (np.flatnonzero(chosen), np.flatnonzero(~chosen))
    )
    return one, nine


@numba.njit(fastmath=FAST_MATH)
def corner(x: Array, truth: Array, w: Array, psi: Array) -> float:
    """Writes C·δΨ of the loss-augmented output to `psi`, and returns C·Δ."""
    d, length = x.shape[1], len(truth)
    scores = x @ w[: LETTERS * d].reshape(LETTERS, d).T + 1.0
    for t in range(length):
        scores[t, truth[t]] -= 1.0
    y = viterbi(scores, w[LETTERS * d :].reshape(LETTERS, LETTERS), np.array([0, length]))
    psi[:] = 0.0
    for t in range(length):
        if y[t] != truth[t]:
            for j in range(d):
                psi[truth[t] * d + j] += C * x[t, j]
                psi[y[t] * d + j] -= C * x[t, j]
        if t:
            psi[(d + truth[t - 1]) * LETTERS + truth[t]] += C
            psi[(d + y[t - 1]) * LETTERS + y[t]] -= C
    return C * float((y != truth).sum())


@numba.njit(fastmath=FAST_MATH)
def frank_wolfe_steps(
    X: Array, y: Array, starts: Array, order: Array, w: Array, parts: Array, losses: Array
) -> None:
    """One step with exact line search for each example in `order`; w is the sum of `parts`."""
    psi = np.empty(len(w))
    for i in order:
        loss = corner(X[starts[i] : starts[i + 1]], y[starts[i] : starts[i + 1]], w, psi)
        part, slope, curvature = parts[i], loss - losses[i], 0.0
        for j in range(len(w)):
            psi[j] -= part[j]
            slope -= psi[j] * w[j]
            curvature += psi[j] * psi[j]
        if curvature > 0 and slope > 0:
            step = min(slope / curvature, 1.0)
            losses[i] += step * (loss - losses[i])
            for j in range(len(w)):
                part[j] += step * psi[j]
                w[j] += step * psi[j]


def frank_wolfe(words: Words, tol: float) -> tuple[float, int, float, float]:
    """Seconds, passes, objective and gap. Its checks of the gap are left out of its time."""
    X, y = np.concatenate(words[0]).astype(np.float64), np.concatenate(words[1]).astype(np.intp)
    starts, n = np.cumsum([0] + [len(labels) for labels in words[1]]), len(words[1])
    w = np.zeros(LETTERS * (X.shape[1] + LETTERS))
    parts, losses, psi = np.zeros((n, len(w))), np.zeros(n), np.empty(len(w))
    random, seconds, passes = np.random.default_rng(0), 0.0, 0
    while True:
        order = np.concatenate([random.permutation(n) for _ in range(10)])
        started = time.perf_counter()
        frank_wolfe_steps(X, y, starts, order, w, parts, losses)
        seconds, passes = seconds + time.perf_counter() - started, passes + 10
        primal = w @ w / 2
        for i in range(n):
            word = slice(starts[i], starts[i + 1])
            primal += corner(X[word], y[word], w, psi) - psi @ w
        if (gap := 1 - (losses.sum() - w @ w / 2) / primal) <= tol:
            return seconds, passes, primal, gap


def fit(words: Words, tol: float) -> tuple[float, svmqp.StructuredSVM]:
    """The time includes validation and the certificate."""
    started = time.perf_counter()
    fitted = svmqp.StructuredSVM(svmqp.Chain(LETTERS), C=C, tol=tol).fit(*words)
    return time.perf_counter() - started, fitted


def nine_folds(folder: Path) -> str:
    test, train = load(folder, 0)
    seconds, fitted = fit(train, 1e-4)
    error = 1 - fitted.score(*test)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return (
        f"Folds 1 to 9, {len(train[0]):,} words: {seconds:.1f} s, gap {fitted.kkt_.gap:.1e}, "
        f"peak memory {peak / 1e9:.2f} GB, letter error on fold 0 {error:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds ocr_letters.npz")
    folder = parser.parse_args().data
    train, test = load(folder, 1)
    frank_wolfe(train, 0.5), fit(train, 0.5)  # Compiles both.

    baseline, passes, objective, gap = frank_wolfe(train, 1e-3)
    table = [["plain Frank-Wolfe", 1e-3, gap, objective, passes, baseline, 1.0, None]]
    for tol in (1e-3, 1e-4):
        seconds, fitted = fit(train, tol)
        figures = [fitted.kkt_.gap, fitted.objective_, fitted.n_iter_, seconds, baseline / seconds]
        table.append(["svmqp", tol, *figures, fitted.score(*test)])
    headers = ["fold 1", "tol", "gap", "objective", "passes", "seconds", "speed-up", "accuracy"]
    print(tabulate(table, headers, floatfmt=("", ".0e", ".1e", ".3f", "", ".2f", ".1f", ".3f")))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        print(fresh.submit(nine_folds, folder).result())


if __name__ == "__main__":
    main()
