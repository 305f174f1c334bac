"""The multiple-instance SVM, MI-SVM (Andrews, Tsochantaridis and Hofmann, 2002).

Rows come in bags, and y is the label of a row's bag. A bag is positive if any of its rows is, so
its score is its largest g. For a positive bag, that maximum makes the problem non-convex.
"""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import svmqp


@dataclass(frozen=True)
class MultipleInstance(svmqp.Classification):
    C: float = 1.0
    convex = False
    grouped_by = "bag"

    def primal(self, f, data):
        g = f.values + f.b
        _, bag, sizes = np.unique(data.extras["bag"], return_inverse=True, return_counts=True)
        loss = 0
        # Bags of one label and one size are the lines of a matrix, which reads faster than a loop.
        for label, size in sorted(set(zip(data.y, sizes[bag], strict=True))):
            rows = np.flatnonzero((data.y == label) & (sizes[bag] == size))
            rows = rows[np.argsort(bag[rows], kind="stable")].reshape(-1, size)
            score = cp.max(g[rows], axis=1)
            loss += data.weight[rows[:, 0]] @ cp.pos(1 - label * score)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * loss))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    bag = np.arange(200) // 5
    y = bag % 2
    witness = (y == 1) & (np.arange(200) % 5 == 0)  # One row of each positive bag is positive.
    X = rng.normal(size=(200, 2)) + np.outer(witness, [5, 0])
    for formulation in (svmqp.SoftMargin(), MultipleInstance()):
        solution = svmqp.solve(formulation, X, y, extras={"bag": bag})
        print(f"{formulation}: {np.mean(solution.predict(X) == witness):.1%} of the rows are right")
