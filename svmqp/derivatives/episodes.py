"""Many small problems of one formulation, solved together, and the gradient of a loss of them all.

The episodes of a batch are grouped by their labels. Each group has one reading, its `SharedTerms`.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from formulations import Formulation
from formulations.contract import Array, is_rowwise
from formulations.tasks import LABELLED
from svmqp.derivatives.shared_terms import EpisodePoints, SharedTerms
from svmqp.kernels.functions import Kernel, Precomputed
from svmqp.problems.arguments.inputs import Inputs, prepare
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.declarations.self_contained import declaration_key

HELD_ENTRIES = 2**22
"""The most entries of Q that are held at once."""
KEPT_READINGS = 8
"""Of `rowwise` formulations, for later batches. Training and validation each need one or two."""


class _SolvedGroup(NamedTuple):
    """Certified episodes that share their terms."""

    terms: SharedTerms
    episodes: Array
    K: Array
    points: EpisodePoints


class Episodes:
    """The optima of a batch: `coef` is episodes × rows × outputs, and `b` episodes × outputs.

    Both are zero for the episodes that are not `solved`, which need a solve of their own.
    """

    def __init__(self, groups: list[_SolvedGroup], order: Array) -> None:
        """In its group, each episode has its rows in this `order`."""
        self._groups = groups
        self._order = order
        f = groups[0].terms.f
        self.shape = f.shape
        """That of g at one point."""
        self.solved = np.zeros(len(order), bool)
        self.coef = np.zeros((len(order), *f.values.shape))
        self.b = np.zeros((len(order), f.values.shape[1]))
        for terms, episodes, _, points in groups:
            self.solved[episodes] = True
            self.coef[episodes[:, None], order[episodes]] = terms.coef(points.multipliers)
            self.b[episodes] = points.z[:, terms.f.intercept].sum(axis=1)

    @classmethod
    def solve(
        cls, formulation: Formulation, kernel: Kernel, X: Array, y: Array, K: Array, tol: float
    ) -> "Episodes | None":
        """None if the formulation does not suit. Each of X, y and K has a row for each episode."""
        has_own_code = any(map(formulation.declares, ("evaluate", "decision", "check")))
        if has_own_code or not formulation.convex or y.ndim != 2:
            return None
        order = np.broadcast_to(np.arange(y.shape[1]), y.shape)
        if is_rowwise(formulation):  # Episodes then need only have as many rows of each label.
            order = y.argsort(axis=1, kind="stable")
        labels = np.take_along_axis(y, order, axis=1)
        usable = np.flatnonzero(_positive_semidefinite(K, kernel))

        groups: list[_SolvedGroup] = []
        for episodes in _with_equal_labels(formulation, labels, usable):
            rows = order[episodes[0]]
            first = X[episodes[0]][rows]
            if isinstance(kernel, Precomputed):
                first = first[:, rows]
            inputs = prepare(formulation, first, labels[episodes[0]], kernel)
            terms = _shared_terms(inputs)
            if terms is None or (groups and terms.f.shape != groups[0].terms.f.shape):
                return None
            groups += _solved_groups(terms, episodes, order, K, tol)
        return cls(groups, order) if groups else None

    def backward(self, in_coef: Array, in_b: Array, names: list[str]) -> tuple[Array, Array]:
        """A loss's gradients in each K and in these parameters, from those in `coef` and `b`."""
        count, n, outputs = self.coef.shape
        forces = np.zeros((count, n, outputs))
        in_parameters = np.zeros(len(names))
        for terms, episodes, K, points in self._groups:
            places = episodes[:, None], self._order[episodes]
            adjoints = terms.adjoints(K, points, in_coef[places], in_b[episodes])
            forces[places] = terms.forces(adjoints.multipliers)
            in_parameters += [terms.in_parameter(name, points, adjoints) for name in names]
        in_K = forces @ self.coef.transpose(0, 2, 1)
        return (in_K + in_K.transpose(0, 2, 1)) / 2, in_parameters


@dataclass(frozen=True)
class _Episode:
    """An episode to be read. It equals any other whose reading would be the same."""

    key: Hashable
    inputs: Inputs = field(compare=False)


def _shared_terms(inputs: Inputs) -> SharedTerms | None:
    """The reading of an episode. That of a `rowwise` formulation is kept for later batches."""
    key = declaration_key(inputs.formulation) if is_rowwise(inputs.formulation) else None
    if key is None:
        return SharedTerms.read(declare(inputs))
    return _kept_terms(_Episode((key, inputs.data.y.tobytes()), inputs))


@lru_cache(KEPT_READINGS)
def _kept_terms(episode: _Episode) -> SharedTerms | None:
    """The reading of the first episode that had this key."""
    return SharedTerms.read(declare(episode.inputs))


def _with_equal_labels(formulation: Formulation, labels: Array, episodes: Array) -> list[Array]:
    """These episodes in groups of equal labels. Of whole-numbered classes only the order counts."""
    by_rank = isinstance(formulation, LABELLED) and labels.dtype.kind in "biu"
    groups = defaultdict(list)
    for episode in episodes:
        key = labels[episode]
        if by_rank:
            key = np.unique(key).searchsorted(key)
        groups[key.tobytes()].append(episode)
    return [np.array(members) for members in groups.values()]


def _solved_groups(
    terms: SharedTerms, episodes: Array, order: Array, K: Array, tol: float
) -> list[_SolvedGroup]:
    """Solve episodes that share these terms, as many at a time as `HELD_ENTRIES` allows."""
    groups = []
    at_a_time = HELD_ENTRIES // max(terms.A.shape) ** 2 + 1
    for start in range(0, len(episodes), at_a_time):
        batch = episodes[start : start + at_a_time]
        rows = order[batch]
        ordered = K[batch[:, None, None], rows[:, :, None], rows[:, None, :]]
        points, certified = terms.solve(ordered, tol)
        if certified.any() and terms.predicts(points.point(0)):
            groups.append(_SolvedGroup(terms, batch[certified], ordered[certified], points))
    return groups


def _positive_semidefinite(K: Array, kernel: Kernel) -> Array:
    """Which matrices surely are so: by the kernel's construction, or by a Cholesky factor."""
    sure = np.asarray(np.isfinite(K).all(axis=(1, 2)))
    if kernel.positive:
        return sure
    for episode in np.flatnonzero(sure):
        matrix = K[episode]
        rounding = len(matrix) * np.finfo(float).eps * np.abs(matrix).max()
        symmetric = np.abs(matrix - matrix.T).max() <= rounding
        _, failed = lapack.dpotrf(matrix + rounding * np.eye(len(matrix)))
        sure[episode] = symmetric and not failed
    return sure
