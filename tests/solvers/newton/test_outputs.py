"""Functions with values in R^c."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from bench.fits import logistic_regression
from jaxrkhs.objectives.probe.diagnosis import diagnose
from jaxrkhs.objectives.recording import record_loss
from tests.helpers import N, features, fit_quietly, rbf, sample, solve

X, y, weights = sample()
labels = np.digitize(y, [0, 0.8])
Y = np.column_stack([y, np.cos(X[:, 1]), X[:, 0] ** 2])
taus = np.array([0.1, 0.5, 0.9])
softmax = lambda y, f: jax.nn.logsumexp(f) - f[y]
convex_softmax = lambda F: cp.log_sum_exp(F, axis=1) - cp.sum(cp.multiply(np.eye(3)[labels], F), axis=1)
pinballs = lambda y, f: jnp.sum(jnp.maximum(taus * (y - f), (taus - 1) * (y - f)))
convex_pinballs = lambda F: sum(
    cp.maximum(t * (y - F[:, j]), (t - 1) * (y - F[:, j])) for j, t in enumerate(taus)
)
mixing = np.array([[1, 0.9, 0], [0, 3, 0], [0.5, 0, 0.2]])
PROBLEMS = {
    "softmax": (labels, softmax, convex_softmax),
    "quantiles": (y, pinballs, convex_pinballs),
    "correlated": (
        Y,
        lambda y, f: jnp.sum(((y - f) @ mixing) ** 2),
        lambda F: cp.sum(((Y - F) @ mixing) ** 2, axis=1),
    ),
}


def best(convex, penalty, intercept=False, w=None, lengthscales=(1, 1, 1)):
    bases = [features(rbf(X, lengthscale=each)) for each in lengthscales]
    betas, share = (
        [cp.Variable(Phi.shape[1]) for Phi in bases],
        np.full(N, 1 / N) if w is None else w / w.sum(),
    )
    F = cp.vstack(
        [Phi @ b + (cp.Variable() if intercept else 0) for Phi, b in zip(bases, betas, strict=True)]
    ).T
    return solve(share @ convex(F) + penalty(cp.hstack(betas)))


ridge = lambda beta: 1e-3 * cp.sum_squares(beta)


def assert_optimal(sol, optimum, rtol):
    assert sol.status is rk.Status.CONVERGED
    assert_allclose(sol.objective, optimum, rtol=rtol)
    assert sol.objective - optimum <= sol.gap + max(1e-10, 4 * np.finfo(sol.gap.dtype).eps * optimum)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param("softmax", marks=pytest.mark.quick), "quantiles", "correlated"]
)
def test_convex_losses_match_cvxpy(name, dtype, steps_by):
    targets, loss, convex = PROBLEMS[name]
    fit = lambda **options: rk.fit(
        rk.RBF(), X, targets, loss=loss, outputs=3, **({"penalty": 1e-3} | options)
    )
    rtol = 1e-6 if dtype == np.float64 else 1e-4
    assert_optimal(fit(), best(convex, ridge), rtol)
    sol, optimum = fit(intercept=True, weights=weights), best(convex, ridge, True, weights)
    assert_optimal(sol, optimum, rtol)
    assert (sol.alpha.shape, sol.intercept.shape, sol(X[:5]).shape) == ((N, 3), (3,), (5, 3))
    assert_allclose(sol.function.norm(), sol.norm, rtol=1e-4)
    assert_allclose(sol.history.objective[sol.steps], sol.objective, rtol=1e-6)
    options = {"loss": loss, "penalty": 1e-3, "weights": weights, "intercept": sol.intercept}
    assert_allclose(rk.objective(rk.RBF(), X, targets, sol.alpha, **options), sol.objective, rtol=1e-4)
    assert fit(intercept=True, weights=weights, init=sol, tol=1e-3).steps == 0
    short = fit_quietly(rk.RBF(), X, targets, outputs=3, max_steps=1, **(options | {"intercept": True}))
    assert short.objective - optimum <= short.gap + 1e-6
    norm = fit(penalty=rk.penalties.Norm(0.02), intercept=True)
    assert_optimal(norm, best(convex, lambda beta: 0.02 * cp.norm(beta), True), rtol)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "quantiles"])
def test_a_kernel_for_each_output_and_optax(name):
    targets, loss, convex = PROBLEMS[name]
    kernels, optimum = (
        [rk.RBF(0.5), rk.RBF(1.0), rk.RBF(3.0)],
        best(convex, ridge, True, lengthscales=(0.5, 1, 3)),
    )
    for solver in (None, optax.adam(0.05)):
        sol = rk.fit(kernels, X, targets, loss=loss, penalty=1e-3, intercept=True, solver=solver)
        assert_optimal(sol, optimum, 1e-3)
    f = sol.function
    assert sol.kernel[2].lengthscale == 3
    assert_allclose(sol(X)[:, 2] - sol.intercept[2], rbf(X, lengthscale=3) @ sol.alpha[:, 2], atol=1e-3)
    assert_allclose([(3 * f - f).norm() / 2, rk.inner(f, f) ** 0.5], sol.norm, rtol=1e-3)
    assert_allclose(jax.jit(lambda f: f.at(X[0]))(f), f(X)[0], atol=1e-4)


@pytest.mark.slow
def test_several_targets_in_any_units_are_kernel_ridge():
    targets = pd.DataFrame(Y * [1e3, 1, 1e-3], columns=["c", "a", "b"])
    sol = rk.fit(rk.RBF(), X, targets, loss=rk.losses.Squared(), penalty=1e-3, outputs=3)
    assert_allclose(
        sol(X) / np.array([[1e3, 1, 1e-3]]),
        rbf(X) @ np.linalg.solve(rbf(X) + N * 1e-3 * np.eye(N), Y),
        atol=2e-3,
    )


@pytest.mark.slow
def test_built_in_losses_match_their_lambdas():
    for name, loss in (("softmax", rk.losses.Softmax()), ("quantiles", rk.losses.Pinball(taus))):
        targets, _, convex = PROBLEMS[name]
        assert_optimal(
            rk.fit(rk.RBF(), X, targets, loss=loss, penalty=1e-3, outputs=3), best(convex, ridge), 1e-4
        )


@pytest.mark.slow
def test_many_classes_are_multinomial_regression():
    """From nine outputs on, the slopes come from reverse mode."""
    many, Phi = np.argsort(np.argsort(y)) % 9, features(rbf(X))
    sol = rk.fit(rk.RBF(), X, many, loss=softmax, penalty=1e-3, outputs=9, intercept=True)
    reference = logistic_regression(2 * N * 1e-3, solver="newton-cg", tol=1e-10).fit(Phi, many)
    assert_allclose(jax.nn.softmax(sol(X)), reference.predict_proba(Phi), atol=2e-3)


@pytest.mark.slow
def test_mean_and_log_scale_reach_a_stationary_point(precision):
    loss = lambda y, f: 0.5 * ((y - f[0]) * jnp.exp(-f[1])) ** 2 + f[1]
    sol = rk.fit(rk.RBF(), X, y, loss=loss, penalty=0.05, outputs=2, intercept=True)
    assert sol.status is rk.Status.STATIONARY
    assert np.isnan(sol.gap)
    slopes = np.asarray(jax.vmap(jax.grad(loss, 1))(y, sol(X)))
    assert_allclose(rbf(X) @ sol.alpha, -rbf(X) @ slopes / (2 * 0.05 * N), atol=0.02)


@pytest.mark.slow
def test_the_error_rate_of_the_largest_output_is_heuristic():
    with pytest.warns(rk.ConvergenceWarning, match="no useful slope"):
        sol = rk.fit(rk.RBF(0.1), X, labels, loss=lambda y, f: jnp.argmax(f) != y, penalty=0, outputs=3)
    assert sol.objective == 0
    assert np.array_equal(np.argmax(sol(X), 1), labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (labels + 1, {"loss": softmax}, "out of bounds in row"),
        (labels + 1, {"loss": rk.losses.Softmax()}, "class numbers from 0 to 2"),
        (np.eye(3)[labels], {"loss": rk.losses.Softmax()}, "argmax"),
        (labels, {"loss": rk.losses.Softmax(), "outputs": None}, "outputs is None"),
        (Y, {"loss": lambda y, f: (y - f) ** 2}, "sum over any outputs"),
        (Y, {"loss": rk.losses.Squared(), "outputs": None}, "pass outputs"),
        (y, {"loss": rk.losses.Squared()}, "needs 3 numbers"),
        (y, {"loss": rk.losses.Pinball([0.1, 0.9])}, "pass outputs=2"),
        (y, {"loss": pinballs, "outputs": 0}, "outputs is 0"),
        (y, {"loss": pinballs, "init": np.zeros(N)}, r"init has shape \(48,\)"),
        (y, {"loss": pinballs, "kernel": [rk.RBF()] * 2}, "lists 2 kernels, but outputs is 3"),
    ],
)
def test_bad_input_is_named(targets, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rk.fit(X=X, y=targets, **({"kernel": rk.RBF(), "penalty": 1e-3, "outputs": 3} | options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "loss", "kind", "separable"),
    [
        (
            Y + 1e4,
            lambda y, f: jnp.sum((y - f) ** 2) + 0.2 * jnp.sqrt(0.1 + (f[0] - f[1]) ** 2),
            "CONVEX",
            False,
        ),
        (labels, lambda y, f: jnp.sum(jnp.maximum(1 + f - f[y], 0) ** 2), "CONVEX", False),
        (Y + 300, lambda y, f: jnp.sqrt(0.01 + jnp.sum((y - f) ** 2)), "CONVEX", False),
        (Y + 100, lambda y, f: jnp.sum((y - f) ** 2) + 0.1 * jnp.abs(f[0] - f[1]), "CONVEX", False),
        (Y, lambda y, f: jnp.sum((y - f) ** 2) + jnp.where(f[0] <= f[1], 0, jnp.inf), "NONSMOOTH", False),
        (Y + 1e4, lambda y, f: jnp.sum(jnp.abs(y - f)), "CONVEX", True),
    ],
)
def test_the_kind_of_a_loss_is_found_at_any_offset(targets, loss, kind, separable):
    found = diagnose(record_loss(loss, targets, None, N, 3), True)
    assert (found.kind.name, bool(found.parts)) == (kind, separable)
