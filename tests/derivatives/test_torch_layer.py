"""The layer against separate solves, and its gradients against torch's own differences."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from derivative_cases import BUILT_IN, problem
from numpy.testing import assert_allclose

import svmqp

torch = pytest.importorskip("torch")
LABELLED = [
    name
    for name, formulation in BUILT_IN.items()
    if not isinstance(formulation, svmqp.NoveltyDetection)
]


def tracked(*values):
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


def episodes(count, classes, shots, d, seed=0):
    """X, y and X_new, with each episode's rows in an order of its own."""
    rng = np.random.default_rng(seed)
    y = np.array([rng.permutation(np.arange(classes * shots) % classes) for _ in range(count)])
    X = rng.normal(size=(*y.shape, d)) + y[..., None] / 2
    return X, y, rng.normal(size=(count, 3, d))


def gradcheck(function, inputs):
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, inputs, atol=1e-6, rtol=1e-5, fast_mode=True)


def solved_one_by_one(formulation, kernel, X, y, X_new):
    return [
        svmqp.solve(formulation, X[e], y[e], kernel).decision_function(X_new[e])
        for e in range(len(X))
    ]


@pytest.mark.parametrize("name", LABELLED)
def test_every_built_in(name):
    formulation = BUILT_IN[name]
    X, y, extras = problem(formulation, 0, n=14)
    extras = {"privileged": extras["privileged"]} if name == "PrivilegedMargin" else None
    X_new = X[:3] + 0.3
    layer = svmqp.torch.Layer(formulation, svmqp.RBF())
    numbers = {"gamma" if name != "PrivilegedMargin" else "kernel__gamma": 0.8}
    numbers |= {key: getattr(formulation, key) for key in ("C", "nu") if hasattr(formulation, key)}

    def g(X, X_new, *values):
        return layer(X, y, X_new, extras=extras, **dict(zip(numbers, values, strict=True)))

    inputs = tracked(X, X_new, *numbers.values())
    expected = svmqp.solve(formulation, X, y, svmqp.RBF(0.8), extras=extras)
    assert_allclose(g(*inputs).detach(), expected.decision_function(X_new), atol=1e-7)
    gradcheck(g, inputs)


@pytest.mark.parametrize(
    "kernel",
    [
        svmqp.Linear(),
        svmqp.RBF(),
        svmqp.Laplacian([0.2, 0.5, 0.1]),
        2 * svmqp.Polynomial(2, "auto", 1.0) + svmqp.RBF(0.3) * svmqp.Linear(),
    ],
    ids=["linear", "scale", "laplacian", "composite"],
)
def test_a_batch_has_the_values_of_separate_solves(kernel):
    X, y, X_new = episodes(3, 3, 3, 3)
    y[1] += 7
    y[2, :2] = y[2, 2]
    layer = svmqp.torch.Layer(svmqp.CrammerSinger(0.3), kernel)
    expected = solved_one_by_one(layer.formulation, kernel, X, y, X_new)
    assert_allclose(layer(X, y, X_new), expected, atol=1e-7)
    gradcheck(lambda X, X_new, C: layer(X, y, X_new, C=C), tracked(X, X_new, 0.3))


@pytest.mark.parametrize(
    ("formulation", "classes"),
    [(svmqp.SoftMargin(0.02), 2), (svmqp.WestonWatkins(0.01), 3)],
    ids=str,
)
def test_balanced_episodes_whose_intercepts_have_a_range(formulation, classes):
    X, y, X_new = episodes(4, classes, 3, 4)
    layer = svmqp.torch.Layer(formulation)
    expected = solved_one_by_one(formulation, None, X, y, X_new)
    assert_allclose(layer(X, y, X_new), expected, atol=1e-9)
    gradcheck(lambda X, C: layer(X, y, X_new, C=C), tracked(X, formulation.C))


@pytest.mark.parametrize(
    "formulation",
    [svmqp.SoftMargin(0.02), svmqp.WestonWatkins(0.3), svmqp.CrammerSinger(0.05, 1.5)],
    ids=str,
)
def test_episodes_solved_together_have_the_gradients_of_separate_solves(formulation):
    classes = 2 if isinstance(formulation, svmqp.SoftMargin) else 3
    X, y, X_new = episodes(3, classes, 4, 3, seed=1)
    X[0] *= 8  # Its b has no range, and more of its terms are tight than it has features.
    gradients = []
    for options in {}, {"backend": "native"}:
        rows, C = tracked(X, formulation.C)
        svmqp.torch.Layer(formulation, **options)(rows, y, X_new, C=C).sin().sum().backward()
        gradients.append(np.append(rows.grad, C.grad))
    assert_allclose(*gradients, atol=1e-7)


