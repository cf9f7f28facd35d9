"""What `rk.plot` draws, read back from the artists."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.contour import ContourSet

import jaxrkhs as rk

pytestmark = pytest.mark.usefixtures("figures")

x = np.array([0.0, 0.7, 2.0, 3.0])
y = np.array([1.0, -1.0, 0.5, 2.0])
corners = np.array([[-1.0, -2.0], [1.0, -2.0], [-1.0, 3.0], [1.0, 3.0]])
squared = lambda y, f: (y - f) ** 2
bumps = lambda at, alpha: np.exp(-((at[:, None] - x[None]) ** 2) / 2) @ alpha
curve = lambda alpha=y: rk.Function(rk.RBF(1.0), x, alpha)
plane = lambda w: rk.Function(rk.Linear(), np.eye(2), w)
legend = lambda ax: [text.get_text() for text in ax.get_legend().get_texts()]
drawn = lambda ax, kind: [artist for artist in ax.collections if isinstance(artist, kind)]
dots = lambda ax: [np.asarray(artist.get_offsets()).tolist() for artist in drawn(ax, PathCollection)]


@pytest.fixture(scope="module")
def fits():
    return rk.path(rk.RBF(1.0), x, y, loss=squared, penalties=[0.1, 1.0, 0.01])


@pytest.fixture(scope="module")
def modes():
    """K = diag(9, 4, 1, 0), in another order."""
    return rk.mercer(rk.Precomputed(np.diag([4.0, 9.0, 0.0, 1.0])), rk.measures.Counting(np.arange(4)), 4)


def stopped(sol):
    return dataclasses.replace(sol, converged=np.False_, _status=np.int32(rk.Status.MAX_STEPS))


def with_history(sol, objective, gap):
    history = sol.history._make(np.array(a) for a in ([0, 5, 10, -1], [*objective, np.nan], [*gap, np.nan]))
    return dataclasses.replace(sol, history=history, gap=np.float32(gap[-1]))


def heat(ax):
    """The mesh, and the centres of its cells."""
    (mesh,) = drawn(ax, QuadMesh)
    edges = np.asarray(mesh.get_coordinates())
    return mesh, (edges[1:, 1:] + edges[:-1, :-1]) / 2


def test_importing_the_package_leaves_matplotlib_alone():
    code = "import sys, jaxrkhs; jaxrkhs.plot.fit; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", rk.plot.__all__)
def test_each_picture_takes_and_returns_axes_and_needs_matplotlib(name, fits, modes, monkeypatch):
    others = {"fit": curve(), "surface": plane([1.0, 2.0]), "convergence": fits[0], "path": fits}
    others["relevance"] = SimpleNamespace(relevance_=[0.2, 0.8])
    draw = lambda **options: getattr(rk.plot, name)(others.get(name, modes), **options)
    figure, axes = plt.subplots(2)
    assert draw(ax=axes[0]) is axes[0]
    assert axes[0].has_data() and not axes[1].has_data() and len(plt.get_fignums()) == 1
    assert draw().figure is not figure
    with pytest.raises(TypeError, match=r"ax is of type ndarray.*axes\[0\]"):
        draw(ax=axes)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match="plots extra"):
        draw()


@pytest.mark.quick
@pytest.mark.smoke
def test_a_fit_is_drawn_over_its_data(fits):
    sol = dataclasses.replace(fits[0], intercept=np.float32(0.5))
    ax = rk.plot.fit(sol, x, y, apply=np.exp, label="rate", c="red")
    (line,) = ax.lines
    at, values = line.get_data()
    assert (at[0], at[-1]) == (0, 3) and np.isclose(at, 0.7, rtol=1e-7).any()
    np.testing.assert_allclose(values, np.exp(bumps(at, np.asarray(sol.alpha)) + 0.5), 1e-5)
    np.testing.assert_allclose(dots(ax), [np.c_[x, y]], 1e-12)
    assert (line.get_color(), line.get_linestyle(), legend(ax)) == ("red", "-", ["rate"])


def test_outputs_get_a_line_each_and_the_names_of_their_columns():
    alpha = np.c_[y, x]
    ax = rk.plot.fit(curve(alpha), pd.Series(x, name="time"), pd.DataFrame(alpha, columns=["a", "b"]))
    assert (ax.get_xlabel(), legend(ax)) == ("time", ["a", "b"])
    for line, points, column in zip(ax.lines, dots(ax), alpha.T, strict=True):
        np.testing.assert_allclose(line.get_ydata(), bumps(line.get_xdata(), column), atol=1e-5)
        np.testing.assert_allclose(points, np.c_[x, column], 1e-12)


def test_names_of_classes_are_ticks():
    ax = rk.plot.fit(curve(), x, ["b", "a", None, "b"])
    assert legend(ax) == ["a", "b"]
    np.testing.assert_allclose(np.concatenate([line.get_xdata() for line in ax.lines[1:]]), [0.7, 0, 3])


def test_timestamps_keep_their_digits():
    at, values = rk.plot.fit(rk.Function(rk.RBF(1.0), 1.7e9 + x, y)).lines[0].get_data()
    assert at[-1] - at[0] == 3
    np.testing.assert_allclose(values, bumps(at - 1.7e9, y), atol=1e-4)


@pytest.mark.quick
def test_a_surface_has_the_values_the_boundary_and_the_classes():
    ax = rk.plot.surface(plane([1.0, 2.0]), corners, [-1, -1, 1, 1], level=0.5)
    mesh, cells = heat(ax)
    np.testing.assert_allclose(mesh.get_array(), cells @ [1, 2], atol=1e-5)
    assert mesh.norm(0.5) == pytest.approx(0.5)
    (boundary,) = drawn(ax, ContourSet)
    np.testing.assert_allclose(boundary.get_paths()[0].vertices @ [1, 2], 0.5, atol=1e-5)
    assert (legend(ax), dots(ax)) == (["-1", "1"], [corners[:2].tolist(), corners[2:].tolist()])
    for points, value in zip(drawn(ax, PathCollection), (-3, 3), strict=True):
        redder = lambda rgba: rgba[0] > rgba[2]
        assert redder(points.get_facecolor()[0]) == redder(mesh.to_rgba(value))


def test_a_class_that_wins_everywhere_has_its_colour_everywhere():
    ax = rk.plot.surface(plane([1.0, 2.0]), corners, [0, 0, 1, 1], apply=np.exp)
    mesh, _ = heat(ax)
    assert np.all(mesh.norm(mesh.get_array()) > 0.5) and not drawn(ax, ContourSet)


def test_values_share_the_colours_of_the_surface():
    ax = rk.plot.surface(plane([1.0, 2.0]), corners, y)
    (points,) = drawn(ax, PathCollection)
    assert points.norm is heat(ax)[0].norm and points.get_array().tolist() == y.tolist()


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 1, 1],
        np.eye(3)[[2, 0, 1, 1]],
        ["c", "a", "b", "b"],
        pd.Categorical(["z", "a", "m", "m"]),
    ],
)
def test_each_output_has_the_region_where_it_wins(labels):
    W = np.array([[1.0, 0.0, -1.0], [0.0, 1.0, 0.0]])
    ax = rk.plot.surface(plane(W), corners, labels)
    assert dots(ax) == [corners[rows].tolist() for rows in ([1], [2, 3], [0])]
    probes = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    for j, (region, points) in enumerate(zip(drawn(ax, ContourSet), drawn(ax, PathCollection), strict=True)):
        inside = region.get_paths()[0].contains_points(probes)
        np.testing.assert_array_equal(inside, (probes @ W).argmax(1) == j)
        np.testing.assert_array_equal(region.get_facecolor()[0, :3], points.get_facecolor()[0, :3])


def test_a_table_keeps_the_order_of_the_columns_that_were_fitted():
    f = rk.Function(rk.Linear(), pd.DataFrame(np.eye(2), columns=["a", "b"]), [1.0, 2.0])
    ax = rk.plot.surface(f, pd.DataFrame(corners, columns=["a", "b"])[["b", "a"]], y)
    mesh, cells = heat(ax)
    np.testing.assert_allclose(mesh.get_array(), cells @ [1, 2], atol=1e-5)
    assert (ax.get_xlabel(), ax.get_ylabel(), dots(ax)) == ("a", "b", [corners.tolist()])


def test_convergence_ends_at_the_gap(fits):
    ax = rk.plot.convergence(fits[0])
    assert ax.get_yscale() == "log"
    assert ax.lines[0].get_xydata()[-1].tolist() == [fits[0].steps, fits[0].gap]


def test_a_gap_of_zero_lies_on_the_edge(fits):
    ax = rk.plot.convergence(with_history(fits[0], [3, 2, 1], [2, 1, 0]))
    line, zeros = ax.lines
    assert line.get_xydata().tolist() == [[0, 2], [5, 1]]
    assert (zeros.get_xdata().tolist(), legend(ax)) == ([10], ["gap = 0"])


def test_no_gap_is_drawn_where_there_is_none(fits):
    ax = rk.plot.convergence(with_history(fits[0], [7, 3, 2], [np.nan] * 3))
    (line,) = ax.lines
    assert line.get_xydata().tolist() == [[0, 5], [5, 1]]
    assert line.get_linestyle() == ":" and "no gap" in legend(ax)[0]


def test_a_restricted_gap_says_so(fits):
    ax = rk.plot.convergence(dataclasses.replace(fits[0], _status=np.int32(rk.Status.RESTRICTED)))
    assert legend(ax) == ["within the span of the centres"]


def test_a_fit_that_has_not_converged_is_marked_in_every_picture(fits):
    sol, note = stopped(fits[0]), "not converged: MAX_STEPS"
    ax = rk.plot.fit(sol, label="_hidden")
    assert (ax.lines[0].get_linestyle(), legend(ax)) == ("--", [note])
    assert legend(rk.plot.surface(dataclasses.replace(sol, function=plane([1.0, 2.0])))) == [note]
    ax = rk.plot.convergence(with_history(sol, [3, 2, 1], [4, 2, 1]), label="adam")
    assert (ax.lines[1].get_xydata().tolist(), legend(ax)) == ([[10, 1]], [f"adam ({note})"])
    ax = rk.plot.path([sol, *fits[1:]])
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.1, sol.norm]], 1e-6)
    assert legend(ax) == ["not converged"]


def test_a_path_is_sorted_by_its_weights(fits):
    ax = rk.plot.path(fits, lambda sol: sol.objective)
    expected = [[lam, fits[i].objective] for lam, i in ((0.01, 2), (0.1, 0), (1, 1))]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected, 1e-6)
    assert (ax.get_xlabel(), ax.get_xscale()) == ("λ", "log")


@pytest.mark.parametrize(
    ("kinds", "weights", "name", "at", "scale"),
    [
        (["Ball", "Ball"], [2, 1], "radius", [1, 2], "log"),
        (["Norm", "Norm"], [0, 1], "c", [0, 1], "symlog"),
        (["Norm", "Ridge"], [2, 1], "place in the list of penalties", [0, 1], "linear"),
    ],
)
def test_the_axis_of_a_path_follows_its_penalties(fits, kinds, weights, name, at, scale):
    Qs = [getattr(rk.penalties, kind)(weight) for kind, weight in zip(kinds, weights, strict=True)]
    ax = rk.plot.path(dataclasses.replace(fits[0], penalty=Q) for Q in Qs)
    assert (ax.get_xlabel(), ax.lines[0].get_xdata().tolist(), ax.get_xscale()) == (name, at, scale)


def test_a_spectrum_and_its_eigenvectors(modes):
    ax = rk.plot.spectrum(modes)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 9], [2, 4], [3, 1]], 1e-6)
    assert (ax.get_yscale(), ax.lines[1].get_xdata().tolist()) == ("log", [4])
    for X, expected in ((None, np.eye(4)[[1, 0, 3]]), (np.array([3, 1]), [[0, 1], [0, 0], [1, 0]])):
        ax = rk.plot.eigenfunctions(modes, X)
        np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected, atol=1e-6)


def test_modes_are_doubtful_from_the_first_large_error(modes):
    blurred = dataclasses.replace(modes, errors=np.array([0, 0.2, 0, 0]))
    assert [line.get_xdata().tolist() for line in rk.plot.spectrum(blurred).lines] == [[1], [2, 3], [4]]
    assert [line.get_linestyle() for line in rk.plot.eigenfunctions(blurred).lines] == ["-", "--", "--"]


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: rk.plot.fit(np.sin), TypeError, "model is of type ufunc"),
        (lambda: rk.plot.fit(plane([1.0, 2.0])), ValueError, "dimension 2.*rk.plot.surface"),
        (lambda: rk.plot.surface(curve()), ValueError, "dimension 1.*rk.plot.fit"),
        (lambda: rk.plot.fit(rk.Function(rk.Precomputed(np.eye(2)), [0], [1.0])), TypeError, "discrete"),
        (lambda: rk.plot.fit(curve(), y=y), TypeError, "y was given without X"),
        (lambda: rk.plot.fit(curve(), corners), ValueError, r"X has shape \(4, 2\)"),
        (lambda: rk.plot.fit(curve(), [0.0, np.nan]), ValueError, "X has nan in row 1"),
        (lambda: rk.plot.fit(curve(), x, y[:3]), ValueError, r"y has shape \(3,\), but X has 4 rows"),
        (lambda: rk.plot.fit(curve(), x, {"count": y}), TypeError, "y has several fields"),
        (lambda: rk.plot.fit(curve(), apply=np.mean), ValueError, r"apply returned shape \(\)"),
        (lambda: rk.plot.fit(curve(), apply="exp"), TypeError, "apply is of type str"),
        (lambda: rk.plot.fit(curve(), label=["a", "b"]), ValueError, "label has 2 entries"),
        (lambda: rk.plot.surface(plane([1.0, 2.0]), level=np.nan), ValueError, "level is nan"),
        (lambda: rk.plot.surface(plane(np.eye(2, 3)), corners, y), ValueError, "class numbers from 0 to 2"),
        (lambda: rk.plot.surface(plane(np.eye(2, 3)), corners, list("abab")), ValueError, "y has 2 labels"),
        (lambda: rk.plot.convergence(curve()), TypeError, "sol is of type Function"),
        (lambda: rk.plot.path([]), TypeError, "solutions is not a list of fits, or is empty"),
        (lambda: rk.plot.path([0.1]), TypeError, r"solutions\[0\] is of type float"),
        (lambda: rk.plot.spectrum(np.eye(2)), TypeError, "mercer is of type ndarray"),
    ],
)
def test_bad_input_raises_before_a_figure_opens(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
    assert not plt.get_fignums()


def test_bad_scores_counts_and_batches(fits, modes):
    with pytest.raises(ValueError, match=r"score returned shape \(4,\)"):
        rk.plot.path(fits, lambda sol: sol.alpha)
    with pytest.raises(TypeError, match="score is of type list"):
        rk.plot.path(fits, [1, 2, 3])
    with pytest.raises(ValueError, match="count is 0"):
        rk.plot.eigenfunctions(modes, count=0)
    with pytest.raises(ValueError, match="model is a batch of fits"):
        rk.plot.fit(jax.tree.map(lambda *leaves: np.stack(leaves), *fits))


@pytest.mark.slow
def test_the_eigenfunctions_of_brownian_motion_are_sines():
    ax = rk.plot.eigenfunctions(rk.mercer(rk.Brownian(), rk.measures.Uniform(0, 1, nodes=256)), count=3)
    for frequency, line in zip(np.arange(0.5, 3) * np.pi, ax.lines, strict=True):
        at, values = line.get_data()
        assert at[0] < 0.01 and at[-1] > 0.99
        np.testing.assert_allclose(values, np.sqrt(2) * np.sin(frequency * at), atol=1e-2)


@pytest.mark.slow
def test_eigenfunctions_keep_to_the_bulk_of_a_normal_on_the_line():
    ax = rk.plot.eigenfunctions(rk.mercer(rk.RBF(1.0), rk.measures.Normal(5, 2, nodes=128)))
    np.testing.assert_allclose(ax.lines[0].get_xdata()[[0, -1]], [5 - 6, 5 + 6], atol=0.6)
    with pytest.raises(ValueError, match="measure of dimension 2"):
        rk.plot.eigenfunctions(rk.mercer(rk.RBF(1.0), rk.measures.Uniform([0, 0], [1, 1], nodes=8)))


@pytest.mark.slow
def test_loaded_fits_with_function_penalties_are_drawn(tmp_path):
    sol = rk.fit(rk.RBF(1.0), x, y, loss=squared, penalty=lambda r: 0.1 * jnp.log1p(r))
    rk.save(tmp_path / "model", sol)
    for model in (sol, rk.load(tmp_path / "model")):
        assert rk.plot.path([model]).lines[0].get_xydata().tolist() == [[0, sol.norm]]
        assert rk.plot.convergence(model).lines[0].get_xydata()[-1].tolist() == [sol.steps, sol.gap]
        at, values = rk.plot.fit(model).lines[0].get_data()
        np.testing.assert_allclose(values, bumps(at, np.asarray(sol.alpha)), atol=1e-5)


def test_categories_that_a_classifier_would_number_otherwise_are_refused():
    labels = pd.Categorical(["low", "mid", "high", "high"], ["low", "mid", "high"])
    with pytest.raises(ValueError, match="unsorted categories"):
        rk.plot.surface(plane(np.ones((2, 3))), corners, labels)


def test_names_from_the_data_stay_text():
    names = ["$5_^ to $9", "_other"]
    ax = rk.plot.fit(curve(), pd.Series(x, name=names[0]), names * 2)
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == r"\$5_^ to \$9" and legend(ax) == [ax.get_xlabel(), " _other"]
