"""Non-convex formulations against loops in plain cvxpy, closed forms, and their papers' claims."""

import runpy
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import kl_div, rel_entr
from sklearn.datasets import make_moons

import svmqp
from benchmarks.nonconvex import GAMMA, kernel_factor, noisy_rows, ramp_loop, transductive_loop

GALLERY = Path(__file__).parents[2] / "examples" / "gallery"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 10))
Y = np.sign(X[:, 0] + X[:, 1] + 1.5 * RNG.normal(size=60))
KERNEL = svmqp.RBF(GAMMA)


def example(file, name):
    return runpy.run_path(str(GALLERY / f"{file}.py"))[name]


def declared(terms, task=svmqp.Classification, convex=False):
    """A formulation whose objective and constraints are `terms(f, g, data)`."""

    def primal(self, f, data):
        objective, *constraints = terms(f, f.values + f.b, data)
        return cp.Problem(cp.Minimize(objective), constraints)

    return type("Mine", (task,), {"primal": primal, "convex": convex})()


def hinge(g, data):
    return cp.pos(1 - cp.multiply(data.y, g))


def soft_margin(f, g, data):
    return f.norm2 / 2 + data.weight @ hinge(g, data)


def assert_stationary(solution, objective):
    assert solution.kkt.verdict == "stationary"
    assert solution.primal_objective == solution.trace[-1]
    assert solution.primal_objective == pytest.approx(objective, rel=1e-6)
    assert solution.dual_objective == pytest.approx(objective, rel=1e-6)


def assert_descends_to(solution, objective):
    assert_stationary(solution, objective)
    assert len(solution.trace) > 1
    assert (np.diff(solution.trace) <= 0).all()


def loop(step, state):
    """Repeat `objective, state = step(w, g, state)` on the rows X until the state stays."""
    for _ in range(100):
        w = cp.Variable(X.shape[1])
        problem, next_state = step(w, X @ w + cp.Variable(), state)
        problem.solve(cp.CLARABEL)
        if np.allclose(next_state(), state, atol=1e-7):
            return problem.value
        state = next_state()
    raise AssertionError("The loop did not settle.")


# The built-ins and the gallery.


@pytest.mark.parametrize("s", [-0.3, 0.3])
def test_ramp_follows_the_papers_loop(s):
    objective, rounds = ramp_loop(kernel_factor(X), Y, C=3.0, s=s)
    solution = svmqp.solve(svmqp.RampMargin(3.0, s), X, Y, KERNEL)
    assert_descends_to(solution, objective)
    assert len(solution.trace) == rounds + (s > 0)  # With s > 0, the loss is flat at the start.


def test_rounds_on_the_rows_near_their_kinks_follow_the_papers_loop():
    rows, labels = noisy_rows(1600)
    objective, rounds = ramp_loop(rows[:, :3], labels, C=0.1, s=-0.5)
    solution = svmqp.solve(svmqp.RampMargin(C=0.1, s=-0.5), rows[:, :3], labels)
    assert solution.kkt.verdict == "stationary"
    assert solution.primal_objective == pytest.approx(objective)
    assert len(solution.trace) == rounds > 2


def test_ramp_has_fewer_support_vectors_under_label_noise():
    rows, labels = make_moons(400, noise=0.15, random_state=0)
    labels[::7] = 1 - labels[::7]
    ramp = svmqp.solve(svmqp.RampMargin(10, s=0), rows, labels, svmqp.RBF(1.0))
    hinged = svmqp.solve(svmqp.SoftMargin(10), rows, labels, svmqp.RBF(1.0))
    assert len(ramp.support) < len(hinged.support) / 3
    assert (ramp.predict(rows[ramp.support]) == labels[ramp.support]).all()


def test_transductive_follows_the_papers_loop():
    rows, labels = noisy_rows(100)  # Enough for the balance to be a point of its own.
    objective, rounds = transductive_loop(kernel_factor(rows), labels[:20])
    solution = svmqp.solve(svmqp.TransductiveMargin(rows[20:]), rows[:20], labels[:20], KERNEL)
    assert_descends_to(solution, objective)
    assert len(solution.trace) == rounds


