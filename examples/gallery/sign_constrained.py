"""A soft margin with nonnegative weights, so that the score never falls as a feature rises."""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class NonnegativeWeights(svmqp.Classification):
    C: float = 1.0

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * data.weight @ hinge), [(f.w >= 0).set_label("sign")]
        )


if __name__ == "__main__":
    from sklearn.datasets import load_breast_cancer
    from sklearn.preprocessing import scale

    X, benign = load_breast_cancer(return_X_y=True)
    X, y = scale(X), 1 - benign
    print(svmqp.derive_dual(NonnegativeWeights(), X, y), end="\n\n")
    solution = svmqp.solve(NonnegativeWeights(), X, y)
    print(solution)
    print(f"The constraint holds {(solution.multipliers['sign'] > 0).sum()} of 30 weights at zero")
