"""Regularised multi-task learning (Evgeniou and Pontil, 2004).

Task t has the weights w + vₜ. A large `coupling` makes the tasks one, and a small one lets each go
its own way. `extras["task"]` numbers the tasks from 0, in the fit and in predictions.
"""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import svmqp


@dataclass(frozen=True)
class MultiTask(svmqp.Classification):
    tasks: int
    C: float = 1.0
    coupling: float = 1.0

    def primal(self, f, data):
        v = f.another("v").outputs(self.tasks)
        g = f.values + v.values[np.arange(data.n), data.extras["task"]]
        loss = data.weight @ cp.pos(1 - cp.multiply(data.y, g))
        return cp.Problem(cp.Minimize((f.norm2 + self.coupling * v.norm2) / 2 + self.C * loss))

    def evaluate(self, new):
        return new.g + new.functions["v"][np.arange(len(new.g)), new.extras["task"]]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    task, X = np.arange(2200) % 10, rng.normal(size=(2200, 10))
    y = np.sum(X * (1 + rng.normal(size=(10, 10)))[task], axis=1) > 0
    train, test = {"task": task[:200]}, {"task": task[200:]}
    print(svmqp.derive_dual(MultiTask(10), X[:200], y[:200], extras=train), end="\n\n")
    for coupling in (0.001, 1.0, 1000.0):
        solution = svmqp.solve(MultiTask(10, coupling=coupling), X[:200], y[:200], extras=train)
        right = np.mean(solution.predict(X[200:], test) == y[200:])
        print(f"coupling {coupling}: accuracy {right:.1%}")
