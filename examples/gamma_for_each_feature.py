"""Tunes C and a gamma for each of ten features by the gradient of a validation loss."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.datasets import make_moons

import svmqp

X, labels = make_moons(900, noise=0.25, random_state=0)
X = np.hstack([X, np.random.default_rng(0).normal(size=(900, 8))])  # Eight features are noise.
y = 2 * labels - 1
train, validation, test = np.split(np.arange(900), 3)


def fitted(logs):
    C, *gamma = np.exp(logs)
    return svmqp.sensitivity(svmqp.SoftMargin(C), X[train], y[train], svmqp.RBF(gamma))


def loss_and_gradient(logs):
    at = fitted(logs)
    margins = y[validation] * at.solution.decision_function(X[validation])
    back = at.gradient(X[validation], -y[validation] * expit(-margins))
    gradient = np.append(back.parameters["C"], back.parameters["gamma"])
    return np.logaddexp(0, -margins).sum(), gradient * np.exp(logs)


start = np.log([1.0] + [0.1] * 10)
found = minimize(loss_and_gradient, start, jac=True, bounds=[(-9, 4)] * 11, options={"maxiter": 15})
for name, logs in ("start", start), ("tuned", found.x):
    accuracy = np.mean(fitted(logs).solution.predict(X[test]) == y[test])
    print(f"{name}: {accuracy:.1%} of the test rows right, with gamma {np.exp(logs[1:]).round(3)}")
