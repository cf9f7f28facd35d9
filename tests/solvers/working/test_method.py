"""Working sets reach cvxpy's optimum within their gap, from a part of K."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.svm import SVC

import jaxrkhs as rk
from jaxrkhs.operators import design, span
from jaxrkhs.solvers.working.method import WorkingSets
from tests.helpers import CASES, hinge, optimum, rbf, sample

pytestmark = pytest.mark.slow
N = 256


@pytest.fixture
def blocks(monkeypatch):
    """Lets small problems take sets of 128 rows, and lists the sizes of the blocks of K that get stored."""
    monkeypatch.setattr(design, "storing_pays", lambda *_: False)
    monkeypatch.setattr(WorkingSets, "size_step", 64)
    monkeypatch.setattr(WorkingSets, "least_size", 8)
    sizes, dense = [], span.dense
    monkeypatch.setattr(span, "dense", lambda grid: sizes.append(len(grid.diagonal)) or dense(grid))
    return sizes


def excess(sol, X, convex, lam, weights=None, intercept=True):
    K, alpha, share = rbf(X), np.asarray(sol.alpha, float), np.ones(len(X)) if weights is None else weights
    losses = convex(cp.Constant(K @ alpha + float(sol.intercept))).value
    return (
        share @ losses / share.sum() + lam * alpha @ K @ alpha - optimum(K, convex, lam, weights, intercept)
    )


@pytest.mark.parametrize(
    ("name", "intercept"),
    [
        ("hinge", True),
        ("hinge", False),
        ("pinball", True),
        ("insensitive", True),
    ],
)
def test_the_gap_is_that_of_the_whole_problem(name, intercept, blocks, precision):
    case = CASES[name]
    X, y, weights = sample(case.targets, N)
    for lam, tol in ((1e-3, 1e-3), (1e-4, 1e-2), (1e-2, 1e-4)):
        options = {"loss": case.loss, "penalty": lam, "weights": weights, "intercept": intercept, "tol": tol}
        sol = rk.fit(rk.RBF(), X, y, **options)
        assert sol.converged
        assert excess(sol, X, lambda f: case.convex(y, f), lam, weights, intercept) <= sol.gap
        assert sol.gap <= tol * sol.objective
    assert blocks and max(blocks) < N


def test_an_early_stop_still_bounds_the_excess(blocks):
    X, y, _ = sample("signs", N)
    with pytest.warns(rk.ConvergenceWarning):
        sol = rk.fit(rk.RBF(), X, y, loss=hinge, penalty=1e-4, intercept=True, tol=1e-6, max_steps=1)
    assert excess(sol, X, lambda f: CASES["hinge"].convex(y, f), 1e-4) <= sol.gap < 0.5 * sol.objective


def test_a_warm_start_needs_no_guess(blocks, monkeypatch):
    X, y, _ = sample("signs", N)
    options = {"loss": hinge, "penalty": 1e-3, "intercept": True}
    rough = rk.fit(rk.RBF(), X, y, tol=1e-2, **options)
    monkeypatch.delattr("jaxrkhs.solvers.working.method.guesses")
    sol = rk.fit(rk.RBF(), X, y, tol=1e-5, init=rough, **options)
    assert sol.converged and excess(sol, X, lambda f: CASES["hinge"].convex(y, f), 1e-3) <= sol.gap


def test_if_few_rows_settle_newton_takes_over_and_stores_the_matrix(blocks):
    X, y, _ = sample(n=N)
    case, options = CASES["elastic"], {"penalty": 1e-3, "intercept": True}
    sol = rk.fit(rk.RBF(), X, y, loss=case.loss, **options)
    assert blocks == [N]
    assert sol.converged and excess(sol, X, lambda f: case.convex(y, f), 1e-3) <= sol.gap


def test_a_loss_with_a_wall(blocks):
    X, y, _ = sample(n=N)
    walled = lambda y, f: jnp.where(f <= 1, jnp.abs(y - f), jnp.inf)
    sol = rk.fit(rk.RBF(), X, y, loss=walled, penalty=1e-3)
    least = optimum(rbf(X), lambda f: cp.abs(y - f), 1e-3, constraints=lambda f: [f <= 1])
    assert sol.converged and np.max(sol(X)) <= 1 + 1e-5 and -1e-5 <= sol.objective - least <= sol.gap


@pytest.mark.parametrize("n", [N, pytest.param(13_000, marks=pytest.mark.full)])
def test_it_is_libsvms_fit_and_never_stores_the_matrix(n, monkeypatch, precision, request):
    if n == N:  # At the other size, working sets are the default.
        request.getfixturevalue("blocks")
    monkeypatch.delattr("jaxrkhs.operators.factors.stored")
    X, y, _ = sample("signs", n)
    sol = rk.fit(rk.RBF(), X, y, loss=hinge, penalty=0.5 / len(X), intercept=True)
    peer, alpha = SVC(gamma=0.5, tol=1e-4).fit(X, y), np.zeros(len(X))
    alpha[peer.support_] = peer.dual_coef_[0]
    theirs = rk.objective(
        rk.RBF(), X, y, alpha, loss=hinge, penalty=0.5 / len(X), intercept=peer.intercept_[0]
    )
    assert sol.converged and sol.objective - theirs <= sol.gap
