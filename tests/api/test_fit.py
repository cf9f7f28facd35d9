"""The arguments and the result of `fit`, and `objective`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC

import jaxrkhs as rk
from jaxrkhs.operators.design import Design
from jaxrkhs.operators.span import Stored, Streamed
from tests.helpers import CASES, N, hinge, optimum, pinball, rbf, real_data, sample, squared

X, y, _ = sample()


def fit(**options):
    return rk.fit(rk.RBF(), X, y, **({"loss": pinball, "penalty": 1e-3} | options))


def test_matches_scikit_learn_beyond_the_rank_of_the_preconditioner(precision):
    X, y, _ = sample(n=2500)
    ridge = KernelRidge(alpha=2500 * 1e-4, kernel="rbf", gamma=50).fit(X.astype(float), y)
    sol = rk.fit(rk.RBF(0.1), X, y, loss=squared, penalty=1e-4)
    assert sol.gap <= 3e-6 * sol.objective
    assert_allclose(sol(X[:99] + 0.01), ridge.predict(X[:99] + 0.01), atol=2e-3)
    svm = SVC(C=1 / (2 * 2500 * 1e-4), gamma=50, tol=1e-6).fit(X, np.sign(y))
    sol = rk.fit(rk.RBF(0.1), X, np.sign(y), loss=hinge, penalty=1e-4, intercept=True, tol=1e-5)
    assert_allclose(sol(X[:99] + 0.01), svm.decision_function(X[:99] + 0.01), atol=1e-2)


@pytest.mark.quick
def test_the_fields_of_a_solution():
    sol = fit(intercept=True, penalty=lambda r: 1e-3 * r**2)
    alpha, K = np.asarray(sol.alpha, float), rbf(X)
    assert_allclose(sol(X), K @ alpha + float(sol.intercept), atol=1e-4)
    assert_allclose([sol.norm, sol.function.norm()], np.sqrt(alpha @ K @ alpha), rtol=1e-4)
    assert_allclose(sol.objective, np.mean(pinball(y, sol(X))) + sol.penalty(sol.norm), rtol=1e-4)
    assert (sol.lam, sol.kernel.lengthscale) == (np.float32(1e-3), 1)
    assert sol.status is rk.Status.CONVERGED
    assert "within tol" in sol.status.message
    assert_array_equal(sol.history.step[: sol.steps + 2], [*range(sol.steps + 1), -1])
    assert sol.history.gap[sol.steps] == sol.gap
    assert "kernel=RBF(lengthscale=1.0), lam=0.001" in repr(sol)

    passed = jax.jit(lambda sol: sol)(sol)
    assert passed.status is rk.Status.CONVERGED
    assert_allclose(jax.jit(lambda sol, X: sol(X))(passed, X), sol(X), atol=1e-5)


def test_a_fit_that_is_cut_short_warns_at_the_callers_line():
    with pytest.warns(rk.ConvergenceWarning, match="reached max_steps.*Raise max_steps") as caught:
        sol = fit(max_steps=1)
    assert caught[0].filename == __file__
    assert (bool(sol.converged), sol.status, int(sol.steps)) == (False, rk.Status.MAX_STEPS, 1)


def test_weights_drop_and_repeat_rows(float64):
    counts = np.arange(N) % 3
    logged = lambda y, f: jnp.abs(jnp.log(y) - f)
    targets = np.where(counts == 0, -1, np.exp(y))  # The loss is NaN on the dropped rows.
    options = {"loss": logged, "penalty": 1e-3, "intercept": True}
    weighted = rk.fit(rk.RBF(), X, targets, weights=counts, **options)
    repeated = rk.fit(rk.RBF(), X.repeat(counts, 0), targets.repeat(counts), **options)
    assert_allclose(weighted(X), repeated(X), atol=1e-4)
    assert not np.any(weighted.alpha[counts == 0])


def test_a_warm_start_saves_steps_and_a_bad_one_does_no_harm(dtype):
    cold = fit(intercept=True, tol=1e-4)
    assert fit(intercept=True, tol=1e-3, init=cold).steps == 0
    near = fit(intercept=True, tol=1e-4, penalty=1.01e-3, init=cold)
    assert near.steps < cold.steps
    assert_allclose(fit(intercept=True, init=1e4 * y).objective, cold.objective, rtol=2e-4)


def test_a_small_memory_streams_to_the_same_answer(float64, monkeypatch):
    spans, build = [], Design.build
    monkeypatch.setattr(Design, "build", lambda *a, **k: spans.extend(built := build(*a, **k)) or built)
    streamed, stored = fit(memory=8 * N * N, tol=1e-10), fit(tol=1e-10)
    assert [type(each.span) for each in spans] == [Streamed, Stored]
    best = optimum(rbf(X), lambda f: CASES["pinball"].convex(y.astype(float), f), 1e-3)
    assert_allclose([streamed.objective, stored.objective], best, rtol=1e-7)
    assert_allclose(streamed(X + 0.1), stored(X + 0.1), atol=1e-4)


def test_the_default_key_is_fixed():
    assert_array_equal(fit().alpha, fit().alpha)
    assert_allclose(fit(key=jax.random.key(3)).objective, fit(key=5).objective, rtol=1e-4)


def test_progress_is_silent_unless_asked_for(capsys):
    fit()
    assert capsys.readouterr() == ("", "")
    fit(progress=True)
    assert "gap" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "adam"}, "solver is 'adam'"),
        ({"solver": optax.adam}, "solver is <function adam"),
        ({"tol": -1}, "tol is -1"),
        ({"max_steps": 2.5}, "max_steps is 2.5"),
        ({"intercept": 0.5}, "intercept is 0.5"),
        ({"init": np.ones(3)}, r"init has shape \(3,\)"),
        ({"key": "a"}, "key is 'a'"),
        ({"memory": 8}, "memory allows 8.0 B"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)


@pytest.mark.quick
def test_objective_and_its_derivatives(float64):
    K, alpha, w = rbf(X), np.cos(np.arange(N)), sample()[2]
    J = lambda alpha, Q: rk.objective(
        rk.RBF(), X, y, alpha, loss=squared, penalty=Q, weights=w, intercept=0.5
    )
    share, residual = w / w.sum(), K @ alpha + 0.5 - y
    assert_allclose(J(alpha, lambda r: 3 * r), share @ residual**2 + 3 * np.sqrt(alpha @ K @ alpha))
    assert_allclose(jax.jit(jax.grad(J))(alpha, 0.1), 2 * K @ (share * residual + 0.1 * alpha))
    assert_allclose(jax.hessian(J)(0 * alpha, 0.1), 2 * K * share @ K + 0.2 * K, atol=1e-12)
    assert np.isfinite(jax.grad(J)(0 * alpha, lambda r: 3 * r)).all()


def test_objective_is_differentiable_in_the_loss_and_the_targets(float64):
    J = lambda c, y: rk.objective(
        rk.RBF(), X, y, np.zeros(N), loss=lambda y, f: c * (y - f) ** 2, penalty=1.0
    )
    by_c, by_y = jax.grad(J, (0, 1))(2.0, y.astype(float))
    assert_allclose(by_c, np.mean(y.astype(float) ** 2))
    assert_allclose(by_y, 4 * y.astype(float) / N)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "lam", "least"), [(256, 2e-3, 0.78), pytest.param(17000, 3e-6, 0.88, marks=pytest.mark.full)]
)
def test_hinge_on_magic(n, lam, least):
    data = real_data("magic", n)
    sol = rk.fit(rk.RBF(2.0), data.X, data.y, loss=hinge, penalty=lam)
    assert sol.converged
    assert np.mean(np.sign(sol(data.X_test)) == data.y_test) >= least
