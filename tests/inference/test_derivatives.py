"""`fit` under grad, jacfwd, jit and vmap, against central differences and closed forms."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import N, jit, pinball, rbf, sample, squared

Z = np.random.default_rng(5).normal(size=(4, 2))
LOSSES = {  # Each has a parameter c of its own.
    "squared": lambda y, f, c: c * (y - f) ** 2,
    "logistic": lambda y, f, c: jnp.logaddexp(0, c - y * f),
    "huber": lambda y, f, c: jnp.where(abs(y - f) < c, (y - f) ** 2 / 2, c * (abs(y - f) - c / 2)),
    "hinge": lambda y, f, c: jnp.maximum(0, c - y * f),
    "pinball": lambda y, f, c: jnp.maximum(c * (y - f), (c - 1) * (y - f)),
}


def parameters(**changes):
    X, y, w = (np.asarray(v, float) for v in sample())
    return {"l": np.array([0.9, 1.3]), "lam": 3e-3, "c": 0.3, "X": X, "y": y, "w": w + 0.2} | changes


def summary(sol):
    return jnp.concatenate([sol(Z).ravel(), jnp.stack([sol.objective, sol.norm])])


def assert_derivatives(fn, p, rtol=1e-4, step=1e-5, **compare):
    """Reverse mode against a central difference, along a random direction in each parameter."""
    rng = np.random.default_rng(0)
    value, pull_back = jax.vjp(fn, p)
    rows = [pull_back(jnp.asarray(e))[0] for e in np.eye(len(value))]
    for name, at in p.items():
        direction = rng.normal(size=np.shape(at)) * np.abs(at)
        ahead, behind = (np.asarray(fn(p | {name: at + t * direction})) for t in (step, -step))
        found = [np.sum(row[name] * direction) for row in rows]
        expected = (ahead - behind) / (2 * step)
        assert_allclose(found, expected, rtol, rtol * 1e-2 * np.abs(expected).max() + 1e-9, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_gradients_match_central_differences(name, float64, steps_by):
    def fn(p, rows=slice(None), intercept=True):
        loss = lambda y, f: LOSSES[name](y, f, p["c"])
        options = {"loss": loss, "penalty": p["lam"], "weights": p["w"], "intercept": intercept, "tol": 1e-13}
        return summary(rk.fit(rk.RBF(p["l"]), p["X"][rows], p["y"][rows], **options))

    p = parameters(c=np.array(0.3))
    assert_derivatives(fn, p)
    assert_derivatives(lambda p: fn(p, np.arange(N) % 30, False), p)


@pytest.mark.quick
def test_the_coefficients_move_with_the_lengthscale(precision):
    X, queries = np.arange(4.0), np.array([0.5, 2.5])
    error = lambda k: jnp.mean(
        (rk.fit(k, X, np.sin(X), loss=squared, penalty=0.01)(queries) - np.sin(queries)) ** 2
    )
    for derive in (jax.grad, jax.jacfwd):
        assert_allclose(derive(error)(rk.RBF(1.0)).lengthscale, -0.011901, rtol=1e-4)


def test_derivatives_hold_where_eigenvalues_repeat(precision):
    corners, y = [[0, 0], [1, 0], [0, 1], [1, 1]], np.array([1, 2, 3, 5.0])
    form = lambda ls: y @ rk.fit(rk.RBF(ls), corners, y, loss=squared, penalty=0.1 / 4).alpha
    assert_allclose(jax.grad(form)(jnp.ones(2)), [-1.87462, 7.17807], rtol=1e-4)


PENALTIES = {
    "norm": lambda c: rk.penalties.Norm(0.05 * c),
    "zero": lambda c: rk.penalties.Norm(5 * c),
    "ball": lambda c: rk.penalties.Ball(5 * c),
    "log": lambda c: lambda r: c + 0.1 * jnp.log1p(c * r**3),
    "corner": lambda c: lambda r: jnp.maximum(r - 5 * c, 0) * c + 1e-3 * c * r,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "penalty"),
    [
        *(("squared", Q) for Q in PENALTIES),
        ("pinball", "zero"),
        pytest.param("pinball", "ball", marks=pytest.mark.full),
    ],
)
def test_any_penalty(name, penalty, float64):
    def fn(p):
        options = {"loss": lambda y, f: LOSSES[name](y, f, 0.3), "penalty": PENALTIES[penalty](p["c"])}
        return summary(rk.fit(rk.RBF(p["l"]), sample()[0], p["y"], intercept=True, **options))

    p = parameters(c=np.array(0.3))
    assert_derivatives(
        fn, {key: p[key] for key in "lcy"}, rtol=3e-3, step=1e-2 if name == "squared" else 1e-4
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, f, c: jax.nn.logsumexp(f) - jax.nn.softmax(jnp.stack([y, c])) @ f,
        lambda y, f, c: jnp.sum(LOSSES["pinball"](y, f, jnp.stack([c, 0.9]))),
    ],
)
@pytest.mark.slow
def test_several_outputs(loss, float64, steps_by):
    def fn(p):
        options = {
            "loss": lambda y, f: loss(y, f, p["c"]),
            "penalty": p["lam"],
            "intercept": True,
            "tol": 1e-13,
        }
        sol = rk.fit([rk.RBF(p["l"]), rk.RBF(2 * p["l"])], sample()[0], p["y"], **options)
        return jnp.append(sol(Z)[:, 0] - sol(Z)[:, 1], sol.objective)

    p = parameters(c=np.array(0.3))
    assert_derivatives(fn, {key: p[key] for key in ("l", "c", "y", "lam")})


@pytest.mark.slow
def test_a_stationary_point_and_an_optax_fit(float64):
    X, y, _ = sample()
    fit = lambda ls, loss, **options: summary(rk.fit(rk.RBF(ls), X, y, loss=loss, penalty=3e-3, **options))
    cauchy = lambda y, f: jnp.log1p(9 * (y - f) ** 2)
    assert_derivatives(lambda p: fit(p["l"], cauchy), {"l": np.array(1.0)}, rtol=1e-2, step=1e-3)
    by_adam, exact = (
        jax.jacfwd(lambda ls, s=s: fit(ls, pinball, solver=s))(1.0) for s in (optax.adam(0.05), None)
    )
    assert_allclose(by_adam, exact, atol=1e-6 * np.abs(exact).max())


@pytest.mark.slow
def test_float32_gradients_agree_with_float64():
    X, y, w = sample()
    gradient = lambda: ravel_pytree(
        jax.grad(
            lambda k, y, w: rk.fit(k, X, y, loss=pinball, penalty=3e-3, weights=w, intercept=True)(Z).sum(),
            (0, 1, 2),
        )(rk.RBF([1.0, 2.0]), jnp.asarray(y, float), jnp.asarray(w))
    )[0]
    single = np.asarray(gradient())
    jax.config.update("jax_enable_x64", True)
    try:
        assert_allclose(single, gradient(), atol=5e-3 * np.abs(single).max())
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.quick
def test_a_weight_of_zero_has_a_derivative(float64):
    X, y, w = sample()
    fn = lambda w: rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-2, weights=w)(Z).sum()
    assert_allclose(jax.grad(fn)(w)[0], (fn(w + 1e-6 * np.eye(N)[0]) - fn(w)) / 1e-6, rtol=1e-3)


@pytest.mark.slow
def test_rows_of_no_weight_may_lie_exactly_on_a_kink(precision):
    """Some copy of a fitted row has its kink where the derivatives are read, and there this loss has none."""
    X, y, _ = sample(n=6)
    y = np.asarray(jnp.asarray(y, float))
    copies = np.concatenate([y + k * np.spacing(y) for k in range(-10, 11)])
    weights = (np.arange(len(copies)) // 6 == 10).astype(float)

    def slope(X, y, **options):
        return jax.grad(lambda ls: rk.fit(rk.RBF(ls), X, y, penalty=1e-2, **options)(Z).sum())(1.0)

    found = slope(np.tile(X, (21, 1)), copies, loss=lambda y, f: jnp.sqrt((y - f) ** 2), weights=weights)
    assert_allclose(found, slope(X, y, loss=rk.losses.Absolute()), rtol=1e-3)


@pytest.mark.slow
def test_what_has_no_derivative_fails_loudly():
    X, y, _ = sample()
    norm = lambda **options: rk.fit(rk.RBF(), X, y, **({"loss": squared, "penalty": 0.1} | options)).norm
    with pytest.raises(ValueError, match=r"jump of penalty.*Ball"):
        jax.grad(lambda R: norm(penalty=lambda r: jnp.where(r <= R, 0, jnp.inf)))(1.0)
    with pytest.raises(ValueError, match="where loss becomes infinite"):
        jax.grad(lambda c: norm(loss=lambda y, f: jnp.where(f <= c, (y - f) ** 2, jnp.inf)))(0.5)
    with pytest.raises(TypeError, match="no useful slope"):
        jax.grad(lambda c: norm(loss=lambda y, f: y * f <= 0, penalty=c))(0.5)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.hessian(lambda c: norm(loss=lambda y, f: jnp.abs(y - f), penalty=c))(1e-3)


@pytest.mark.slow
@pytest.mark.quick
def test_jit_and_vmap_with_everything_traced():
    X, y, w = sample()

    def fn(k, y, power):
        loss = lambda y, f: jnp.abs(y - f) ** power
        sol = rk.fit(k, X, y, loss=loss, penalty=3e-3, weights=w, intercept=True, warn=False)
        return sol(Z).sum(), (sol.status, sol.gap)

    both = jax.value_and_grad(fn, has_aux=True)
    targets = np.stack([y, -y, y, np.where(np.arange(N) == 3, np.nan, y)])
    (values, (status, gaps)), slopes = jit(jax.vmap(both, (None, 0, 0)))(
        rk.RBF(), targets, jnp.array([1, 2, 0.5, 1])
    )
    assert status.tolist() == [rk.Status.CONVERGED] * 2 + [rk.Status.INVALID] * 2
    assert np.isnan([values[2:], gaps[2:], slopes.lengthscale[2:]]).all()
    for i, power in enumerate((1.0, 2.0)):
        (value, _), slope = both(rk.RBF(), targets[i], jnp.array(power))
        assert_allclose([values[i], slopes.lengthscale[i]], [value, slope.lengthscale], rtol=5e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": squared, "penalty": rk.penalties.Ball(2.0)},
        {"loss": squared, "penalty": 1e-2, "solver": optax.adam(0.05)},
        {"loss": rk.losses.Pinball([0.2, 0.8]), "penalty": 1e-2, "outputs": 2},
        {
            "loss": lambda y, f: jax.nn.logsumexp(f) - f[0] * (y > 0) - f[1] * (y <= 0),
            "penalty": 1e-2,
            "outputs": 2,
        },
    ],
)
@pytest.mark.slow
def test_jit_gives_the_same_fit(options):
    X, y, _ = sample()
    fit = lambda k, y: rk.fit(k, X, y, **options)
    sol, expected = jit(fit)(rk.RBF(), y), fit(rk.RBF(), y)
    assert sol.status is rk.Status.CONVERGED
    assert abs(sol.objective - expected.objective) <= sol.gap + expected.gap + 1e-6


@pytest.mark.slow
def test_jit_with_concrete_targets_takes_any_loss_and_checks_the_kernel():
    X, y, _ = sample()
    cauchy = lambda y, f: jnp.log1p((y - f) ** 2)
    fit = lambda c: rk.fit(
        lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2)) - c, X, y, loss=cauchy, penalty=1e-2, warn=False
    )
    compiled = jit(fit)
    assert compiled(0.0).status is rk.Status.STATIONARY
    assert_allclose(compiled(0.0).objective, fit(0.0).objective, rtol=1e-4)
    assert compiled(0.5).status is rk.Status.INVALID


@pytest.mark.slow
def test_gradients_hold_near_interpolation(steps_by):
    X, y, _ = sample()
    for penalty in (1e-9, 0):
        total = lambda s, Q=penalty: rk.fit(rk.RBF(0.1), X, s * y, loss=squared, penalty=Q)(X + 0.05).sum()
        assert_allclose(jax.grad(total)(1.0), total(1.0), rtol=1e-3)  # The fit is linear in y.


@pytest.mark.parametrize("tol", [None, 1e-2])
def test_rows_that_nearly_sit_at_kinks_are_told_apart(tol):
    """The outlier makes tol loose, and some residuals that are not 0 are below 1e-6."""
    x = np.linspace(0, 6, 40)
    y = np.where(np.arange(40) == 7, 1e3, np.sin(2 * x))
    options = {"loss": lambda y, f: jnp.abs(y - f), "intercept": True}
    norm = lambda lam, tol=tol: rk.fit(rk.RBF(0.5), x, y, penalty=lam, tol=tol, **options).norm
    with jax.enable_x64(True):
        expected = float(norm(1e-3 + 1e-8, 1e-13) - norm(1e-3 - 1e-8, 1e-13)) / 2e-8
    assert_allclose([jax.grad(norm)(1e-3), jax.jacfwd(norm)(1e-3)], expected, rtol=1e-3)


def test_a_derivative_in_float64_can_be_batched_transposed_and_compiled():
    X, y, _ = sample()
    K, across = rbf(X), rbf(Z, X)
    expected = across @ np.linalg.inv(K + N * 1e-3 * np.eye(N))
    predict = lambda y: rk.fit(rk.RBF(1.0), X, y, loss=squared, penalty=1e-3)(Z)
    (_, forward), (_, backward), y = jax.linearize(predict, y), jax.vjp(predict, y), jnp.asarray(y)
    assert_allclose(jax.jit(jax.vmap(forward))(jnp.eye(N)).T, expected, atol=1e-5)
    assert_allclose(jax.vmap(jax.jit(backward))(jnp.eye(len(Z)))[0], expected, atol=1e-5)
    assert_allclose(jax.jacfwd(predict)(y), expected, atol=1e-5)
    assert_allclose(jax.jacrev(predict)(y), expected, atol=1e-5)


@pytest.mark.slow
def test_the_gap_covers_the_rounded_model_of_a_compiled_derivative():
    X, y, _ = sample()
    absolute, K = lambda y, f: jnp.abs(y - f), rbf(X.astype(np.float32).astype(float))

    def norm(radius):
        sol = rk.fit(rk.RBF(), X.astype(np.float32), y, loss=absolute, penalty=rk.penalties.Ball(radius))
        return sol.norm, sol

    both = jax.jit(jax.grad(norm, has_aux=True))
    for radius in (0.5, 1.0, 2.0, 4.0):
        (slope, sol), w = both(radius), cp.Variable(len(X))
        cost = cp.sum(cp.abs(y - np.linalg.cholesky(K + 1e-13 * np.eye(len(X))) @ w)) / len(y)
        least = cp.Problem(cp.Minimize(cost), [cp.norm(w) <= radius]).solve(cp.CLARABEL)
        alpha = np.asarray(sol.alpha, float)
        assert sol.converged and abs(slope - 1) < 1e-5 and alpha @ K @ alpha <= radius**2
        assert np.abs(y - np.asarray(sol(X))).mean() - least <= sol.gap < 1e-4


@pytest.mark.slow
def test_a_steep_penalty_is_not_a_corner(float64):
    X, y, _ = sample()
    norm = lambda c: (
        rk.fit(rk.RBF(), X, y, loss=squared, penalty=lambda r: c * jnp.maximum(r - 2, 0) ** 2).norm
    )
    slope = jax.grad(norm)(jnp.array(2.0))
    assert_allclose(slope, (norm(jnp.array(2.1)) - norm(jnp.array(1.9))) / 0.2, rtol=0.02)


def test_a_slight_penalty_is_not_a_jump():
    X, y, _ = sample()
    fit = lambda t, Q: rk.fit(rk.RBF(1.0), X, y, loss=squared, penalty=Q(t), centers=X[:3])(Z)
    own, built_in = (jax.jacfwd(fit)(1e-8, Q) for Q in (lambda t: lambda r: t * r, rk.penalties.Norm))
    Phi = np.linalg.solve(root := np.linalg.cholesky(rbf(X[:3])), rbf(X[:3], X)).T
    w = np.linalg.lstsq(Phi, y)[0]
    expected = -rbf(Z, X[:3]) @ np.linalg.solve(root.T, np.linalg.solve(2 * Phi.T @ Phi / N, w))
    assert_allclose([own, built_in], [expected / np.linalg.norm(w)] * 2, rtol=1e-2)
