"""Multiple kernel learning (Rakotomamonjy, Bach, Canu and Grandvalet, 2008).

g is a sum of functions, one on the solve's kernel and one on each of `kernels`. It is the soft
margin's g for the kernel Σdₘkₘ, with the best weights d on the simplex.
"""

from dataclasses import dataclass

import cvxpy as cp

import svmqp


@dataclass(frozen=True)
class MultipleKernels(svmqp.Classification):
    kernels: tuple[svmqp.Kernel, ...]
    C: float = 1.0

    def primal(self, f, data):
        parts = [f, *(f.another(f"f{m}", kernel) for m, kernel in enumerate(self.kernels, 1))]
        d = cp.Variable(len(parts), name="d", nonneg=True)
        penalty = sum(cp.quad_over_lin(part.norm, d[m]) for m, part in enumerate(parts))
        hinge = cp.pos(1 - cp.multiply(data.y, sum(part.values for part in parts) + f.b))
        objective = penalty / 2 + self.C * data.weight @ hinge
        return cp.Problem(cp.Minimize(objective), [(cp.sum(d) == 1).set_label("simplex")])

    def evaluate(self, new):
        return new.g + sum(new.functions.values())

    def summary(self, data, fit):
        return {f"weight of kernel {m}": float(d) for m, d in enumerate(fit.variables["d"])}


if __name__ == "__main__":
    from sklearn.datasets import make_moons

    X, y = make_moons(120, noise=0.2, random_state=0)
    others = tuple(svmqp.RBF(gamma) for gamma in (0.01, 1.0, 10.0))
    print(svmqp.derive_dual(MultipleKernels(others[:1]), X, y), end="\n\n")
    print(svmqp.solve(MultipleKernels(others), X, y, svmqp.Linear()))
