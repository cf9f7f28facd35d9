"""Derivatives of fits with observations, constraints, a basis or a coupled loss; and second derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.api.observed import CASES, SCALE, line, squared
from tests.api.test_observed import cases, full, slow

Z, CENTRES = np.linspace(-0.9, 0.9, 5), np.linspace(-1, 1, 6)
power = lambda t: lambda r: 0.02 * t * r**1.5


def summary(sol):
    """It ignores a shift of all the outputs, which some of the losses leave open."""
    values = sol(Z)
    return jnp.stack([sol.objective, sol.norm, jnp.sum((values[1:] - values[:1]) ** 2)])


def differences(fn, at, h=1e-4):
    return (fn(at + h) - fn(at - h)) / (2 * h)


@cases(on_demand="monotone multiclass")
def test_the_gradient_in_the_lengthscale(name, float64):
    fn = lambda scale: summary(CASES[name]().fit(scale))
    assert_allclose(jax.jacrev(fn)(SCALE), differences(fn, SCALE), rtol=1e-3, atol=1e-6)


@cases(on_demand="monotone", names=["monotone", "multiclass", "with_basis", "survival"])
def test_the_gradient_in_float32(name):
    fn = lambda scale: CASES[name]().fit(scale).objective
    assert_allclose(jax.grad(fn)(SCALE), differences(fn, SCALE, 5e-3), rtol=2e-2)


@cases(
    on_demand="with_basis",
    names=[
        "interval_means",
        "with_basis",
        "slopes_and_values",
        "barrier",
        "precision",
        "ranking",
        "survival",
    ],
)
def test_the_hessian_in_the_lengthscale(name, float64):
    # At the default tol, the differences would also measure where the solver stops.
    fn = lambda scale: summary(CASES[name]().fit(scale, tol=1e-12))
    assert_allclose(jax.hessian(fn)(SCALE), differences(jax.jacfwd(fn), SCALE, 1e-5), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=slow, id="plain"),
        pytest.param({"centers": CENTRES}, marks=full, id="centres"),
        pytest.param({"centers": CENTRES, "penalty": rk.penalties.Ball}, marks=slow, id="centres and a ball"),
        pytest.param({"memory": 2e4, "penalty": power}, marks=slow, id="streamed, with any penalty"),
        pytest.param({"penalty": power}, marks=full, id="any penalty"),
        pytest.param({"penalty": rk.penalties.Ball}, marks=full, id="ball"),
        pytest.param({"memory": 2e4}, marks=full, id="streamed"),
    ],
)
def test_the_whole_hessian_of_a_plain_fit(options, float64):
    x, noise, _ = line()

    def fn(theta):
        own = options | {"penalty": options.get("penalty", lambda t: 0.01 * t)(theta[1])}
        loss = lambda y, f: jnp.exp(theta[2] * f) - y * f
        sol = rk.fit(
            rk.RBF(theta[0]),
            x,
            np.exp(np.sin(3 * x) + 0.3 * noise),
            loss=loss,
            intercept=True,
            tol=1e-8 if "penalty" in options else 1e-13,
            **own,
        )
        return summary(sol).sum()

    theta = np.array([SCALE, 1.0, 0.8])
    expected = [differences(lambda t, e=e: jax.grad(fn)(theta + t * e), 0, 1e-3) for e in np.eye(3)]
    assert_allclose(jax.hessian(fn)(theta), expected, rtol=2e-3, atol=2e-3)


@slow
def test_the_gradient_in_all_that_the_new_arguments_read(float64):
    x, noise, grid = line()

    def fn(theta):
        observe = lambda f, x: f(theta[0] * x) + theta[1] * jax.grad(f)(x)
        terms = [rk.Term(grid[:4] * theta[2], noise[:4], loss=squared, scale=theta[3])]
        options = {"terms": terms, "constraints": [rk.Constraint(grid, high=theta[4])], "intercept": True}
        options |= {"basis": lambda x: jnp.sin(theta[5] * x), "observe": observe, "tol": 1e-13}
        return summary(
            rk.fit(rk.RBF(SCALE), x, np.sin(3 * x) + 0.1 * noise, loss=squared, penalty=1e-2, **options)
        )

    theta = np.array([0.9, 0.1, 1.1, 0.5, 0.4, 2.0])
    expected = [differences(lambda t, e=e: fn(theta + t * e), 0) for e in np.eye(6)]
    assert_allclose(jax.jacrev(fn)(theta).T, expected, rtol=1e-3, atol=1e-5)


@cases(on_demand="ranking", names=["distance", "ranking"])
def test_the_gradient_in_the_data(name, float64):
    case = CASES[name]()
    fn = lambda t: summary(case._replace(X=case.X + t * case.X**2, y=case.y * (1.0 + t)).fit())
    case = case._replace(X=case.X.astype(float), y=case.y.astype(float))
    assert_allclose(jax.jacrev(fn)(0.0), differences(fn, 0.0), rtol=1e-3, atol=1e-6)
