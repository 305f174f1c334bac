"""The ℓ₂-robust SVM (Shivaswamy, Bhattacharyya and Smola, 2006).

Each row must keep its margin wherever it moves within `radius` of its place in feature space.
"""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class RobustMargin(svmqp.Classification):
    C: float = 1.0
    radius: float = 0.1

    def primal(self, f, data):
        worst = cp.multiply(data.y, f.values + f.b) - self.radius * f.norm
        xi = cp.Variable(data.n, name="xi")
        return cp.Problem(
            cp.Minimize(f.norm + self.C * data.weight @ xi),
            [(worst >= 1 - xi).set_label("margin"), (xi >= 0).set_label("slack")],
        )


if __name__ == "__main__":
    from sklearn.datasets import load_breast_cancer
    from sklearn.preprocessing import scale

    cancer = load_breast_cancer()
    X, y = scale(cancer.data), cancer.target
    print(svmqp.derive_dual(RobustMargin(), X, y), end="\n\n")
    for radius in (0.05, 0.3, 1.0):
        solution = svmqp.solve(RobustMargin(radius=radius), X, y)
        print(f"radius {radius}: |w| = {solution.norm2**0.5:.3f}, {len(solution.support)} vectors")
