"""Printed primals, duals and KKT conditions, against the ones in the literature."""

import runpy
import shutil
import subprocess
from dataclasses import MISSING, dataclass, fields
from functools import cache
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest

import formulations
import svmqp
from tests.statements.paper_cases import PUBLISHED

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 4)) + 1
TARGET = np.sin(X[:, 0]) + X[:, 1]
SIGNS = np.where(TARGET > 1.5, 1, -1)
CLASSES = np.argsort(np.argsort(TARGET)) // 8
Z = RNG.normal(size=(7, 4))
M = RNG.normal(size=(5, 24))
EXTRAS = {"privileged": X[:, :2] ** 2, "group": np.arange(24) % 2, "task": np.arange(24) % 3}
EXTRAS["bag"] = 2 * (np.arange(24) % 4) + (SIGNS > 0)
WEIGHT = np.random.default_rng(1).uniform(0.5, 2, 24)
NEEDED = {"groups": ((0, 1), (2, 3)), "kernels": (svmqp.RBF(0.5),), "shape": (2, 2)}
QUAD = "½ Σᵢⱼ cᵢcⱼ k(xᵢ, xⱼ)"


def derived(formulation, **options):
    return svmqp.derive_dual(formulation, X, targets(formulation), **{"extras": EXTRAS} | options)


def targets(formulation):
    if isinstance(formulation, svmqp.MultiLabel):
        return np.eye(3, dtype=int)[CLASSES]
    if isinstance(formulation, svmqp.MultiClassification | svmqp.Ordinal):
        return CLASSES
    return TARGET if isinstance(formulation, svmqp.Regression) else SIGNS


def lines(statement):
    """Without the title, keywords and padding."""
    first, *others = repr(statement).splitlines()[1:]
    indent = 20 if first.startswith("stationarity") else 12
    return [" ".join(line[indent:].split()) for line in (first, *others)]


def with_loss(loss, constraints=lambda f, data: [], base=svmqp.Classification):
    @dataclass(frozen=True)
    class Own(base):
        C: float = 2.0

        def primal(self, f, data):
            cost = f.norm2 / 2 + self.C * loss(f, data)
            return cp.Problem(cp.Minimize(cost), constraints(f, data))

    return Own()


def hinge(f, data):
    return cp.pos(1 - cp.multiply(data.y, f.values + f.b)).set_label("hinge")


def total_hinge(f, data):
    return cp.sum(hinge(f, data))


def catalogue():
    files = sorted((Path(__file__).parents[2] / "examples" / "gallery").glob("*.py"))
    kinds = [getattr(formulations, name) for name in formulations.__all__]
    kinds += [kind for file in files for kind in runpy.run_path(str(file)).values()]
    for kind in kinds:
        is_one = isinstance(kind, type) and issubclass(kind, svmqp.Formulation)
        if is_one and kind.primal is not svmqp.Formulation.primal:
            needed = [field for field in fields(kind) if field.default is MISSING]
            if not issubclass(kind, formulations.Structured):
                yield kind(
                    *(3 if field.type is int else NEEDED.get(field.name, Z) for field in needed)
                )


WITH_OTHER_ATOMS = "LpMultipleKernels", "SupportMatrixMachine"
LEFT_OUT = "HardMargin", *WITH_OTHER_ATOMS
CATALOGUE = [each for each in catalogue() if type(each).__name__ not in LEFT_OUT] + PUBLISHED


def weights(formulation):
    """The rows of a bag share their weight."""
    return WEIGHT[EXTRAS[formulation.grouped_by]] if formulation.grouped_by else WEIGHT


@cache
def weighted_dual(position):
    formulation = CATALOGUE[position]
    return derived(formulation, sample_weight=weights(formulation))


