from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import svmqp
from svmqp.structured import (
    Chain,
    Enumerated,
    InferenceError,
    Multiclass,
    StructuredModel,
    StructuredSVM,
    all_constraints,
)

LEARNERS = ["enumerated", "n-slack", "1-slack", "block-coordinate"]
seeds = st.integers(0, 2**32 - 1)


def chain_features(x, y, n_labels):
    emission = np.zeros((n_labels, x.shape[1]))
    transition = np.zeros((n_labels, n_labels))
    for t, label in enumerate(y):
        emission[label] += x[t]
        if t:
            transition[y[t - 1], label] += 1
    return np.append(emission, transition)


def sequences(seed=0, lengths=(3, 1, 2, 4, 0, 3), n_labels=2):
    random = np.random.default_rng(seed)
    X = [random.normal(size=(t, 3)) * (random.random((t, 3)) < 0.7) for t in lengths]
    return X, [random.integers(n_labels, size=t) for t in lengths]


class PlainChain(StructuredModel):
    """A user's model: tuples for outputs, inference of its own, and no list of outputs."""

    def joint_feature(self, x, y):
        return sparse.coo_array(chain_features(x, y, 2))

    def loss(self, truth, y):
        return sum(a != b for a, b in zip(truth, y, strict=True))

    def inference(self, x, w):
        return max(product((0, 1), repeat=len(x)), key=lambda y: w @ chain_features(x, y, 2))

    def loss_augmented_inference(self, x, truth, w):
        return max(
            product((0, 1), repeat=len(x)),
            key=lambda y: self.loss(truth, y) + w @ chain_features(x, y, 2),
        )


@given(seeds, st.integers(0, 5), st.integers(2, 4), st.booleans())
def test_viterbi_equals_brute_force(seed, length, n_labels, tied):
    random = np.random.default_rng(seed)
    x = random.normal(size=(length, 3))
    w = random.normal(size=n_labels * (3 + n_labels))
    if tied:
        x = x.round()
        w = w.round()
    truth = random.integers(n_labels, size=length)
    chain = Chain(n_labels)

    def score(y):
        return w @ chain_features(x, y, n_labels)

    def errors(y):
        return np.sum(truth != np.array(y))

    for answer, objective in [
        (chain.inference(x, w), score),
        (chain.loss_augmented_inference(x, truth, w), lambda y: errors(y) + score(y)),
        (
            chain.slack_rescaled_inference(x, truth, w),
            lambda y: errors(y) * (1 + score(y) - score(truth)),
        ),
    ]:
        best = max(map(objective, product(range(n_labels), repeat=length)))
        assert objective(answer) == pytest.approx(best, abs=1e-12)


@given(seeds, st.booleans())
def test_rows_are_differences_of_joint_features(seed, as_sparse):
    X, y = sequences(seed, n_labels=3)
    given_X = [sparse.csr_matrix(x) for x in X] if as_sparse else X
    rows = all_constraints(Chain(3), given_X, y)
    assert len(rows) == sum(3 ** len(labels) - 1 for labels in y)
    expected = [
        chain_features(X[i], y[i], 3) - chain_features(X[i], output, 3)
        for i, output in zip(rows.owner, rows.outputs, strict=True)
    ]
    np.testing.assert_allclose(rows.X.toarray(), expected, atol=1e-14)
    losses = [np.sum(y[i] != output) for i, output in zip(rows.owner, rows.outputs, strict=True)]
    np.testing.assert_array_equal(rows.loss, losses)
    psi = Chain(3).joint_feature(given_X[3], y[3])
    np.testing.assert_allclose(psi, chain_features(X[3], y[3], 3))


@pytest.mark.parametrize("learner", LEARNERS[1:])
def test_a_model_in_plain_python_works_with_inference_alone(learner):
    X, y = sequences()
    exact = StructuredSVM(Chain(2), learner="enumerated").fit(X, y)
    fitted = StructuredSVM(PlainChain(), learner=learner, tol=1e-7).fit(X, y)
    assert fitted.objective_ == pytest.approx(exact.objective_, rel=1e-7)


@pytest.mark.parametrize("rescaling", ["margin", "slack"])
@pytest.mark.parametrize("learner", LEARNERS)
def test_enumerated_model_equals_multiclass_with_costs(learner, rescaling):
    random = np.random.default_rng(1)
    X = random.normal(size=(30, 3))
    y = random.integers(3, size=30)
    cost = np.array([[0, 1, 4], [0, 0, 0.5], [2, 3, 0]])
    names = ["ant", "bee", "cat"]
    model = Enumerated(
        lambda x, name: np.outer(np.equal(names, name), x),
        lambda truth, name: cost[names.index(truth), names.index(name)],
        names,
    )
    options = {"C": 0.5, "learner": learner, "rescaling": rescaling, "tol": 1e-8}
    ours = StructuredSVM(model, **options).fit(X, [names[label] for label in y])
    built_in = StructuredSVM(Multiclass(3, cost), **options).fit(sparse.csr_array(X), y)
    assert ours.objective_ == pytest.approx(built_in.objective_, rel=2e-8)
    np.testing.assert_allclose(ours.w_, built_in.w_, atol=2e-3)
    assert set(ours.predict(X)) <= set(names)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("method", ["inference", "loss_augmented_inference"])
