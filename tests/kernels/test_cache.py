"""Cached rows, and products with several columns, against the plain formula."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

import svmqp
from svmqp.kernels import shared_kernel
from svmqp.kernels.gram import CachedGram, MatrixGram, PointGram
from svmqp.kernels.shared_kernel import SharedKernel
from svmqp.kernels.stretches import Stretches

N, D = 1300, 420
X = np.random.default_rng(0).normal(size=(N, D))
X[-5:] = X[:5]
K = np.exp(-cdist(X, X, "sqeuclidean") / D)
RBF = svmqp.RBF(1 / D)


def assert_agrees(gram, matrix):
    random = np.random.default_rng(1)
    for count in 0, 40, 300, 1200:  # The cache is empty, then partly filled, then full.
        rows, columns = random.integers(len(matrix), size=(2, count))
        block = matrix[np.ix_(rows, columns)]
        for dtype, error in (np.float32, 1e-4), (np.float64, 1e-12):
            error *= np.abs(matrix).max()
            for weights in random.normal(size=count), random.normal(size=(count, 3)):
                product = gram.product(rows, columns, weights, dtype)
                assert_allclose(product, block @ weights, rtol=0, atol=error, strict=True)
            assert_allclose(gram.block(rows, columns, dtype), block, rtol=0, atol=error)
    # Few rows are picked out of a table, and many are read along its rows.
    rows, columns = random.integers(len(matrix), size=(2, 400))
    stretches = Stretches.of(rows, np.array([0, 9, 400]), columns, np.array([0, 330, 400]))
    blocks = [matrix[np.ix_(rows[down], columns[across])] for down, across in stretches.spans()]
    assert_allclose(gram.blocks(stretches), np.append(*blocks), rtol=0, atol=error)
    sums = np.append(blocks[0].sum(axis=1), blocks[1].sum(axis=1))
    assert_allclose(gram.products(stretches, np.ones(400)), sums, rtol=0, atol=error)
    coef = random.normal(size=(len(matrix), 2))
    assert_allclose(gram.times(coef), matrix @ coef, rtol=0, atol=error)
    size = gram.magnitude(gram.everything, coef[:, 0])
    assert_allclose(size, np.abs(matrix) @ np.abs(coef[:, 0]))


def test_products_with_one_column_or_several():
    assert_agrees(RBF.gram(X), K)
    assert_agrees(MatrixGram(K), K)
    assert_agrees(svmqp.Linear().gram(X), X @ X.T)
    few = X * (X > 2)
    assert_agrees(svmqp.Linear().gram(sparse.csr_array(few)), few @ few.T)


@pytest.mark.parametrize("memory_limit", [1e3, 4e6, 2e9])
@pytest.mark.parametrize("kernel", [RBF, 1.0 * RBF], ids=["float32", "float64"])
def test_one_solve_s_cache_at_any_capacity(kernel, memory_limit):
    with svmqp.configure(memory_limit=memory_limit):
        gram = kernel.gram(X).remembering()
    assert_agrees(gram, K)
    assert_allclose(
        gram.product(gram.everything, gram.everything, X[:, 0], np.float32), K @ X[:, 0], atol=1e-4
    )
    assert gram.cache.table.nbytes <= memory_limit / 4
    assert len(gram.cache.held) == len(gram.cache.table)


def test_several_columns_compute_each_entry_once():
    entries = []

    def counted(A, B):
        entries.append(len(A) * len(B))
        return A @ B.T

    gram = PointGram(counted, X, np.square(X).sum(axis=1))
    gram.product(gram.everything, gram.everything[:100], np.ones((100, 7)))
    assert sum(entries) == N * 100


def test_subsets_of_rows_share_one_matrix():
    subsets = np.arange(N)[::2], np.arange(N)[::-1][:900]
    with SharedKernel(X, solves=10) as shared:
        grams = [shared.serving(RBF.gram(X[rows]), rows) for rows in subsets]
    assert grams[0].cache is grams[1].cache
    assert grams[0].cache.table.shape == (N - 5, N - 5)
    for gram, rows in zip(grams, subsets, strict=True):
        assert_agrees(gram, K[np.ix_(rows, rows)])


@pytest.mark.parametrize(("solves", "memory_limit"), [(9, 2e9), (10, 8.0 * N * N)])
def test_no_matrix_for_few_solves_or_little_memory(solves, memory_limit):
    with svmqp.configure(memory_limit=memory_limit):
        gram = SharedKernel(X, solves).serving(RBF.gram(X), np.arange(N))
    assert not isinstance(gram, CachedGram)


def test_a_path_computes_its_matrix_once_and_frees_it(monkeypatch):
    made = []

    class Watched(shared_kernel.KernelCache):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(weakref.ref(self))

    monkeypatch.setattr(shared_kernel, "KernelCache", Watched)
    path = svmqp.path(svmqp.SoftMargin(), X, X[:, 0] > 0, RBF, C=np.linspace(1, 2, 14))
    gc.collect()
    assert all(solution.kkt.ok for solution in path)
    assert [ref() for ref in made] == [None]
