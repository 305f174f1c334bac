"""How exact the entries of a user's kernel matrix are, judged by the digits that they have."""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS

SAMPLED_ROWS = 48
FLOAT32_ERROR = 4e-6
"""Some tens of float32's roundings, since distances lose digits."""
FLOAT64_ERROR = 1000 * EPS
PRINTED_DIGITS = range(3, 14)
"""Entries with fewer digits are more likely exact than rounded, and more are as good as exact."""


def entry_error(K: Array) -> float:
    """As a share of the largest entry, from a square sample; EPS unless digits were lost."""
    size, single = np.abs(K).max(), np.finfo(np.float32)
    entries = K[np.abs(K) > single.eps * size]
    if (np.rint(K) == K).all() and size <= 1 / single.eps:
        return EPS
    skewed = np.abs(K - K.T).max() > FLOAT64_ERROR * size
    with np.errstate(over="ignore"):
        error = FLOAT32_ERROR if skewed or (entries == entries.astype(np.float32)).all() else EPS
    leading = entries / 10 ** np.ceil(np.log10(np.abs(entries)))
    digits = PRINTED_DIGITS.stop
    while digits and np.abs(leading.round(digits - 1) - leading).max() <= 4 * EPS:
        digits -= 1
    if digits not in PRINTED_DIGITS:
        return error if digits == PRINTED_DIGITS.stop else EPS
    return float(max(error, 10 ** (np.ceil(np.log10(size)) - digits) / size / 2))
