"""Finds a foreign model's support vectors among the rows of the data."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from formulations import InputError
from formulations.contract import Array, Data, Matrix
from svmqp.auditing.foreign import ForeignFunction
from svmqp.kernels.functions import as_matrix
from svmqp.kernels.gram import dense, first_copies
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.arguments.validation import checked_matrix
from svmqp.problems.general_form.affine import scatter
from svmqp.problems.general_form.problem import UnknownFunction

FILE_DIGITS = 8
"""LIBSVM's model files hold features to this many digits."""
PRECISION = 1e-7
"""The relative error of a feature that was kept to those digits, or in float32."""
SPREADS = 10
"""Features that were scaled again also carry errors relative to their range, a few times over."""
RESOLUTION = 1e-12
"""Rows closer than this share of each feature's range cannot be told apart by a projection."""
PROJECTIONS = 4
"""Enough that different rows stay apart, and few enough for a tree to be quick."""
REMEDY = "Give the data, scaled the same way, and the weights that the model was fitted with."


def checked_columns(values: Any, name: str, outputs: int) -> Array:
    """The values as a finite matrix with a column for each output, and perhaps with no rows."""
    numbers = np.asarray(dense(values))
    if outputs == 1 and np.squeeze(numbers).ndim <= 1:
        numbers = numbers.reshape(-1, 1)
    if numbers.ndim != 2 or numbers.shape[1] != outputs:
        raise InputError(
            f"{name} has shape {numbers.shape}; give a column for each of {outputs} outputs."
        )
    return np.asarray(checked_matrix(numbers, name)) if len(numbers) else np.empty((0, outputs))


def coef_by_point(given: ForeignFunction, function: UnknownFunction, inputs: Inputs) -> Array:
    """The coefficients of the rows of `inputs.data`, followed by those of the points of `at`."""
    assert given.coef is not None
    coef = given.coef
    n_rows = inputs.shape[0]
    other_points = function.embedding.points[inputs.data.n :]
    n_others = len(function.values) - inputs.data.n
    of_others = np.zeros((n_others, coef.shape[1]))
    if given.others is not None:
        points, weights = given.others
        weights = checked_columns(weights, "coef", coef.shape[1])
        if len(weights):
            if not n_others or other_points.shape[1] != points.shape[1]:
                raise InputError(f"The model has points that are not the problem's. {REMEDY}")
            places, _ = _look_up(other_points, as_matrix(points))
            np.add.at(of_others, places, weights)
    elif n_others:
        if len(coef) != n_rows + n_others:
            raise InputError(
                f"The coefficients have {len(coef)} rows; give {n_rows} for the rows of X, "
                f"followed by {n_others} for the points of {function.name}.at."
            )
        coef, of_others = np.split(coef, [n_rows])
    of_rows = [_coef_by_row(column, given, inputs) for column in coef.T]
    return np.vstack([np.column_stack(of_rows), of_others])


def _coef_by_row(coef: Array, given: ForeignFunction, inputs: Inputs) -> Array:
    """One output's coefficients, placed on the rows of `inputs.data` as `given` says."""
    n_rows = inputs.shape[0]
    data = inputs.data
    rows = None if given.rows is None else np.asarray(given.rows, np.intp)
    vectors = None if given.vectors is None else as_matrix(given.vectors)
    if vectors is not None:
        expected = vectors.shape[0]
    elif rows is not None:
        expected = len(rows)
    else:
        expected = n_rows
    if coef.shape != (expected,):
        raise InputError(f"The coefficients have shape {coef.shape}; give {expected}. {REMEDY}")
    if not len(coef):
        return np.zeros(data.n)
    if vectors is not None:
        return _coef_by_vector(coef, vectors, rows, data)

    if rows is None:
        rows = np.arange(n_rows)
    nonzero = coef != 0
    absent = rows[nonzero & ~np.isin(rows, data.rows)]
    if len(absent):
        raise InputError(
            f"The model has a coefficient for row {absent[0]}, but that row is not in X, has "
            f"weight zero or is of another class. {REMEDY}"
        )
    return scatter(rows[nonzero], coef[nonzero], n_rows)[data.rows]


