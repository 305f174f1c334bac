"""Checks that point.npz is an optimum of problem.npz on data.npz. README.md explains the arrays.

    minimise  costᵀz + constant + Σⱼ max {λⱼrⱼ − ½sⱼλⱼ² : lowerⱼ ≤ λⱼ ≤ upperⱼ},   r = Az + offset

Some entries of z are by definition a function's values ⟨w, φ(x)⟩. Others are *stand-ins* for ‖w‖,
for ‖w‖², or for a *curve*: a smooth loss or a norm h(r), whose terms r are then not in the sum.
"""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import sparse, special

TINY = 1e-300  # Keeps a divisor above zero.


def read(arrays: Any) -> Any:
    """The JSON text `contents`, with the arrays that it names in their places."""

    def resolve(entry: Any) -> Any:
        if "sparse" in entry:
            *csr, shape = (arrays[name] for name in entry["sparse"])
            return sparse.csr_array(tuple(csr), tuple(shape))
        return arrays[entry["array"]] if "array" in entry else SimpleNamespace(**entry)

    return json.loads(str(arrays["contents"]), object_hook=resolve)


def digest(data: Any) -> str:
    """The SHA-256 of every array's name, type, shape and contents."""
    sha = hashlib.sha256()
    for name, array in sorted(data.items()):
        sha.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return sha.hexdigest()


def kernel(k: Any, X: Any, j: Any) -> Any:
    """k(xᵢ, xⱼ) for each row i. gamma is one number, or one for each feature."""
    x = X[np.full(X.shape[0], j)] if sparse.issparse(X) else X[j]
    formulas: Any = {
        "Linear": lambda: (X * x).sum(axis=1),
        "Polynomial": lambda: ((X * x * k.gamma).sum(axis=1) + k.coef0) ** k.degree,
        "Sigmoid": lambda: np.tanh((X * x * k.gamma).sum(axis=1) + k.coef0),
        "RBF": lambda: np.exp(-((X - x) ** 2 * k.gamma).sum(axis=1)),
        "Laplacian": lambda: np.exp(-(abs(X - x) * k.gamma).sum(axis=1)),
        "Precomputed": lambda: X[:, j],
        "Constant": lambda: np.full(X.shape[0], k.value),
        "Sum": lambda: kernel(k.left, X, j) + kernel(k.right, X, j),
        "Product": lambda: kernel(k.left, X, j) * kernel(k.right, X, j),
    }
    return formulas[k.name]()


def is_positive(k: Any) -> bool:
    """Whether the kernel is positive semidefinite by a theorem, whatever the rows are."""
    if k.name in ("Sum", "Product"):
        return is_positive(k.left) and is_positive(k.right)
    least = min(np.min(getattr(k, name, 0)) for name in ("gamma", "coef0", "value"))
    return k.name in ("Linear", "Polynomial", "RBF", "Laplacian", "Constant") and least >= 0


def loss(h: Any, r: Any) -> Any:
    """h(r) and h′(r), for log(1 + eʳ), eʳ, or a convex power. NaN outside the domain."""
    if h.name == "logistic":
        return np.logaddexp(0, r), special.expit(r)
    if h.name == "exp":
        return np.exp(r), np.exp(r)
    if h.p < 1:
        r = np.where(r >= 0, r, np.nan)
        return -np.sign(h.p) * r**h.p, -abs(h.p) * r ** (h.p - 1)
    r = np.maximum(r, 0) if h.one_sided else r
    return abs(r) ** h.p, h.p * np.sign(r) * abs(r) ** (h.p - 1)