@pytest.mark.parametrize(
    "position", range(len(CATALOGUE)), ids=[type(f).__name__ for f in CATALOGUE]
)
def test_every_dual_reaches_the_primal_and_names_its_constants(position):
    formulation = CATALOGUE[position]
    dual = weighted_dual(position)
    given = formulation, X, targets(formulation)
    options = {"sample_weight": weights(formulation), "extras": EXTRAS}
    if formulation.convex:
        best = svmqp.problem(*given, side="primal", **options).solve("CLARABEL")
    else:
        best = svmqp.solve(*given, **options).primal_objective
    assert dual.problem.solve("CLARABEL") == pytest.approx(best, rel=1e-6, abs=1e-8)
    assert dual.sizes == {variable.name(): variable.size for variable in dual.problem.variables()}
    text = repr(dual) + repr(dual.primal) + repr(dual.kkt)
    assert "a constant of the declaration" not in text
    shapes = {"LaplacianMargin": "neighbours = 6", "MultiTask": "tasks = 3"}
    limit = repr(dual).partition("this holds only for ")[2]
    assert limit == shapes.get(type(formulation).__name__, "")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles_and_fits_the_page(tmp_path):
    label = "\\input{x} $a_b^2$ 5% & # é α ~"
    odd = with_loss(total_hinge, lambda f, data: [(M @ f.values <= M[:, 0] ** 2).set_label(label)])
    duals = [*map(weighted_dual, range(len(CATALOGUE))), derived(svmqp.HardMargin()), derived(odd)]
    pages = [rf"\[{part.latex()}\]" for dual in duals for part in (dual, dual.primal, dual.kkt)]
    preamble = r"\documentclass{article}\usepackage{amsmath}\usepackage[margin=2cm]{geometry}"
    body = "\n\\newpage\n".join(pages)
    (tmp_path / "all.tex").write_text(
        rf"{preamble}\begin{{document}}{body}\end{{document}}", "utf-8"
    )
    command = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert r"Overfull \hbox" not in done.stdout


def test_an_atom_with_no_printed_conjugate_is_refused_by_name():
    formulations = [each for each in catalogue() if type(each).__name__ in WITH_OTHER_ATOMS]
    for formulation, atom in zip(formulations, ["p = 1.33", "normNuc"], strict=True):
        with pytest.raises(svmqp.DeclarationError, match=f"no formula for the dual of .*{atom}"):
            derived(formulation)


def test_primal_and_kkt_conditions():
    dual = derived(svmqp.SoftMargin())
    constraints = ["yᵢ(f(xᵢ) + b) ≥ 1 − ξᵢ [margin]", "ξᵢ ≥ 0 [slack]"]
    assert lines(dual.kkt)[:-1] == [
        "w = Σᵢ cᵢφ(xᵢ)",
        "cᵢ = yᵢαᵢ",
        "αᵢ + βᵢ = C [xi]",
        "Σᵢ yᵢαᵢ = 0 [b]",
        *constraints,
        "αᵢ ≥ 0 [margin]",
        "βᵢ ≥ 0 [slack]",
        "αᵢ(yᵢ(f(xᵢ) + b) + ξᵢ − 1) = 0 [margin]",
        "βᵢξᵢ = 0 [slack]",
    ]
    assert lines(dual.primal) == ["½ ‖w‖² + C Σᵢ ξᵢ", *constraints, "f(x) = ⟨w, φ(x)⟩"]


def test_sums_over_classes():
    assert lines(derived(svmqp.CrammerSinger()))[:4] == [
        "Σ[i, m: m ≠ yᵢ] αᵢₘ − ½ Σᵢⱼₘ cᵢₘcⱼₘ k(xᵢ, xⱼ)",
        "αᵢₘ ≥ 0 [margin]",
        "Σₘ αᵢₘ = C [xi]",
        "cᵢₘ = [m = yᵢ] Σₗ αᵢₗ − αᵢₘ",
    ]
    assert "0 ≤ αᵢₘ ≤ C[m ≠ yᵢ] [margin]" in lines(derived(svmqp.WestonWatkins()))
    thresholds = "Σ[i: m < yᵢ] αᵢₘ − Σ[i: m ≥ yᵢ] αᵢₘ = 0 [theta]"
    assert thresholds in lines(derived(svmqp.OrdinalMargin()))


