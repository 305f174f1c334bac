"""Published formulations from outside the gallery, written as a researcher would."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import svmqp


@dataclass(frozen=True)
class MarginDistribution(svmqp.Classification):
    """Zhang and Zhou's optimal margin distribution machine."""

    lam: float = 8.0
    theta: float = 0.2
    mu: float = 0.6

    def primal(self, f, data):
        xi = cp.Variable(data.n, name="xi")
        epsilon = cp.Variable(data.n, name="epsilon")
        margin = cp.multiply(data.y, f.values)
        loss = data.weight @ (cp.square(xi) + self.mu * cp.square(epsilon))
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.lam / data.total * loss / (1 - self.theta) ** 2),
            [
                (margin >= 1 - self.theta - xi).set_label("below"),
                (margin <= 1 + self.theta + epsilon).set_label("above"),
            ],
        )


@dataclass(frozen=True)
class RejectOption(svmqp.Classification):
    """Bartlett and Wegkamp's double hinge."""

    C: float = 1.5
    d: float = 0.3

    def primal(self, f, data):
        margin = cp.multiply(data.y, f.values + f.b)
        loss = cp.maximum(0, 1 - margin, 1 - (1 - self.d) / self.d * margin)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))


@dataclass(frozen=True)
class Nonparallel(svmqp.Classification):
    """The first of the two problems of Tian and others' NPSVM."""

    C1: float = 1.5
    C2: float = 0.7
    epsilon: float = 0.1

    def primal(self, f, data):
        own = data.y > 0
        g = f.values + f.b
        eta = cp.Variable(own.sum(), name="eta", nonneg=True)
        eta_star = cp.Variable(own.sum(), name="eta_star", nonneg=True)
        xi = cp.Variable((~own).sum(), name="xi", nonneg=True)
        near = self.C1 * data.weight[own] @ (eta + eta_star)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + near + self.C2 * data.weight[~own] @ xi),
            [
                (g[own] <= self.epsilon + eta).set_label("above"),
                (-g[own] <= self.epsilon + eta_star).set_label("below"),
                (g[~own] <= -1 + xi).set_label("far"),
            ],
        )


@dataclass(frozen=True)
class AreaUnderCurve(svmqp.Classification):
    C: float = 3.0

    def primal(self, f, data):
        pos = data.y > 0
        neg = ~pos
        v = f.values
        hinge = cp.pos(1 - (v[pos][:, None] - v[neg][None, :]))
        weight = np.outer(data.weight[pos], data.weight[neg])
        loss = cp.sum(cp.multiply(weight, hinge)) / weight.sum()
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * loss))


@dataclass(frozen=True)
class TwoNu(svmqp.Classification):
    """Chew, Bogner and Lim's 2ν-SVM, with a ν for each class."""

    nu_plus: float = 0.8
    nu_minus: float = 0.7

    def primal(self, f, data):
        pos = data.y > 0
        n_plus = data.weight[pos].sum()
        n_minus = data.weight[~pos].sum()
        cost = np.where(pos, 1 / (self.nu_plus * n_plus), 1 / (self.nu_minus * n_minus)) / 2
        xi = cp.Variable(data.n, name="xi")
        rho = cp.Variable(name="rho")
        margin = cp.multiply(data.y, f.values + f.b)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 - rho + (cost * data.weight) @ xi),
            [(margin >= rho - xi).set_label("margin"), xi >= 0, rho >= 0],
        )


PUBLISHED = [MarginDistribution(), RejectOption(), Nonparallel(), AreaUnderCurve(), TwoNu()]
