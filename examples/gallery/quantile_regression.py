"""Kernel quantile regression (Takeuchi, Le, Sears and Smola, 2006).

At most a fraction τ of the rows lie below the fitted function, and at most 1 − τ above it.
"""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class Quantile(svmqp.Regression):
    C: float = 1.0
    tau: float = 0.5

    def primal(self, f, data):
        residual = data.y - f.values - f.b
        loss = cp.maximum(self.tau * residual, (self.tau - 1) * residual)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))


if __name__ == "__main__":
    import numpy as np

    x = np.linspace(0, 6, 400)
    X, y = x[:, None], np.sin(x) + 0.1 * x * np.random.default_rng(0).normal(size=400)
    print(svmqp.derive_dual(Quantile(tau=0.9), X, y), end="\n\n")
    for tau in (0.1, 0.5, 0.9):
        solution = svmqp.solve(Quantile(C=10, tau=tau), X, y, kernel=svmqp.RBF(0.5))
        print(f"tau {tau}: {np.mean(y < solution.predict(X)):.1%} of the rows lie below the fit")
