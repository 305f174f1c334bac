"""New rows without the extras of the fit get no default in their place."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import KFold, cross_val_score

import svmqp

# x orders each query, but later queries have larger x and lower grades.
QUERY = np.arange(40) // 4
X = (QUERY + np.arange(40) % 4 / 10)[:, None]
Y = np.arange(40) % 4 - QUERY
EXTRAS = pd.DataFrame({"query": QUERY})


def test_cross_validation_does_not_pool_the_queries():
    model = svmqp.Regressor(svmqp.RankMargin())
    options = {"params": {"extras": EXTRAS}, "cv": KFold(5), "error_score": "raise"}
    with pytest.raises(svmqp.InputError, match=r"extras\['query'\], which the fit had"):
        cross_val_score(model, X, Y, **options)
    with sklearn.config_context(enable_metadata_routing=True):
        assert cross_val_score(model.set_fit_request(extras=True), X, Y, **options).min() == 1
    assert svmqp.search(model, X, Y, C=[1], extras=EXTRAS).best_score_ == 1


def test_a_loaded_model_knows_its_extras_and_can_be_told_to_do_without(tmp_path):
    svmqp.save(svmqp.Regressor(svmqp.RankMargin()).fit(X, Y, extras=EXTRAS), tmp_path / "model")
    model = svmqp.load(tmp_path / "model")
    with pytest.raises(svmqp.InputError, match="which the fit had"):
        model.score(X, Y)
    assert model.score(X, Y, extras=EXTRAS) == 1
    assert model.score(X, Y, extras={}) < 0.5
    assert np.diff(model.predict(X)).min() > 0  # A prediction reads no query.


class Offset(svmqp.LeastSquaresRegression):
    def evaluate(self, new):
        return new.g + new.extras.get("query", 0)


def test_a_prediction_takes_no_default_either():
    solution = svmqp.solve(Offset(), X, Y, extras=EXTRAS)
    with pytest.raises(svmqp.InputError, match="which the fit had"):
        solution.predict(X)
    assert np.allclose(solution.predict(X, EXTRAS) - solution.predict(X, {}), QUERY)
