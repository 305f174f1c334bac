"""Semi-parametric support vector regression (Smola, Frieß and Schölkopf, 1999).

A known basis, here the features themselves, is added to the kernel's function and not penalised.
Far from the rows, where an RBF function fades, the basis carries on.
"""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class SemiParametric(svmqp.Regression):
    C: float = 1.0
    epsilon: float = 0.1

    def primal(self, f, data):
        beta = cp.Variable(data.X.shape[1], name="beta")
        loss = cp.pos(cp.abs(data.y - f.values - f.b - data.X @ beta) - self.epsilon)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))

    def evaluate(self, new):
        return new.g + new.X @ new.variables["beta"]


if __name__ == "__main__":
    import numpy as np

    x = np.linspace(-5, 5, 100)
    X, y = x[:, None], 2 * x + np.sinc(x) + 0.1 * np.random.default_rng(0).normal(size=100)
    print(svmqp.derive_dual(SemiParametric(), X, y), end="\n\n")
    for formulation in (svmqp.EpsilonTube(), SemiParametric()):
        far = svmqp.solve(formulation, X, y, kernel=svmqp.RBF(1.0)).predict([[10.0]])[0]
        print(f"{formulation} predicts {far:.2f} at 10, where the truth is 20")
