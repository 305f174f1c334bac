"""One problem for each seed. Seeds cycle through the formulations, and draw all else.

    problem = generate(17)
    print(problem)
    solution = problem.solve()

`StructuredMargin` is left out, as `svmqp.solve` does not take it.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import svmqp
from benchmarks.midsize import data
from examples.gallery.fairness import FairMargin
from examples.gallery.group_lasso import GroupLasso
from examples.gallery.huberised_hinge import HuberisedHinge
from examples.gallery.l1_svm import L1Margin
from examples.gallery.laplacian_svm import LaplacianMargin
from examples.gallery.multi_task import MultiTask
from examples.gallery.multiple_kernels import MultipleKernels
from examples.gallery.non_crossing_quantiles import NonCrossingQuantiles
from examples.gallery.pinball import Pinball
from examples.gallery.quantile_regression import Quantile
from examples.gallery.robust_svm import RobustMargin
from examples.gallery.semi_parametric import SemiParametric
from examples.gallery.sign_constrained import NonnegativeWeights
from examples.gallery.twin_svm import Twin
from examples.gallery.universum import Universum

WITH_NORMS = svmqp.DistanceWeighted, GroupLasso, MultipleKernels, RobustMargin
"""These have a norm of w, and so a cone. The report counts them apart."""
LINEAR_ONLY = GroupLasso, L1Margin, NonnegativeWeights
FORMULATIONS = (
    svmqp.SoftMargin,
    svmqp.SquaredHinge,
    svmqp.HardMargin,
    svmqp.NuMargin,
    svmqp.LeastSquares,
    svmqp.Logistic,
    svmqp.PenalisedIntercept,
    svmqp.PenalisedLogistic,
    svmqp.PrivilegedMargin,
    svmqp.CrammerSinger,
    svmqp.WestonWatkins,
    svmqp.OrdinalMargin,
    svmqp.RankMargin,
    svmqp.EpsilonTube,
    svmqp.HardTube,
    svmqp.NuTube,
    svmqp.PenalisedTube,
    svmqp.LeastSquaresRegression,
    svmqp.OneClass,
    svmqp.SVDD,
    FairMargin,
    HuberisedHinge,
    L1Margin,
    LaplacianMargin,
    MultiTask,
    NonCrossingQuantiles,
    NonnegativeWeights,
    Pinball,
    Quantile,
    SemiParametric,
    Twin,
    Universum,
    *WITH_NORMS,
)

FEWEST_ROWS, MOST_ROWS = 300, 5000
TWISTS = "raw", "repeats", "imbalance", "weights"
TWIST_CHANCE = 0.2
"""Of each twist by itself, so two problems in five have none."""
TASKS, QUERY_ROWS = 3, 20


@dataclass(frozen=True, repr=False)
class Problem:
    """The arguments of `svmqp.solve`."""

    source: str
    formulation: svmqp.Formulation
    X: Any
    y: Any
    kernel: Any = field(default_factory=svmqp.Linear)
    sample_weight: Any = None
    extras: Any = None

    def __repr__(self):
        rows, features = self.X.shape
        return f"{self.formulation}, {self.kernel}, {rows} × {features} of {self.source}"

    def solve(self, **options):
        return self._given_to(svmqp.solve, **options)

    def in_cvxpy(self):
        """The primal as a plain cvxpy problem, on a factor of K."""
        return self._given_to(svmqp.problem)

    def _given_to(self, function, **options):
        arguments = self.formulation, self.X, self.y, self.kernel
        return function(*arguments, sample_weight=self.sample_weight, extras=self.extras, **options)


def formulation_of(seed):
    return FORMULATIONS[seed % len(FORMULATIONS)]


def generate(seed, folder=data.FOLDER):
    random = np.random.default_rng(seed)
    kind = formulation_of(seed)
    twists = [twist for twist in TWISTS if random.uniform() < TWIST_CHANCE]
    name = str(random.choice(_sets_for(kind)))
    rows = _rows(random, name, folder, twists)
    X, y = data.take(name, folder, rows, standardise="raw" not in twists)
    weight = np.ones(len(y))
    if "weights" in twists:
        weight = 10 ** random.uniform(-1, 1, len(y))

    formulation = kind(**_parameters(random, kind, X, y, weight))
    kernel = svmqp.Linear() if kind in LINEAR_ONLY else _kernel(random)
    extras = None
    if kind is svmqp.PrivilegedMargin:
        X, privileged = np.array_split(X, 2, axis=1)
        extras = {"privileged": privileged}
    elif kind is svmqp.RankMargin:
        extras = {"query": np.arange(len(y)) // QUERY_ROWS}
    elif kind is FairMargin:
        extras = {"group": X[:, 0] > X[:, 0].mean()}
    elif kind is MultiTask:
        extras = {"task": np.arange(len(y)) % TASKS}
    elif issubclass(kind, svmqp.Ordinal):
        y = data.ranks(y)
    elif issubclass(kind, svmqp.NoveltyDetection):
        y = None
    sample_weight = weight if "weights" in twists else None
    return Problem(", ".join([name, *twists]), formulation, X, y, kernel, sample_weight, extras)


def _sets_for(kind):
    if issubclass(kind, svmqp.MultiClassification):
        return data.SEVERAL_CLASSES
    if issubclass(kind, (svmqp.Regression, svmqp.Ordinal)):
        return data.TARGETS
    return data.TWO_CLASSES


def _rows(random, name, folder, twists):
    """The numbers of the rows to take. Their count is uniform in its logarithm."""
    y = data.labels(name, folder)
    count = round(FEWEST_ROWS * (MOST_ROWS / FEWEST_ROWS) ** random.uniform())
    chance = np.ones(len(y))
    if "imbalance" in twists:
        chance[y > np.quantile(y, 0.25)] = 0.05
    rows = random.choice(len(y), min(count, len(y)), replace=False, p=chance / chance.sum())
    random.shuffle(rows)
    if "repeats" in twists:
        rows = random.choice(rows[: len(rows) // 2], len(rows))
    # A rare class may have been missed, and one class alone makes no problem.
    rows[:2] = y.argmin(), y.argmax()
    return rows


def _power_of_ten(random, lowest, highest):
    return 10.0 ** int(random.integers(lowest, highest + 1))


def _kernel(random):
    gamma = _power_of_ten(random, -4, 2)
    degree = int(random.integers(2, 4))
    kernels = svmqp.Linear(), svmqp.RBF(gamma), svmqp.Polynomial(degree, gamma, 1.0)
    return kernels[random.choice(3, p=[0.25, 0.5, 0.25])]


def _parameters(random, kind, X, y, weight):
    """A value for each parameter that the formulation has, of those that a search varies."""
    rows, features = X.shape
    pairs = random.integers(rows, size=(2, rows // 5))
    midpoints = (X[pairs[0]] + X[pairs[1]]) / 2
    values = {
        "C": _power_of_ten(random, -3, 5),
        "nu": float(random.choice([0.01, 0.05, 0.2, 0.5, 0.8])),
        "epsilon": float(random.choice([0.01, 0.1, 0.5])),
        "tau": float(random.choice([0.1, 0.5, 0.9])),
        "squared": bool(random.integers(2)),
        "tasks": TASKS,
        "points": midpoints,
        "unlabelled": midpoints,
        "groups": tuple(tuple(range(j, min(j + 3, features))) for j in range(0, features, 3)),
        "kernels": (svmqp.Linear(), svmqp.RBF(1.0)),
    }
    if kind is svmqp.NuMargin:  # It is feasible only up to twice the smaller class's share.
        share = np.average(y == y.max(), weights=weight)
        values["nu"] = float(f"{values['nu'] * 2 * min(share, 1 - share):.2g}")
    if issubclass(kind, svmqp.Regression):
        values["epsilon"] = float(f"{values['epsilon'] * y.std():.2g}")
    accepted = inspect.signature(kind).parameters
    return {name: value for name, value in values.items() if name in accepted}