def _coef_by_vector(coef: Array, vectors: Matrix, rows: Array | None, data: Data) -> Array:
    """Place each coefficient on the row that equals its vector. `rows` are tried first."""
    if vectors.shape[1] != data.X.shape[1]:
        raise InputError(
            f"X has {data.X.shape[1]} features, but the model has {vectors.shape[1]}. {REMEDY}"
        )
    if rows is not None and np.isin(rows, data.rows).all():
        places = np.searchsorted(data.rows, rows)
        if not _differ(data.X, places, vectors).any():
            return scatter(places, coef, data.n)
    places, first_copy = _look_up(data.X, vectors)
    if first_copy is None:
        return scatter(places, coef, data.n)
    return _share_among_copies(data, first_copy, first_copy[places], coef)


def _feature_ranges(X: Matrix) -> Array:
    """The largest less the smallest value of each feature."""
    return np.asarray(dense(X.max(axis=0)).ravel() - dense(X.min(axis=0)).ravel())


def _differ(X: Matrix, places: Array, vectors: Matrix) -> Array:
    """Which vectors are not these rows of X, to the precision in which models are kept."""
    candidates = X[places]
    difference = sparse.coo_array(candidates - vectors)
    if not difference.nnz:
        return np.zeros(len(places), bool)
    rows, features = difference.row, difference.col
    size = np.abs(candidates[rows, features]) + SPREADS * _feature_ranges(X)[features]
    return scatter(rows, np.abs(difference.data) > PRECISION * size, len(places)) > 0


def _to_file_digits(values: Array) -> Array:
    """The values rounded to as many significant digits as a model file keeps."""
    with np.errstate(all="ignore"):
        scale = 10 ** (FILE_DIGITS - 1 - np.floor(np.log10(np.abs(values))))
        return np.where(np.isfinite(scale), np.rint(values * scale) / scale, values)


def _to_float32(values: Array) -> Array:
    """The values rounded to float32, and held in float64."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def _entries(X: Matrix) -> Array:
    """The numbers that a dense or a sparse matrix stores."""
    return np.asarray(X.data if sparse.issparse(X) else X)


def _rounding_of(vectors: Matrix) -> Callable[[Array], Array]:
    """The rounding that the vectors have been through: the first that leaves them as they are."""
    entries = _entries(vectors)
    for rounding in (_to_file_digits, _to_float32):
        if np.allclose(rounding(entries), entries, rtol=RESOLUTION, atol=0):
            return rounding
    return np.asarray


def _on_grid(X: Matrix, rounding: Callable[[Array], Array], step: Array) -> Matrix:
    """X, rounded and then counted in whole steps. Each feature has its own step."""
    X = X.copy()
    steps = step[X.indices] if sparse.issparse(X) else step
    _entries(X)[...] = np.rint(rounding(_entries(X)) / steps)
    return X


def _look_up(X: Matrix, vectors: Matrix) -> tuple[Array, Array | None]:
    """A row for each vector; and for each row, the first that the model cannot tell from it.

    X is rounded as the vectors were. The nearest row is then found in a few random projections,
    and compared in full.
    """
    rounding = _rounding_of(vectors)
    ranges = _feature_ranges(X)
    step = RESOLUTION * np.where(ranges > 0, ranges, np.inf)
    rows = _on_grid(X, rounding, step)
    wanted = _on_grid(vectors, rounding, step)
    projection = np.random.default_rng(0).normal(size=(X.shape[1], PROJECTIONS))
    places: Array = KDTree(rows @ projection).query(wanted @ projection)[1]
    missing = np.flatnonzero(_differ(X, places, vectors))
    if len(missing):
        raise InputError(
            f"{len(missing)} of the model's {len(places)} support vectors, first number "
            f"{missing[0]}, are not rows of X with their class and a positive weight. {REMEDY}"
        )
    return places, first_copies(rows)


def _share_among_copies(data: Data, row_groups: Array, coef_groups: Array, coef: Array) -> Array:
    """Deal out each group's coefficients to its rows, which all have the same features.

    Among such rows an optimal coef per unit of weight rises with y. So the negative coefficients
    go to the rows of lowest y, and the positive ones to those of highest, each in their order.
    """
    ranked_rows = np.lexsort((data.y * data.weight, data.y, row_groups))
    order = np.lexsort((coef, coef_groups))
    coef = coef[order]
    groups = coef_groups[order]
    group_start = np.searchsorted(row_groups[ranked_rows], groups)
    group_size = np.bincount(row_groups)[groups]

    position = np.arange(len(coef))
    from_lowest = position - np.searchsorted(groups, groups)
    from_highest = np.searchsorted(groups, groups, side="right") - 1 - position
    rank = np.where(coef < 0, from_lowest, group_size - 1 - from_highest)
    rank = np.clip(rank, 0, group_size - 1)
    return scatter(ranked_rows[group_start + rank], coef, data.n)
