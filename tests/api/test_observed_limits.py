"""Observations and constraints where digits run short, and on data that is not a clean array."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.api.observed import CASES, LAM, SCALE, line, rbf_block, squared
from tests.helpers import fit_quietly

X, NOISE, GRID = line()
Y = X + 0.5 * np.sin(6 * X) + 0.3 * NOISE


def test_observe_keeps_the_digits_of_x():
    x, scale = X.astype(float) + 2e4, 0.02
    alpha = np.linalg.solve((K := rbf_block(x, 0, x, 0, scale)) + len(x) * LAM * np.eye(len(x)), Y)
    sol = rk.fit(rk.RBF(scale), x, Y, loss=squared, penalty=LAM, observe=lambda f, x: f(x))
    assert_allclose(sol(x), K @ alpha, atol=1e-3)


def test_an_offset_in_y_and_in_the_bounds_costs_no_digits():
    case, bounds = CASES["bounded"](), rk.Constraint(GRID, low=1e7 + 0.5, high=1e7 + 1.25)
    sol = case._replace(y=case.y.astype(float) + 1e7).fit(constraints=[bounds])
    assert sol.converged and abs(sol.objective - case.best()) <= sol.gap + 1e-5


def test_a_distant_bound_does_not_loosen_the_other():
    case = CASES["bounded"]()
    free, bounds = case.fit(constraints=[rk.constraints.Between(GRID, -9, 9)]), rk.constraints.Between
    sol = case.fit(constraints=[bounds(GRID, 0.5, 1e6)], init=free)
    assert free(GRID).min() < 0.4 and sol.converged and sol(GRID).min() > 0.5 - 1e-4


def test_a_start_without_the_constraints():
    case = CASES["monotone"]()
    sol = case.fit(init=case.fit(constraints=[]))
    assert sol.converged and sol.objective - case.best() <= sol.gap


@pytest.mark.parametrize("penalty", [1e-5, 1e-7])
def test_rounding_is_not_taken_for_infeasibility(penalty):
    sol = fit_quietly(rk.RBF(SCALE), X, Y, **CASES["bounded"]().options, penalty=penalty)
    assert sol.status in (rk.Status.CONVERGED, rk.Status.PRECISION) and sol.steps < 60


@pytest.mark.slow
def test_columns_that_the_kernel_does_not_read_may_hold_text():
    table, kernel = pd.DataFrame({"name": ["a", "b"] * 20, "x": X}), rk.RBF(SCALE).on("x")
    options = {"loss": squared, "penalty": 1e-2}
    rising = rk.constraints.Increasing(pd.DataFrame({"x": GRID}), "x")
    named = rk.fit(kernel, table, Y, constraints=[rising], basis=lambda row: row["x"] ** 2, **options)
    rising = rk.constraints.Increasing(GRID)
    plain = rk.fit(rk.RBF(SCALE), X, Y, constraints=[rising], basis=jnp.square, **options)
    assert_allclose(named(table), plain(X), atol=1e-3)


def test_a_field_must_be_named():
    rising = rk.constraints.Increasing({"x": GRID})
    with pytest.raises(ValueError, match=r"column is 0, but each point has the fields \['x'\]"):
        rk.fit(rk.RBF().on("x"), {"x": X}, Y, loss=squared, penalty=0.1, constraints=[rising])


def test_a_coupled_loss_may_not_broadcast_a_column_against_a_vector():
    loss = rk.losses.Coupled(lambda y, f: jnp.mean((y - f) ** 2))
    with pytest.raises(ValueError, match="broadcast a column against a vector"):
        rk.fit(rk.RBF(), X[:, None], Y, loss=loss, penalty=0.1, outputs=1)


@pytest.mark.slow
def test_cox_takes_a_gradient_of_one_column():
    y, options = {"time": np.exp(Y), "event": np.ones(40)}, {"loss": rk.losses.Cox(), "penalty": 1e-2}
    fit = lambda X: rk.fit(rk.RBF(SCALE), X, y, observe=lambda f, x: jax.grad(f)(x), **options)
    assert_allclose(fit(X[:, None]).objective, fit(X).objective, rtol=1e-5)


@pytest.mark.slow
def test_cox_keeps_its_gap_when_the_basis_orders_the_times():
    y = {"time": np.exp(X), "event": np.ones(40)}
    sol = fit_quietly(rk.RBF(SCALE), X, y, loss=rk.losses.Cox(), penalty=LAM, basis=lambda x: x)
    assert 0 <= sol.objective <= sol.gap + 1e-6  # The infimum is 0.
