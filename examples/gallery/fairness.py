"""A soft margin whose score has a bounded covariance with a sensitive attribute.

The constraint is that of Zafar, Valera, Gomez Rodriguez and Gummadi (2017). The attribute comes
through `extras`, so prediction does not need it.
"""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class FairMargin(svmqp.Classification):
    C: float = 1.0
    limit: float = 0.05

    def primal(self, f, data):
        group, share = data.extras["group"], data.weight / data.total
        covariance = share * (group - share @ group) @ f.values
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * data.weight @ hinge),
            [
                (covariance <= self.limit).set_label("favours"),
                (covariance >= -self.limit).set_label("harms"),
            ],
        )


if __name__ == "__main__":
    import numpy as np

    rng = np.random.default_rng(0)
    group = rng.integers(2, size=400)
    X = rng.normal(size=(400, 2)) + np.outer(group, [2, 0])
    y = X.sum(axis=1) + 0.5 * rng.normal(size=400) > 1
    print(svmqp.derive_dual(FairMargin(), X, y, extras={"group": group}), end="\n\n")
    for limit in (1.0, 0.2, 0.02):
        solution = svmqp.solve(
            FairMargin(limit=limit), X, y, kernel=svmqp.RBF(0.1), extras={"group": group}
        )
        accepted = solution.predict(X)
        print(
            f"limit {limit}: accuracy {np.mean(accepted == y):.1%}; accepts "
            f"{accepted[group == 0].mean():.1%} of one group, {accepted[group == 1].mean():.1%} "
            "of the other"
        )
