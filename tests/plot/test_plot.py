import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.contour import ContourSet
from scipy import sparse
from sklearn import svm
from sklearn.datasets import load_iris, make_moons
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from examples.gallery.group_lasso import GroupLasso
from svmqp import plot

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error")
X, Y = make_moons(60, noise=0.25, random_state=0)
KERNEL = svmqp.RBF(1.0)


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


def marked(ax, label):
    """The points of the scatter that the legend gives this label."""
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    scatters = [c for c in ax.collections if isinstance(c, PathCollection)]
    (place,) = [k for k, text in enumerate(texts) if text.startswith(label)]
    return np.asarray(scatters[place].get_offsets())


def lines(ax):
    contours = [c for c in ax.collections if isinstance(c, ContourSet) and not c.filled]
    return [path.vertices for contour in contours for path in contour.get_paths()]


def test_boundary_draws_the_level_sets_and_roles():
    s = svmqp.solve(svmqp.SoftMargin(5), X, Y, kernel=KERNEL)
    given = plt.subplots()[1]
    ax = plot.boundary(s, X, Y, ax=given)
    assert ax is given
    for vertices, level in zip(lines(ax), [0, -1, 1], strict=True):
        np.testing.assert_allclose(s.decision_function(vertices), level, atol=2e-3)
    np.testing.assert_array_equal(marked(ax, "on margin"), X[s.on_margin])
    np.testing.assert_array_equal(marked(ax, "misclassified"), X[s.predict(X) != Y])


def test_margins_of_nu_are_at_rho():
    model = svmqp.NuSVC(nu=0.4, gamma=1.0).fit(X, Y)
    upper = lines(plot.boundary(model, X, Y))[2]
    np.testing.assert_allclose(model.decision_function(upper), 1, atol=2e-3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_above_two_features_rows_keep_their_true_side(form):
    wide = form(np.column_stack([X, X**2]))
    model = make_pipeline(StandardScaler(with_mean=False), svmqp.SVC()).fit(wide, Y)
    ax = plot.fitted(model, wide, Y)
    assert "principal component 1 of 4" in ax.get_xlabel()
    np.testing.assert_allclose(marked(ax, "class 1")[:, 1], model.decision_function(wide)[Y == 1])
    np.testing.assert_allclose(np.abs(marked(ax, "on margin")[:, 1]), 1)


def test_tube_touches_the_rows_on_it():
    x, y = X[:, :1], X[:, 1]
    s = svmqp.solve(svmqp.NuTube(5, 0.4), x, y, kernel=KERNEL)
    ax = plot.fitted(s, x, y)
    on = marked(ax, "on tube")
    fit = np.interp(on[:, 0], *ax.lines[0].get_data())
    np.testing.assert_allclose(np.abs(on[:, 1] - fit), s.summary["epsilon"], atol=1e-3)
    wide = svmqp.SVR(epsilon=0.2).fit(X, Y)
    on = marked(plot.tube(wide, X, Y), "on tube")
    np.testing.assert_allclose(np.abs(on[:, 1] - on[:, 0]), 0.2)


def test_region_of_a_linear_svdd_is_its_circle():
    s = svmqp.solve(svmqp.SVDD(0.2), X)
    (edge,) = lines(plot.fitted(s, X))
    np.testing.assert_allclose(np.linalg.norm(edge - s.w, axis=1), s.summary["radius"], atol=1e-3)


def test_regions_cross_the_misclassified_rows():
    features, labels = load_iris(return_X_y=True, as_frame=True)
    model = svmqp.SVC().fit(features, labels)
    ax = plot.fitted(model, features, labels)
    assert len(marked(ax, "misclassified")) == (model.predict(features) != labels).sum() > 0
    assert "projected" in ax.get_title()


def test_slackness_marks_violators_only_where_there_are_some():
    s = svmqp.solve(svmqp.SoftMargin(5), X, Y, kernel=KERNEL)
    ax = plot.slackness(s)
    np.testing.assert_allclose(marked(ax, "inside margin")[:, 1], 5)
    assert not any("violates" in text.get_text() for text in ax.get_legend().get_texts())
    report = svmqp.audit(svm.SVC(C=5, gamma=1.0, tol=0.5).fit(X, Y), X, Y)
    assert len(marked(plot.slackness(report), "violates")) == len(report.violators) > 3


def test_primal_dual_shows_a_difference_in_support():
    one, other = (svmqp.solve(svmqp.SoftMargin(C), X, Y, kernel=KERNEL) for C in (1, 10))
    apart = marked(plot.primal_dual(one, other), "in one support only")
    assert len(apart) == len(set(one.support) ^ set(other.support)) > 0


def test_exact_path_bends_at_its_breakpoints():
    path = svmqp.exact_path(
        svmqp.SoftMargin(), [[-2.0], [-1], [1], [2]], [0, 0, 1, 1], C=(0.01, 10)
    )
    ax = plot.path(path, "w")
    C, w = ax.collections[0].get_segments()[0].T
    np.testing.assert_allclose(w, np.clip(np.maximum(np.minimum(6 * C, 0.5), 2 * C), 0, 1))
    assert np.isin(path.breakpoints, C).all()
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), path.breakpoints)


