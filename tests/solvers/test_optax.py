"""optax optimisers as solvers."""

import numpy as np
import optax
import pytest

import jaxrkhs as rk
from tests.helpers import CASES, N, fit_quietly, optimum, pinball, rbf, real_data, sample, squared

OPTIMISERS = {
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "sgd": optax.sgd(0.1, momentum=0.9),
    "chain": optax.chain(optax.clip_by_global_norm(10.0), optax.adam(optax.cosine_decay_schedule(0.1, 2000))),
}


@pytest.mark.slow
@pytest.mark.parametrize("solver", OPTIMISERS)
@pytest.mark.parametrize("name", ["logistic", pytest.param("hinge", marks=pytest.mark.quick)])
def test_converges_with_a_valid_and_useful_gap(name, solver):
    case = CASES[name]
    X, y, weights = sample(case.targets, singular=True)
    for options in ({}, {"weights": weights, "intercept": True}):
        best = optimum(rbf(X), lambda f: case.convex(y, f), 1e-3, **options)
        options |= {"loss": case.loss, "penalty": 1e-3, "solver": OPTIMISERS[solver]}
        assert rk.fit(rk.RBF(), X, y, **options).objective <= best / (1 - 1e-3) + 1e-5
        for steps in (1, 7, 50):
            sol = fit_quietly(rk.RBF(), X, y, max_steps=steps, **options)
            assert sol.objective - best <= sol.gap + 1e-6
            assert sol.converged or sol.gap <= 10 * (sol.objective - best)
        del options["solver"]
        recomputed = rk.objective(rk.RBF(), X, y, sol.alpha, **(options | {"intercept": sol.intercept}))
        np.testing.assert_allclose(recomputed, sol.objective, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_the_learning_rate_needs_no_units(scale):
    X, y, _ = sample()
    assert rk.fit(
        rk.RBF(), X, scale * y, loss=pinball, penalty=1e-3 / scale, solver=optax.adam(0.05)
    ).converged


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("name", ["squared", "pinball"])
def test_certifies_beyond_the_rank_of_the_factor(name, solver):
    X, y, _ = sample()
    K, case = rbf(X, lengthscale=0.2), CASES[name]
    assert np.linalg.matrix_rank(K, 1e-3) > 0.75 * N
    memory = 4 * N * N  # Room for a factor of rank N / 4.
    sol = rk.fit(rk.RBF(0.2), X, y, loss=case.loss, penalty=1e-3, solver=OPTIMISERS[solver], memory=memory)
    assert sol.objective - optimum(K, lambda f: case.convex(y, f), 1e-3) <= sol.gap <= 1.1e-3 * sol.objective


@pytest.mark.slow
def test_the_result_is_the_optimisers_own():
    X, y, _ = sample()
    with pytest.warns(rk.ConvergenceWarning, match="stopped moving"):
        sol = rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, solver=optax.sgd(0.0))
    assert sol.status == rk.Status.STUCK
    assert not np.any(sol.alpha)


@pytest.mark.slow
def test_divergence_returns_the_best_iterate():
    X, y, _ = sample()
    with pytest.warns(rk.ConvergenceWarning, match="Lower the learning rate"):
        sol = rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, solver=optax.sgd(1e6))
    assert sol.status == rk.Status.DIVERGED
    assert sol.objective <= np.mean(y**2) + 1e-6


@pytest.mark.slow
def test_float32_rounding_is_not_exploited():
    X, y, _ = sample("signs", n=300)
    options = {"loss": CASES["logistic"].loss, "penalty": 1e-5, "intercept": True}
    sol = rk.fit(rk.RBF(), X, y, solver=optax.adam(0.05), **options)
    alpha = np.asarray(sol.alpha, float)
    np.testing.assert_allclose(sol.norm, np.sqrt(alpha @ rbf(X) @ alpha), rtol=1e-2)


@pytest.mark.slow
def test_a_warm_start_continues():
    X, y, _ = sample()
    options = {"loss": pinball, "penalty": 1e-3, "intercept": True, "solver": optax.adam(0.05)}
    early = fit_quietly(rk.RBF(), X, y, max_steps=30, **options)
    later = rk.fit(rk.RBF(), X, y, init=early, **options)
    np.testing.assert_allclose(later.history.objective[0], early.objective, rtol=1e-5)
    assert later.objective < early.objective


@pytest.mark.full
def test_real_data_with_a_factor_below_the_rank():
    X, y, *_ = real_data("kin40k", 2300)
    expected = rk.fit(rk.RBF(1.5), X, y, loss=pinball, penalty=1e-4)
    sol = rk.fit(rk.RBF(1.5), X, y, loss=pinball, penalty=1e-4, solver=optax.adam(0.05))
    assert abs(sol.objective - expected.objective) <= max(sol.gap, expected.gap)
