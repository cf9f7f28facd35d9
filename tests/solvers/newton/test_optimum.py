"""The default method reaches cvxpy's optimum, and its gap bounds the distance from it."""

import itertools

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import CASES, N, fit_quietly, optimum, rbf, sample, steps_of


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.quick) if name in ("hinge", "poisson") else name for name in CASES],
)
def test_agrees_with_cvxpy(name, dtype, steps_by):
    case, double = CASES[name], dtype == np.float64
    for i, (intercept, weighted, singular) in enumerate(itertools.product([False, True], repeat=3)):
        X, y, weights = sample(case.targets, singular=singular)
        options = {"weights": weights if weighted else None, "intercept": intercept}
        best = optimum(rbf(X), lambda f, y=y: case.convex(y.astype(float), f), 1e-3, **options)
        options |= {"loss": case.loss, "penalty": 1e-3, "tol": 1e-8 if double else None}
        rounding = max(8 * np.finfo(dtype).eps, 1e-12) * abs(best)  # The reference rounds too.

        sol = rk.fit(rk.RBF(), X, y, **options)
        assert sol.converged
        assert_allclose(sol.objective, best, rtol=1e-6 if double else 1e-4)
        assert sol.objective - best <= sol.gap + rounding
        objectives, gaps = steps_of(sol)
        assert np.all(objectives - best <= gaps + rounding) and np.isfinite(gaps).all()
        if i < 4:
            early = fit_quietly(rk.RBF(), X, y, max_steps=(steps := (0, 1, 2, 4)[i]), **options)
            assert early.steps == min(steps, sol.steps)
            assert early.objective == objectives[early.steps]
            assert gaps[early.steps] <= early.gap <= gaps[early.steps] + 1e-4 * abs(early.objective)


def piecewise(y, f):
    r = f - y["target"]
    return y["tilt"] * r + jnp.sum(
        y["jump"] * jnp.maximum(r - y["kink"], 0)
        + y["bend"] * jnp.maximum(y["side"] * (r - y["joint"]), 0) ** 2
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_gap_bounds_the_excess_for_random_piecewise_losses(seed, dtype, steps_by):
    """Each row has its own kinks and bends. cvxpy solves the same problem at unit scale."""
    rng = np.random.default_rng(seed)
    X, target, weights = sample(seed=seed, singular=seed % 3 == 0)
    # A power of two, so that scaling is exact.
    scale, lam = 2.0 ** rng.integers(-20, 21), float(np.float32(10 ** rng.uniform(-8, 2)))
    jump, bend = (
        rng.exponential(size=(N, 3)) * (rng.random((N, 3)) < rng.choice([0.3, 1])) for _ in range(2)
    )
    jump[:, 0] += 0.1
    y = {
        "target": target,
        "jump": jump,
        "bend": bend * (seed % 2),
        "side": rng.choice([-1, 1], (N, 3)),
        "kink": rng.normal(size=(N, 3)) / 2,
        "joint": rng.normal(size=(N, 3)) / 2,
        "tilt": -jump.sum(1) * rng.uniform(0.1, 0.9, N),
    }
    y = {key: value.astype(np.float32).astype(float) for key, value in y.items()}

    def convex(f):
        r = f - y["target"]
        kinks = [cp.multiply(y["jump"][:, j], cp.pos(r - y["kink"][:, j])) for j in range(3)]
        sides = [cp.pos(cp.multiply(y["side"][:, j], r - y["joint"][:, j])) for j in range(3)]
        return (
            cp.multiply(y["tilt"], r)
            + sum(kinks)
            + sum(cp.multiply(y["bend"][:, j], cp.square(sides[j])) for j in range(3))
        )

    # Scaling y and f by s and the loss by s² leaves λ as it is.
    scaled = y | {key: y[key] * scale for key in ("target", "kink", "joint", "jump", "tilt")}
    options = {"weights": weights if seed % 4 < 2 else None, "intercept": bool(rng.integers(2))}
    best = optimum(rbf(X), convex, lam, **options)
    sol = fit_quietly(rk.RBF(), X, scaled, loss=piecewise, penalty=lam, **options)
    objectives, gaps = steps_of(sol)
    assert (sol.objective, sol.gap) == (objectives[-1], gaps[-1])
    assert np.all(objectives / scale**2 - best <= gaps / scale**2 + 16 * np.finfo(dtype).eps)
    if dtype == np.float64 or lam > 1e-4:
        assert sol.converged
        assert_allclose(float(sol.objective) / scale**2, best, atol=1e-6 if dtype == np.float64 else 1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1e3, 1e6])
