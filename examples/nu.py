"""ν lies between the fraction of margin errors and the fraction of support vectors."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons

import svmqp

X, y = make_moons(200, noise=0.3, random_state=0)
nus, fractions = np.linspace(0.2, 0.9, 8), []
for nu in nus:
    summary = svmqp.solve(svmqp.NuMargin(nu), X, y, kernel=svmqp.RBF(gamma=2.0)).summary
    errors, support = summary["margin error fraction"], summary["support fraction"]
    print(f"margin errors {errors:.3f} <= nu {nu:.1f} <= support vectors {support:.3f}")
    assert errors <= nu <= support
    fractions.append((errors, support))

# With too small a ν the optimum is w = 0, and the error says where that ends.
try:
    svmqp.solve(svmqp.NuMargin(0.3), X, y)
except svmqp.NoSolutionError as error:
    print(error)

figure, ax = plt.subplots(layout="constrained")
ax.plot(nus, fractions, "o-", label=["margin errors", "support vectors"])
ax.plot(nus, nus, "k:", label="ν")
ax.set(xlabel="ν", ylabel="fraction of rows")
ax.legend()
figure.savefig("nu.png")
