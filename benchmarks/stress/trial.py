"""One seed: the truth, and what became of each tool."""

import time
import warnings
from decimal import localcontext
from typing import Any

import numpy as np

import svmqp
from benchmarks.stress import contenders
from benchmarks.stress.coupled import CoupledTextbook
from benchmarks.stress.judge import DIGITS, Textbook, Truth, distance, exact
from benchmarks.stress.problems import COUPLED, generate

KKT_LIMIT = 1e-5
"""A certified answer with a larger true residual is wrong."""
DISTANCE_LIMIT = 1e-2
"""So is any tool's answer whose decision values are further from the truth, in levels."""
HANG_SECONDS = 10.0
OTHERS = {
    "scikit-learn": contenders.with_scikit_learn,
    "OSQP": contenders.with_osqp,
    "Clarabel": contenders.with_clarabel,
}


def reference(seed: int, coupled: bool = False) -> tuple[Any, Truth]:
    with localcontext(prec=DIGITS):
        book = CoupledTextbook(generate(seed, COUPLED)) if coupled else Textbook(generate(seed))
        return book, book.truth()


def judge_svmqp(book: Textbook | CoupledTextbook, truth: Truth, **options: str) -> dict[str, Any]:
    started = time.process_time()
    try:
        with warnings.catch_warnings(action="error"):
            solution, answer = contenders.with_svmqp(book.problem, **options)
    except (svmqp.InputError, svmqp.BackendError) as error:
        found = {"svmqp": "refused", "error": type(error).__name__, "message": str(error)}
    except Exception as error:
        found = {"svmqp": "crash", "error": type(error).__name__, "message": str(error)}
    else:
        with localcontext(prec=DIGITS):
            residual, off = book.residual(answer), np.inf
            if truth.values is not None:
                off = book.distance(truth, answer)
        right = solution.kkt.ok and residual <= KKT_LIMIT and off <= DISTANCE_LIMIT
        found = {
            "svmqp": "right" if right else "wrong",
            "residual": residual,
            "distance": off,
            "claimed": solution.kkt.worst,
            "floor": solution.kkt.floor,
        }
    seconds = time.process_time() - started
    return found | {"seconds": seconds} | ({"svmqp": "hang"} if seconds > HANG_SECONDS else {})


def judge_all(seed: int, others: bool, coupled: bool, **options: str) -> dict[str, Any]:
    book, truth = reference(seed, coupled)
    problem = {"kind": book.problem.kind, "formulation": book.problem.formulation}
    found = {"seed": seed, **problem, "truth": truth.verdict, "attainable": truth.residual}
    return (
        found | judge_svmqp(book, truth, **options) | (_judge_others(book, truth) if others else {})
    )


def _judge_others(book: Textbook, truth: Truth) -> dict[str, str]:
    found = {}
    for name, tool in OTHERS.items():
        if name == "scikit-learn" and book.problem.formulation not in contenders.SCIKIT_LEARN:
            continue
        with localcontext(prec=DIGITS), np.errstate(all="ignore"):
            if (g := tool(book)) is None:
                found[name] = "refused"
            elif truth.values is None or not np.isfinite(g).all():
                found[name] = "wrong"
            else:
                found[name] = "right" if distance(truth, exact(g)) <= DISTANCE_LIMIT else "wrong"
    return found