def test_path_draws_each_support_vector_in_order_of_the_parameter():
    path = svmqp.path(svmqp.SoftMargin(), X, Y, kernel=KERNEL, C=[100, 0.1, 1])
    ax = plot.path(path)
    ever = sorted(set().union(*(s.support for s in path)))
    drawn = np.array(ax.collections[0].get_segments())
    np.testing.assert_array_equal(drawn[:, :, 1].T, [path[k].coef[ever] for k in (1, 2, 0)])
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "C")
    sizes = plot.path(path, "support vectors").lines[0].get_ydata()
    assert list(sizes) == [len(path[k].support) for k in (1, 2, 0)]
    with pytest.raises(svmqp.InputError, match="'objective'"):
        plot.path(path, "w")


def test_search_stars_the_best_cell():
    params = [{"C": C, "gamma": g, "tol": 1} for C in (10, 1, 100) for g in (0.1, 1.0)]
    ax = plot.search({"params": params, "mean_test_score": [0.1, 0.9, 0.3, 0.4, np.nan, 0.6]})
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("C", "gamma")
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), [[1, 1]])
    assert ax.images[0].get_array()[0, 0] == 0.3


def test_search_draws_svmqps_own_search():
    found = svmqp.search(svmqp.SVC(), X, Y, C=[0.1, 10], gamma=[0.1, 1, 10], cv=2)
    cells = plot.search(found, "gamma").images[0].get_array()
    np.testing.assert_array_equal(cells.ravel(), found.cv_results_["mean_test_score"])


def test_weights_take_names_from_a_pipeline():
    texts, labels = ["win cash", "win prize", "meet soon", "meet later"], ["spam"] * 2 + ["ham"] * 2
    model = make_pipeline(CountVectorizer(), svmqp.SVC(kernel="linear")).fit(texts, labels)
    assert [t.get_text() for t in plot.weights(model, top=2).get_yticklabels()] == ["meet", "win"]
    assert len(marked(plot.boundary(model, texts, labels), "class spam")) == 2


def test_names_are_not_read_as_mathematics():
    frame, labels = pd.DataFrame(X, columns=["$\\nonsense{$", "_b"]), np.where(Y, "$^$", "_")
    model = svmqp.SVC(kernel="linear").fit(frame, labels)
    for ax in plot.boundary(model, frame, labels), plot.weights(model):
        ax.figure.savefig(io.BytesIO())
        assert len(ax.get_legend().get_texts()) >= 2


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda s: plot.boundary(s, X[:10], Y[:10]), "fitted on 60 rows"),
        (lambda s: plot.fitted(s, X), "fitted on 60 rows"),
        (lambda s: plot.tube(s, X, Y), "for Regression"),
        (lambda s: plot.weights(s), "Only the linear kernel"),
        (lambda s: plot.boundary(svmqp.SVC(), X, Y), "holds no solution"),
    ],
)
def test_bad_input(draw, message):
    with pytest.raises(svmqp.InputError, match=message):
        draw(svmqp.solve(svmqp.SoftMargin(), X, Y, kernel=KERNEL))


class OneRole(svmqp.SoftMargin):
    def roles(self, data, fit):
        return np.full(data.n, "row")

    def summary(self, data, fit):
        return {}


def test_only_support_and_margin_rows_are_outlined_and_an_unknown_margin_is_not_drawn():
    s = svmqp.solve(OneRole(5), X, Y, kernel=KERNEL)
    ax = plot.boundary(s, X, Y)
    np.testing.assert_array_equal(marked(ax, "row, on margin"), X[s.on_margin])
    np.testing.assert_array_equal(marked(ax, "row ("), X[np.setdiff1d(s.support, s.on_margin)])
    assert np.isnan(s.margin_width)
    assert len(lines(ax)) == 1
    assert "margins" not in [text.get_text() for text in ax.get_legend().get_texts()]


def test_columns_in_another_order_are_not_drawn():
    frame = pd.DataFrame(X, columns=["a", "b"])
    pipeline = make_pipeline(StandardScaler(), svmqp.SVC()).fit(frame, Y)
    for model in svmqp.solve(svmqp.SoftMargin(), frame, Y), svmqp.SVC().fit(frame, Y), pipeline:
        with pytest.raises(svmqp.InputError, match="Column 0 of X is 'b'"):
            plot.boundary(model, frame[["b", "a"]], Y)


class Raised(svmqp.SoftMargin):
    def evaluate(self, new):
        return new.g + new.extras["lift"]


def test_a_model_that_needs_extras_is_drawn_at_its_rows():
    extras = {"lift": X[:, 0]}
    s = svmqp.solve(Raised(), X, Y, extras=extras)
    heights = marked(plot.fitted(s, X, Y, extras=extras), "class 1")[:, 1]
    np.testing.assert_allclose(heights, (X @ s.w + s.b + X[:, 0])[Y == 1])


def test_a_path_without_coef_shows_w():
    points = np.random.default_rng(0).normal(size=(30, 2))
    path = svmqp.path(GroupLasso(((0,), (1,))), points, points[:, 0] > 0, C=[0.1, 1])
    assert plot.path(path).get_ylabel() == "weight of each feature"


def test_a_model_is_no_path():
    with pytest.raises(svmqp.InputError, match="A SVC has no path"):
        svmqp.plot.path(svmqp.SVC())
