"""The group lasso SVM: each group of features is in the model or out of it as a whole."""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class GroupLasso(svmqp.Classification):
    groups: tuple[tuple[int, ...], ...]
    C: float = 1.0

    def primal(self, f, data):
        penalty = sum(cp.norm2(f.w[list(group)]) for group in self.groups)
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(penalty + self.C * data.weight @ hinge))


if __name__ == "__main__":
    from sklearn.datasets import load_breast_cancer
    from sklearn.preprocessing import scale

    # Each of ten measurements has a mean, an error and a worst value.
    cancer, groups = load_breast_cancer(), tuple((j, j + 10, j + 20) for j in range(10))
    X, y = scale(cancer.data), cancer.target
    print(svmqp.derive_dual(GroupLasso(((0, 1), (2, 3))), X[:, :4], y), end="\n\n")
    solution = svmqp.solve(GroupLasso(groups, C=0.02), X, y)
    for group in groups:
        name = cancer.feature_names[group[0]].removeprefix("mean ")
        print(f"{name:20}{solution.w[list(group)].round(3)}")