def test_targets_weights_and_a_value_for_each_episode():
    X, _, X_new = episodes(2, 2, 4, 2)
    layer = svmqp.torch.Layer(svmqp.LeastSquaresRegression(), svmqp.RBF(0.5))
    inputs = tracked(np.sin(X[..., 0]), 1 + X[..., 1] ** 2, [0.5, 3.0])
    gradcheck(lambda y, weight, C: layer(X, y, X_new, sample_weight=weight, C=C), inputs)
    y, _, C = inputs
    expected = svmqp.solve(svmqp.LeastSquaresRegression(3.0), X[1], y[1].detach(), layer.kernel)
    assert_allclose(layer(X, y, X_new, C=C)[1].detach(), expected.decision_function(X_new[1]))


def test_a_precomputed_kernel():
    X, y, X_new = episodes(2, 2, 4, 3)
    layer = svmqp.torch.Layer(svmqp.SoftMargin(), svmqp.Precomputed())
    X, X_new = tracked(X, X_new)
    assert_allclose(
        layer(X @ X.mT, y, X_new @ X.mT).detach(),
        svmqp.torch.Layer(svmqp.SoftMargin())(X, y, X_new).detach(),
        atol=1e-8,
    )
    gradcheck(lambda X: layer(X @ X.mT, y, X_new.detach() @ X.mT), [X])
    with pytest.raises(svmqp.IndefiniteKernelError):
        layer(-X @ X.mT, y, X_new @ X.mT)


@pytest.mark.parametrize("formulation", [svmqp.CrammerSinger(), svmqp.OrdinalMargin()], ids=str)
def test_float32_keeps_its_type_and_has_the_gradient_of_float64(formulation):
    X, y, X_new = episodes(2, 3, 3, 20)
    gradients = []
    for dtype in torch.float32, torch.float64:
        rows = torch.tensor(X, dtype=dtype, requires_grad=True)
        C = torch.ones(1, dtype=dtype, requires_grad=True)
        g = svmqp.torch.Layer(formulation)(rows, y, torch.tensor(X_new, dtype=dtype), C=C / 50)
        assert g.dtype == dtype
        g.square().sum().backward()
        gradients.append(np.append(rows.grad, C.grad))
    assert_allclose(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"backend": "native"}], ids=["together", "alone"])
def test_a_kink_has_the_gradient_of_one_side(options):
    X, y, _ = problem(svmqp.SoftMargin(), 0)
    kernel = svmqp.RBF(1.0)
    layer = svmqp.torch.Layer(svmqp.SoftMargin(), kernel, **options)
    for kink in svmqp.exact_path(svmqp.SoftMargin(), X, y, kernel, C=(1, 100)).breakpoints[:3]:
        (C,) = tracked(kink)
        g = layer(X, y, X[:1] + 0.2, C=C)
        g.backward()
        sides = [(layer(X, y, X[:1] + 0.2, C=kink + h) - g).item() / h for h in (-1e-5, 1e-5)]
        assert abs(sides[0] - sides[1]) > 1e-4
        assert min(abs(C.grad.item() - side) for side in sides) < 1e-5


@pytest.mark.parametrize("options", [{}, {"backend": "native"}], ids=["together", "alone"])
@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.Laplacian(0.5)], ids=str)
@pytest.mark.filterwarnings("error")
def test_training_goes_on_through_repeats_and_dead_features(kernel, options):
    X, y, X_new = episodes(3, 2, 6, 2)
    X = np.maximum(X.round(), 0)
    X[0] = 0
    X, X_new, C = tracked(X, X_new, 1.0)
    layer = svmqp.torch.Layer(svmqp.SoftMargin(), kernel, **options)
    layer(X, y, X_new, C=C).square().sum().backward()
    assert all(tensor.grad.abs().max() < 1e3 for tensor in (X, X_new, C))
    assert X.grad.any()


