"""The route for small problems gives what the general route gives, from readings that it keeps."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.model_selection import GridSearchCV

import svmqp
from svmqp.driver.small import family
from svmqp.driver.small.stacks import solve_stack
from svmqp.reductions.slacks import SlackElimination

GENERAL = {"max_iter": 10**9}
"""With a limit on its iterations, a problem takes the general route."""
RBF = svmqp.RBF(0.5)
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
TARGETS = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=40)
LABELS = TARGETS > 0
READINGS = []
MARGIN = 1.0


def assert_same(found, wanted, X):
    assert found.kkt.ok
    assert_allclose(found.decision_function(X), wanted.decision_function(X), atol=1e-7)
    assert_allclose(found.coef, wanted.coef, atol=1e-6 * np.abs(wanted.coef).max())
    assert found.kkt.worst <= max(1e-8, found.kkt.floor)
    for name in "support", "on_margin", "shared", "unique", "roles":
        assert_array_equal(getattr(found, name), getattr(wanted, name))
    for name in "b_interval", "margin", "norm2", "primal_objective", "values":
        assert_allclose(getattr(found, name), getattr(wanted, name), rtol=1e-7, atol=1e-7)
    for name in "multipliers", "variables", "summary":
        assert getattr(found, name).keys() == getattr(wanted, name).keys()
        for key, value in getattr(wanted, name).items():
            assert_allclose(getattr(found, name)[key], value, rtol=1e-5, atol=1e-6)


def assert_as_on_the_general_route(formulation, X, y, kernel=RBF, **options):
    found = svmqp.solve(formulation, X, y, kernel, **options)
    assert_same(found, svmqp.solve(formulation, X, y, kernel, **options, **GENERAL), X)
    return found


BUILT_INS = [
    lambda C, nu: svmqp.SoftMargin(C),
    lambda C, nu: svmqp.SquaredHinge(C),
    lambda C, nu: svmqp.PenalisedIntercept(C, 2.0, squared=False),
    lambda C, nu: svmqp.NuMargin(nu),
    lambda C, nu: svmqp.EpsilonTube(C, nu / 2),
    lambda C, nu: svmqp.NuTube(C, nu),
    lambda C, nu: svmqp.LeastSquaresRegression(C),
    lambda C, nu: svmqp.OneClass(nu),
]


@pytest.mark.parametrize("make", BUILT_INS)
def test_the_built_ins_take_it_and_equal_the_general_route(make):
    on_the_route = []

    @given(st.integers(0, 10**6), st.sampled_from([0.01, 1, 30]), st.sampled_from([0.23, 0.5]))
    def check(seed, C, nu):
        rng = np.random.default_rng(seed)
        n = rng.integers(12, 60)
        X = rng.normal(size=(n, 3)) + 1
        if rng.random() < 0.3:
            X = np.round(X)  # Repeated rows, and ties.
        formulation = make(C, nu)
        y = np.round(X[:, 0] + rng.normal(size=n), 2) + rng.choice([0, 1000])
        if isinstance(formulation, svmqp.Classification):
            y = y > np.median(y)
        weight = rng.integers(0, 3, n) if rng.random() < 0.4 else None
        kernel = rng.choice([RBF, svmqp.Polynomial(3, 0.3, 1.0), svmqp.Linear()])
        try:
            wanted = svmqp.solve(formulation, X, y, kernel, sample_weight=weight, **GENERAL)
        except svmqp.InputError as error:
            with pytest.raises(type(error)):
                svmqp.solve(formulation, X, y, kernel, sample_weight=weight)
            return
        found = svmqp.solve(formulation, X, y, kernel, sample_weight=weight)
        assert_same(found, wanted, X)
        on_the_route.append(found.stats.seconds["finish"] == 0)

    check()
    assert np.mean(on_the_route) > 0.4


def test_sparse_rows_and_a_precomputed_kernel():
    for rows, kernel in (csr_array(X * (X > -1)), None), (RBF(X, X), svmqp.Precomputed()):
        found = assert_as_on_the_general_route(svmqp.EpsilonTube(), rows, TARGETS, kernel)
        assert found.stats.seconds["finish"] == 0


@dataclass
class Hinge(svmqp.Classification):
    rowwise = True

    C: float = 1.0

    def primal(self, f, data):
        READINGS.append(data.n)
        loss = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))


@dataclass
class Tube(svmqp.Regression):
    rowwise = True

    C: float = 1.0

    def residual(self, g, y):
        return g - y

    def primal(self, f, data):
        READINGS.append(data.n)
        loss = cp.pos(cp.abs(self.residual(f.values + f.b, data.y)) - 0.1)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))


@pytest.mark.parametrize(("cls", "y"), [(Hinge, LABELS), (Tube, TARGETS)])
def test_other_rows_need_no_further_reading(cls, y):
    svmqp.solve(cls(2.5), X[:30], y[:30], RBF)
    READINGS.clear()
    found = svmqp.solve(cls(2.5), X[5:], y[5:], svmqp.RBF(0.3))
    found.predict(X)
    assert found.kkt.ok
    assert not READINGS
    assert_same(found, svmqp.solve(cls(2.5), X[5:], y[5:], svmqp.RBF(0.3), **GENERAL), X)


@pytest.mark.parametrize(
    "residual", [lambda g, y: (g - y) / 3, lambda g, y: cp.multiply(1 / (1 + np.abs(y)), g - y)]
)
def test_a_target_may_do_more_than_move_the_kinks(residual):
    members = {"residual": staticmethod(residual), "rowwise": True}
    formulation = type("Relative", (Tube,), members)()
    for y in TARGETS, 3 * TARGETS + 1:
        assert_as_on_the_general_route(formulation, X, y)
    for solution in svmqp.path(formulation, X, TARGETS, RBF, C=[0.5, 2]):
        assert_same(solution, svmqp.solve(solution.formulation, X, TARGETS, RBF, **GENERAL), X)


def test_a_cost_on_a_shared_variable_may_grow_with_the_rows():
    class Summed(svmqp.Classification):
        rowwise = True

        def primal(self, f, data):
            rho = cp.Variable(name="rho")
            loss = cp.pos(rho - cp.multiply(data.y, f.values + f.b)) - 0.43 * rho
            return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ loss))

    for n in 6, 40:
        assert_as_on_the_general_route(Summed(), X[:n], LABELS[:n])


def test_a_solution_is_of_the_arguments_as_they_were():
    formulation, rows, labels = Hinge(1.5), X.copy(), LABELS.copy()
    svmqp.solve(formulation, rows, labels, RBF)
    first = svmqp.solve(formulation, rows, labels, RBF)
    formulation.C = 4.0
    second = svmqp.solve(formulation, rows, labels, RBF)
    rows[:] = labels[:] = formulation.C = 0
    for found, C in (first, 1.5), (second, 4.0):
        assert_same(found, svmqp.solve(Hinge(C), X, LABELS, RBF, **GENERAL), X)


@pytest.mark.parametrize("options", [{}, GENERAL])
def test_a_model_keeps_the_parameters_that_it_was_fitted_with(options, tmp_path):
    formulation = Hinge(1.5)
    solution = svmqp.solve(formulation, X, LABELS, RBF, **options)
    model = svmqp.Classifier(formulation, RBF, **options).fit(X, np.digitize(TARGETS, [-0.5, 0.5]))
    formulation.C = 4.0
    svmqp.save(solution, tmp_path / "model")
    loaded = svmqp.load(tmp_path / "model", formulation=Hinge)
    assert [s.formulation.C for s in (solution, loaded, *model.solutions_)] == [1.5] * 5


def _global_margin():
    return MARGIN


@pytest.mark.parametrize("source", ["global", "helper", "closure", "class", "array", "method"])
def test_a_change_in_what_a_declaration_reads_is_seen(source, monkeypatch):
    enclosed = [1.0]
    margins = {
        "global": lambda self: MARGIN,
        "helper": lambda self: _global_margin(),
        "closure": lambda self: enclosed[0],
        "class": lambda self: self.on_class,
        "array": lambda self: self.array[0],
        "method": lambda self: 1.0,
    }

    class Wide(svmqp.Classification):
        rowwise = True
        on_class = 1.0
        width = margins[source]

        def __init__(self):
            self.array = np.ones(1)

        def primal(self, f, data):
            loss = cp.pos(self.width() - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ loss))

    formulation = Wide()
    before = svmqp.solve(formulation, X, LABELS, RBF)
    monkeypatch.setitem(globals(), "MARGIN", 3.0)
    enclosed[0] = Wide.on_class = formulation.array[0] = 3.0
    if source == "method":
        Wide.width = lambda self: 3.0
    after = svmqp.solve(formulation, X, LABELS, RBF)
    g = after.decision_function(X)
    assert_allclose(np.abs(g[after.on_margin]), 3.0)
    assert (before.margin, after.margin) == (1.0, 3.0)


@pytest.mark.parametrize("rowwise", [True, False])
@pytest.mark.parametrize("source", ["global", "array"])
def test_class_pairs_report_on_the_problem_that_was_fitted(source, rowwise, monkeypatch):
    widths = {"global": lambda self: MARGIN, "array": lambda self: self.array[0]}

    def primal(self, f, data):
        loss = cp.pos(self.width() - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ loss))

    members = {"primal": primal, "width": widths[source], "rowwise": rowwise}
    formulation = type("Wide", (svmqp.Classification,), members)()
    formulation.array = np.ones(1)
    y = np.digitize(TARGETS, [-0.5, 0.5])
    model = svmqp.Classifier(formulation, RBF).fit(X, y)
    monkeypatch.setitem(globals(), "MARGIN", 3.0)
    formulation.array[0] = 3.0
    wanted = svmqp.Classifier(svmqp.SoftMargin(), RBF, **GENERAL).fit(X, y)
    assert_allclose(model.kkt_.primal_objective, wanted.kkt_.primal_objective)


def test_a_summary_is_of_the_globals_as_they_were(monkeypatch):
    class Noted(svmqp.SoftMargin):
        def summary(self, data, fit):
            return {"noted": MARGIN}

    solutions = [svmqp.solve(Noted(), X, LABELS, RBF) for _ in range(2)]
    monkeypatch.setitem(globals(), "MARGIN", 3.0)
    assert [solution.summary for solution in solutions] == [{"noted": 1.0}] * 2


NOTEBOOK = """
import cvxpy as cp, svmqp

