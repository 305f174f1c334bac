"""Finds a foreign model's support vectors among the rows of the data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from formulations import InputError
from formulations.contract import Array, Data, Matrix
from svmqp.auditing.foreign import ForeignFunction
from svmqp.kernels.functions import as_matrix
from svmqp.kernels.gram import dense, first_copies
from svmqp.problems.affine import scatter
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Function
from svmqp.problems.validation import checked_matrix

FILE_DIGITS = 8
"""LIBSVM's model files hold features to this many digits."""
PRECISION = 1e-7
"""That, or float32, as a relative error."""
SPREADS = 10
"""Features that were scaled again also carry errors relative to their range, a few times over."""
RESOLUTION = 1e-12
"""Rows closer than this share of each feature's range cannot be told apart by a projection."""
PROJECTIONS = 4
"""Enough that different rows stay apart, and few enough for a tree to be quick."""
REMEDY = "Give the data, scaled the same way, and the weights that the model was fitted with."


def checked_numbers(values: Any, name: str, outputs: int) -> Array:
    """Finite, and with a column for each output. A model may have no support vectors."""
    numbers = np.asarray(dense(values))
    if outputs == 1 and np.squeeze(numbers).ndim <= 1:
        numbers = numbers.reshape(-1, 1)
    if numbers.ndim != 2 or numbers.shape[1] != outputs:
        raise InputError(
            f"{name} has shape {numbers.shape}; give a column for each of {outputs} outputs."
        )
    return np.asarray(checked_matrix(numbers, name)) if len(numbers) else np.empty((0, outputs))


def coef_by_point(given: ForeignFunction, function: Function, inputs: Inputs) -> Array:
    """The coefficients of the rows of `inputs.data`, followed by those of the points of `at`."""
    assert given.coef is not None
    coef, n, others = given.coef, inputs.shape[0], function.embedding.points[inputs.data.n :]
    count = len(function.values) - inputs.data.n
    own = np.zeros((count, coef.shape[1]))
    if given.others is not None:
        if len(weights := checked_numbers(given.others[1], "coef", coef.shape[1])):
            if not count or others.shape[1] != given.others[0].shape[1]:
                raise InputError(f"The model has points that are not the problem's. {REMEDY}")
            np.add.at(own, _look_up(others, as_matrix(given.others[0]))[0], weights)
    elif count:
        if len(coef) != n + count:
            raise InputError(
                f"The coefficients have {len(coef)} rows; give {n} for the rows of X, followed by "
                f"{count} for the points of {function.name}.at."
            )
        coef, own = coef[:n], coef[n:]
    by_row = [_coef_by_row(replace(given, coef=column), inputs) for column in coef.T]
    return np.vstack([np.column_stack(by_row), own])


def _coef_by_row(function: ForeignFunction, inputs: Inputs) -> Array:
    assert function.coef is not None
    coef, n, data = function.coef, inputs.shape[0], inputs.data
    rows = None if function.rows is None else np.asarray(function.rows, np.intp)
    vectors = None if function.vectors is None else as_matrix(function.vectors)
    expected = vectors.shape[0] if vectors is not None else n if rows is None else len(rows)
    if coef.shape != (expected,):
        raise InputError(f"The coefficients have shape {coef.shape}; give {expected}. {REMEDY}")
    if not len(coef):
        return np.zeros(data.n)
    if vectors is not None:
        if vectors.shape[1] != data.X.shape[1]:
            raise InputError(
                f"X has {data.X.shape[1]} features, but the model has {vectors.shape[1]}. {REMEDY}"
            )
        if rows is not None and np.isin(rows, data.rows).all():
            places = np.searchsorted(data.rows, rows)
            if not _differ(data.X, places, vectors).any():
                return scatter(places, coef, data.n)
        return _share_among_copies(data, *_look_up(data.X, vectors), coef)
    rows = np.arange(n) if rows is None else rows
    if len(absent := rows[(coef != 0) & ~np.isin(rows, data.rows)]):
        raise InputError(
            f"The model has a coefficient for row {absent[0]}, but that row is not in X, has "
            f"weight zero or is of another class. {REMEDY}"
        )
    return scatter(rows[coef != 0], coef[coef != 0], n)[data.rows]


def _spread(X: Matrix) -> Array:
    return np.asarray(dense(X.max(axis=0)).ravel() - dense(X.min(axis=0)).ravel())


def _differ(X: Matrix, places: Array, vectors: Matrix) -> Array:
    """Which vectors are not these rows of X, to the precision in which models are kept."""
    found = X[places]
    difference = sparse.coo_array(found - vectors)
    at = difference.row, difference.col
    size = np.abs(found[at]) + SPREADS * _spread(X)[at[1]] if difference.nnz else 0.0
    return scatter(at[0], np.abs(difference.data) > PRECISION * size, len(places)) > 0


def _to_file_digits(values: Array) -> Array:
    with np.errstate(all="ignore"):
        scale = 10 ** (FILE_DIGITS - 1 - np.floor(np.log10(np.abs(values))))
        return np.where(np.isfinite(scale), np.rint(values * scale) / scale, values)


def _to_float32(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def _entries(X: Matrix) -> Array:
    return np.asarray(X.data if sparse.issparse(X) else X)


def _coarse(X: Matrix, rounded: Callable[[Array], Array], step: Array) -> Matrix:
    """X, rounded and then in whole steps."""
    X = X.copy()
    steps = step[X.indices] if sparse.issparse(X) else step
    _entries(X)[...] = np.rint(rounded(_entries(X)) / steps)
    return X


def _look_up(X: Matrix, vectors: Matrix) -> tuple[Array, Array | None]:
    """A row for each vector; and for each row, the first that the model cannot tell from it."""
    kept = _entries(vectors)
    roundings: list[Callable[[Array], Array]] = [_to_file_digits, _to_float32, np.asarray]
    rounded = next(r for r in roundings if np.allclose(r(kept), kept, rtol=RESOLUTION, atol=0))
    size = _spread(X)
    step = RESOLUTION * np.where(size > 0, size, np.inf)
    rows, wanted = _coarse(X, rounded, step), _coarse(vectors, rounded, step)
    probes = np.random.default_rng(0).normal(size=(X.shape[1], PROJECTIONS))
    places: Array = KDTree(rows @ probes).query(wanted @ probes)[1]
    if len(missing := np.flatnonzero(_differ(X, places, vectors))):
        raise InputError(
            f"{len(missing)} of the model's {len(places)} support vectors, first number "
            f"{missing[0]}, are not rows of X with their class and a positive weight. {REMEDY}"
        )
    return places, first_copies(rows)


def _share_among_copies(data: Data, places: Array, first: Array | None, coef: Array) -> Array:
    """Among rows with the same features, an optimal coef per unit of weight rises with y."""
    if first is None:
        return scatter(places, coef, data.n)
    ranked = np.lexsort((data.y * data.weight, data.y, first))
    start = np.searchsorted(first[ranked], first[places])
    count = np.bincount(first)[first[places]]
    order = np.lexsort((coef, first[places]))
    start, count, coef = start[order], count[order], coef[order]
    turn = np.arange(len(coef))
    from_lowest = turn - np.searchsorted(start, start)
    from_highest = np.searchsorted(start, start, side="right") - 1 - turn
    place = np.where(coef < 0, from_lowest, count - 1 - from_highest)
    return scatter(ranked[start + np.clip(place, 0, count - 1)], coef, data.n)