@pytest.mark.parametrize("lam", [1e-8, 1e-3, 1e2])
def test_the_gap_holds_when_only_y_is_scaled(scale, lam, dtype, steps_by):
    X, y, _ = sample()
    case = CASES["pinball"]
    best = scale * optimum(rbf(X), lambda f: case.convex(y, f), lam * scale, intercept=True)
    sol = fit_quietly(rk.RBF(), X, y.astype(float) * scale, loss=case.loss, penalty=lam, intercept=True)
    assert sol.objective - best <= sol.gap + 16 * np.finfo(dtype).eps * scale
    if lam * scale >= 1e3 * np.finfo(dtype).eps:
        assert sol.converged
    # Even where rounding stops it, a fit beats the best constant, and its gap says more than that does.
    constant = scale * np.min(np.mean(case.loss(y[:, None], y[None]), 0))
    assert sol.gap <= (1.01e-3 * sol.objective + 1e-5 * constant if sol.converged else constant)
    assert sol.objective <= 1.001 * constant


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("low", "high"), [(0, np.inf), (-0.3, 0.8)])
def test_a_loss_that_is_infinite_outside_an_interval(low, high, intercept, dtype, steps_by):
    X, y, _ = sample()
    loss = lambda y, f: jnp.where((f >= low) & (f <= high), (y - f) ** 2, jnp.inf)
    inside = lambda f: [f >= low, f <= min(high, 100)]
    best = optimum(rbf(X), lambda f: cp.square(y - f), 1e-2, None, intercept, inside)
    sol = rk.fit(rk.RBF(), X, y, loss=loss, penalty=1e-2, intercept=intercept)
    assert_allclose(sol.objective, best, rtol=1e-6 if dtype == np.float64 else 1e-3)
    assert sol.objective - best <= sol.gap + 1e-7


def test_a_loss_with_a_barrier_and_no_floor(dtype):
    X, y, _ = sample("counts")
    best = optimum(rbf(X), lambda f: cp.multiply(y, f) - cp.log(1 + f), 1e-3)
    sol = rk.fit(rk.RBF(), X, y, loss=lambda y, f: y * f - jnp.log(1 + f), penalty=1e-3)
    assert_allclose(sol.objective, best, rtol=1e-5)


def test_a_linear_loss_has_its_closed_form_and_no_optimum_with_an_intercept(dtype):
    X, y, _ = sample()
    assert_allclose(rk.fit(rk.RBF(), X, y, loss=lambda y, f: -y * f, penalty=0.5).alpha, y / N, rtol=1e-3)
    with pytest.warns(rk.ConvergenceWarning):
        assert not rk.fit(rk.RBF(), X, y, loss=lambda y, f: -y * f, penalty=0.5, intercept=True).converged


@pytest.mark.parametrize("name", ["squared", "pinball"])
def test_a_constant_in_the_loss_does_not_change_the_fit(name):
    X, y, _ = sample()
    plain = rk.fit(rk.RBF(), X, y, loss=CASES[name].loss, penalty=1e-3)
    raised = rk.fit(rk.RBF(), X, y, loss=lambda y, f: CASES[name].loss(y, f) + 1e4, penalty=1e-3)
    again = rk.objective(rk.RBF(), X, y, raised.alpha, loss=CASES[name].loss, penalty=1e-3)
    assert_allclose(again, plain.objective, rtol=1e-3)


def test_a_tiny_penalty_is_solved_or_warns():
    x, options = np.linspace(0, 1, 50), {"loss": CASES["squared"].loss}
    K, y = rbf(x[:, None]), np.sin(9 * x)
    sol = rk.fit(rk.RBF(), x, y, penalty=1e-9, **options)
    assert_allclose(sol(x), K @ np.linalg.solve(K + 50e-9 * np.eye(50), y), atol=1e-6)
    with pytest.warns(rk.ConvergenceWarning, match=r"λ = 1e-22.*float64"):
        sol = rk.fit(rk.RBF(), x, y, penalty=1e-22, **options)
    assert sol.status == rk.Status.PRECISION
    assert np.isfinite(sol(x)).all()


def test_a_high_quantile_at_a_small_penalty_reaches_its_known_optimum(dtype):
    x = np.linspace(0, 1, 30)
    y = np.sin(6 * x) + 0.3 * np.cos(37 * np.arange(30))
    assert_allclose(
        rk.fit(rk.RBF(0.2), x, y, loss=CASES["pinball"].loss, penalty=1e-4).objective, 0.016008, atol=2e-6
    )


def test_the_intercept_is_optimised(dtype):
    sol = rk.fit(
        rk.RBF(), [0, 1, 5], [1000, 1001, 1005], loss=CASES["squared"].loss, penalty=0.1, intercept=True
    )
    assert_allclose(sol.intercept, 1002.4036, atol=3e-4, rtol=0)
    assert_allclose(sol([0, 1, 5]), [1000.516, 1001.083, 1004.401], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"), [("squared", 0), ("squared", 3.3), ("absolute", 3.3), ("hinge", 1)]
)
def test_constant_targets_are_fitted_exactly(name, value, dtype):
    sol = rk.fit(
        rk.RBF(), sample()[0], np.full(N, value), loss=CASES[name].loss, penalty=1e-2, intercept=True
    )
    assert sol.converged
    assert sol.objective < 1e-5


def test_one_row_and_a_zero_kernel():
    loss = CASES["squared"].loss
    assert_allclose(rk.fit(rk.RBF(), [2.0], [3.0], loss=loss, penalty=0.5)([2.0]), 2, rtol=1e-5)
    assert_allclose(
        rk.fit(rk.Linear(), [0, 0], [1, 2], loss=loss, penalty=0.5, intercept=True)([4]), 1.5, rtol=1e-5
    )