def helper(u):
    return cp.pos(u)

def note():
    return 1.0

class Base(svmqp.Classification):
    def width(self, default=1.0):
        return default

class Mine(Base):
    rowwise = ROWWISE

    def __init__(self):
        self.losses = [lambda u: helper(u)]

    def width(self):
        return super().width()

    def primal(self, f, data):
        loss = self.losses[0](self.width() - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ loss))

    def summary(self, data, fit):
        return super().summary(data, fit) | {"noted": note()}
"""
LATER_CELL = """
def note():
    return 2.0

helper.__code__ = (lambda u: 3 * cp.pos(u)).__code__  # As automatic reloading does.
Base.width.__defaults__ = (2.0,)
Base.width = lambda self: 5.0
Mine.roles = lambda self, data, fit: 1 / 0
del helper, cp
"""


@pytest.mark.parametrize("rowwise", [True, False])
def test_a_report_is_of_the_code_as_it_was(rowwise):
    notebook = {"ROWWISE": rowwise, "__name__": "notebook"}
    exec(NOTEBOOK, notebook)
    mine = notebook["Mine"]()
    y = np.digitize(TARGETS, [-0.5, 0.5])
    models = [svmqp.Classifier(mine, RBF).fit(X, labels) for labels in (y, LABELS)]
    path = [svmqp.solve(mine, X, LABELS, RBF)]
    exec(LATER_CELL, notebook)

    wanted = svmqp.Classifier(svmqp.SoftMargin(), RBF, **GENERAL).fit(X, y).solutions_
    wanted += [svmqp.solve(svmqp.SoftMargin(), X, LABELS, RBF, **GENERAL)] * 2
    found = [*models[0].solutions_, *models[1].solutions_, *path]
    for solution, expected in zip(found, wanted, strict=True):
        assert_allclose(solution.kkt.primal_objective, expected.kkt.primal_objective)
        assert_array_equal(solution.roles, expected.roles)
        assert solution.summary["noted"] == 1
        assert type(solution.formulation) is type(mine)


OBJECTIVES = {
    "C": lambda C, norm2, u, weight: norm2 / 2 + C * weight @ cp.pos(u),
    "lambda": lambda C, norm2, u, weight: C * norm2 + weight @ cp.pos(u),
    "both": lambda C, norm2, u, weight: norm2 / C + C / 2 * (weight @ cp.square(cp.pos(u))),
    "sum": lambda C, norm2, u, weight: norm2 + (C + 1) * weight @ cp.pos(u),
    "root": lambda C, norm2, u, weight: norm2 + np.sqrt(C) * weight @ cp.pos(u),
    "branch": lambda C, norm2, u, weight: norm2 + min(C, 2.0) * weight @ cp.pos(u),
    "kink": lambda C, norm2, u, weight: norm2 + C * weight @ cp.pos(u + C),
    "setting": lambda C, norm2, u, weight: norm2 + C * weight @ cp.huber(cp.pos(u), C),
    "part": lambda C, norm2, u, weight: norm2 + C * weight @ cp.pos(u) + weight @ cp.pos(u),
    "heavy": lambda C, norm2, u, weight: norm2 + C ** int(weight.max()) * weight @ cp.pos(u),
    "type": lambda C, norm2, u, weight: (
        norm2 + (np.sqrt(C) if np.isscalar(C) else C) * (weight @ cp.pos(u))
    ),
    "clipped": lambda C, norm2, u, weight: (
        norm2 + (min(C, 1.0) if isinstance(C, float) else C) * (weight @ cp.pos(u))
    ),
    "parameter": lambda C, norm2, u, weight: (
        norm2 + cp.Parameter(nonneg=True, value=2.0) * C * (weight @ cp.pos(u))
    ),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_new_value_needs_no_reading_if_it_only_weighs_the_loss_against_the_norm(name):
    @dataclass
    class Traded(svmqp.Classification):
        rowwise = True
        objective = staticmethod(OBJECTIVES[name])

        C: float

        def primal(self, f, data):
            READINGS.append(data.n)
            u = 1 - cp.multiply(data.y, f.values + f.b)
            return cp.Problem(cp.Minimize(self.objective(self.C, f.norm2, u, data.weight)))

    weight = np.full(len(X), 2.0)
    svmqp.solve(Traded(1.0), X, LABELS, RBF, sample_weight=weight)
    READINGS.clear()
    found = svmqp.solve(Traded(3), X, LABELS, RBF, sample_weight=weight)
    assert bool(READINGS) == (name not in ("C", "lambda", "both"))
    assert_same(found, svmqp.solve(Traded(3), X, LABELS, RBF, sample_weight=weight, **GENERAL), X)


def test_an_attribute_that_is_computed_from_another_is_followed():
    class Halved(svmqp.Classification):
        rowwise = True

        def __init__(self, C):
            self.C = C
            self.half = C / 2

        def primal(self, f, data):
            loss = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 + self.half * data.weight @ loss))

    for C in 1.0, 6.0:
        assert_as_on_the_general_route(Halved(C), X, LABELS)


def test_the_same_functions_in_other_places_are_another_formulation():
    @dataclass
    class Composed(svmqp.Classification):
        rowwise = True

        steps: tuple

        def primal(self, f, data):
            cost = 1.0
            for step in self.steps:
                cost = step(cost)
            loss = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cost * data.weight @ loss))

    def half(cost):
        return cost / 2

    def triple(cost):
        return 3 * cost

    for middle in half, triple:
        assert_as_on_the_general_route(Composed((half, middle, triple)), X, LABELS)


def test_unread_solutions_share_one_copy_of_a_matrix():
    rows = np.random.default_rng(1).normal(size=(200, 3))
    K = RBF(rows, rows)
    y = rows[:, 0] > 0

    def solved():
        return svmqp.solve(svmqp.SoftMargin(), K, y, svmqp.Precomputed())

    before = [solved(), solved()]
    tracemalloc.start()
    before += [solved() for _ in range(5)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < K.nbytes

    wanted = before[0].primal_objective
    inner = np.arange(1, 199)
    K[inner, inner] += 1
    assert_as_on_the_general_route(svmqp.SoftMargin(), K, y, svmqp.Precomputed())
    assert_allclose(before[-1].primal_objective, wanted)


def in_float32(A, B):
    """An RBF kernel whose rounding is not symmetric, and varies with the number of rows."""
    skew = 1 + 3e-8 * np.sin(len(A) + 99 * A[:, :1] - 50 * B[:, 0])
    return (RBF(A, B) * skew).astype(np.float32)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("precomputed", [True, False])
def test_a_rounded_kernel_has_the_report_that_its_fit_promised(precomputed, classes):
    y = np.digitize(TARGETS, [-0.5, 0.5][: classes - 1])
    svmqp.SVC(C=3).fit(X, y)  # Its reading is then confirmed, and later reports are built late.
    kernel, rows = ("precomputed", in_float32(X, X)) if precomputed else (in_float32, X)
    model = svmqp.SVC(C=3, kernel=kernel).fit(rows, y)
    assert model.kkt_.verdict == "optimal"
    assert not model.kkt_.failures


def test_a_false_statement_does_no_harm_to_a_single_solve():
    class Averaged(svmqp.Classification):
        rowwise = True

        def primal(self, f, data):
            loss = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + 30 * data.weight @ loss / data.total))

    assert_as_on_the_general_route(Averaged(), X, LABELS)


def test_a_faulty_reduction_is_not_certified(monkeypatch):
    def narrower(*arguments):
        lower, upper = boxes(*arguments)
        return lower, upper * (1 - 1e-5)

    class NeverRead(svmqp.SoftMargin):
        pass

    boxes = SlackElimination._boxes
    monkeypatch.setattr(SlackElimination, "_boxes", narrower)
    with pytest.raises(svmqp.NotCertifiedError):
        svmqp.solve(NeverRead(), X, LABELS, RBF)


@pytest.mark.parametrize("fault", ["y", "scale", "box", "nan"])
@pytest.mark.parametrize("formulation", [svmqp.NuTube(), svmqp.NuMargin(0.43), svmqp.OneClass()])
def test_a_fault_of_the_solver_is_not_certified(monkeypatch, formulation, fault):
    def wrong(gram, duals, *rest):
        if fault == "box":
            duals = duals._replace(terms=duals.terms.copy())
            duals.terms[1:3] *= 1 + 1e-6
        if fault == "scale":
            duals = duals._replace(e=duals.e * (1 - 1e-6))
        found = optima(gram, duals, *rest)
        found.y[:, -1] *= {"y": 1 + 1e-6, "nan": np.nan}.get(fault, 1)
        return found

    y = LABELS if isinstance(formulation, svmqp.Classification) else TARGETS
    wanted = svmqp.solve(formulation, X, y, RBF)
    optima = family.optima
    monkeypatch.setattr(family, "optima", wrong)
    assert_allclose(svmqp.solve(formulation, X, y, RBF).coef, wanted.coef, rtol=1e-9)
    assert svmqp.solve(formulation, X, y, RBF).stats.seconds["finish"] > 0


def test_a_copy_is_whole_and_threads_read_the_same():
    solutions = [svmqp.solve(svmqp.NuTube(), X, TARGETS, RBF) for _ in range(3)]
    copy = pickle.loads(pickle.dumps(solutions[1]))
    assert set(vars(copy)) == {field.name for field in fields(svmqp.Solution)}
    assert copy.predictor.variables["epsilon"] == copy.variables["epsilon"]
    with ThreadPoolExecutor(4) as pool:
        supports = list(pool.map(lambda _: solutions[2].support, range(4)))
    assert all(support is solutions[2].support for support in supports)


@pytest.mark.parametrize(
    ("model", "y", "scoring"),
    [
        (svmqp.NuSVC(), np.digitize(TARGETS, [-0.5, 0.5]), None),
        (svmqp.SVC(multiclass="ovr"), np.digitize(TARGETS, [-0.5, 0.5]), "f1_macro"),
        (svmqp.SVC(kernel="linear"), LABELS, "roc_auc"),
        (svmqp.SVR(), TARGETS, None),
    ],
)
def test_a_search_scores_as_separate_fits_do(model, y, scoring):
    grid = {"nu": [0.2, 0.3, 0.45]} if isinstance(model, svmqp.NuSVC) else {"C": [0.1, 1, 10]}
    if scoring == "roc_auc":
        grid["class_weight"] = [None, {True: 5}]
    found = svmqp.search(model, X, y, grid, cv=2, scoring=scoring, refit=False)
    model = type(model)(**model.get_params() | GENERAL)
    wanted = GridSearchCV(model, grid, cv=2, scoring=scoring, refit=False).fit(X, y)
    assert_allclose(*(own.cv_results_["mean_test_score"] for own in (found, wanted)), rtol=1e-7)


@pytest.mark.parametrize("formulation", [svmqp.CrammerSinger(0.5), svmqp.WestonWatkins(0.5)])
def test_a_stack_of_episodes(formulation):
    n, k = 9, 3
    y = np.arange(n) % k
    episodes = np.random.default_rng(1).normal(size=(3, n, 4))
    rival = (1 - np.eye(k)[y]).ravel()
    row = np.arange(n).repeat(k)
    M = (np.eye(k)[y][:, None] - np.eye(k)).reshape(n * k, k)
    Q = (episodes @ episodes.transpose(0, 2, 1))[:, row][:, :, row] * (M @ M.T)
    if isinstance(formulation, svmqp.CrammerSinger):
        upper, E, e = np.inf, np.eye(n)[:, row], np.full(n, 0.5)
    else:
        upper, E, e = 0.5 * rival, M.T, np.zeros(k)
    x, _, certified = solve_stack(Q, rival, 0.0, upper, 0.0, E, e, 1e-8)
    assert certified.all()
    for rows, multipliers in zip(episodes, x, strict=True):
        w = rows[row].T @ (multipliers[:, None] * M)
        assert_allclose(w, svmqp.solve(formulation, rows, y).w, atol=1e-8)