def test_sums_over_pairs():
    assert lines(derived(svmqp.RankMargin())) == [
        f"Σ[i, j: yᵢ > yⱼ] αᵢⱼ − {QUAD}",
        "0 ≤ αᵢⱼ ≤ C, yᵢ > yⱼ [margin]",
        "cᵢ = Σ[j: yᵢ > yⱼ] αᵢⱼ − Σ[j: yᵢ < yⱼ] αⱼᵢ",
    ]
    by_query = derived(svmqp.RankMargin(), extras={"query": np.array(["p", "q", "r"] * 8)})
    assert lines(by_query)[1] == "0 ≤ αᵢⱼ ≤ C, qᵢ = qⱼ, yᵢ > yⱼ [margin]"
    i, j = np.nonzero(np.triu(M.T @ M > 2, 1))
    any_pairs = with_loss(lambda f, data: cp.sum(cp.pos(1 - f.values[i] + f.values[j])))
    assert lines(derived(any_pairs))[2:] == [
        "cᵢ = Σ[j: (i, j) ∈ P] αᵢⱼ − Σ[j: (j, i) ∈ P] αⱼᵢ",
        "P = a set of index tuples",
    ]


def test_sums_over_subsets_and_neighbours():
    def some(rows):
        return lines(derived(with_loss(lambda f, data: cp.sum(cp.pos(1 - f.values[rows])))))

    assert some(SIGNS == 1)[0] == f"Σ[i: yᵢ = 1] αᵢ − {QUAD}"
    assert some(M[0] > 0)[0] == f"Σ[i ∈ S] αᵢ − {QUAD}"
    rising = lines(derived(with_loss(total_hinge, lambda f, data: [cp.diff(f.values) >= 0])))
    assert "cᵢ = yᵢαᵢ + [i ≥ 2]βᵢ₋₁ − [i ≤ n − 1]βᵢ" in rising


def test_one_odd_entry_of_a_large_sparse_matrix_is_not_overlooked():
    many = RNG.normal(size=(3000, 2))
    mask = np.arange(2999) != 1234

    def text(mask):
        rising = with_loss(
            total_hinge, lambda f, data: [f.values[1:] >= cp.multiply(mask, f.values[:-1])]
        )
        return lines(svmqp.derive_dual(rising, many, many[:, 0] > 0))

    assert "cᵢ = yᵢαᵢ + [i ≥ 2]βᵢ₋₁ − [i ≤ n − 1]βᵢ" in text(mask | True)
    assert "S = a set of indices" in text(mask)


def test_named_constants():
    def constraints(f, data):
        limit = cp.Parameter(name="delta", value=0.3)
        return [(cp.Constant(M, name="M") @ f.values <= 2 * limit).set_label("cap")]

    printed = lines(derived(with_loss(total_hinge, constraints)))
    assert printed[0] == f"Σᵢ αᵢ − 2δ Σₘ βₘ − {QUAD}"
    assert "cᵢ = yᵢαᵢ − Σₘ Mₘᵢβₘ" in printed

    def smooth(f, data):
        L = cp.Constant(M.T @ M, name="L")
        return total_hinge(f, data) + cp.quad_form(f.values, L, assume_PSD=True)

    assert {"cᵢ = yᵢαᵢ + Σₘ Rₘᵢβₘ", "RᵀR = L"} < set(lines(derived(with_loss(smooth))))


