"""Solves a stack of small dense duals of one size, such as the episodes of few-shot learning."""

import numpy as np

from formulations.contract import Array
from svmqp.certificate.family_residuals import residuals
from svmqp.kernels.held import HeldGram
from svmqp.problems.small_duals import EQUALITIES, SmallDuals
from svmqp.runtime.clock import Clock, Deadline
from svmqp.runtime.threads import computing, map_slices
from svmqp.solvers.batch.rounds import optima

SLICE_ENTRIES = 2**18
"""The entries of Q that a thread takes at a time. With fewer, threads queue for the interpreter."""
EQUALITY_SCALE = 2.0
"""E and e are multiplied by this, which stiffens descent's penalty. An equality over the few
variables of one row would otherwise take several times the steps."""


def solve_stack(  # noqa: PLR0913
    Q: Array,
    target: Array,
    lower: Array,
    upper: Array,
    curvature: Array,
    E: Array,
    e: Array,
    tol: float,
    deadline: Deadline | None = None,
) -> tuple[Array, Array, Array]:
    """Solve and check the dual of `SmallDuals` for each of a stack of matrices Q.

    The caller vouches that each Q is positive semidefinite. The other arrays have a leading axis
    like Q's, or are the same for all.

    Returns x, y and which of them are certified, each with a row for each Q. If a dual has several
    optima, its x and y are any of them.
    """
    count, m, _ = Q.shape
    q = E.shape[-2]
    terms = np.empty((EQUALITIES + q, count, m))
    for row, given in enumerate((target, lower, upper, curvature, 1.0)):
        terms[row] = given
    terms[EQUALITIES:] = np.broadcast_to(EQUALITY_SCALE * E, (count, q, m)).transpose(1, 0, 2)
    constants = np.broadcast_to(EQUALITY_SCALE * e, (count, q))
    x = np.zeros((count, m))
    y = np.zeros((count, q))
    certified = np.zeros(count, bool)

    @np.errstate(all="ignore")  # What overflows is not certified.
    def solve_slice(members: slice) -> None:
        """Solve and check these duals, and write their rows of the results."""
        gram = HeldGram(Q[members])
        starts = np.arange(0, len(gram.diag) + 1, m)
        slice_terms = terms[:, members].copy().reshape(len(terms), -1)
        slice_constants = np.array(constants[members], float)
        duals = SmallDuals(starts, gram.everything, slice_terms, slice_constants)
        clock = Clock(deadline.seconds_left if deadline else None)
        reached = optima(gram, duals, np.ones(len(gram.diag), bool), clock)
        worst, _, _ = residuals(duals, reached, gram.lengths, tol)
        x[members] = reached.x.reshape(-1, m)
        y[members] = EQUALITY_SCALE * reached.y
        certified[members] = worst < np.inf

    with computing():
        map_slices(solve_slice, count, max(SLICE_ENTRIES // m**2, 1))
    return x, y, certified
