"""How it is known that the problem is convex, without which KKT does not prove optimality."""

from dataclasses import replace

import numpy as np
import scipy.linalg

from formulations.contract import Array
from formulations.errors import InputError
from svmqp.errors import IndefiniteKernelError
from svmqp.kernels.gram import Gram
from svmqp.problems.inputs import VERIFIED_ROWS, Inputs
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.waiting import interruptibly

SAMPLE = 1000
"""Rows on which a larger matrix is first given the chance to fail, quickly."""


def convexity(inputs: Inputs, gram: Gram) -> str:
    """`gram` is centred if the dual fixes Σcoef, so that only its own directions count."""
    if inputs.spectrum is not None:
        return "repaired"
    if inputs.kernel.positive:
        return "by construction"
    n = inputs.data.n
    if n > SAMPLE:
        _require_convex(inputs, gram, np.sort(np.random.default_rng(0).choice(n, SAMPLE, False)))
        if n > VERIFIED_ROWS or not fits_memory(n, n):
            return "assumed"
    _require_convex(inputs, gram, np.arange(n))
    return "verified"


def _require_convex(inputs: Inputs, gram: Gram, rows: Array) -> None:
    whole = len(rows) == inputs.data.n
    given = inputs.gram.block(rows, rows)
    rounding = (
        inputs.rounding * (len(rows) + 1000 * (inputs.rounding < 1e-10)) * np.abs(given).max()
    )
    skew = np.abs(given - given.T)
    if skew.max() > rounding:
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        first, second = inputs.data.rows[rows[[i, j]]]
        raise InputError(
            f"The kernel is not symmetric: k = {given[i, j]} for rows {first} and {second}, but "
            f"{given[j, i]} for rows {second} and {first}. Use (K + K.T) / 2."
        )
    K = gram.block(rows, rows)
    if not whole:  # A sample says nothing of the other rows' share of Σcoef.
        K -= K.mean(axis=0)
        K -= K.mean(axis=1, keepdims=True)
    shifted = K + (rounding or 1.0) * np.eye(len(K))
    if not scipy.linalg.lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)[1]:
        return
    values, vectors = interruptibly(lambda: np.linalg.eigh(K), Clock(), len(K) ** 3)
    part = "it" if whole else f"a sample of {SAMPLE:,} rows"
    direction = np.zeros(inputs.shape[0])
    direction[inputs.data.rows[rows]] = vectors[:, 0]
    raise IndefiniteKernelError(
        f"The kernel matrix is indefinite: {part} has the negative eigenvalue {values[0]:.6g} on "
        "the directions that the dual allows, so the problem is not convex. Use another kernel, "
        'or pass indefinite="clip" to drop the negative eigenvalues, or indefinite="stationary" '
        "to accept a stationary point as LIBSVM does.",
        eigenvalue=float(values[0]),
        direction=direction,
    )


def clip_spectrum(inputs: Inputs) -> Inputs:
    """The inputs on the nearest positive semidefinite matrix, with a weight counted as repeats."""
    root = np.sqrt(inputs.data.weight)
    K = inputs.gram.matrix("Repairing a kernel") * root * root[:, None]
    values, vectors = interruptibly(lambda: np.linalg.eigh(K), Clock(), len(K) ** 3)
    keep = values > inputs.rounding * len(values) * np.abs(values).max()
    return replace(inputs, spectrum=(values[keep], vectors[:, keep]))
