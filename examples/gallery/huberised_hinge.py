"""The Huberised hinge (Rosset and Zhu, 2007): quadratic within δ of the margin, linear beyond."""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class HuberisedHinge(svmqp.Classification):
    C: float = 1.0
    delta: float = 0.5

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        loss = cp.huber(hinge, self.delta) / (2 * self.delta)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))


if __name__ == "__main__":
    from sklearn.datasets import make_moons

    X, y = make_moons(300, noise=0.25, random_state=0)
    print(svmqp.derive_dual(HuberisedHinge(), X, y), end="\n\n")
    print(svmqp.solve(HuberisedHinge(), X, y, kernel=svmqp.RBF(1.0)))
