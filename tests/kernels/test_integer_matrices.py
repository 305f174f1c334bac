"""Exact Gram matrices of counts, as graph kernels give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import svmqp

LABELS = np.arange(120) % 2


def counts(seed):
    """Three graphs are over a thousand times as large as the others."""
    features = np.random.default_rng(seed).poisson(3, (120, 12))
    features[:3] *= 1333
    return features


@pytest.mark.parametrize("seed", [2, 5, 8, 11])
def test_a_matrix_with_a_few_long_rows_gives_the_fit_on_its_features(seed):
    features = counts(seed)
    K = features @ features.T
    on_matrix = svmqp.solve(svmqp.SoftMargin(), K, LABELS, svmqp.Precomputed())
    on_features = svmqp.solve(svmqp.SoftMargin(), features, LABELS)
    assert on_matrix.kkt.verdict == "optimal"
    g = on_features.decision_function(features)
    assert_allclose(on_matrix.decision_function(K), g, atol=1e-6)


def test_the_remedy_for_a_matrix_is_one_that_it_allows():
    features = np.random.default_rng(0).integers(0, 10**6, (120, 12))
    K = features @ features.T
    with pytest.raises(svmqp.NotCertifiedError, match="Normalise the matrix"):
        svmqp.solve(svmqp.SoftMargin(), K, LABELS, svmqp.Precomputed())
    normalised = K / np.sqrt(np.outer(K.diagonal() * 1.0, K.diagonal()))
    assert svmqp.solve(svmqp.SoftMargin(), normalised, LABELS, svmqp.Precomputed()).kkt.ok
