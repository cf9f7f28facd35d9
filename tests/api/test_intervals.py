"""With one input, the shortcuts hold between their points."""

import cvxpy as cp
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.constraints import Between, Convex, Increasing, Ordered
from tests.api.observed import CASES, LAM, SCALE, absolute, line, variables
from tests.helpers import solve

X, NOISE, _ = line()
Y, KERNEL = X + 0.5 * np.sin(6 * X) + 0.3 * NOISE, rk.RBF(SCALE)
FEW, FINE = np.linspace(-1, 1, 9, dtype="f"), np.linspace(-1, 1, 2001)
OPTIONS = {"loss": absolute, "intercept": True, "constraints": [Increasing(FEW)]}
full = pytest.mark.full


def fall(sol):
    return max(-float(sol.function.gradient(FINE).min()), 0)


def fit(kernel=KERNEL, **more):
    return rk.fit(kernel, X, Y, **(OPTIONS | {"penalty": LAM} | more))


def test_a_fit_is_the_optimum_among_functions_that_rise_throughout():
    sol, (norm2, f, slope) = fit(), variables((X, 0), (FINE[::4], 1))
    best = solve(cp.sum(cp.abs(Y - f - cp.Variable())) / len(X) + LAM * norm2, [slope >= 0])
    assert sol.converged and abs(sol.objective - best) <= sol.gap + 1e-5
    assert sol.violation < 1e-4 and fall(sol) == pytest.approx(float(sol.violation), abs=2e-5)
    assert_allclose(fit(init=sol).objective, sol.objective, rtol=1e-4)


def test_a_plain_constraint_and_bounds_by_row_hold_only_at_their_points():
    assert fall(CASES["monotone"]().fit()) > 0.01
    assert len(fit(constraints=[Between(FEW, FEW - 0.01, FEW)]).alpha) == len(X) + len(FEW)


def test_the_folds_hold_it_too():
    held = np.arange(len(X)) % 2
    found = rk.cross_predict(KERNEL, X, Y, penalties=[LAM], folds=held, **OPTIONS)[0]
    assert_allclose(found[held == 0], fit(weights=held)(X[held == 0]), atol=2e-3)


@pytest.mark.parametrize(
    "name", ["between", *(pytest.param(own, marks=full) for own in ("convex", "ordered"))]
)
def test_the_other_shortcuts(name):
    quantiles = {"loss": rk.losses.Pinball(np.array([0.4, 0.6])), "outputs": 2}
    shortcut, more, miss = {
        "between": (Between(FEW, -0.5, 0.5), {}, lambda sol: np.abs(sol(FINE)) - 0.5),
        "convex": (Convex(FEW), {}, lambda sol: -np.diff(sol.function.gradient(FINE[::20])) / 0.02),
        "ordered": (Ordered(FEW), quantiles, lambda sol: -np.diff(sol(FINE))),
    }[name]
    assert miss(fit(constraints=[shortcut], **more)).max() < 2e-4


@pytest.mark.parametrize(
    "route", ["path", *(pytest.param(own, marks=full) for own in ("conformal", "tune", "table", "rough"))]
)
def test_the_other_routes(route):
    table, options = lambda x: pd.DataFrame({"x": x, "name": "a"}), OPTIONS | {"penalty": LAM}
    named = options | {"constraints": [Increasing(table(FEW), "x")], "basis": lambda row: row["x"]}
    values = {
        "path": lambda: rk.path(KERNEL, X, Y, penalties=[0.1, LAM], **OPTIONS)[1](FINE),
        "conformal": lambda: rk.conformal(KERNEL, X, Y, folds=2, **options).solution(FINE),
        "tune": lambda: rk.tune(KERNEL, X, Y, folds=2, max_steps=2, **options)(FINE),
        "table": lambda: rk.fit(KERNEL.on("x"), table(X), Y, **named)(table(FINE)),
        "rough": lambda: fit(rk.Matern(SCALE, nu=1.5), penalty=1e-2)(FINE),
    }[route]()
    assert np.max(np.maximum.accumulate(values) - values) < 1e-4


@pytest.mark.parametrize(
    "how", [pytest.param("jit", marks=pytest.mark.slow), pytest.param("grad", marks=full)]
)
def test_under_a_transformation(how):
    objective = lambda scale: fit(rk.RBF(scale)).objective
    if how == "grad":
        assert_allclose(jax.grad(objective)(SCALE), (objective(0.405) - objective(0.395)) / 0.01, rtol=0.03)
        return
    with pytest.warns(rk.ConvergenceWarning, match="No points can be added under jit"):
        sol = jax.block_until_ready(jax.jit(lambda scale: fit(rk.RBF(scale)))(SCALE))
        jax.effects_barrier()
    assert sol.status == rk.Status.BETWEEN and sol.violation == pytest.approx(fall(sol), rel=1e-2)