def test_further_functions_and_other_points():
    assert lines(derived(svmqp.PrivilegedMargin()))[:5] == [
        f"Σᵢ αᵢ − {QUAD} − (γ/2) Σᵢⱼ c′ᵢc′ⱼ k′(x′ᵢ, x′ⱼ)",
        "αᵢ ≥ 0 [margin]",
        "βᵢ ≥ 0 [slack]",
        "Σᵢ yᵢαᵢ = 0 [b]",
        "Σᵢ c′ᵢ = 0 [xi.b]",
    ]
    printed = lines(
        derived(with_loss(total_hinge, lambda f, data: [(f.at(Z) >= 0).set_label("sign")]))
    )
    assert printed[0] == "Σᵢ αᵢ − ½ ‖Σᵢ cᵢφ(xᵢ) + Σₘ aₘφ(zₘ)‖²"
    assert "aₘ = βₘ" in printed


def test_the_largest_losses_give_a_box_and_one_inequality():
    worst = with_loss(lambda f, data: cp.sum_largest(hinge(f, data), 5))
    assert lines(derived(worst))[1:4] == [
        "0 ≤ αᵢ ≤ C [sum_largest: 1 − yᵢ(f(xᵢ) + b) − ρ]",
        "Σᵢ αᵢ ≤ 5C [sum_largest]",
        "Σᵢ yᵢαᵢ = 0 [b]",
    ]
    assert svmqp.solve(worst, X, SIGNS, svmqp.RBF(0.5)).backend == "native"


def test_a_variable_that_rows_share_leaves_their_losses_boxes():
    def tube(f, data):
        trend = data.X @ cp.Variable(4, name="beta")
        return cp.sum(cp.pos(cp.abs(data.y - f.values - trend) - 0.1))

    assert derived(with_loss(tube, base=svmqp.Regression)).sizes == {"piece 1": 24, "piece 2": 24}


@pytest.mark.parametrize("n", [3, 24])
def test_a_cost_for_each_class(n):
    @dataclass(frozen=True)
    class Costs(svmqp.Classification):
        C: float = 2.0

        def primal(self, f, data):
            loss = np.where(data.y > 0, self.C, 1) @ hinge(f, data)
            return cp.Problem(cp.Minimize(f.norm2 / 2 + loss))

    dual = svmqp.derive_dual(Costs(), X[:n], np.arange(n) % 2)
    bounds = [line.partition(" [")[0] for line in lines(dual)[1:3]]
    assert bounds == ["0 ≤ αᵢ ≤ C, yᵢ = 1", "0 ≤ αᵢ ≤ 1, yᵢ = −1"]


def test_a_one_norm_gives_a_bound_on_each_feature():
    printed = lines(derived(svmqp.PenalisedIntercept(squared=False, l1=True)))
    assert "−1 ≤ Σᵢ cᵢxᵢₘ ≤ 1 [w]" in printed


def with_penalty(penalty, constraints=lambda f, data: []):
    class Own(svmqp.Classification):
        def primal(self, f, data):
            cost = penalty(f) + total_hinge(f, data)
            return cp.Problem(cp.Minimize(cost), constraints(f, data))

    return Own()


def ball(norm):
    return with_penalty(lambda f: 0, lambda f, data: [norm(f.w) <= 3])


@pytest.mark.parametrize(
    ("formulation", "line"),
    [
        (with_penalty(lambda f: cp.norm_inf(f.w)), "Σₘ |Σᵢ cᵢxᵢₘ| ≤ 1 [w]"),
        (with_penalty(lambda f: cp.norm_inf(f.w) ** 2 / 2), "Σᵢ αᵢ − ½ (Σₘ |Σᵢ cᵢxᵢₘ|)²"),
        (ball(cp.norm_inf), "Σᵢ αᵢ − 3 Σₘ |Σᵢ cᵢxᵢₘ|"),
        (ball(cp.norm1), "−β ≤ Σᵢ cᵢxᵢₘ ≤ β [w]"),
        (with_loss(lambda f, data: cp.norm_inf(hinge(f, data))), "Σᵢ αᵢ ≤ C [max]"),
    ],
)
def test_a_norm_leaves_its_dual_norm(formulation, line):
    dual = derived(formulation)
    assert line in lines(dual)
    best = svmqp.problem(formulation, X, SIGNS, side="primal").solve("CLARABEL")
    assert dual.problem.solve("CLARABEL") == pytest.approx(best, rel=1e-6)