def test_inexact_inference_is_caught(learner, method):
    class Lazy(Chain):
        pass

    setattr(Lazy, method, lambda self, x, *_: np.zeros(len(x), int))
    X, _ = sequences(lengths=[3] * 12)
    y = [(x[:, 0] > 0).astype(int) for x in X]
    with pytest.raises(InferenceError, match=rf"Lazy\.{method} returned .* for example \d+"):
        StructuredSVM(Lazy(2), C=10, learner=learner).fit(X, y)


def test_a_changed_loss_cannot_inherit_inference():
    class ZeroOne(Chain):
        def loss(self, truth, y):
            return float(np.any(truth != y))

    with pytest.raises(svmqp.InputError, match="changes loss"):
        StructuredSVM(ZeroOne(2)).fit(*sequences())


def test_refusal_states_the_count():
    X, y = sequences(lengths=(10, 5), n_labels=26)
    with pytest.raises(svmqp.TooLargeError, match=f"has {26**10 + 26**5 - 2:,} constraints"):
        StructuredSVM(Chain(26), learner="enumerated").fit(X, y)
    with pytest.raises(svmqp.TooLargeError, match=r"has 1\.000e\+5000 constraints"):
        all_constraints(Chain(10), *sequences(lengths=[5000]))
    endless = Enumerated(lambda x, y: [y], lambda a, b: abs(a - b), lambda x: iter(range(10**15)))
    with pytest.raises(svmqp.TooLargeError, match="at least 1,001"):
        all_constraints(endless, [0, 1], [0, 1], max_constraints=1000)


x = np.ones((2, 3))


def scalar_model(psi=lambda x, y: [x * y], delta=lambda a, b: abs(a - b)):
    return Enumerated(psi, delta, [0, 1])


@pytest.mark.parametrize(
    ("model", "X", "y", "message"),
    [
        (Chain(2), [x, x], [[0, 1]], "2 examples and y has 1"),
        (Chain(2), [x, x], [[0, 1], [0]], r"Example 1 has 2 positions.*\(1,\)"),
        (Chain(2), [x, x], [[0, 1], [0, 2]], "Example 1 has the unknown label 2"),
        (Chain(2), [x], [[0, -1]], "unknown label -1"),
        (Chain(2), [x], [[0, 0.5]], "unknown label 0.5"),
        (Chain(2), [x], [["a", "b"]], "unknown label 'a'"),
        (Chain(2), [x, x[:, :2]], [[0, 1]] * 2, r"Example 1 has shape \(2, 2\)"),
        (Chain(2), x, [0, 1], "list of matrices"),
        (Chain(2), [x * np.nan], [[0, 1]], "nan"),
        (Chain(2), [], [], "empty"),
        (Chain(2), None, None, "X is None"),
        (Multiclass(2), x, [0, 1, 1], "2 examples and y has 3"),
        (Multiclass(2), x, [0, 5], "unknown label 5"),
        (scalar_model(), [1, 2], [0, 7], "example 1, 7, is not among"),
        (scalar_model(delta=lambda a, b: 1), [1], [0], "against itself"),
        (scalar_model(delta=lambda a, b: a - b), [1], [0], "loss is -1"),
        (scalar_model(psi=lambda x, y: [x] * (y + 1)), [1], [0], "2 entries"),
        (scalar_model(), [1, np.nan], [1, 1], "nan for example 1"),
        ("chain", [x], [[0, 1]], "model is 'chain'"),
    ],
)
def test_bad_data_is_named(model, X, y, message):
    with pytest.raises(svmqp.InputError, match=message):
        StructuredSVM(model).fit(X, y)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Chain(1),
        lambda: Chain(2.5),
        lambda: Multiclass(2, [[1, 1], [1, 0]]),
        lambda: Multiclass(3, [[0, 1], [1, 0]]),
        lambda: Enumerated(None, max, [0]),
        lambda: Enumerated(max, max, iter([0])),
    ],
)
def test_bad_models_are_refused(make):
    with pytest.raises(svmqp.InputError, match="give"):
        make()


def test_prediction_and_score():
    X, y = sequences()
    fitted = StructuredSVM(Chain(2)).fit(X, y)
    predicted = fitted.predict(X)
    assert [len(labels) for labels in predicted] == [len(labels) for labels in y]
    assert fitted.score(X, y) == np.mean(np.concatenate(predicted) == np.concatenate(y))
    assert fitted.score(X, y, [0, 0, 0, 1, 0, 0]) == np.mean(predicted[3] == y[3])
    with pytest.raises(svmqp.InputError, match="2 features; give 3"):
        fitted.predict([np.ones((4, 2))])
    with pytest.raises(svmqp.InputError, match="Example 0 has 3 positions"):
        fitted.score(X, [y[2], *y[1:]])
