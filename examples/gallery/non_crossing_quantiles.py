"""Several quantiles at once, kept in order at the rows (Takeuchi, Le, Sears and Smola, 2006).

Fitted one by one, a lower quantile can rise above a higher one.
"""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import svmqp


@dataclass(frozen=True)
class NonCrossingQuantiles(svmqp.Regression):
    C: float = 1.0
    taus: tuple[float, ...] = (0.1, 0.5, 0.9)

    def primal(self, f, data):
        f, tau = f.outputs(len(self.taus)), np.array(self.taus)
        g = f.values + f.b
        residual = data.y[:, None] - g
        loss = cp.maximum(cp.multiply(tau, residual), cp.multiply(tau - 1, residual))
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * cp.sum(data.weight @ loss)),
            [(g[:, :-1] <= g[:, 1:]).set_label("order")],
        )

    def score(self, data, g):
        residual, tau = data.y[:, None] - g, np.array(self.taus)
        return -np.sum(data.weight @ np.maximum(tau * residual, (tau - 1) * residual)) / data.total


if __name__ == "__main__":
    x = np.linspace(0, 6, 100)
    X, y = x[:, None], np.sin(x) + 0.1 * x * np.random.default_rng(0).normal(size=100)
    print(svmqp.derive_dual(NonCrossingQuantiles(), X, y), end="\n\n")
    g = svmqp.solve(NonCrossingQuantiles(C=10), X, y, kernel=svmqp.RBF(2.0)).predict(X)
    print(f"Shares of the rows below each quantile: {np.mean(y[:, None] < g, axis=0)}")
    print(f"Narrowest gap between two quantiles: {np.diff(g).min():.1e}")