def test_an_infinity_norm_is_printed_as_a_maximum_under_its_label():
    dual = derived(with_penalty(lambda f: cp.norm_inf(f.values[SIGNS > 0]).set_label("peak")))
    assert lines(dual.primal)[0] == "max[i: yᵢ = 1] |f(xᵢ)| + Σᵢ ξᵢ"
    assert r"\max_{i\,:\,y_{i} = 1}" in dual.primal.latex()
    assert dual.sizes == {"hinge": 24, "peak": np.sum(SIGNS > 0)}


@pytest.mark.parametrize("atom", [cp.norm2, cp.norm_inf, cp.sum_squares])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_a_multiplier_that_is_a_constant(atom, slope):
    v = cp.Variable(3)
    formulation = with_penalty(lambda f: f.norm2 + atom(v - 1) + slope * cp.sum(v))
    best = svmqp.problem(formulation, X, SIGNS, side="primal").solve("CLARABEL")
    assert derived(formulation).problem.solve("CLARABEL") == pytest.approx(best, rel=1e-6)


def test_letters_that_mean_the_same_share_a_line():
    def caps(f, data):
        return [M @ f.values <= 1, M**2 @ f.values <= 1]

    printed = lines(derived(with_loss(total_hinge, caps)))
    assert printed[-2:] == ["A, B = a constant of the declaration", "m, l = 1, …, 5"]


def slacks_in_a_list(f, data):
    xi = [cp.Variable(nonneg=True) for _ in range(data.n)]
    g = f.values + f.b
    margins = [(data.y[i] * g[i] >= 1 - xi[i]).set_label("margin") for i in range(data.n)]
    return sum(xi), margins


def classes_row_by_row(f, data):
    g = f.values
    xi = cp.Variable(data.n, name="xi")
    rivals = 1 - np.eye(data.k)
    margins = [g[i, y] - g[i] >= rivals[y] - xi[i] for i, y in enumerate(data.y)]
    return cp.sum(xi), [margin.set_label("margin") for margin in margins]


@pytest.mark.parametrize(
    ("loop", "built_in"),
    [(slacks_in_a_list, svmqp.SoftMargin()), (classes_row_by_row, svmqp.CrammerSinger())],
)
def test_a_loop_over_rows_prints_as_its_array_does(loop, built_in):
    @dataclass(frozen=True)
    class Loop(type(built_in)):
        def primal(self, f, data):
            f = f.outputs(data.k) if data.k > 2 else f
            loss, constraints = loop(f, data)
            return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * loss), constraints)

    assert lines(derived(Loop())) == lines(derived(built_in))


def test_a_mean_divides_by_what_it_runs_over():
    def bound(loss):
        return lines(derived(with_loss(loss)))[1].partition(" [")[0]

    assert bound(lambda f, data: cp.mean(hinge(f, data))) == "0 ≤ αᵢ ≤ C/n"
    assert (
        bound(lambda f, data: cp.mean(cp.pos(1 - f.values[SIGNS > 0]))) == "0 ≤ αᵢ ≤ C/n₊, yᵢ = 1"
    )
    assert bound(lambda f, data: cp.mean(cp.pos(1 - f.at(X + 1)))) == "0 ≤ αₘ ≤ C/24"


def test_a_maximisation_has_a_minimisation_for_its_dual():
    class Widest(svmqp.Classification):
        def primal(self, f, data):
            margin = cp.min(cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Maximize(margin), [f.norm <= 1])

    given = Widest(), X, SIGNS, svmqp.RBF(0.5)
    dual = svmqp.derive_dual(*given)
    assert repr(dual).splitlines()[1] == "minimise    ‖Σᵢ cᵢφ(xᵢ)‖"
    best = svmqp.solve(*given).primal_objective
    assert dual.problem.solve("CLARABEL") == pytest.approx(best, rel=1e-6)
