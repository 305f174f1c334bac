"""Formulations that are written in a line or two, and small data sets for them."""

import cvxpy as cp
import numpy as np

SET_A = np.array([[0.0], [1], [3], [4]])
LABELS = np.array([-1, -1, 1, 1])


def written(base, build, ridge=0.5, **methods):
    """`build` gives the cost beside the ridge and any constraints, from f, g and the data."""

    def primal(self, f, data):
        cost, *constraints = build(f, f.values + f.b, data)
        return cp.Problem(cp.Minimize(ridge * f.norm2 + cost), constraints)

    return type("Written", (base,), {"primal": primal, **methods})()


def hinge(g, data):
    return cp.pos(1 - cp.multiply(data.y, g))


def overlapping(n=30, d=3, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, d))
    return X, np.where(X[:, 0] + 0.7 * random.normal(size=n) > 0, 1, -1)
