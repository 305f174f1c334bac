"""The twin SVM (Jayadeva, Khemchandani and Chandra, 2007), with a penalty on each ‖w‖².

Each class has a plane that passes near its own rows and keeps the other's at a distance. A new row
goes to the nearer plane. The two problems share no variable, so their sum solves both.
"""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import svmqp


@dataclass(frozen=True)
class Twin(svmqp.Classification):
    C: float = 1.0
    ridge: float = 0.01

    def primal(self, f, data):
        objective = 0
        for plane, label in (f, 1), (f.another("negative"), -1):
            g, own = plane.values + plane.b, data.y == label
            near = data.weight[own] @ cp.square(g[own])
            away = data.weight[~own] @ cp.pos(1 + label * g[~own])
            objective += (self.ridge * plane.norm2 + near) / 2 + self.C * away
        return cp.Problem(cp.Minimize(objective))

    def evaluate(self, new):
        to_positive = np.abs(new.g) / np.sqrt(new.variables["f.norm2"])
        to_negative = np.abs(new.functions["negative"]) / np.sqrt(new.variables["negative.norm2"])
        return to_negative - to_positive


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 4, 200), np.resize([-1, 1], 200)
    X = np.column_stack([x, y * (x - 1) + 0.05 * rng.normal(size=200)])
    print(svmqp.derive_dual(Twin(), X, y), end="\n\n")
    for formulation in (svmqp.SoftMargin(), Twin(C=0.01)):
        right = np.mean(svmqp.solve(formulation, X, y).predict(X) == y)
        print(f"{formulation} gets {right:.1%} of two crossing lines right")
