"""optax optimisers as solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from jaxrkhs.solvers.optax.adapter import adapt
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


SGD = optax.sgd(0.3)
UNUSUAL = {
    "lookahead": optax.lookahead(SGD, 3, 0.5),
    "sophia": optax.contrib.sophia(0.005, weight_decay=0, update_interval=1),
    "opaque sam": optax.contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True),
    "sam in a chain": optax.chain(optax.clip(10.0), optax.contrib.sam(SGD, optax.sgd(0.01))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_optimisers_with_their_own_conventions_converge(name, precision):
    X, y, _ = sample()
    sol = rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, solver=UNUSUAL[name])
    assert sol.objective - rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3).objective <= sol.gap


def steps_down_a_parabola(optimiser, count):
    """θ after some steps on θ²/2 from θ = 1."""
    (init, update), value_fn = adapt(optimiser, "solver"), lambda theta: jnp.sum(theta**2) / 2

    def step(_, carry):
        theta, state = carry
        change, state = update(theta, state, theta, value=value_fn(theta), grad=theta, value_fn=value_fn)
        return theta + change, state

    return jax.jit(lambda theta: jax.lax.fori_loop(0, count, step, (theta, init(theta)))[0])(np.ones(2))


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("lookahead", 6, ((1 + 0.7**3) / 2) ** 2),
        ("opaque sam", 1, 1 - 0.3 * 1.01),
        ("sam in a chain", 2, 1 - 0.3 * 1.01),
    ],
)
def test_optimisers_with_their_own_conventions_take_their_own_steps(name, count, expected, dtype):
    np.testing.assert_allclose(steps_down_a_parabola(UNUSUAL[name], count), expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("optimiser", "need"),
    [
        (UNUSUAL["sophia"], "second derivatives"),
        (optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), "a gradient for each example"),
        (optax.lookahead(optax.polyak_sgd(), 3, 0.5), "'value'.*pass none of these"),
    ],
)
def test_an_optimiser_that_cannot_run_says_what_it_needs(optimiser, need):
    with pytest.raises(TypeError, match=f"^solver .*{need}"):
        steps_down_a_parabola(optimiser, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "memory"), [(N, 4 * N * N), pytest.param(2300, None, marks=pytest.mark.full)])
def test_real_data_with_a_factor_below_the_rank(n, memory):
    X, y, *_ = real_data("kin40k", n)
    expected = rk.fit(rk.RBF(1.5), X, y, loss=pinball, penalty=1e-4)
    sol = rk.fit(rk.RBF(1.5), X, y, loss=pinball, penalty=1e-4, solver=optax.adam(0.05), memory=memory)
    assert abs(sol.objective - expected.objective) <= max(sol.gap, expected.gap)
