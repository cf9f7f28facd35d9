"""Kernels on strings and graphs, against counting in plain Python."""

from collections import Counter

import equinox as eqx
import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrkhs as rk
from bench import datasets, space
from jaxrkhs.api.arguments import Arguments
from jaxrkhs.core.batches import take_batch
from tests.helpers import N, hinge, rbf, squared


def shared(a, b):
    return sum(count * b[token] for token, count in a.items())


def spectrum(x, z):
    return shared(*(Counter(s[i : i + 2] for i in range(len(s) - 1)) for s in (x, z)))


def weighted_degree(x, z, D=3):
    matches = lambda d: sum(x[i : i + d] == z[i : i + d] for i in range(min(len(x), len(z)) - d + 1))
    return sum(2 * (D - d + 1) / (D * (D + 1)) * matches(d) for d in range(1, D + 1))


def subtrees(G, H):
    def trees(edges, labels):
        around = [{u + v - i for u, v in edges if i in (u, v)} for i in range(len(labels))]
        tree = lambda i, h: (tree(i, h - 1), *sorted(tree(j, h - 1) for j in around[i])) if h else labels[i]
        return Counter((h, tree(i, h)) for i in range(len(labels)) for h in range(3))

    return shared(trees(*G), trees(*H))


def strings(n, longest, letters, seed=0):
    rng = np.random.default_rng(seed)
    return ["", *("".join(rng.choice(list(letters), rng.integers(1, longest))) for _ in range(n - 1))]


def graphs(n, longest, letters, seed=0):
    rng = np.random.default_rng(seed)
    edges = lambda size: rng.integers(size, size=(size, 2)).tolist() if size else []
    return [(edges(len(labels)), list(labels)) for labels in strings(n, longest, letters, seed)]


DISCRETE = {
    "spectrum": (rk.KmerSpectrum(2), spectrum, strings),
    "degree": (rk.WeightedDegree(3), weighted_degree, strings),
    "subtrees": (rk.WeisfeilerLehman(2), subtrees, graphs),
}
each_kernel = pytest.mark.parametrize("name", DISCRETE)


def naive(k, X, Z):
    return np.array([[k(x, z) for z in Z] for x in X], float)


@pytest.mark.quick
@each_kernel
def test_unequal_lengths_and_unseen_symbols(name, dtype):
    k, reference, draw = DISCRETE[name]
    X, Z = draw(131, 20, "abcé😀"), draw(5, 7, "ab", seed=1)
    K = rk.gram(k, X, Z)
    assert K.dtype == dtype
    assert_allclose(K, naive(reference, X, Z), rtol=4 * np.finfo(dtype).eps)
    assert_allclose(rk.gram_diag(k, X), [reference(x, x) for x in X], rtol=4 * np.finfo(dtype).eps)


@pytest.mark.slow
@each_kernel
def test_fits_and_predictions_that_ignore_the_batch(name):
    k, reference, draw = DISCRETE[name]
    X, Z, y = draw(20, 9, "ab"), draw(6, 40, "abc", seed=1), np.sin(np.arange(20.0))
    sol = rk.fit(k, X, y, loss=squared, penalty=0.1)
    expected = naive(reference, Z, X) @ np.linalg.solve(naive(reference, X, X) + 2 * np.eye(20), y)
    assert_allclose(sol(Z), expected, atol=2e-3)
    assert_allclose([sol.function.at(z) for z in Z], sol(Z), atol=1e-5)
    assert_array_equal(rk.gram(k, Z[1:2], X)[0], rk.gram(k, Z, X)[1])
    assert_allclose(k(Z[2], X[3]), reference(Z[2], X[3]), rtol=1e-6)
    rk.check_kernel(k, X)


@pytest.mark.slow
@each_kernel
def test_fits_on_centres(name):
    k, reference, draw = DISCRETE[name]
    X, Z, y = draw(30, 20, "abc"), draw(4, 40, "abcd", seed=1), np.sin(np.arange(30.0))
    centres = rk.choose_centers(k, X, 5)
    A, B = naive(reference, X, centres), naive(reference, centres, centres)
    expected = naive(reference, Z, centres) @ np.linalg.solve(A.T @ A + 3 * B, A.T @ y)
    assert_allclose(rk.fit(k, X, y, loss=squared, penalty=0.1, centers=centres)(Z), expected, atol=1e-3)
    assert rk.fit(k, X, y, loss=squared, penalty=0.1, centers=5).converged


def test_functions_on_strings_of_other_lengths_add():
    k, X, Z = rk.WeightedDegree(3), ["ab", "abb"], ["abbabbabbab"]
    f, g = rk.Function(k, X, [1, 2]), rk.Function(k, Z, [3])
    alpha = np.array([1, 2, -3])
    assert_allclose(f.distance(g) ** 2, alpha @ naive(weighted_degree, X + Z, X + Z) @ alpha, rtol=1e-6)


def test_sums_mix_text_with_numbers():
    text, size = strings(5, 7, "ab"), np.arange(5.0)
    k = (2 * rk.WeightedDegree(3) + 3 * rk.KmerSpectrum(2)).on("text") + 2 * rk.RBF().on("size")
    expected = 2 * naive(weighted_degree, text, text) + 3 * naive(spectrum, text, text) + 2 * rbf(size)
    assert_allclose(rk.gram(k, {"text": text, "size": size}), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 3])
