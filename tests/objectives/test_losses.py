"""Users' losses and targets: what is accepted, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import CASES, N, fit_quietly, rbf, sample, squared

X, y, _ = sample()
signs = np.sign(y)


def fit(y, loss, **options):
    return rk.fit(rk.RBF(), X, y, **({"loss": loss, "penalty": 1e-2} | options))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.built_in])
def test_built_in_losses_match_their_formulas(name, dtype):
    case = CASES[name]
    targets, f = sample(case.targets)[1].astype(dtype), np.linspace(-3, 3, N, dtype=dtype)
    assert_allclose(
        case.built_in()(targets, f),
        case.convex(targets.astype(float), f.astype(float)).value,
        rtol=1e-5,
        atol=1e-6,
    )
    assert fit(targets, case.built_in()).converged


def test_zero_one_counts_a_tie_as_an_error():
    assert_allclose(rk.losses.ZeroOne()(np.array([1, 1, -1]), np.array([0.0, 2, 2])), [1, 0, 1])


@pytest.mark.quick
@pytest.mark.parametrize("solver", [None, optax.lbfgs()])
def test_a_wrong_slope_at_a_kink_of_the_formula(solver, dtype):
    stable = lambda y, f: jnp.maximum(f, 0) - f * y + jnp.log1p(jnp.exp(-jnp.abs(f)))
    sol, expected = fit(y > 0, stable, solver=solver, tol=1e-6), fit(signs, rk.losses.Logistic())
    assert_allclose(sol.objective, expected.objective, rtol=1e-5)
    assert_allclose(sol(X), expected(X), atol=1e-2)


@jax.custom_vjp
def opaque_square(r):
    return r**2


opaque_square.defvjp(lambda r: (r**2, r), lambda r, g: (2 * r * g,))
p = jax.nn.sigmoid
SPELLINGS = {
    "root": (y, lambda y, f: jnp.sqrt((y - f) ** 2), rk.losses.Absolute),
    "where": (y, lambda y, f: jnp.where(y > f, (y - f) ** 1.5, (f - y) ** 1.5), lambda: CASES["power"].loss),
    "expanded": (y, lambda y, f: f * f - 2 * y * f + y * y, rk.losses.Squared),
    "custom_vjp": (y, lambda y, f: opaque_square(y - f), rk.losses.Squared),
    "optax": (y, lambda y, f: optax.huber_loss(f, y, delta=0.2), lambda: rk.losses.Huber(0.2)),
    "entropy": (
        signs,
        lambda y, f: -(1 + y) / 2 * jnp.log(p(f)) - (1 - y) / 2 * jnp.log(1 - p(f)),
        rk.losses.Logistic,
    ),
    "relu": (signs, lambda y, f: jax.nn.relu(1 - y * f), rk.losses.Hinge),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_spelling_of_a_loss_does_not_matter(name):
    targets, loss, plain = SPELLINGS[name]
    sol, expected = (fit(targets, each, intercept=True, penalty=1e-3) for each in (loss, plain()))
    assert_allclose(sol.objective, expected.objective, rtol=1e-4)


@pytest.mark.quick
def test_a_changed_variable_changes_the_fit():
    pinball = lambda y, f: jnp.maximum(tau * (y - f), (tau - 1) * (y - f))
    for tau in (0.1, 0.5, 0.9):
        assert_allclose(fit(y, pinball).objective, fit(y, rk.losses.Pinball(tau)).objective, rtol=1e-5)


def test_targets_in_any_container():
    expected = rbf(X) @ np.linalg.solve(rbf(X) + N * 1e-2 * np.eye(N), y)
    for targets, loss in [
        (y[:, None], squared),
        (y[:, None], rk.losses.Squared()),
        (y.tolist(), squared),
        (pd.Series(y), squared),
        (pd.DataFrame({"a": y}), squared),
        (pd.DataFrame({"a": y, "off": np.zeros(N, bool)}), lambda y, f: ~y["off"] * (y["a"] - f) ** 2),
        ((y + 1, np.ones(N, np.uint8)), lambda y, f: (-y[1] + y[0] - f) ** 2),
        (np.stack([y, y], 1), lambda y, f: jnp.mean((y - f) ** 2)),
        (np.arange(N), lambda i, f: (jnp.asarray(y)[i] - f) ** 2),
    ]:
        assert_allclose(fit(targets, loss)(X), expected, atol=1e-3)


@pytest.mark.parametrize(
    "loss",
    [lambda y, f: max(0, 1 - y * f), lambda y, f: y - f if y > f else f - y, lambda y, f: np.exp(f) - y * f],
)
def test_python_and_numpy_in_a_loss(loss):
    with pytest.raises(TypeError, match=r"loss uses.*jnp.maximum.*jnp.where.*jnp.exp"):
        fit(y, loss)


@pytest.mark.parametrize(
    "loss",
    [lambda f, y: abs(y - f), optax.huber_loss, optax.sigmoid_binary_cross_entropy, lambda y_pred, y_true: 0],
)
def test_swapped_parameters_are_refused(loss):
    with pytest.raises(TypeError, match=r"lambda y, f: \w+\(f, y\)"):
        fit(y, loss)


@pytest.mark.parametrize(
    ("targets", "loss"),
    [
        (y, lambda y, f: jnp.log1p((y - f) ** 2)),
        (y + 1000, lambda y, f: 1 - jnp.maximum(1 - (y - f) ** 2, 0) ** 3),
        (y * 1e-6, lambda y, f: jnp.abs(y - f) ** 0.95),
        (y, lambda y, f: jnp.where(abs(y - f) < 50, (y - f) ** 2, 0)),
        (signs, lambda y, f: jnp.clip(1 - y * f, 0, 2)),
        (signs, lambda y, f: y * f <= 0),
        (y, lambda y, f: jnp.round(y - f) ** 2),
        (y, lambda y, f: (y - jax.lax.stop_gradient(f)) ** 2),
        (y, lambda y, f: -((y - f) ** 2)),
        (y, lambda y, f: abs(y - f) + 0.05 * (f > y)),
    ],
)
def test_a_loss_that_is_not_convex_never_gets_a_gap(targets, loss):
    sol = fit_quietly(rk.RBF(), X, targets, loss=loss, penalty=1e-2, max_steps=100)
    assert np.isnan(sol.gap)
    assert sol.status is not rk.Status.CONVERGED


def spoiled(values, value):
    return np.where(np.arange(N) == 17, value, values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(spoiled(y, np.nan), squared), "y has nan in row 17"),
        (lambda: fit({"a": spoiled(y, -np.inf)}, squared), r"y\['a'\] has -inf in row 17"),
        (lambda: fit(y[1:], squared), "X has 48 rows, but y has 47"),
        (lambda: fit(y, squared, weights=spoiled(1, np.inf)), "weights has inf in row 17"),
        (lambda: fit(y, squared, weights=spoiled(1, -1)), "weights has -1.0 in row 17"),
        (lambda: fit(y, squared, weights=np.zeros(N)), "weights is zero in every row"),
        (lambda: fit(y, squared, weights=[1, 2]), r"weights has shape \(2,\), but X has 48"),
        (
            lambda: fit(spoiled(1, -3), lambda y, f: (jnp.log(y) - f) ** 2),
            r"loss returned nan for row 17 \(y=-3",
        ),
        (
            lambda: fit(y, lambda y, f: jnp.where(f > 0.3, jnp.nan, (y - f) ** 2)),
            r"becomes nan just beyond row \d",
        ),
        (lambda: fit(y, lambda y, f: (X[:, 0] - f) ** 2), "must return one real number"),
        (lambda: fit(y, lambda f: f**2), r"called as loss\(y, f\)"),
        (lambda: fit(y, rk.losses.Squared), "Pass an instance"),
        (lambda: fit(spoiled(signs, 0), rk.losses.Hinge()), "y has 0.0 in row 17, but Hinge"),
        (lambda: fit(spoiled(signs, 2), rk.losses.Logistic()), "y has 2.0 in row 17, but Logistic"),
        (lambda: fit(spoiled(1, -1), rk.losses.Poisson()), "y has -1 in row 17, but Poisson"),
        (lambda: rk.losses.Pinball(90), "tau is 90"),
        (lambda: rk.losses.Huber(0), "delta is 0"),
        (lambda: fit(y, squared, penalty=-1e-3), r"penalty \(λ\) is -0.001"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_targets_that_float32_cannot_hold_warn_under_jit():
    with pytest.warns(rk.PrecisionWarning, match="Subtract an offset from y"):
        jax.jit(lambda a: rk.objective(rk.RBF(), X, 1e8 + y.astype(float), a, loss=squared, penalty=1.0))(
            0 * y
        )


def test_labels_are_checked_under_grad_too():
    J = lambda y: rk.objective(rk.RBF(), np.arange(3.0), y, np.zeros(3), loss=rk.losses.Hinge(), penalty=0.1)
    with pytest.raises(ValueError, match="needs labels"):
        jax.grad(J)(np.float32([0, 1, 1]))
