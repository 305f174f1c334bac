"""A printed dual is a statement about all values of the parameters, and all data."""

import re
import subprocess
import sys
from dataclasses import dataclass, fields, replace

import cvxpy as cp
import numpy as np
import pytest
from printed import Printed

import svmqp
from examples.gallery.wasserstein_svm import WassersteinMargin
from tests.statements.paper_cases import (
    PUBLISHED,
    AreaUnderCurve,
    MarginDistribution,
    RejectOption,
    TwoNu,
)

QUAD = "½ Σᵢⱼ cᵢcⱼ k(xᵢ, xⱼ)"


def data(formulation, n):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 3))
    if isinstance(formulation, svmqp.MultiClassification | svmqp.Ordinal):
        return X, np.arange(n) % 3
    if isinstance(formulation, svmqp.Regression):
        return X, X[:, 0] + rng.normal(size=n)
    X[:, 0] += 2 * (np.arange(n) % 3 == 0)
    return X, np.where(np.arange(n) % 3 == 0, 1, -1)


def lines(formulation, **options):
    text = repr(svmqp.derive_dual(formulation, *data(formulation, 9), **options))
    return [" ".join(line[12:].split()) for line in text.splitlines()[1:]]


@pytest.mark.parametrize(
    "formulation",
    [
        *PUBLISHED,
        WassersteinMargin(radius=0.05, kappa=1.5),
        svmqp.NuTube(),
        svmqp.SVDD(),
        svmqp.WestonWatkins(),
        svmqp.OrdinalMargin(),
        svmqp.RankMargin(),
        svmqp.DistanceWeighted(),
        svmqp.PenalisedTube(squared=True),
        svmqp.PenalisedIntercept(l1=True),
    ],
    ids=lambda formulation: type(formulation).__name__,
)
def test_the_printed_dual_has_the_optimum_at_other_values_and_on_other_data(formulation):
    names = [field.name for field in fields(formulation) if field.type is float]
    letters = dict(zip(names, "ABD", strict=False))
    weight = np.linspace(0.5, 2, 12)
    dual = svmqp.derive_dual(
        formulation, *data(formulation, 12), sample_weight=weight, letters=letters
    )

    values = {name: getattr(formulation, name) * (0.8 - k / 10) for k, name in enumerate(names)}
    X, y = data(formulation, 7)
    weight = np.linspace(1.5, 0.7, 7)
    weights = re.search(r"(\w) = the weight of an example", repr(dual))[1]
    known = {letters[name]: value for name, value in values.items()}
    known |= {"x": X, "y": y, weights: weight, "K": 3, "d": 3, "n": weight.sum()}
    known |= {"n₊": weight[y > 0].sum(), "n₋": weight[y < 0].sum()}
    solution = svmqp.solve(replace(formulation, **values), X, y, sample_weight=weight)
    optimum = Printed(repr(dual), known).optimum()
    assert optimum == pytest.approx(solution.primal_objective, rel=1e-5)


@pytest.mark.parametrize("formulation", [MarginDistribution(), svmqp.NuTube()], ids=repr)
def test_a_solution_at_other_values_meets_the_printed_kkt_conditions(formulation):
    other = replace(formulation, **{field.name: 0.4 for field in fields(formulation)})
    X, y = data(formulation, 7)
    solution = svmqp.solve(other, X, y)
    values = vars(other) | solution.variables | solution.multipliers
    values = {name: value for name, value in values.items() if name not in ("b", "w")}
    letters = dict(zip(values, "ABDEFGHJLPQRS", strict=False))
    kkt = svmqp.derive_dual(formulation, *data(formulation, 12), letters=letters).kkt

    known = {letters[name]: value for name, value in values.items()}
    known |= {"x": X, "y": y, "n": 7, "w": solution.w, "b": solution.b, "c": solution.coef}
    printed = Printed(repr(kkt), known)
    for section in ("stationarity", "primal feasibility", "dual feasibility", "complementarity"):
        for left, sign, right in printed.relations(section):
            excess = {"=": np.abs(left - right), "≤": left - right, "≥": right - left}[sign]
            assert np.all(excess < 1e-7)


@pytest.mark.parametrize("formulation", [RejectOption(), TwoNu(), svmqp.EpsilonTube()], ids=repr)
def test_the_statements_are_the_same_for_all_values_and_sizes(formulation):
    def statements(formulation, n):
        dual = svmqp.derive_dual(formulation, *data(formulation, n))
        return [part.latex() for part in (dual, dual.primal, dual.kkt)]

    # Equal values, and round ones, are those that a guess from the numbers would confuse.
    halves = replace(formulation, **{field.name: 0.5 for field in fields(formulation)})
    assert statements(formulation, 6) == statements(halves, 14)