def test_tuning_finds_the_kernel_that_matters(seed):
    X = strings(60, 12, "ab")
    y = np.array([x.count("ab") for x in X]) + 0.1 * np.random.default_rng(seed).normal(size=60)
    k = 1.0 * rk.KmerSpectrum(2) + 1.0 * rk.WeightedDegree(3)
    sol = rk.tune(k, X, y, loss=squared, penalty=0.1, criterion="loo")
    assert sol.kernel.kernels[0].scale > 10 * sol.kernel.kernels[1].scale
    assert_allclose(sol(["ab" * 8 + "zz"]), 8, atol=0.3)


def test_every_form_of_a_graph_or_of_strings_is_the_same():
    same = lambda k, a, b: jax.tree.map(assert_array_equal, k.encode(a), k.encode(b))
    k, edges, labels = rk.WeisfeilerLehman(2), [(0, 1), (1, 2)], [6, 8, 6]
    named = nx.Graph([("o", "c"), ("o", "d")])
    nx.set_node_attributes(named, {"o": 8, "c": 6.0, "d": np.int8(6)}, "label")
    twice = np.array([*edges, (1, 0)]), np.float32(labels)
    same(k, [named, twice, {"edges": edges, "node_labels": labels}], [(edges, labels)] * 3)
    same(k, [nx.path_graph(3)], [(edges, [0, 0, 0])])
    same(rk.WeisfeilerLehman(2, label=None), [named], [nx.path_graph(3)])
    for X in (np.array(["ab", "c"]), ("ab", "c"), pd.Series(["ab", "c"], [5, 3]), pd.DataFrame(["ab", "c"])):
        same(rk.KmerSpectrum(1), X, ["ab", "c"])


@pytest.mark.parametrize(
    ("name", "X", "message"),
    [
        ("spectrum", "ACGT", "Wrap a single string in a list"),
        ("spectrum", pd.DataFrame({"a": ["x"], "b": ["y"]}), "pass a dict"),
        ("degree", ["a", None], "Row 1 .* None"),
        ("degree", [], "empty"),
        ("subtrees", [([(1, 2)], "ab")], r"edge \[1, 2\], and labels for 2 nodes"),
        ("subtrees", [([(0, -1)], "ab")], "Number the nodes from 0"),
        ("subtrees", [[(0, 1), (1, 2)]], "not pairs of node numbers"),
        ("subtrees", [([(0, 1)], {0: "a", 1: "b"})], "a list with the label of each node"),
        ("subtrees", [([], [np.nan])], "label nan"),
        ("subtrees", [nx.DiGraph([(0, 1)])], "directed"),
        ("subtrees", [nx.karate_club_graph()], r"attributes \['club'\]"),
        ("subtrees", nx.path_graph(3), "Pass a list of graphs"),
    ],
)
def test_bad_inputs_are_named(name, X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rk.gram(DISCRETE[name][0], X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "file", "k"),
    [("mutag", "mutag.json", rk.WeisfeilerLehman(3)), ("splice", "splice.tsv", rk.WeightedDegree(3))],
)
def test_a_few_rows_of_real_data_beat_the_commonest_class(task, file, k):
    if not (datasets.FOLDER / file).exists():
        pytest.skip(f"{file} is not in {datasets.FOLDER}")
    X, classes = getattr(datasets, task)()
    rows = np.random.default_rng(0).permutation(len(X))[: 3 * N]
    X, y = [X[i] for i in rows], np.where(classes[rows] == classes.max(), 1, -1)
    sol = rk.fit(k, X[:N], y[:N], loss=hinge, penalty=0.5 / N, intercept=True)
    assert np.mean(np.sign(sol(X[N:])) == y[N:]) > max(np.mean(y[N:] > 0), np.mean(y[N:] < 0)) + 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "file", "size", "least"),
    [
        ("mutag", "mutag.json", {"repeats": 1}, 81),
        pytest.param("mutag", "mutag.json", {}, 81, marks=pytest.mark.full),
        pytest.param("splice", "splice.tsv", {}, 94, marks=pytest.mark.full),
    ],
)
def test_accuracy_on_real_data(task, file, size, least, float64):
    if not (datasets.FOLDER / file).exists():
        pytest.skip(f"{file} is not in {datasets.FOLDER}")
    assert getattr(space, task)(**size)["accuracy"] >= least


def test_a_tuple_of_graphs_is_rows_as_a_list_is():
    graphs = [nx.path_graph(n) for n in (2, 3, 4)]
    assert take_batch(tuple(graphs), np.array([2, 0])) == [graphs[2], graphs[0]]
    dicts = [{"edges": list(g.edges), "node_labels": [0] * len(g)} for g in graphs]
    for given in (graphs, dicts):
        ours, listed = (
            Arguments(rk.WeisfeilerLehman(1), X, [1, 2, 3], squared, None, False, None, 2).pose()
            for X in (tuple(given), given)
        )
        assert eqx.tree_equal(ours.design, listed.design)
