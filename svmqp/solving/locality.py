"""When a row can come or go without touching the others' part of the problem."""

from dataclasses import replace

import numpy as np

from formulations import Data, InputError
from formulations.contract import Array
from svmqp.kernels.functions import Precomputed
from svmqp.kernels.gram import PointGram
from svmqp.problems.inputs import Inputs
from svmqp.problems.iterate import violation
from svmqp.solving.model import Model
from svmqp.solving.warm_start import Earlier


def _terms(model: Model, rows: Array) -> list[Array]:
    form, row = model.dual.unmerged, model.dual.row
    own = np.flatnonzero(np.isin(row, rows, kind="table"))
    per_term = (form.target, form.curvature, form.lower, form.upper, form.E)
    return [form.e, np.searchsorted(rows, row[own]), *(part[..., own] for part in per_term)]


def _reading(inputs: Inputs, side: str, rows: Array) -> Model | None:
    """The formulation on only these of the inputs's rows, if it has a meaning there."""
    data = inputs.data
    extras = {key: value[rows] for key, value in data.extras.items()}
    X = data.X[np.ix_(rows, rows)] if isinstance(inputs.kernel, Precomputed) else data.X[rows]
    few = Data(X, data.y[rows], data.weight[rows], data.rows[rows], extras)
    try:
        inputs.formulation.check(few)
        return Model(replace(inputs, data=few), side)
    except InputError:
        return None


def _by_rows(model: Model) -> bool:
    """Whether every term of the dual is about one row."""
    dual = model.dual
    return bool(model.program.ridge and (dual.row >= 0).all() and not dual.unmerged.base.any())


def _same_terms(model: Model, rows: Array, other: Model, its_rows: Array) -> bool:
    pairs = zip(_terms(model, rows), _terms(other, its_rows), strict=True)
    return _by_rows(other) and all(np.array_equal(a, b) for a, b in pairs)


def rows_stand_alone(model: Model) -> bool:
    """Whether dropping rows leaves the others' terms as they are, which C/n or a mean would not.

    It is tried on two halves, so that every row is dropped once.
    """
    order = np.argsort(model.inputs.data.y, kind="stable")
    if len(order) < 4 or not _by_rows(model):
        return False
    for rows in np.sort(order[::2]), np.sort(order[1::2]):
        half = _reading(model.inputs, model.side, rows)
        if not (half and _same_terms(model, rows, half, np.arange(len(rows)))):
            return False
    return True


def idle_values(model: Model, optimum: Earlier, inputs: Inputs, new: Array) -> Array | None:
    """K·coef at the inputs's `new` rows, if the model's optimum stays optimal with them at zero.

    The model's rows must stand alone, so that these can be read without the rest.
    """
    gram, coef = model.inputs.gram, optimum.coef[model.inputs.data.rows]
    if not isinstance(gram, PointGram) and gram.features is None:
        return None
    X = inputs.data.X[new]
    values = gram.at(X, coef) if isinstance(gram, PointGram) else X @ (coef @ gram.features)
    # A formulation may expect both classes, so the rows at the ends of y are read as well.
    rows = np.union1d(new, [inputs.data.y.argmin(), inputs.data.y.argmax()])
    if not ((few := _reading(inputs, model.side, rows)) and _by_rows(few)):
        return None
    form, row = few.dual.unmerged, rows[few.dual.row]
    own = np.isin(row, new)
    z = np.zeros(few.program.width)
    for block in few.program.variables:
        if not block.shape and block.name in optimum.variables:
            z[block.start] = optimum.variables[block.name]
    y, lower, upper = z[few.dual.columns], form.lower[own], form.upper[own]
    g = values[np.searchsorted(new, row[own])] + (y @ form.E - form.target)[own]
    idle = (lower <= 0) & (upper >= 0) & (violation(g, np.zeros(len(g)), lower, upper) <= 0)
    return np.asarray(values) if idle.all() and np.array_equal(form.e, model.form.e) else None
