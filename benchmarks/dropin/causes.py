"""Why a test of scikit-learn's may fail. Each departure is a row of docs/scikit-learn.md."""

import re

INTERNALS = "scikit-learn's private attributes"
_OTHER_WORDS = "Regex pattern did not match"

# The cause, the tests, and how they fail. A test that fails in another way is not explained.
CAUSES = [
    (INTERNALS, "test_svc_raises_error_internal_representation", "_n_support"),
    (INTERNALS, "test_tweak_params", "Arrays are not equal"),
    ("negative sample weights", "test_negative_", r"sample_weight is -0\.\d in row"),
    ("messages", "test_negative_sample_weights_mask_all", "Every sample_weight is zero"),
    ("messages", "test_timeout|test_libsvm_convergence_warnings", _OTHER_WORDS),
    ("messages", "test_svc_nonfinite_params|test_hasattr_predict_proba", _OTHER_WORDS),
    ("ν so small that w = 0", "test_sparse_oneclasssvm|test_n_iter_libsvm", "w = 0 for every nu"),
    ("ν so small that w = 0", "test_sparse_oneclasssvm.*sigmoid-X_train0", "with a margin"),
    ("sparse input", "test_bad_input|test_sparse_precomputed", "DID NOT RAISE"),
    ("`LinearSVC` and `LinearSVR`", "test_linearsvc_parameters", "DID NOT RAISE"),
    ("`LinearSVC` and `LinearSVR`", "test_linear_svm_convergence_warnings", "DID NOT WARN"),
    ("tied votes", "test_svc_ovr_tie_breaking", "assert not"),
    ("tied votes", "test_svc_invalid_break_ties_param", "break_ties must be False"),
    ("`probability=True`", "test_probability_raises_future|test_svc_nusvc_probA", "DID NOT WARN"),
    ("a kernel function's result", "test_svr_errors", r"gave shape \(1, 1\)"),
    ("the last bits", "test_libsvm_parameters|test_precomputed", r"violations: \S+e-(1[5-9]|[23])"),
    ("the last bits", "test_custom_kernel_not_array_input", r"assert (0\.\d{14})\d* == \1"),
]


def cause_of(test: str, message: str) -> str | None:
    found = (own for own, tests, how in CAUSES if re.match(tests, test) and re.search(how, message))
    return next(found, None)
