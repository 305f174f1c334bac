"""The Laplacian SVM (Belkin, Niyogi and Sindhwani, 2006).

g is to vary little along a graph of nearest neighbours, which unlabelled points fill in. A
row is one node of the graph, whatever its weight.
"""

from dataclasses import dataclass, field

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import laplacian
from sklearn.neighbors import kneighbors_graph

import svmqp


@dataclass(frozen=True)
class LaplacianMargin(svmqp.Classification):
    unlabelled: np.ndarray = field(repr=False, metadata={"points": True})
    C: float = 1.0
    smoothness: float = 1.0
    neighbours: int = 6

    def primal(self, f, data):
        parts = data.X, self.unlabelled
        points = sparse.vstack(parts) if any(map(sparse.issparse, parts)) else np.vstack(parts)
        graph = kneighbors_graph(points, self.neighbours)
        L = cp.Constant(laplacian(graph.maximum(graph.T)).tocsc(), name="L")
        roughness = cp.quad_form(cp.hstack([f.values, f.at(self.unlabelled)]), L, assume_PSD=True)
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(
            cp.Minimize((f.norm2 + self.smoothness * roughness) / 2 + self.C * data.weight @ hinge)
        )


if __name__ == "__main__":
    from sklearn.datasets import make_moons

    X, y = make_moons(200, noise=0.05, random_state=0)
    two = np.unique(y, return_index=True)[1]
    rest, kernel = np.delete(X, two, axis=0), svmqp.RBF(4.0)
    print(svmqp.derive_dual(LaplacianMargin(rest), X[two], y[two], kernel), end="\n\n")
    for smoothness in (0.0, 100.0):
        solution = svmqp.solve(LaplacianMargin(rest, 100, smoothness), X[two], y[two], kernel)
        print(
            f"smoothness {smoothness}: two labels get {np.mean(solution.predict(X) == y):.1%} right"
        )
