import io
import pickle
import time
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

import svmqp
from svmqp.runtime.clock import Clock
from svmqp.structured import (
    Chain,
    Multiclass,
    Structured,
    StructuredMargin,
    StructuredSVM,
    all_constraints,
)
from svmqp.structured.certificate import certify
from svmqp.structured.constraints import objects
from svmqp.structured.training import LearnedPoint, Training

LEARNERS = ["enumerated", "n-slack", "1-slack", "block-coordinate"]
TOY_OPTIMUM = 27.3889994


@pytest.fixture(scope="module")
def toy():
    random = np.random.RandomState(7)
    X = [random.randn(3, 2) for _ in range(80)]
    return X, [(x[:, 0] > 0).astype(int) for x in X]


@pytest.fixture(scope="module")
def rows(toy):
    return all_constraints(Chain(2), *toy)


@pytest.mark.parametrize("backend", ["osqp", "clarabel"])
@pytest.mark.parametrize("side", ["primal", "dual"])
def test_enumerated_problem(rows, side, backend):
    arguments = {"X": rows.X, "extras": rows.extras, "side": side}
    solution = svmqp.solve(StructuredMargin(1.0), backend=backend, **arguments)
    assert solution.kkt.ok
    assert (solution.side, solution.backend) == (side, backend)
    assert solution.primal_objective == pytest.approx(TOY_OPTIMUM, abs=5e-8)
    plain = svmqp.problem(StructuredMargin(1.0), **arguments)
    assert plain.solve(solver="CLARABEL") == pytest.approx(TOY_OPTIMUM, abs=1e-6)


@pytest.mark.parametrize("rescaling", ["margin", "slack"])
def test_both_sides_agree_on_every_backend(rows, rescaling):
    assert svmqp.compare(StructuredMargin(1.0, rescaling), rows.X, extras=rows.extras).agree


@pytest.mark.parametrize("tol", [1e-4, 1e-8])
@pytest.mark.parametrize("learner", ["auto", *LEARNERS])
def test_every_learner_reaches_the_toy_optimum(toy, learner, tol):
    fitted = StructuredSVM(Chain(2), C=1, learner=learner, tol=tol).fit(*toy)
    assert isinstance(fitted.kkt_, svmqp.KKTReport)
    assert fitted.kkt_.ok
    assert fitted.kkt_.gap <= tol
    assert fitted.kkt_.dual_objective - 5e-8 <= TOY_OPTIMUM <= fitted.objective_ + 5e-8
    assert fitted.support_.exact == (fitted.learner_ in ("enumerated", "n-slack"))
    chain = Chain(2)
    X, y = toy
    w = sum(
        alpha * (chain.joint_feature(X[i], y[i]) - chain.joint_feature(X[i], output))
        for i, output, alpha in fitted.support_
    )
    np.testing.assert_allclose(fitted.w_, w, atol=1e-10)


@pytest.mark.parametrize("side", ["primal", "dual"])
@pytest.mark.parametrize("learner", LEARNERS[:3])
def test_side_and_backend_reach_the_restricted_problems(toy, learner, side):
    fitted = StructuredSVM(Chain(2), learner=learner, side=side, backend="osqp").fit(*toy)
    assert (fitted.side_, fitted.backend_) == (side, "osqp")
    assert fitted.objective_ == pytest.approx(TOY_OPTIMUM, rel=1e-4)


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([1e-3, 1.0, 1e3]),
    st.sampled_from(["margin", "slack"]),
)
def test_learners_match_a_problem_written_by_hand(seed, C, rescaling):
    """Whole-number features give ties, repeated rows and rows of zeros."""
    random = np.random.default_rng(seed)
    chain = Chain(2)
    X = [random.integers(-1, 2, size=(t, 2)) for t in random.integers(1, 4, size=6)]
    y = [random.integers(2, size=len(x)) for x in X]
    weight = np.append(1.0, random.integers(3, size=5))
    w = cp.Variable(8)
    xi = cp.Variable(6)
    constraints = []
    for i, (x, truth) in enumerate(zip(X, y, strict=True)):
        outputs = list(chain.outputs(x))
        loss = np.array([chain.loss(truth, output) for output in outputs])
        psi = np.array([chain.joint_feature(x, output) for output in outputs])
        factor = loss[:, None] if rescaling == "slack" else 1
        constraints.append((factor * (chain.joint_feature(x, truth) - psi)) @ w >= loss - xi[i])
    objective = cp.Minimize(cp.sum_squares(w) / 2 + C * weight @ xi)
    expected = cp.Problem(objective, constraints).solve(solver="CLARABEL")
    for learner in LEARNERS:
        fitted = StructuredSVM(chain, C, rescaling=rescaling, learner=learner, tol=1e-6)
        assert fitted.fit(X, y, weight).objective_ == pytest.approx(expected, rel=2e-6, abs=2e-8)