def test_duals_as_their_papers_state_them():
    assert lines(MarginDistribution())[:2] == [
        f"(1 − θ) Σᵢ αᵢ − (1 + θ) Σᵢ βᵢ − {QUAD}",
        "− (n(1 − θ)²/(4λ)) Σᵢ αᵢ² − (n(1 − θ)²/(4λμ)) Σᵢ βᵢ²",
    ]
    assert "cᵢ = yᵢ(αᵢ + (1 − d)βᵢ/d)" in lines(RejectOption())
    assert "0 ≤ αᵢ ≤ 1/(2ν₋n₋), yᵢ = −1 [margin]" in lines(TwoNu())
    assert "‖Σᵢ cᵢφ(xᵢ)‖ ≤ r − κ Σᵢ βᵢ [ball]" in lines(WassersteinMargin())
    assert lines(AreaUnderCurve())[2:4] == [
        "cᵢ = Σ[j: yⱼ = −1] αᵢⱼ, yᵢ = 1",
        "cᵢ = −Σ[j: yⱼ = 1] αⱼᵢ, yᵢ = −1",
    ]
    assert lines(svmqp.Logistic())[1] == "− Σᵢ (αᵢ log(αᵢ/C) + (C − αᵢ) log((C − αᵢ)/C))"


def with_cost(cost):
    @dataclass(frozen=True)
    class Own(svmqp.Classification):
        C: float = 4.0
        a: float = 0.25

        def primal(self, f, data):
            hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b)).set_label("hinge")
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cost(self, data) * cp.sum(hinge)))

    return Own()


@pytest.mark.parametrize(
    ("cost", "bound", "note"),
    [
        (lambda s, data: 4.0, "4", None),
        (lambda s, data: s.C + s.a, "C + a", None),
        (lambda s, data: s.C**2 * (1 - s.a) / 2, "C²(1 − a)/2", None),
        (lambda s, data: np.pi * s.C + 1, "1 + 3.14159C", None),
        (lambda s, data: s.C**0.5 / data.n, "√C/n", None),
        (lambda s, data: s.C / (data.y > 0).sum(), "C/n₊", None),
        (lambda s, data: np.sqrt(s.C) * s.a, "2a", "C = 4"),
        (lambda s, data: cp.abs(s.C) * s.a, "4a", "C = 4"),
        (lambda s, data: s.C / np.sqrt(data.total), "C/3", "these data"),
        (lambda s, data: s.C / (2 * (data.n - 1)), "C/(2(n − 1))", None),
        (lambda s, data: s.C / sum(data.y < 0), "C/n₋", None),
        (lambda s, data: s.C / len(data.y), "C/9", "these data"),
        (lambda s, data: s.C * len(data.y[data.y > 0]) / len(data.y), "C/3", "these data"),
        (lambda s, data: s.C * data.X.shape[1], "3C", "these data"),
        (lambda s, data: s.a if s.C == 4 else s.C, "a", "C = 4"),
        (lambda s, data: s.C if s.C > 1 else 1, "C", "C > 1"),
        (lambda s, data: 3 if s.a < 1 else 2, "3", "a < 1"),
    ],
)
def test_a_number_that_hides_a_parameter_comes_with_a_note(cost, bound, note):
    printed = lines(with_cost(cost))
    assert printed[1].startswith(f"0 ≤ αᵢ ≤ {bound} [")
    notes = [line for line in printed if "only" in line]
    assert notes == ([f"this holds only for {note}"] if note else [])


class Hinge(svmqp.Classification):
    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b)).set_label("hinge")
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.cost() * cp.sum(hinge)))


class Derived(Hinge):
    def __init__(self, lam, derive=lambda lam: 1 / (2 * lam)):
        self.lam = lam
        self.derive = derive
        self.C = derive(lam)

    def cost(self):
        return self.C


class Private(Hinge):
    scale = 3

    def __init__(self, C):
        self._C = float(C)

    def cost(self):
        return self.scale * self._C


@dataclass(frozen=True)
class Unfollowed(Hinge):
    costs: object = None
    parts: int = 9

    def cost(self):
        return np.sqrt(self.parts) if self.costs is None else self.costs[1]


@pytest.mark.parametrize(
    ("formulation", "bound", "note"),
    [
        (Derived(2), "1/(2λ)", None),
        (Derived(2, np.exp), "C", None),
        (Private(2), "Cs", None),
        (Unfollowed(), "3", "parts = 9"),
        (Unfollowed(np.array([2.0, 5.0])), "5", "costs = (2, 5)"),
        (Unfollowed({-1: 2, 1: 5}), "5", "costs = (2, 5)"),
    ],
)
def test_every_attribute_is_a_symbol_a_formula_or_in_a_note(formulation, bound, note):
    printed = lines(formulation)
    assert printed[1].startswith(f"0 ≤ αᵢ ≤ {bound} [")
    notes = [line for line in printed if "only" in line]
    assert notes == ([f"this holds only for {note}"] if note else [])


def test_the_number_of_classes_is_a_symbol():
    class LeeLinWahba(svmqp.MultiClassification):
        def primal(self, f, data):
            f = f.outputs(data.k)
            loss = cp.multiply(1 - np.eye(data.k)[data.y], cp.pos(f.values + 1 / (data.k - 1)))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cp.sum(loss)))

    printed = lines(LeeLinWahba())
    assert printed[0].startswith("(1/(K − 1)) Σᵢₘ αᵢₘ")
    assert "only" not in printed[-1]


