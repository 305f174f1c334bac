"""`svmqp.problem` gives a dual that the formulation does not declare."""

import numpy as np
import pytest

import svmqp

X = np.random.default_rng(0).normal(size=(16, 2))
Y = np.arange(16) % 2


@pytest.mark.parametrize("formulation", [svmqp.Logistic(), svmqp.RampMargin()], ids=repr)
def test_an_undeclared_dual_is_derived(formulation):
    assert not formulation.declares("dual")
    given = formulation, X, Y, svmqp.RBF(1.0)
    weight = 1 + np.arange(16) % 3
    dual = svmqp.problem(*given, side="dual", sample_weight=weight)
    optimum = svmqp.solve(*given, sample_weight=weight).primal_objective
    assert dual.objective.NAME == "maximize"
    assert dual.solve("CLARABEL") == pytest.approx(optimum, rel=1e-6)