class Check:
    """One problem's `worst` residuals, and its `primal` and (Wolfe's) `dual` objective."""

    def __init__(self, p: Any, tolerance: float) -> None:
        self.z = p.z
        self.worst: dict[str, float] = {}
        terms = [p.boxes, *p.curves]
        self.primal = p.constant + p.cost @ p.z
        self.dual = p.constant + sum(t.offset @ t.lam for t in terms)
        # The Lagrangian's gradient in z. On a stand-in, it is that function's weight μ.
        self.gradient = p.cost + sum(t.A.T @ t.lam for t in terms)
        values = np.hstack([f.values.ravel() for f in p.functions])
        stand_ins = np.hstack([part.stand_ins for part in p.functions + p.curves])

        # A unit is the size of what a residual sums, plus a typical size in case that is noise.
        gross = abs(p.cost) + sum(abs(t.A).T @ abs(t.lam) for t in terms)
        typical_z = abs(np.delete(p.z, stand_ins)).mean()
        typical_lam = gross[values].mean() + TINY
        self.z_unit = abs(p.z) + typical_z
        self.gradient_unit = gross + typical_lam

        for t in terms:
            r = t.A @ p.z + t.offset
            r_unit = abs(t.A) @ self.z_unit + abs(t.offset) + TINY
            if t is p.boxes:
                self.boxes(t, r, r_unit, abs(t.lam) + typical_lam)
            else:
                self.curve(t, r, r_unit, abs(t.lam) + typical_lam, tolerance)
        for f in p.functions:
            self.function(f, p.rows)
        free = np.delete(np.arange(len(p.z)), np.append(values, stand_ins))
        self.note("stationarity", abs(self.gradient[free]), self.gradient_unit[free])
        self.note("dual feasibility", -self.gradient[stand_ins], self.gradient_unit[stand_ins])
        objective_unit = abs(self.primal) + abs(p.cost) @ abs(p.z) + typical_z * typical_lam
        self.note("gap", abs(self.primal - self.dual), objective_unit)

    def note(self, condition: str, excess: Any, unit: Any = 1.0) -> None:
        """Keep the largest excess/unit, from 0 up. A NaN stays, and fails."""
        self.worst[condition] = np.max(excess / (unit + TINY), initial=self.worst.get(condition, 0))

    def boxes(self, t: Any, r: Any, r_unit: Any, lam_unit: Any) -> None:
        """λ is in its box: at the top where r − sλ > 0, and at the bottom where r − sλ < 0."""
        self.note("convexity", -t.s, abs(t.s))
        excess = (r - t.s * t.lam) / r_unit
        for sign, bound in (1, t.upper), (-1, t.lower):
            room = sign * (bound - t.lam) / lam_unit
            self.note("primal feasibility", sign * excess[np.isinf(bound)])
            self.note("dual feasibility", -room)
            self.note("complementary slackness", np.minimum(room, sign * excess))
        best = np.clip(r / t.s, t.lower, t.upper)
        best[~np.isfinite(best)] = 0  # A constraint costs nothing, nor does r = 0.
        self.primal += best @ (r - t.s * best / 2)
        self.dual -= t.s @ t.lam**2 / 2

    def curve(self, h: Any, r: Any, r_unit: Any, lam_unit: Any, tolerance: float) -> None:
        """Each stand-in is h(r), and λ is μ times a subgradient of h at r."""
        mu = self.gradient[h.stand_ins]
        if h.name == "norm":  # ‖λ‖ ≤ μ; and r = 0 or λ = μr/‖r‖. A norm's terms share a stand-in.
            value, size = (np.bincount(h.stand_ins, u**2)[h.stand_ins] ** 0.5 for u in (r, h.lam))
            self.note("dual feasibility", size - mu, size + lam_unit)
            error = abs(h.lam - mu * r / (value + TINY)) / (size + lam_unit)
            self.note("complementary slackness", np.minimum(error, value / r_unit))
        else:  # h′ may be very steep, so λ is to lie between its values on either side of r.
            value, _ = loss(h, r)
            low, high = (mu * loss(h, r + side * tolerance * r_unit)[1] for side in (-1, 1))
            self.note("complementary slackness", np.maximum(low - h.lam, h.lam - high), lam_unit)
        self.note("definitions", abs(self.z[h.stand_ins] - value), self.z_unit[h.stand_ins])
        self.dual += (mu * value / np.bincount(h.stand_ins)[h.stand_ins]).sum() - h.lam @ r

    def function(self, f: Any, rows: Any) -> None:
        """z has w's values and norms, and v = Σ pullᵢ·φ(xᵢ) is a subgradient of μ₁‖w‖ + μ₂‖w‖²."""
        X = f.points[rows].astype(float).reshape(len(rows), -1)
        X = X[:, rows] if f.kernel.name == "Precomputed" else X
        if f.Z is not None:
            X = sparse.vstack([X, f.Z], "csr") if sparse.issparse(f.Z) else np.vstack([X, f.Z])
        if not is_positive(f.kernel):
            K = np.array([kernel(f.kernel, X, j) for j in range(X.shape[0])])
            self.note("convexity", abs(K - K.T) - np.linalg.eigvalsh(K)[0], abs(K).trace())
        pull = -self.gradient[f.values]
        linear = f.kernel.name == "Linear"
        if linear:  # Here w and v are given by their features, and coef is w itself.
            w = f.coef
            v = X.T @ pull
            unit = abs(X).T @ self.gradient_unit[f.values]
        else:  # Here they are given by their values at the points: K·coef and K·pull.
            w, v, unit = np.zeros((3, *pull.shape))
            for j in np.flatnonzero(f.coef.any(axis=1) | pull.any(axis=1)):
                column = kernel(f.kernel, X, j)[:, None]
                w += column * f.coef[j]
                v += column * pull[j]
                unit += abs(column) * self.gradient_unit[f.values[j]]
        values = X @ w if linear else w
        self.note("definitions", abs(self.z[f.values] - values), self.z_unit[f.values])
        norm = abs(np.vdot(f.coef, w)) ** 0.5
        stated = self.z[f.stand_ins]  # A root would magnify rounding near 0, so compare squares.
        errors = abs(norm**2 - [stated[0] * abs(stated[0]), stated[1]])
        self.note("definitions", errors, self.z_unit[f.stand_ins] ** [2, 1])
        mu1, mu2 = self.gradient[f.stand_ins]
        if mu1 > 0 and norm == 0:  # There the condition is ‖v‖ ≤ μ₁.
            self.note("dual feasibility", abs(np.vdot(v if linear else pull, v)) ** 0.5 - mu1, mu1)
        else:
            self.note("stationarity", abs(v - (mu1 / (norm + TINY) + 2 * mu2) * w), unit)
        self.dual -= mu2 * norm**2


if __name__ == "__main__":
    np.seterr(all="ignore")
    here = Path(__file__).parent
    data = dict(np.load(here / "data.npz", allow_pickle=False))
    bundle = read({**np.load(here / "point.npz"), **np.load(here / "problem.npz"), **data})
    tolerance = min(bundle.tolerance, 1e-5)  # No bundle may ask for more.
    passed = digest(data) == bundle.digest
    print(f"The digest of data.npz {'is' if passed else 'is NOT'} as recorded: {digest(data)}")
    for p in bundle.problems:
        check = Check(p, tolerance)
        print(f"{p.name!a}: primal objective {check.primal:.12g}, dual objective {check.dual:.12g}")
        for condition, worst in check.worst.items():
            verdict = "holds" if worst <= tolerance else "FAILS"
            print(f"  {condition:24} {abs(worst):.1e}  {verdict}")
            passed = passed and worst <= tolerance
    print(f"{'PASS' if passed else 'FAIL'} at {tolerance:.1e}, with problem.npz's labels on trust")
    raise SystemExit(0 if passed else 1)
