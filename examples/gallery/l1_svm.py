"""The L1 SVM (Bradley and Mangasarian, 1998): a linear program that selects features."""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class L1Margin(svmqp.Classification):
    C: float = 1.0

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(cp.norm1(f.w) + self.C * data.weight @ hinge))


if __name__ == "__main__":
    from sklearn.datasets import load_breast_cancer
    from sklearn.preprocessing import scale

    cancer = load_breast_cancer()
    X, y = scale(cancer.data), cancer.target
    print(svmqp.derive_dual(L1Margin(C=0.02), X, y), end="\n\n")
    solution = svmqp.solve(L1Margin(C=0.02), X, y)
    for name, weight in zip(cancer.feature_names, solution.w, strict=True):
        if abs(weight) > 1e-9:
            print(f"{name:24}{weight:8.4f}")