@pytest.mark.parametrize("learner", LEARNERS)
def test_multiclass_agrees_with_liblinear(learner):
    X, y = load_iris(return_X_y=True)
    X = scale(X)
    theirs = LinearSVC(
        multi_class="crammer_singer", fit_intercept=False, tol=1e-9, random_state=0
    ).fit(X, y)
    ours = StructuredSVM(Multiclass(3), learner=learner, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(ours.model.emission(ours.w_), theirs.coef_, atol=1e-4)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize("C", [1.0, 1e6])
@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_block_coordinate_survives_unscaled_features(load, C):
    X, y = load(return_X_y=True)
    model = Multiclass(y.max() + 1)
    X = X[::2]
    y = y[::2]
    exact = StructuredSVM(model, C, learner="enumerated").fit(X, y)
    fitted = StructuredSVM(model, C, learner="block-coordinate").fit(X, y)
    assert fitted.objective_ == pytest.approx(exact.objective_, rel=1e-4)


@pytest.mark.parametrize("learner", LEARNERS)
def test_with_no_loss_the_weights_are_zero(learner):
    X, y = load_iris(return_X_y=True)
    for model, data in [
        (Multiclass(3, np.zeros((3, 3))), (X, y)),
        (Chain(2), ([np.zeros((0, 1))], [[]])),
    ]:
        fitted = StructuredSVM(model, learner=learner).fit(*data)
        assert fitted.kkt_.ok
        assert not fitted.w_.any()


def test_ocr_letters(data_file):
    with np.load(data_file("ocr_letters.npz")) as file:
        cuts = file["offsets"][1:-1]
        first = file["folds"] == 1
        X, y = (objects(np.split(file[name], cuts)) for name in ("pixels", "labels"))
    fitted = StructuredSVM(Chain(26), C=0.1).fit(X[first], y[first])
    assert fitted.learner_ == "block-coordinate"
    assert fitted.kkt_.gap <= 1e-4
    assert 246.01 <= fitted.objective_ <= 246.37
    assert fitted.score(X[~first], y[~first]) >= 0.78


@pytest.mark.parametrize("learner", LEARNERS[1:])
def test_a_limit_gives_a_truthful_report_over_all_outputs(toy, rows, learner):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        fitted = StructuredSVM(Chain(2), learner=learner, max_iter=1).fit(*toy)
    w, report = fitted.w_, fitted.kkt_
    slack = np.maximum((rows.loss - rows.X @ w).reshape(80, 7).max(axis=1), 0)
    assert not report.ok
    assert fitted.n_iter_ == 1
    assert fitted.objective_ == pytest.approx(w @ w / 2 + slack.sum(), rel=1e-12)
    assert report.dual_objective < TOY_OPTIMUM < fitted.objective_
    np.testing.assert_allclose(report.per_row()["slack"], slack, atol=1e-12)
    worst = report.worst_constraint
    assert 0 < worst.excess <= slack[worst.example] + 1e-12
    assert "Approximate support" in str(report)
    with pytest.warns(ConvergenceWarning, match="time_limit=1e-09"):
        assert not StructuredSVM(Chain(2), learner=learner, time_limit=1e-9).fit(*toy).kkt_.ok


def test_the_certificate_fails_a_spoilt_point(toy):
    fitted = StructuredSVM(Chain(2)).fit(*toy)
    support = fitted.support_
    point = LearnedPoint(
        fitted.w_, support.examples, objects(support.outputs), support.multipliers, True
    )

    def failures(C=1.0, **changes):
        examples = Chain(2).examples(*toy)
        training = Training(StructuredMargin(C), examples, np.ones(80), "auto", "auto", 0, Clock())
        return {c.name for c in certify(training, replace(point, **changes), 1e-6).failures}

    assert not failures()
    assert {"stationarity", "gap"} <= failures(w=point.w * 1.01)
    assert "stationarity" in failures(alpha=point.alpha * 0.99)
    assert "dual feasibility" in failures(C=0.99)
    assert {"complementary slackness", "primal feasibility", "gap"} <= failures(C=1.01)


def test_an_unreachable_gap_is_an_error_with_the_best_point():
    X, y = load_wine(return_X_y=True)
    with pytest.raises(svmqp.NotCertifiedError, match="Standardise") as caught:
        StructuredSVM(Multiclass(3), learner="block-coordinate").fit(X[::20] + 1e12, y[::20])
    assert not caught.value.best.kkt.ok


@dataclass(frozen=True)
class SquaredSlack(Structured):
    rescaling: str | None = None

    def primal(self, f, data):
        pairs = self.pairs(data)
        xi = cp.Variable(pairs.n_examples, name="xi")
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + pairs.weight @ cp.square(xi)),
            [(f.values >= pairs.loss - xi[pairs.owner]).set_label("margin")],
        )