def test_unlabelled_points_move_the_boundary_into_the_gap():
    random = np.random.default_rng(0)
    side = np.resize([-1, 1], 100)
    points = np.column_stack([side + 0.1 * random.normal(size=100), random.uniform(-2, 2, 100)])
    rows = [[-1, -0.8], [1, 0.8]]
    supervised = svmqp.solve(svmqp.SoftMargin(), rows, [-1, 1])
    transductive = svmqp.solve(svmqp.TransductiveMargin(points), rows, [-1, 1])
    assert np.mean(supervised.predict(points) == side) < 0.9
    assert (transductive.predict(points) == side).all()


def test_multiple_instances_follow_the_papers_loop():
    bags = np.arange(60).reshape(20, 3)
    positive = X[bags, 0].max(axis=1) > 0.8

    def step(w, g, witness):
        shortfall = cp.sum(cp.pos(1 - cp.sum(cp.multiply(witness, g[bags[positive]]), axis=1)))
        shortfall += cp.sum(cp.pos(1 + cp.max(g[bags[~positive]], axis=1)))
        problem = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + shortfall))
        return problem, lambda: np.eye(3)[g.value[bags[positive]].argmax(axis=1)]

    formulation = example("multiple_instance", "MultipleInstance")()
    solution = svmqp.solve(formulation, X, positive.repeat(3), extras={"bag": bags.ravel() // 3})
    assert_descends_to(solution, loop(step, np.full((positive.sum(), 3), 1 / 3)))
    assert solution.predict(X).shape == (60,)


def test_a_weight_repeats_a_whole_bag():
    formulation = example("multiple_instance", "MultipleInstance")()
    bag = np.arange(len(X)) // 3
    y = Y[::3].repeat(3)
    twice = np.flatnonzero(bag % 4 == 0)
    rows = np.append(np.arange(len(X)), twice)
    repeated = svmqp.solve(formulation, X[rows], y[rows], extras={"bag": [*bag, *bag[twice] + 99]})
    weight = np.bincount(rows)
    weighted = svmqp.solve(formulation, X, y, sample_weight=weight, extras={"bag": bag})
    assert_allclose(weighted.w, repeated.w, atol=1e-7)

    weight[0] += 1
    with pytest.raises(svmqp.InputError, match="Row 1 has another weight"):
        svmqp.solve(formulation, X, y, sample_weight=weight, extras={"bag": bag})


def test_extended_nu_follows_the_papers_loop_below_the_least_nu():
    def step(w, g, direction):
        rho = cp.Variable()
        objective = cp.mean(cp.pos(rho - cp.multiply(Y, g))) - 0.1 * rho
        problem = cp.Problem(cp.Minimize(objective), [direction @ w == 1])
        return problem, lambda: w.value / np.linalg.norm(w.value)

    start = svmqp.solve(svmqp.SoftMargin(), X, Y)
    solution = svmqp.solve(example("extended_nu", "ExtendedNu")(0.1), X, Y, warm_start=start)
    assert_descends_to(solution, loop(step, start.w / np.linalg.norm(start.w)))
    assert solution.norm2 == pytest.approx(1)
    assert solution.variables["rho"] < 0
    # The objective is homogeneous in w, so it falls by itself if ‖w‖ − 1 may fall by 1.
    assert solution.multipliers["unit"] == pytest.approx(-solution.primal_objective)


def test_extended_nu_is_the_nu_svm_above_it_and_leaves_zero_below():
    extended = example("extended_nu", "ExtendedNu")
    w = svmqp.solve(svmqp.NuMargin(0.8), X, Y).w
    assert_allclose(svmqp.solve(extended(0.8), X, Y).w, w / np.linalg.norm(w), atol=1e-7)
    assert svmqp.solve(extended(0.1), X, Y).norm2 == pytest.approx(1)


# Other formulations.


def test_psi_learning_leaves_the_tie_at_its_start():
    def step(w, g, kept):
        losses = cp.pos(1 - cp.multiply(Y, g))
        objective = cp.sum_squares(w) / 2 + kept @ losses + np.sum(1 - kept)
        return cp.Problem(cp.Minimize(objective)), lambda: 1.0 * (losses.value < 1)

    psi = declared(lambda f, g, d: [f.norm2 / 2 + d.weight @ cp.minimum(hinge(g, d), 1)])
    assert_descends_to(svmqp.solve(psi, X, Y), loop(step, np.ones(60)))


def test_capped_l1_on_the_weights():
    def step(w, g, kept):
        penalty = kept @ cp.abs(w) + 0.2 * np.sum(1 - kept)
        problem = cp.Problem(cp.Minimize(penalty + cp.sum(cp.pos(1 - cp.multiply(Y, g))) / 3))
        return problem, lambda: 1.0 * (np.abs(w.value) < 0.2)

    capped = declared(
        lambda f, g, d: [cp.sum(cp.minimum(cp.abs(f.w), 0.2)) + d.weight @ hinge(g, d) / 3]
    )
    assert_descends_to(svmqp.solve(capped, X, Y), loop(step, np.ones(10)))


@pytest.mark.parametrize("mean", [0, 100], ids=["near zero", "all rows truncated at the start"])
def test_truncated_least_squares_is_ridge_regression_on_the_rows_that_it_keeps(mean):
    target = mean + X[:, 0] / 2
    target[:5] += 1.2
    truncated = declared(
        lambda f, g, d: [f.norm2 + d.weight @ cp.minimum(cp.square(d.y - g), 0.5)], svmqp.Regression
    )
    design = np.column_stack([X, np.ones(60)])[5:]
    exact = np.linalg.solve(design.T @ design + np.diag([1] * 10 + [0]), design.T @ target[5:])
    solution = svmqp.solve(truncated, X, target)
    assert_allclose([*solution.w, solution.b], exact, atol=1e-9)


@pytest.mark.parametrize(
    ("loss", "in_numpy"),
    [
        (lambda r: 1 - cp.exp(-cp.square(r) / 2), lambda r: 1 - np.exp(-(r**2) / 2)),
        (lambda r: cp.log(1 + cp.square(r)), lambda r: np.log1p(r**2)),
        (
            lambda r: cp.abs(r) ** 3 - cp.pos(cp.abs(r) - 1.5) ** 3,
            lambda r: np.abs(r) ** 3 - np.maximum(np.abs(r) - 1.5, 0) ** 3,
        ),
    ],
    ids=["Welsch", "Cauchy", "a cube that is zero on some rows"],
)
def test_a_smooth_loss_ends_at_a_local_minimum(loss, in_numpy):
    def objective(v):
        return v[:-1] @ v[:-1] + in_numpy(Y - X @ v[:-1] - v[-1]).sum()

    robust = declared(lambda f, g, d: [f.norm2 + d.weight @ loss(d.y - g)], svmqp.Regression)
    solution = svmqp.solve(robust, X, Y)
    point = np.append(solution.w, solution.b)
    assert_descends_to(solution, objective(point))
    assert_allclose(minimize(objective, point + 0.01, tol=1e-9).x, point, atol=1e-5)


@pytest.mark.parametrize(
    ("concave", "in_numpy"),
    [
        (cp.log1p, np.log1p),
        (lambda v: -(v**6) / 10, lambda v: -(v**6) / 10),
        (lambda v: -cp.kl_div(v + 2, 1), lambda v: -kl_div(v + 2, 1)),
        (lambda v: -cp.kl_div(1, v + 2), lambda v: -kl_div(1, v + 2)),
        (lambda v: -cp.rel_entr(v + 2, v[0] + 3), lambda v: -rel_entr(v + 2, v[0] + 3)),
        (
            lambda v: -cp.sum_squares(cp.vstack([v, v + 1]), axis=0),
            lambda v: -(v**2) - (v + 1) ** 2,
        ),
    ],
    ids=[
        "log1p",
        "sixth power",
        "scalar second",
        "scalar first",
        "unknown scalar",
        "along an axis",
    ],
)
def test_a_smooth_atom_keeps_its_whole_domain(concave, in_numpy):
    centre = np.array([-0.4, 0.5])

    def terms(f, g, data):
        v = cp.Variable(2, name="v")
        return [soft_margin(f, g, data) + 10 * cp.sum_squares(v - centre) + cp.sum(concave(v))]

    def objective(v):
        return 10 * np.sum((v - centre) ** 2) + in_numpy(v).sum()

    expected = minimize(objective, centre, bounds=[(-0.7, 1)] * 2, tol=1e-12).x
    solution = svmqp.solve(declared(terms), X, Y)
    assert solution.kkt.verdict == "stationary"
    assert_allclose(solution.variables["v"], expected, atol=1e-5)


def test_a_power_that_no_row_reaches_changes_nothing():
    far = declared(lambda f, g, d: [soft_margin(f, g, d) - d.weight @ cp.pos(g - 100) ** 1.5])
    plain = svmqp.solve(svmqp.SoftMargin(), X, Y)
    assert_stationary(svmqp.solve(far, X, Y), plain.primal_objective)


def test_factors_of_both_signs_get_a_bound_each():
    labels = np.sign(X[:, 0].reshape(20, 3).max(axis=1) - 0.8)

    def as_in_the_paper(f, g, data):
        xi = cp.Variable(20, nonneg=True)
        score = cp.max(cp.reshape(g, (20, 3), order="C"), axis=1)
        return [f.norm2 / 2 + cp.sum(xi), cp.multiply(labels, score) >= 1 - xi]

    gallery = example("multiple_instance", "MultipleInstance")()
    expected = svmqp.solve(gallery, X, labels.repeat(3), extras={"bag": np.arange(60) // 3})
    solution = svmqp.solve(declared(as_in_the_paper), X, labels.repeat(3))
    assert_descends_to(solution, expected.primal_objective)


# Constraints.


def test_a_constraint_that_the_start_breaks_is_met_after_a_penalty_phase():
    free = svmqp.solve(svmqp.SoftMargin(), X, Y)
    sign = np.sign(free.w[0])
    one_side = declared(lambda f, g, d: [soft_margin(f, g, d), sign * f.w[0] >= 2], convex=True)
    either_side = declared(lambda f, g, d: [soft_margin(f, g, d), cp.abs(f.w[0]) >= 2])
    assert_stationary(svmqp.solve(either_side, X, Y), svmqp.solve(one_side, X, Y).primal_objective)


def test_a_norm_from_below_under_a_kernel():
    # With g = c·y on two points, the least squares fit of norm 3 is the free one, stretched.
    stretched = declared(
        lambda f, g, d: [f.norm2 + d.weight @ cp.square(d.y - f.values), f.norm2 >= 9]
    )
    solution = svmqp.solve(stretched, [[0.0], [1.0]], [-1, 1], svmqp.RBF(1.0))
    assert_allclose(solution.values, np.array([-3, 3]) * np.sqrt((1 - np.exp(-1)) / 2), rtol=1e-7)


def test_each_entry_of_an_equality_is_held_by_the_side_that_binds():
    # Alone, the fit has w = (3, 0.25), and its two features are orthogonal.
    unit = declared(
        lambda f, g, d: [cp.sum_squares(d.y - f.values), (cp.abs(f.w) == 1).set_label("unit")],
        svmqp.Regression,
    )
    solution = svmqp.solve(unit, np.eye(2), [3, 0.25])
    assert_stationary(solution, 2**2 + 0.75**2)
    assert_allclose(solution.multipliers["unit"], [4, -1.5])


def test_finding_no_feasible_point_is_no_claim_that_there_is_none():
    impossible = declared(
        lambda f, g, d: [f.norm2 + cp.sum_squares(d.y - g), cp.abs(f.b) >= 2, cp.abs(f.b) <= 1]
    )
    with pytest.raises(svmqp.NotCertifiedError, match=r"no feasible point.*one may exist") as error:
        svmqp.solve(impossible, X[:8, :2], Y[:8])
    assert error.value.best.kkt.verdict == "not certified"


# The certificate.


def test_a_tie_that_hides_a_descent_is_left():
    clustering = declared(
        lambda f, g, d: [f.norm2 / 2 + d.weight @ cp.pos(1 - cp.abs(g)), cp.sum(g) == 0]
    )
    solution = svmqp.solve(clustering, X, Y)
    assert solution.trace[0] == 60
    assert solution.primal_objective < 40


def test_a_tie_that_stays_is_reported():
    twice = declared(lambda f, g, d: [soft_margin(f, g, d) - cp.maximum(g[0], g[0])])
    solution = svmqp.solve(twice, X, Y)
    assert solution.kkt.verdict == "stationary"
    assert "1 tie" in str(solution)


def test_limits_hold_and_leave_the_point_uncertified():
    ramp = svmqp.RampMargin(3.0, -0.3)
    one_round = svmqp.solve(ramp, X, Y, KERNEL, max_iter=1)
    assert (len(one_round.trace), one_round.kkt.verdict) == (1, "not certified")
    assert_allclose(
        one_round.coef, svmqp.solve(svmqp.SoftMargin(3.0), X, Y, KERNEL).coef, atol=1e-7
    )
    margins = Y * (one_round.values + one_round.b)
    true_objective = one_round.norm2 / 2 + 3 * np.clip(1 - margins, 0, 1.3).sum()
    assert one_round.primal_objective == pytest.approx(true_objective)
    assert not svmqp.solve(ramp, X, Y, KERNEL, time_limit=1e-6).kkt.ok


def test_rounds_that_cannot_settle_end_in_an_error(monkeypatch):
    # Rounding in a gradient is simulated by tangents that wander about the true ones.
    random = np.random.default_rng(0)
    exact = cp.exp._grad

    def wandering(atom, values):
        return [exact(atom, values)[0] * (1 + 1e-6 * random.normal())]

    monkeypatch.setattr(cp.exp, "_grad", wandering)
    welsch = declared(lambda f, g, d: [f.norm2 - cp.sum(cp.exp(-cp.square(d.y - g) / 9))])
    with pytest.raises(svmqp.NotCertifiedError, match="cycles") as error:
        svmqp.solve(welsch, X[:10], Y[:10])
    assert len(error.value.best.trace) < 100


def test_an_objective_that_falls_without_end_is_an_error():
    runaway = declared(lambda f, g, d: [f.norm2 + cp.sum_squares(d.y - g) - 900 * f.norm2])
    with pytest.raises(svmqp.InputError, match=r"objective went from \S+ to -\S+e\+"):
        svmqp.solve(runaway, X, Y)


def test_a_stationary_point_is_its_own_warm_start():
    formulation = svmqp.TransductiveMargin(X[20:])
    solution = svmqp.solve(formulation, X[:20], Y[:20], KERNEL)
    again = svmqp.solve(formulation, X[:20], Y[:20], KERNEL, warm_start=solution)
    assert_allclose(again.trace, solution.trace[-1:])


def test_a_weight_counts_as_repeats():
    counts = np.arange(60) % 3
    weighted = svmqp.solve(svmqp.RampMargin(s=0), X, Y, KERNEL, sample_weight=counts)
    repeated = svmqp.solve(svmqp.RampMargin(s=0), X.repeat(counts, 0), Y.repeat(counts), KERNEL)
    assert_allclose(weighted.trace, repeated.trace)


# What stays an error.


@pytest.mark.parametrize(
    "terms",
    [
        lambda f, g, d: [f.norm2 - d.weight @ hinge(g, d)],
        lambda f, g, d: [soft_margin(f, g, d), f.norm2 >= 1],
        lambda f, g, d: [soft_margin(f, g, d), f.norm == 1],
    ],
)
def test_without_the_line_it_is_an_error_that_names_it(terms):
    with pytest.raises(svmqp.DeclarationError, match="convex = False"):
        svmqp.solve(declared(terms, convex=True), X, Y)


def test_a_product_of_unknowns_is_named():
    t = cp.Variable(name="gain")
    product = declared(lambda f, g, d: [soft_margin(f, t * g, d)])
    with pytest.raises(svmqp.DeclarationError, match=r"multiplies gain by f\.values \+ b"):
        svmqp.solve(product, X, Y)


def test_an_unweighted_term_is_seen_though_its_first_tangent_is_flat():
    slip = declared(
        lambda f, g, d: [soft_margin(f, g, d) - cp.sum(cp.pos(-1 - cp.multiply(d.y, g)))]
    )
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        svmqp.solve(slip, X, Y, sample_weight=np.arange(1, 61))


def test_an_infinite_slope_is_refused():
    root = declared(lambda f, g, d: [soft_margin(f, g, d) + cp.sum(cp.sqrt(cp.abs(f.w)))])
    with pytest.raises(svmqp.DeclarationError, match="no finite tangent"):
        svmqp.solve(root, X, Y)
