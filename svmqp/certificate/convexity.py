"""How it is known that the problem is convex, without which KKT does not prove optimality."""

from weakref import WeakKeyDictionary

import numpy as np
import scipy.linalg

from formulations.contract import Array
from formulations.errors import InputError
from svmqp.certificate.report import CONVEXITY
from svmqp.certificate.tolerances import EIGENVALUE_SAMPLE, FOREIGN_EVALUATION
from svmqp.errors import IndefiniteKernelError
from svmqp.kernels.digits import FLOAT64_ERROR
from svmqp.kernels.gram import EPS, Gram
from svmqp.problems.embedding import VERIFIED_ROWS, Embedding
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Problem
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.waiting import interruptibly

SCATTERED_ERRORS = 5
"""Times √n. Independent errors of up to 1 in a symmetric matrix move an eigenvalue by 1.2√n."""
_tested: WeakKeyDictionary[Gram, dict[bool, str]] = WeakKeyDictionary()
"""By whether the matrix was centred. A path or search tests its matrix once."""


def convexity(inputs: Inputs, declared: Problem, centred: Problem) -> str:
    """Only the directions that the dual allows count, so the matrices are those of `centred`."""
    found = [
        _convexity(inputs, function.embedding, other.embedding.gram)
        for function, other in zip(declared.functions, centred.functions, strict=True)
    ]
    return min(found, key=CONVEXITY.index)


def _convexity(inputs: Inputs, embedding: Embedding, gram: Gram) -> str:
    if embedding.kernel.positive:
        return "by construction"
    if embedding.repaired:
        return "repaired"
    known, n = _tested.setdefault(embedding.gram, {}), len(gram.diag)
    if (centred := gram is not embedding.gram) not in known:
        if n > EIGENVALUE_SAMPLE:
            sample = np.sort(np.random.default_rng(0).choice(n, EIGENVALUE_SAMPLE, False))
            _require_convex(inputs, embedding, gram, sample)
        whole = n <= EIGENVALUE_SAMPLE or (n <= VERIFIED_ROWS and fits_memory(n, n))
        if whole:
            _require_convex(inputs, embedding, gram, np.arange(n))
        known[centred] = "verified" if whole else "assumed"
    return known[centred]


def _require_convex(inputs: Inputs, embedding: Embedding, gram: Gram, rows: Array) -> None:
    whole, given = len(rows) == len(gram.diag), embedding.gram.block(rows, rows)
    # Points that are not training rows are numbered on from the caller's last.
    others = inputs.shape[0] + np.arange(len(gram.diag) - inputs.data.n)
    numbers = np.append(inputs.data.rows, others)[rows]
    size, skew, n = np.abs(given).max(), np.abs(given - given.T), len(rows)
    repeats = 1 if gram.copies is None else np.bincount(gram.copies[rows]).max()
    spread = min(n, SCATTERED_ERRORS * np.sqrt(n * repeats))
    computed, lost = (EPS * n + FLOAT64_ERROR) * size, embedding.rounding * spread * size
    if skew.max() > computed + SCATTERED_ERRORS * embedding.rounding * size:
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise InputError(
            f"The kernel is not symmetric: k = {given[i, j]} for rows {numbers[i]} and "
            f"{numbers[j]}, but {given[j, i]} for rows {numbers[j]} and {numbers[i]}. "
            "Use (K + K.T) / 2."
        )
    K = gram.block(rows, rows)
    if not whole:  # A sample says nothing of the other rows' share of Σcoef.
        K -= K.mean(axis=0)
        K -= K.mean(axis=1, keepdims=True)
    # After coarser rounding, a stationary point may be far from the optimum.
    harmless = computed + lost * (embedding.rounding <= FOREIGN_EVALUATION)
    shifted = K + (harmless or 1.0) * np.eye(n)
    if not scipy.linalg.lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)[1]:
        return
    values, vectors = interruptibly(lambda: np.linalg.eigh(K), Clock(), len(K) ** 3)
    part = "it" if whole else f"a sample of {EIGENVALUE_SAMPLE:,} rows"
    direction = np.zeros(inputs.shape[0] + len(others))
    direction[numbers] = vectors[:, 0]
    raise IndefiniteKernelError(
        f"The kernel matrix is indefinite: {part} has the negative eigenvalue {values[0]:.6g} on "
        "the directions that the dual allows, so the problem is not convex. Use another kernel, "
        'or pass indefinite="clip" to drop the negative eigenvalues, or indefinite="stationary" '
        "to accept a stationary point as LIBSVM does.",
        eigenvalue=float(values[0]),
        direction=direction,
        by_rounding=bool(-values[0] <= lost),
    )
