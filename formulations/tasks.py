"""The base class for each kind of learning task."""

from collections.abc import Mapping

import numpy as np

from formulations.contract import Array, Data, Fit, Formulation


class Classification(Formulation):
    """Two classes, y = ±1, predicted by the sign of g."""

    def margin(self, fit: Fit) -> float:
        """The value of y·g on the margin."""
        return 1.0

    def roles(self, data: Data, fit: Fit) -> Array:
        return np.select(
            [fit.on_margin, data.y * fit.g <= 0, data.y * fit.pull > 0],
            ["on margin", "misclassified", "inside margin"],
            "outside margin",
        )

    def columns(self, data: Data, fit: Fit) -> dict[str, Array]:
        functional = data.y * fit.g
        norm = np.sqrt(fit.norm2) if fit.norm2 > 0 else np.nan
        return {
            "alpha": data.y * fit.pull + 0.0,
            "functional margin": functional,
            "geometric margin": functional / norm,
            "slack": np.where(fit.on_margin, 0.0, np.maximum(self.margin(fit) - functional, 0.0)),
        }

    def summary(self, data: Data, fit: Fit) -> dict[str, float]:
        width = 2 * self.margin(fit) / np.sqrt(fit.norm2) if fit.norm2 > 0 else np.inf
        return {"margin width": float(width)}


class MultiClassification(Formulation):
    """Classes y = 0 … k − 1, predicted by the largest of g's k columns."""


class Ordinal(Formulation):
    """Ranks y = 0 … k − 1, predicted by how many of g's k − 1 columns are positive."""


class Regression(Formulation):
    """Real targets, predicted by g. With `f.outputs`, y may be a matrix."""

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float | None:
        if not np.ptp(data.y):
            return abs(float(data.y[0])) or 1.0
        # Unweighted, so that one huge weight does not shrink the spread to nothing.
        return float(data.y.std())

    def roles(self, data: Data, fit: Fit) -> Array:
        return np.select([fit.on_margin, fit.pull != 0], ["on tube", "outside tube"], "inside tube")

    def columns(self, data: Data, fit: Fit) -> dict[str, Array]:
        return {"coef": fit.pull, "g": fit.g, "residual": data.y - fit.g}


class NoveltyDetection(Formulation):
    """No labels; a point is an inlier where the decision function is nonnegative."""

    def roles(self, data: Data, fit: Fit) -> Array:
        return np.select([fit.on_margin, fit.pull != 0], ["boundary", "outlier"], "inlier")


def nu_property(data: Data, fit: Fit) -> dict[str, float]:
    """The two weighted fractions that ν lies between."""
    support = fit.pull != 0
    return {
        "margin error fraction": float(data.weight @ (support & ~fit.on_margin)) / data.total,
        "support fraction": float(data.weight @ support) / data.total,
    }
