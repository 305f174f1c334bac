"""The compiled loops against the plain formulas, at the edges of their tiles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

import svmqp
from svmqp.kernels import tiles
from svmqp.kernels.stretches import Stretches

RNG = np.random.default_rng(0)
FULL = RNG.normal(size=(150, 7))
THIN = sparse.random_array((150, 60), density=0.1, format="csr", rng=0)
SCARCE = sparse.random_array((150, 5000), density=0.001, format="csr", rng=0)
APART = FULL + 1e4 * (np.arange(150) % 2)[:, None]


def rbf(X):
    X = X.toarray() if sparse.issparse(X) else X
    return np.exp(-0.3 * cdist(X, X, "sqeuclidean"))


CASES = {
    "dense": (svmqp.RBF(0.3), FULL, rbf(FULL), tiles.DENSE),
    "far apart": (svmqp.RBF(0.3), APART, rbf(APART), tiles.DENSE),
    "panel": (svmqp.RBF(0.3), THIN, rbf(THIN), tiles.PANEL),
    "scatter": (svmqp.RBF(0.3), SCARCE, rbf(SCARCE), tiles.SCATTER),
    "cubic": (svmqp.Polynomial(3, 0.1, 1), FULL, (0.1 * FULL @ FULL.T + 1) ** 3, tiles.DENSE),
    "laplacian": (
        svmqp.Laplacian(0.3),
        FULL,
        np.exp(-0.3 * cdist(FULL, FULL, "cityblock")),
        tiles.MANHATTAN,
    ),
    "sum": (svmqp.RBF(0.3) + svmqp.Linear(), FULL, rbf(FULL) + FULL @ FULL.T, None),
}


@pytest.mark.parametrize("case", CASES)
@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 140)), min_size=1, max_size=4))
def test_stretches(case, shapes):
    kernel, X, K, layout = CASES[case]
    gram = kernel.gram(X)
    rng = np.random.default_rng(0)
    assert getattr(gram, "layout", None) == layout
    row_ends, column_ends = np.cumsum([(0, 0), *shapes], axis=0).T
    rows = rng.integers(150, size=row_ends[-1])
    columns = rng.integers(150, size=column_ends[-1])
    stretches = Stretches.of(rows, row_ends, columns, column_ends)
    weights = np.cos(columns)
    blocks = [K[np.ix_(rows[down], columns[across])] for down, across in stretches.spans()]
    sums = [K[np.ix_(rows[r], columns[c])] @ weights[c] for r, c in stretches.spans()]
    entries = np.concatenate([block.ravel() for block in blocks])
    assert_allclose(gram.blocks(stretches), entries, atol=1e-13, rtol=1e-13)
    assert_allclose(gram.products(stretches, weights), np.concatenate(sums), atol=1e-12)


def test_repeated_rows_within_and_across_stretches():
    X = RNG.normal(size=(20, 3))
    rows = np.arange(20).repeat(3)
    stretches = Stretches.of(rows, np.array([0, 7, 7, 60]), np.arange(20), np.array([0, 5, 9, 20]))
    sums = np.append(rbf(X)[rows[:7], :5].sum(axis=1), rbf(X)[rows[7:], 9:].sum(axis=1))
    assert_allclose(svmqp.RBF(0.3).gram(X).products(stretches, np.ones(20)), sums)


def test_threads_share_many_stretches():
    X = RNG.normal(size=(1200, 40)) / 4
    rows = np.arange(1200)
    ends = np.array([0, 500, 500, 1130, 1200])
    K = rbf(X)
    gram = svmqp.RBF(0.3).gram(X)
    group = ends.searchsorted(rows, "right")
    with svmqp.configure(threads=3):
        product = gram.products(Stretches.of(rows, ends, rows, ends), np.cos(rows))
    assert_allclose(product, (K * (group == group[:, None])) @ np.cos(rows), atol=1e-12)


def test_sparse_rows_stay_sparse_past_the_memory_limit():
    X = sparse.csr_array(FULL)
    rows = np.arange(150)
    with svmqp.configure(memory_limit=FULL.nbytes):
        gram = svmqp.RBF(0.3).gram(X)
    assert (gram.layout, svmqp.RBF(0.3).gram(X).layout) == (tiles.PANEL, tiles.DENSE)
    assert_allclose(gram.block(rows, rows), rbf(FULL), atol=1e-13)


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e5), (np.float64, 1e10)])
def test_lanes_past_the_last_column_add_nothing_for_far_points(dtype, size):
    rows = np.arange(20_000)
    ends = np.arange(20_001)
    gram = svmqp.RBF(1.0).gram(size * np.random.default_rng(0).normal(size=(len(rows), 7)))
    diagonal = gram.products(Stretches.of(rows, ends, rows, ends), np.ones(len(rows)), dtype)
    assert_allclose(diagonal, 1)
