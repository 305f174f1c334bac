"""Inference with the Universum (Weston, Collobert, Sinz, Bottou and Vapnik, 2006).

The Universum is points that belong to neither class. The boundary is drawn to pass near them.
"""

from dataclasses import dataclass, field

import cvxpy as cp
import numpy as np

import svmqp


@dataclass(frozen=True)
class Universum(svmqp.Classification):
    points: np.ndarray = field(repr=False, metadata={"points": True})
    C: float = 1.0
    C_universum: float = 1.0
    epsilon: float = 0.1

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        astray = cp.pos(cp.abs(f.at(self.points) + f.b) - self.epsilon)
        loss = self.C * data.weight @ hinge + self.C_universum * cp.sum(astray)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + loss))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    y = np.resize([-1, 1], 1010)
    X = rng.normal(size=(1010, 20)) * [0.5, *[2] * 19] + np.outer(y, np.eye(20)[0])
    neither = rng.normal(size=(100, 20)) * [0.1, *[2] * 19]
    print(svmqp.derive_dual(Universum(neither), X[:10], y[:10]), end="\n\n")
    for weight in (0.0, 0.1):
        solution = svmqp.solve(Universum(neither, C_universum=weight), X[:10], y[:10])
        print(f"C_universum {weight}: accuracy {np.mean(solution.predict(X[10:]) == y[10:]):.1%}")