class Unweighted(Structured):
    def primal(self, f, data):
        pairs = self.pairs(data)
        xi = cp.Variable(pairs.n_examples, name="xi")
        margin = f.values >= pairs.loss - xi[pairs.owner]
        return cp.Problem(cp.Minimize(f.norm2 / 2 + cp.sum_squares(xi)), [margin])


@pytest.mark.parametrize("side", ["primal", "dual"])
@pytest.mark.parametrize("formulation", [SquaredSlack(), StructuredMargin(0.1)], ids=str)
def test_a_weight_repeats_an_example(toy, formulation, side):
    X, y = (part[:8] for part in toy)
    weight = 1 + np.arange(8) % 3
    repeats = ([part[i] for i in np.arange(8).repeat(weight)] for part in (X, y))
    model = StructuredSVM(Chain(2), formulation=formulation, side=side)
    assert model.fit(X, y, weight).objective_ == pytest.approx(model.fit(*repeats).objective_)
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        StructuredSVM(Chain(2), formulation=Unweighted()).fit(X, y, weight)


@pytest.mark.parametrize(
    ("rescaling", "learner"), [(None, "auto"), ("margin", "enumerated"), ("margin", "n-slack")]
)
def test_a_formulation_of_ones_own(toy, rows, rescaling, learner):
    w = cp.Variable(8)
    worst = cp.max(cp.reshape(rows.loss - rows.X @ w, (80, 7), order="C"), axis=1)
    expected = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + cp.sum_squares(cp.pos(worst))))
    fitted = StructuredSVM(Chain(2), formulation=SquaredSlack(rescaling), learner=learner).fit(*toy)
    assert fitted.kkt_.ok
    assert fitted.objective_ == pytest.approx(expected.solve(solver="CLARABEL"), rel=1e-7)


def test_a_formulation_of_ones_own_is_checked_on_all_outputs(toy):
    with pytest.warns(ConvergenceWarning):
        stopped = StructuredSVM(
            Chain(2), formulation=SquaredSlack("margin"), learner="n-slack", max_iter=1
        ).fit(*toy)
    assert [c.subject for c in stopped.kkt_.failures] == ["all outputs"]


class Changed(StructuredMargin):
    primal = SquaredSlack.primal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner": "sgd"}, "no such learner"),
        ({"learner": "block-coordinate", "backend": "osqp"}, "native dual method"),
        ({"learner": "1-slack", "formulation": Changed()}, "needs the objective"),
        ({"learner": "n-slack", "formulation": SquaredSlack()}, "sets no `rescaling`"),
        ({"formulation": SquaredSlack(), "C": 3}, "no effect"),
        ({"formulation": svmqp.SoftMargin()}, "Structured subclass"),
        ({"C": -1}, "C is -1"),
        ({"rescaling": "both"}, "rescaling is 'both'"),
        ({"tol": 0}, "tol is 0"),
    ],
)
def test_bad_options_are_named(toy, options, message):
    with pytest.raises(svmqp.InputError, match=message):
        StructuredSVM(Chain(2), **options).fit(*toy)


def test_rows_given_by_hand_are_checked(rows):
    for arguments, message in [
        ({}, "needs extras"),
        ({"extras": {"owner": rows.owner, "loss": -rows.loss}}, "loss is -"),
        ({"extras": rows.extras, "sample_weight": 1 + np.arange(len(rows))}, "another weight"),
    ]:
        with pytest.raises(svmqp.InputError, match=message):
            svmqp.solve(StructuredMargin(), rows.X, **arguments)


def test_clones_pickles_and_searches(toy):
    fitted = StructuredSVM(Chain(2), C=3).fit(*toy)
    assert clone(fitted).get_params() == fitted.get_params()
    restored = pickle.loads(pickle.dumps(fitted))
    assert str(restored.kkt_) == str(fitted.kkt_)
    np.testing.assert_array_equal(restored.predict(toy[0]), fitted.predict(toy[0]))
    search = GridSearchCV(StructuredSVM(Chain(2)), {"C": [1e-4, 10]}, cv=2).fit(*toy)
    assert search.best_params_ == {"C": 10}


@pytest.mark.parametrize(
    ("terminal", "delay", "shown"), [(True, 1e-9, True), (False, 1e-9, False), (True, 600, False)]
)
def test_progress_shows_only_for_long_fits_on_a_terminal(toy, monkeypatch, terminal, delay, shown):
    class Slow(Chain):
        def decode(self, *arguments):
            time.sleep(0.11)  # Longer than tqdm waits between two updates.
            return super().decode(*arguments)

    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("svmqp.structured.learner.QUIET_SECONDS", delay)
    with pytest.warns(ConvergenceWarning):
        StructuredSVM(Slow(2), learner="n-slack", max_iter=1).fit(*toy)
    assert ("gap" in stream.getvalue()) == shown
