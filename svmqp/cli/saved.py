"""A saved model together with data in its columns."""

from argparse import Namespace
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError, NoveltyDetection, Regression
from formulations.contract import Array
from svmqp.cli.inputs import read
from svmqp.driver.predictor import Predictor
from svmqp.estimators.unwrapped import Unwrapped
from svmqp.files.cells import Labels
from svmqp.files.dataset import Columns, Dataset
from svmqp.files.models import read_model
from svmqp.files.own_code import Supplying
from svmqp.kernels.functions import LARGEST_EXACT_INTEGER
from svmqp.kernels.gram import dense
from svmqp.problems.inputs import prepare
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import require_memory

BATCH_CELLS = 2**23


@dataclass(frozen=True)
class Applied:
    model: Any
    data: Dataset

    @cached_property
    def parts(self) -> Unwrapped:
        return Unwrapped(self.model)

    @classmethod
    def of(cls, options: Namespace, training: bool) -> "Applied":
        """`training` says that DATA is what the model was fitted on."""
        saved = read_model(options.model, Supplying(options.kind))
        parts = Unwrapped(saved.model)
        if not parts.solutions:
            kind = type(parts.last).__name__
            raise InputError(f"The command line cannot use a {kind}; use svmqp.load.")
        predictor, classes = parts.predictor, parts.classes
        columns = saved.columns or _columns(saved.model, predictor)
        numbers = isinstance(predictor.formulation, Regression) or _fit_in_floats(classes)
        labels: Labels = "numbers" if numbers else "text"
        needs_target = training and not isinstance(predictor.formulation, NoveltyDetection)
        data = read(options, labels, needs_target, columns)
        if data.y is not None and classes is not None and not numbers:
            known = {str(label): label for label in classes.tolist()}
            data = replace(data, y=np.array([known.get(str(t), str(t)) for t in data.y], object))
        if data.columns.count != columns.count:
            own_rule = predictor.formulation.declares("evaluate")
            own_rule |= isinstance(getattr(predictor.f.kernel, "gamma", None), tuple)
            if training or saved.columns is None or data.columns.names or own_rule:
                raise InputError(
                    f"{options.data} has {data.columns.count} features, but the model was fitted "
                    f"on {columns.count}."
                )
            _widen(parts, data.columns.count)
        return cls(saved.model, data)

    def features(self, rows: slice = slice(None)) -> Any:
        """X as the model's first step takes it."""
        data, first = self.data.subset(rows), self.parts.first
        if self._needs_dense():
            n, d = data.X.shape
            require_memory(n, d, "Centring the features", "Use fewer rows")
            return dense(data.X)
        return data.named_X if hasattr(first, "feature_names_in_") else data.X

    def _needs_dense(self) -> bool:
        scalers = self.parts.transformers
        takes_sparse = all(step.__sklearn_tags__().input_tags.sparse for step in scalers)
        return sparse.issparse(self.data.X) and not takes_sparse

    def evaluate(self, method: str) -> Array:
        (n, d), scalers, last = self.data.X.shape, self.parts.transformers, self.parts.last
        step = max(BATCH_CELLS // d, 1) if self._needs_dense() else n

        def on(rows: slice) -> Any:
            X = self.model[:-1].transform(self.features(rows)) if scalers else self.features(rows)
            return getattr(last, method)(X, self.data.subset(rows).extras)

        return np.concatenate([on(slice(at, at + step)) for at in range(0, n, step)])

    def score(self, predictions: Array) -> tuple[dict[str, Any], list[str]]:
        """Figures for JSON, and lines to print."""
        y, n, formulation = self.data.y, len(predictions), self.parts.predictor.formulation
        if isinstance(formulation, NoveltyDetection):
            outliers = int(np.sum(predictions < 0))
            return {"outliers": outliers}, [f"Outliers: {outliers / n:.2%} ({outliers:,} of {n:,})"]
        if y is None:
            return {}, []
        if (classes := self.parts.classes) is not None:
            right = int(np.sum(predictions == y))
            lines = [f"Accuracy: {right / n:.2%} ({right:,} of {n:,})"]
            if unknown := sorted(set(y.tolist()) - set(classes.tolist()), key=str):
                lines.append(f"Counted as wrong: labels that the model lacks, {unknown[:10]}")
            return {"accuracy": right / n, "correct": right}, lines
        if formulation.declares("score"):
            try:
                data = prepare(Regression(), self.data.X, y, extras=self.data.extras).data
                score = formulation.score(data, predictions)
            except InputError as error:  # The predictions stand without it.
                return {}, [f"No score: {error}"]
            return {"score": score}, [f"Score: {score:.6g}"]
        if predictions.shape != y.shape:  # Several outputs, such as quantiles, have no one error.
            return {}, []
        rmse = float(np.sqrt(np.mean((y - predictions) ** 2)))
        r2 = 1 - rmse**2 / y.var() if y.var() else np.nan
        return {"rmse": rmse, "r2": r2}, [f"RMSE: {rmse:.6g}; R²: {r2:.4f}"]


def _fit_in_floats(classes: Array | None) -> bool:
    """Whether the labels are numbers that float64 holds. Others are compared as text."""
    return classes is not None and all(
        isinstance(label, Real)
        and not isinstance(label, bool)
        and abs(float(label)) < LARGEST_EXACT_INTEGER
        for label in classes.tolist()
    )


def _columns(model: Any, predictor: Predictor) -> Columns:
    """Of a model that was saved from Python."""
    names = getattr(model, "feature_names_in_", predictor.columns.get("X"))
    count = getattr(model, "n_features_in_", predictor.f.n_features)
    return Columns(count, None if names is None else tuple(names))


def _widen(model: Unwrapped, count: int) -> None:
    """Gives a model from `svmqp fit` further features, which were zero in every training row.

    Dropping them from the new rows instead would change their RBF distances.
    """

    def padded(values: Any, fill: float = 0.0) -> Any:
        if values.ndim == 1:
            return np.pad(values, (0, count - len(values)), constant_values=fill)
        wide = sparse.csr_array(values, copy=True)
        wide.resize(values.shape[0], count)
        return wide

    scalers, last = model.transformers, model.last
    for scaler in scalers:
        scaler.mean_, scaler.scale_ = padded(scaler.mean_), padded(scaler.scale_, 1.0)
    f = last.predictor_.f
    if f.points:
        f = replace(f, points=replace(f.points, pool=padded(f.points.pool)))
    else:
        f = replace(f, w=padded(f.w.T).T)
    last.predictor_ = replace(last.predictor_, f=f)
    for step in (*scalers, last):
        step.n_features_in_ = count
