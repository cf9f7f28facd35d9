"""The shortcuts of large fits leave their optimum and their gap as they are."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.linalg import blocks
from jaxrkhs.problem import certificate, certify
from jaxrkhs.solvers.coarse import CoarseStart
from jaxrkhs.solvers.newton import primal
from tests.helpers import CASES, rbf, sample, solve
from tests.problem.problems import BASES, LAM, X, solver


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("pinball", 7e4),
        pytest.param("logistic", None, marks=pytest.mark.full),
        pytest.param("hinge", None, marks=pytest.mark.full),
    ],
)
def test_a_fit_from_a_sample_has_the_whole_problems_optimum(name, memory, monkeypatch, precision):
    n, case, samples, coarse = 448, CASES[name], [], CoarseStart._coarse
    monkeypatch.setattr(CoarseStart, "least_entries", 0)
    monkeypatch.setattr(CoarseStart, "thinning", 7)
    monkeypatch.setattr(CoarseStart, "_coarse", lambda *args: samples.append(coarse(*args)) or samples[0])
    monkeypatch.setattr(certificate, "_COSTLY", 0)
    monkeypatch.setattr(primal, "_SKIPPING", 0)
    monkeypatch.setattr(blocks, "_LONG", n)  # No other test has this n.
    X, y, weights = sample(case.targets, n)
    budget = memory and memory * jnp.zeros(1).itemsize / 4
    Z, options = X[:9], {"penalty": 1e-3, "weights": weights, "intercept": True, "memory": budget}
    sol = rk.fit(rk.RBF(), X, y, loss=case.loss, centers=Z, tol=1e-4, **options)

    alpha, b, root = cp.Variable(9), cp.Variable(), np.linalg.cholesky(rbf(Z))
    J = weights / weights.sum() @ case.convex(y, rbf(X, Z) @ alpha + b) + 1e-3 * cp.sum_squares(
        root.T @ alpha
    )
    least = solve(J)
    alpha.value, b.value = np.asarray(sol.alpha, float), float(sol.intercept)
    assert sol.converged and J.value - least <= sol.gap <= 1e-4 * least
    assert least < float(samples[0].objective) < 1.5 * least


@pytest.mark.parametrize("centers", [None, X[:9]])
def test_a_gap_that_spares_a_product_is_as_large_and_barely_larger(centers, monkeypatch):
    ridge = solver(CASES["pinball"].loss, sample(n=64)[1], BASES["intercept"], centers=centers, max_steps=2)
    point = ridge.solve(LAM, None, ridge.goals).best.point
    full = certify(ridge.at(LAM), *point)
    monkeypatch.setattr(certificate, "_COSTLY", 0)
    monkeypatch.setattr(certificate, "_NEGLIGIBLE", 0.5)
    spared = certify(ridge.at(LAM), *point)
    assert full.gap * (1 - 1e-4) <= spared.gap <= 1.5 * full.gap
    # The mean height of the lines at f = 0, which the search over Q reads, is the same.
    level = lambda it: float(it.objective - it.gap + it.noise + LAM * it.dual2)
    assert level(spared) == pytest.approx(level(full), rel=1e-4)
