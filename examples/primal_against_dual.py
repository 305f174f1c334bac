"""Solve one soft margin as a primal and as a dual, on three backends, and see that they agree."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import svmqp

X, y = load_breast_cancer(return_X_y=True)
comparison = svmqp.compare(svmqp.SoftMargin(C=1.0), scale(X), y)
print(comparison)
assert comparison.agree

# A solver's own point is only near the optimum. The exact finish is what makes the supports equal.
rough = svmqp.solve(svmqp.SoftMargin(C=1.0), scale(X), y, backend="clarabel", polish=False)
exact = comparison.solutions[0]
print(f"\nNonzero multipliers: {(rough.coef != 0).sum()} unfinished, {len(exact.support)} finished")

svmqp.plot.primal_dual(*comparison.solutions[:2])
plt.savefig("primal_against_dual.png")
