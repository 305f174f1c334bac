"""Support vector regression: only the rows on or outside the tube carry a multiplier."""

import matplotlib.pyplot as plt
import numpy as np

import svmqp

X = np.linspace(0, 10, 120)[:, None]
y = np.sin(X[:, 0]) + 0.25 * np.random.default_rng(42).normal(size=120)

figure, panels = plt.subplots(2, 1, figsize=(9, 6), layout="constrained")
for epsilon, ax in zip([0.15, 0.4], panels, strict=True):
    solution = svmqp.solve(svmqp.EpsilonTube(C=10, epsilon=epsilon), X, y, kernel=svmqp.RBF(0.5))
    print(solution, end="\n\n")
    inside = np.abs(y - solution.predict(X)) < epsilon - 1e-9
    assert not solution.coef[inside].any()
    svmqp.plot.tube(solution, X, y, ax=ax)
figure.savefig("regression.png")
