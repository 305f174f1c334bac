"""scikit-learn's own conformance checks."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import svmqp

NU_LIMIT = {
    "check_class_weight_classifiers": "Its weights, 1000 against 0.0001, allow no nu above 2.2e-7.",
}
INDEFINITE = {
    "check_estimators_dtypes": "It rounds a Gram matrix down to integers, which is indefinite.",
}


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize(
    ("estimator", "impossible"),
    [
        (svmqp.SVC(), {}),
        (svmqp.SVC(kernel="precomputed"), INDEFINITE),
        # One check's classes allow nu up to 0.353; another's overlap, and need a narrow kernel.
        (svmqp.NuSVC(nu=0.3, gamma=50), NU_LIMIT),
        (svmqp.LSSVC(), {}),
        (svmqp.LinearSVC(), {}),
        (svmqp.LinearSVC(multi_class="crammer_singer"), {}),
        (svmqp.Classifier(svmqp.WestonWatkins(), svmqp.RBF()), {}),
        (svmqp.Regressor(svmqp.RankMargin()), {}),
        (svmqp.SVR(), {}),
        (svmqp.LinearSVR(), {}),
        (svmqp.NuSVR(), {}),
        (svmqp.LSSVR(), {}),
        (svmqp.OneClassSVM(), {}),
        (svmqp.Classifier(svmqp.SoftMargin(), multiclass="dag"), {}),
        (svmqp.Classifier(svmqp.SquaredHinge(), svmqp.RBF(), multiclass="ovr"), {}),
        (svmqp.Regressor(svmqp.EpsilonTube()), {}),
        (svmqp.Detector(svmqp.SVDD(0.3), svmqp.RBF()), {}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else type(value).__name__,
)
def test_estimator_checks(estimator, impossible):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert failed.keys() == impossible.keys(), failed
    assert all(isinstance(error, svmqp.InputError) for error in failed.values())
    if not estimator.__sklearn_tags__().input_tags.pairwise:
        passed = {r["check_name"] for r in results if r["status"] == "passed"}
        kinds = ("dense", "sparse")
        assert {f"check_sample_weight_equivalence_on_{kind}_data" for kind in kinds} <= passed
