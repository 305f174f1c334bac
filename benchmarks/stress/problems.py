"""One small hard problem for each seed. Seeds cycle through every kind and formulation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Random = np.random.Generator

CLASSIFIERS = "HardMargin", "SoftMargin", "SquaredHinge", "NuMargin", "LeastSquares"
REGRESSORS = "EpsilonTube", "NuTube", "LeastSquaresRegression"
FORMULATIONS = (*CLASSIFIERS, *REGRESSORS, "OneClass", "SVDD")
COUPLED = "CrammerSinger", "WestonWatkins", "OrdinalMargin", "RankMargin", "PrivilegedMargin"
"""They have a cycle of their own, on fewer rows, since their duals have more variables."""


@dataclass
class Problem:
    kind: str
    formulation: str
    X: Array
    y: Array
    weight: Array
    kernel: str
    C: float
    nu: float
    epsilon: float
    gamma: float = 0.0
    """Unless a kind sets it, it follows the final X as gamma="scale" would."""
    degree: int = 2
    coef0: float = 1.0

    @property
    def privileged(self) -> Array:
        """As hard as X, and yet other points."""
        return self.X[::-1]

    def take(self, rows: Array) -> None:
        self.X, self.y, self.weight = self.X[rows], self.y[rows], self.weight[rows]

    def parameters(self) -> dict[str, float]:
        names = {
            "HardMargin": [],
            "NuMargin": ["nu"],
            "OneClass": ["nu"],
            "SVDD": ["nu"],
            "NuTube": ["C", "nu"],
            "EpsilonTube": ["C", "epsilon"],
        }
        return {name: getattr(self, name) for name in names.get(self.formulation, ["C"])}


def _power(random: Random, low: float, high: float) -> float:
    return float(10 ** random.uniform(low, high))


def _shifted(p: Problem, random: Random) -> None:
    p.X = p.X + _power(random, 1, 6) * random.uniform(-1, 1, p.X.shape[1])


def _scaled(p: Problem, random: Random) -> None:
    p.X = p.X * _power(random, -6, 6)


def _uneven_columns(p: Problem, random: Random) -> None:
    p.X = p.X * 10 ** random.uniform(-3, 6, p.X.shape[1])


def _huge_c(p: Problem, random: Random) -> None:
    p.C, p.nu = _power(random, 3, 12), _power(random, -8, -1)


def _tiny_c(p: Problem, random: Random) -> None:
    p.C, p.nu = _power(random, -8, -2), random.uniform(0.9, 1)


def _large_targets(p: Problem, random: Random) -> None:
    size = _power(random, 4, 6)
    p.C *= size ** random.uniform()
    if p.formulation in REGRESSORS:
        p.y, p.epsilon = size * (p.y + random.uniform(0, 5)), p.epsilon * size ** random.uniform()


def _raw_polynomial(p: Problem, random: Random) -> None:
    p.kernel, p.degree, p.coef0 = "poly", int(random.integers(2, 5)), float(random.integers(2))
    p.X = (p.X + random.uniform(0, 5, p.X.shape[1])) * 10 ** random.uniform(0, 2, p.X.shape[1])
    p.gamma = float(random.choice([0.0, 1 / p.X.shape[1]]))


def _duplicates(p: Problem, random: Random) -> None:
    n = len(p.y)
    p.take(np.concatenate([[0, 1], random.integers(n // 2 + 1, size=n)]))


def _contradictions(p: Problem, random: Random) -> None:
    n = len(p.y)
    p.take(np.concatenate([np.arange(n), random.integers(n, size=n // 3 + 1)]))
    p.y[n:] *= -1


def _near_duplicates(p: Problem, random: Random) -> None:
    _duplicates(p, random)
    p.X = p.X + _power(random, -14, -4) * random.normal(size=p.X.shape)


def _low_rank(p: Problem, random: Random) -> None:
    p.X = p.X[:, :2] @ random.normal(size=(p.X[:, :2].shape[1], 6))
    p.gamma = _power(random, -4, -1)


def _constant_columns(p: Problem, random: Random) -> None:
    constants = np.tile([0.0, _power(random, -1, 4)], (len(p.y), 1))
    p.X = np.hstack([p.X, constants]) if random.uniform() < 0.9 else constants


def _wide(p: Problem, random: Random) -> None:
    p.take(np.arange(min(len(p.y), 12)))
    p.X = np.hstack([p.X, random.normal(size=(len(p.y), int(random.integers(50, 300))))])


def _two_rows(p: Problem, random: Random) -> None:
    p.take(np.arange(2))


def _lattice(p: Problem, random: Random) -> None:
    p.X, p.y = np.round(p.X), np.round(p.y)
    p.C, p.nu, p.epsilon = float(random.choice([0.25, 1, 100])), 0.5, float(random.integers(2))


def _range_ends(p: Problem, random: Random) -> None:
    p.nu, p.epsilon = 1.0, float(random.choice([0, 2 * np.ptp(p.y)]))
    if random.uniform() < 0.3:
        p.nu = float(random.integers(1, len(p.y)) / len(p.y))
    elif p.formulation == "NuMargin":
        p.nu = 2 * min(p.weight[p.y > 0].sum(), p.weight[p.y < 0].sum()) / p.weight.sum()


def _zero_weights(p: Problem, random: Random) -> None:
    p.weight = random.integers(4, size=len(p.y)) * (random.uniform() < 0.7 or p.y > 0) * 1.0
    p.weight[0] = 1


def _extreme_weights(p: Problem, random: Random) -> None:
    chosen = random.uniform(size=len(p.y)) < random.choice([0.1, 0.5, 1])
    p.weight = 10 ** (chosen * random.uniform(-8, 8, len(p.y)))


def _overlap(p: Problem, random: Random) -> None:
    p.X, p.nu = random.normal(size=(len(p.y), 2)), random.uniform(0.05, 1)
    p.kernel = str(random.choice(["linear", "poly"]))


def _sigmoid(p: Problem, random: Random) -> None:
    p.kernel, p.gamma, p.coef0 = "sigmoid", _power(random, -3, 0), random.uniform(-1, 1)
    if random.uniform() < 0.5:
        _wide(p, random)
        p.gamma /= p.X.shape[1]


def _two_at_once(p: Problem, random: Random) -> None:
    for name in random.choice([name for name in KINDS if name != "two at once"], 2, replace=False):
        KINDS[name](p, random)


KINDS: dict[str, Callable[[Problem, Random], None]] = {
    "shifted features": _shifted,
    "scaled features": _scaled,
    "uneven columns": _uneven_columns,
    "huge C, tiny nu": _huge_c,
    "tiny C": _tiny_c,
    "large targets": _large_targets,
    "raw polynomial": _raw_polynomial,
    "duplicates": _duplicates,
    "contradictions": _contradictions,
    "near duplicates": _near_duplicates,
    "low rank": _low_rank,
    "constant columns": _constant_columns,
    "wide": _wide,
    "two rows": _two_rows,
    "lattice": _lattice,
    "range ends": _range_ends,
    "zero weights": _zero_weights,
    "extreme weights": _extreme_weights,
    "overlap": _overlap,
    "sigmoid": _sigmoid,
    "two at once": _two_at_once,
}


def generate(seed: int, formulations: tuple[str, ...] = FORMULATIONS) -> Problem:
    random = np.random.default_rng(seed)
    formulation = formulations[seed % len(formulations)]
    kind = list(KINDS)[seed // len(formulations) % len(KINDS)]
    n, d = int(random.integers(5, 12 if formulation in COUPLED else 33)), int(random.integers(1, 7))
    X, direction = random.normal(size=(n, d)), random.normal(size=d)
    y = np.where(random.uniform(size=n) < random.uniform(0.3, 0.7), 1.0, -1.0)
    y[:2] = 1, -1
    if formulation in CLASSIFIERS:
        distance = random.uniform(0.3, 3) + (formulation == "HardMargin")
        X += np.outer(y, distance * direction / np.linalg.norm(direction))
    elif formulation in (*REGRESSORS, *COUPLED):
        y = X @ direction + np.sin(2 * X[:, 0]) + 0.3 * random.normal(size=n)
    else:
        X += 2 * direction
    kernel = str(random.choice(["linear", "rbf", "poly", "laplacian"], p=[0.4, 0.3, 0.2, 0.1]))
    C, nu, epsilon = _power(random, -1, 2), random.uniform(0.1, 0.6), random.uniform(0, 0.5)
    p = Problem(kind, formulation, X, y, np.ones(n), kernel, C, nu, epsilon)
    KINDS[kind](p, random)
    if formulation in COUPLED:
        cuts = [1 / 2] if formulation == "PrivilegedMargin" else [1 / 3, 2 / 3]
        p.y = np.searchsorted(np.quantile(p.y, cuts), p.y)
    p.gamma = p.gamma or float(1 / (p.X.shape[1] * (p.X.var() or 1.0)))
    return p