def test_a_reciprocal_is_stated_with_its_domain():
    dual = svmqp.derive_dual(svmqp.DistanceWeighted(), *data(None, 9))
    for statement in (dual.primal, dual.kkt):
        assert "yᵢ(f(xᵢ) + b) + ξᵢ > 0" in repr(statement)


def test_extras_may_hold_any_objects():
    ragged = np.array([list(range(k)) for k in range(9)], dtype=object)
    assert lines(svmqp.SoftMargin(), extras={"words": ragged}) == lines(svmqp.SoftMargin())


def test_fused_and_bounded_margins_as_their_papers_state_them():
    class Fused(svmqp.Classification):
        def primal(self, f, data):
            hinge = cp.sum(cp.pos(1 - cp.multiply(data.y, f.values + f.b)))
            return cp.Problem(cp.Minimize(hinge + cp.norm1(f.w) + 3 * cp.norm1(cp.diff(f.w))))

    class Relative(svmqp.Classification):
        def primal(self, f, data):
            hinge = cp.sum(cp.pos(1 - cp.multiply(data.y, f.values)))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + hinge), [cp.abs(f.values) <= 3])

    assert lines(Fused())[2].startswith("−3 ≤ βₘ ≤ 3, m ≤ d − 1 [")
    assert lines(Relative())[0] == f"Σᵢ γᵢ − 3 Σᵢ (αᵢ + βᵢ) − {QUAD}"


def test_bounds_that_could_change_places_come_with_a_note():
    @dataclass(frozen=True)
    class Slopes(svmqp.Regression):
        a: float = -1.0
        C: float = 2.0

        def primal(self, f, data):
            loss = cp.maximum(self.a * (data.y - f.values), self.C * (data.y - f.values))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cp.sum(loss)))

    printed = lines(Slopes())
    assert printed[1].startswith("a ≤ αᵢ ≤ C")
    assert printed[-1] == "this holds only for C > a"


def test_the_users_letters():
    letters = {"margin": "u", "slack": "mu*", "xi": "s", "C": "λ"}
    dual = svmqp.derive_dual(svmqp.SoftMargin(), *data(None, 9), letters=letters)
    assert "0 ≤ uᵢ ≤ λ" in repr(dual)
    assert "λ = C" in repr(dual)
    assert "μ*ᵢsᵢ = 0" in repr(dual.kkt)


@pytest.mark.parametrize(
    ("letters", "message"),
    [
        ({"margins": "u"}, "'margins'.*'margin'"),
        ({"margin": "u", "slack": "u"}, "'u' twice"),
        ({"margin": r"\input{x}"}, "give one letter"),
        ({"margin": 1}, "give one letter"),
        ("α", "a dictionary"),
    ],
)
def test_bad_letters_are_refused(letters, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.derive_dual(svmqp.SoftMargin(), *data(None, 9), letters=letters)


def test_no_letter_has_two_meanings():
    @dataclass(frozen=True)
    class Crowded(svmqp.Classification):
        alpha: float = 1.0
        c1: float = 1.0
        k: float = 1.0
        n: float = 1.0
        j: float = 1.0

        def primal(self, f, data):
            beta = cp.Variable(data.n, name="beta", nonneg=True)
            cost = self.alpha * self.c1 * self.k * self.n / data.total
            margin = cp.multiply(data.y, f.values + f.b)
            objective = f.norm2 / 2 + cost * cp.sum(beta)
            return cp.Problem(cp.Minimize(objective), [margin >= self.j - beta])

    assert lines(Crowded())[:2] == [
        "j Σᵢ γᵢ − ½ Σᵢₘ aᵢaₘ K(xᵢ, xₘ)",
        "0 ≤ γᵢ ≤ αc₁kn/N [constraint 0]",
    ]
    assert lines(svmqp.SoftMargin(), letters={"margin": "C"})[1] == "0 ≤ Cᵢ ≤ s [margin]"


def test_latex_without_labels():
    dual = svmqp.derive_dual(svmqp.SoftMargin(), *data(None, 9))
    for statement in (dual, dual.primal, dual.kkt):
        assert "margin" in statement.latex()
        assert "[" not in statement.latex(labels=False)


def test_the_dual_of_a_ramp_is_that_of_its_final_convex_problem():
    class Ramp(svmqp.Classification):
        convex = False

        def primal(self, f, data):
            hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ cp.minimum(hinge, 2)))

    X, y = data(None, 30)
    y[:3] *= -1
    dual = svmqp.derive_dual(Ramp(), X, y)
    assert "final convex problem" in repr(dual).splitlines()[0]
    assert "final convex problem" in dual.latex()
    best = svmqp.solve(Ramp(), X, y).primal_objective
    assert dual.problem.solve("CLARABEL") == pytest.approx(best, rel=1e-6)


def test_only_a_statement_imports_sympy():
    program = "import sys, svmqp.cli, svmqp.files, svmqp.derivatives; print('sympy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
