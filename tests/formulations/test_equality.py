"""`==` and `hash` on formulations, whatever their parameters hold."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import svmqp

Z = np.arange(6.0).reshape(3, 2)
HOLDERS = [np.array, sparse.csr_array, pd.DataFrame, np.ndarray.tolist, lambda z: {"z": [z + 0]}]


@dataclass(frozen=True)
class Mine(svmqp.Classification):
    held: object
    C: float = 1.0


@pytest.mark.parametrize("kind", [svmqp.TransductiveMargin, Mine])
@pytest.mark.parametrize("held", HOLDERS)
def test_arrays_compare_by_their_entries(kind, held):
    assert kind(held(Z)) == kind(held(Z), C=1)
    assert len({kind(held(Z)), kind(held(Z), C=np.float64(1))}) == 1
    for other in kind(held(Z + 1)), kind(held(Z[:2])), kind(held(Z), C=2), kind(None):
        assert kind(held(Z)) != other


def test_tables_with_other_columns_differ():
    assert Mine(pd.DataFrame(Z, columns=["a", "b"])) != Mine(pd.DataFrame(Z, columns=["b", "a"]))


def test_other_classes_keep_pythons_rules():
    class Plain(svmqp.Classification):
        pass

    @dataclass
    class Mutable(svmqp.Classification):
        C: float = 1.0

    class Lenient(svmqp.SoftMargin):
        def __eq__(self, other):
            return True

        __hash__ = None

    assert len({Plain(), Plain()}) == 2
    assert svmqp.SoftMargin(1) != svmqp.SquaredHinge(1)
    assert type("Heir", (Lenient,), {})(1) == svmqp.SoftMargin(2)
    assert Mutable() == Mutable()
    with pytest.raises(TypeError, match="unhashable"):
        hash(Mutable())
