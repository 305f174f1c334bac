"""The pinball SVM (Huang, Shi and Suykens, 2014).

Rows beyond the margin cost τ times as much as rows inside it, so the boundary follows quantiles of
the classes and not their nearest, noisiest points.
"""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class Pinball(svmqp.Classification):
    C: float = 1.0
    tau: float = 0.5

    def primal(self, f, data):
        xi = cp.Variable(data.n, name="xi")
        margin = cp.multiply(data.y, f.values + f.b)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * data.weight @ xi),
            [
                (margin >= 1 - xi).set_label("margin"),
                (margin <= 1 + xi / self.tau).set_label("pinball"),
            ],
        )


if __name__ == "__main__":
    from sklearn.datasets import make_moons

    X, y = make_moons(300, noise=0.25, random_state=0)
    print(svmqp.derive_dual(Pinball(), X, y), end="\n\n")
    print(svmqp.solve(Pinball(), X, y, kernel=svmqp.RBF(1.0)))
