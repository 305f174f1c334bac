"""Each kind of descent by itself, with no finish to hide behind, against Clarabel."""

from unittest.mock import patch

import pytest
from duals import assert_optimal, random_dual
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from svmqp.problems.dual_form.simplices import Simplices
from svmqp.runtime.clock import Clock
from svmqp.solvers.descent import neighbourhoods, rounds, working_set
from svmqp.solvers.descent.coordinate_descent import CoordinateDescent
from svmqp.solvers.descent.rounds import Descent
from svmqp.solvers.descent.working_set import PairDescent
from svmqp.solvers.feasible_start import cold_start

SEEDS = st.integers(0, 10**6)
FEW = settings(max_examples=4, deadline=None, derandomize=True)
SHAPES = "rows", "pairs", "simplices"


def descend(dual, method, accuracy):
    descent = Descent(cold_start(dual), Clock())
    descent.active.by_features = dual.gram.features is not None
    descent.method = method(descent.active, descent.clock)
    # It would give up when it slows down, and leave the rest to other methods.
    with patch.object(rounds, "PATIENCE", 1e10):
        assert descent.run_on_all(accuracy)
    return descent.active.everything()


@pytest.mark.parametrize(("shape", "points"), [("rows", 50), ("pairs", 50), ("rows", 700)])
def test_the_working_set_method(shape, points, monkeypatch):
    monkeypatch.setattr(working_set, "CHEAP_MATRIX", 0)
    dual = random_dual(0, "rbf", shape, points)
    assert_optimal(dual, descend(dual, PairDescent, 1e-5), 1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kernel", ["rbf", "sparse"])
@FEW
@given(seed=SEEDS, curved=st.booleans())
def test_coordinate_descent(kernel, shape, seed, curved):
    dual = random_dual(seed, kernel, shape, curved=curved)
    assert_optimal(dual, descend(dual, CoordinateDescent, 1e-5), 1e-3)


@pytest.mark.parametrize("shape", ["pairs", "simplices"])
def test_coordinate_descent_in_blocks(shape, monkeypatch):
    monkeypatch.setattr(neighbourhoods, "MOST_ENTRIES", 80**2)
    monkeypatch.setattr(neighbourhoods, "FEWEST_IN_BLOCK", 8)
    dual = random_dual(1, "rbf", shape, points=150, curved=True)
    assert_optimal(dual, descend(dual, CoordinateDescent, 1e-5), 1e-3)


def test_equalities_that_overlap_are_no_simplices():
    chain = sparse.csc_array(sparse.eye(100, 101) - sparse.eye(100, 101, 1))
    assert Simplices.of(chain) is None
    assert Simplices.of(chain[::2]).rows.all()