@pytest.mark.parametrize("options", [{}, {"backend": "native"}], ids=["together", "alone"])
def test_a_loss_that_cannot_change_has_the_gradient_zero(options):
    X, y, X_new = episodes(1, 5, 8, 60)
    (X,) = tracked(X)
    g = svmqp.torch.Layer(svmqp.CrammerSinger(0.1), **options)(X, y, X_new)
    g.sum().backward()  # Each row's scores add up to zero.
    assert_allclose(X.grad, 0, atol=1e-10)


@dataclass(frozen=True)
class ByLength(svmqp.Classification):
    """Each row's cost depends on its features, so that no two episodes share their terms."""

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight * (data.X**2).sum(1) @ hinge))


def test_a_declaration_that_reads_its_rows():
    X, y, X_new = episodes(2, 2, 4, 2)
    layer = svmqp.torch.Layer(ByLength())
    expected = solved_one_by_one(ByLength(), None, X, y[[0, 0]], X_new)
    assert_allclose(layer(X, y[0], X_new), expected)
    gradcheck(lambda X: layer(X, y[0], X_new), tracked(X))


def test_each_episode_may_have_its_own_unlabelled_points():
    X, y, X_new = episodes(2, 2, 3, 3)
    layer = svmqp.torch.Layer(svmqp.TransductiveMargin(), svmqp.RBF(0.3))
    alone = svmqp.solve(svmqp.TransductiveMargin(X_new[1]), X[1], y[1], layer.kernel)
    assert_allclose(layer(X, y, X_new, unlabelled=X_new)[1], alone.decision_function(X_new[1]))
    gradcheck(lambda Z: layer(X, y, Z, unlabelled=Z), tracked(X_new))


@pytest.mark.parametrize("formulation", [svmqp.SoftMargin(), svmqp.Logistic()], ids=str)
def test_a_second_derivative_is_refused_and_not_zero(formulation):
    X, y, X_new = episodes(2, 2, 3, 3)
    layer = svmqp.torch.Layer(formulation)
    with pytest.raises(svmqp.NotDifferentiableError, match="create_graph"):
        torch.autograd.functional.hessian(lambda C: layer(X, y, X_new, C=C).sum(), *tracked(1.0))


def test_a_parameter_that_is_given_to_the_constructor_is_sent_to_the_call():
    @dataclass(frozen=True)
    class Unchecked(svmqp.SoftMargin):
        tau: float = 0.5

    with pytest.raises(svmqp.InputError, match="tau is a tensor"):
        svmqp.torch.Layer(Unchecked(tau=tracked(0.5)[0]))
    with pytest.raises(svmqp.InputError, match="C is no option"):
        svmqp.torch.Layer(svmqp.SoftMargin(), C=2.0)


def test_wrong_arguments_are_named():
    X, y, X_new = episodes(2, 3, 2, 4)
    layer = svmqp.torch.Layer(svmqp.CrammerSinger())
    with_nan = X.copy()
    with_nan[1, 2, 3] = np.nan
    cases = [
        ((X[0, 0], y, X_new), {}, r"X has shape \(4,\)"),
        ((X, y[:1], X_new), {}, "X has 2 episodes"),
        ((X, y[:, :5], X_new), {}, "y"),
        ((X, y, X_new[..., :3]), {}, r"X_new has shape \(2, 3, 3\)"),
        ((X[0], y[0], X_new), {}, "only if X has one"),
        ((X, y.astype(str), X_new), {}, "y is no tensor"),
        ((X, np.minimum(y, [[2], [1]]), X_new), {}, "same number of classes"),
        ((with_nan, y, X_new), {}, "In episode 1: X has nan"),
        ((X, y, with_nan), {}, "NaN|nan"),
        ((X, y, X_new), {"nu": 0.5}, "no parameter 'nu'"),
        ((X, y, X_new), {"C": torch.tensor(-1.0)}, "C is -1"),
        ((X, y, X_new), {"C": torch.ones(3)}, "each of the 2 episodes"),
        ((X, y, X_new), {"extras": {"group": tracked(X)[0]}}, "Detach"),
    ]
    for arguments, keywords, message in cases:
        with pytest.raises(svmqp.InputError, match=message):
            layer(*arguments, **keywords)
