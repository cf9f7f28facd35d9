"""Derivatives of fits on centres or in features, against the same fits written out in NumPy."""

import warnings

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import jit, rbf, squared

rng = np.random.default_rng(0)
X = rng.normal(size=(3000, 2)) + np.array([0, 10])
Y = X.sum(1) + rng.normal(size=len(X))
CENTRES = np.stack(np.meshgrid(*[np.linspace(-2, 2, 4)] * 2), -1).reshape(-1, 2) + np.array([0, 10])


def features(X, centres, scale):
    if centres is None:
        return X / scale
    inner, across = rbf(centres / scale), rbf(centres / scale, X / scale)
    return np.linalg.solve(np.linalg.cholesky(inner), across).T


def ridge(Phi, y, lam):
    """The first ten predictions, and the norm."""
    centred = Phi - Phi.mean(0)
    w = np.linalg.solve(centred.T @ centred / len(y) + lam * np.eye(Phi.shape[1]), centred.T @ y / len(y))
    return np.append(centred[:10] @ w + y.mean(), np.linalg.norm(w))


def fitted(X, y, centres, scale, lam, loss=squared):
    kernel = rk.Linear() * scale**-2 if centres is None else rk.RBF(scale)
    sol = rk.fit(kernel, X, y, loss=loss, penalty=lam, intercept=True, centers=centres)
    return jnp.append(sol(X[:10]), sol.norm)


def assert_slopes(found, fn, at, step, share):
    """In the scale and in λ, to a share of the largest.

    As λ falls, a linear fit ceases to depend on the scale. That slope is then the difference of two terms as
    large as the predictions, and keeps their rounding.
    """
    for slope, move, rounding in zip(found, np.eye(2), (1e-5, 0), strict=True):
        expected = (fn(*at * (1 + step * move)) - fn(*at * (1 - step * move))) / (2 * step * (at @ move))
        for part in (slice(-1), slice(-1, None)):
            allowed = share * np.abs(expected[part]).max() + rounding * np.abs(fn(*at)[part]).max()
            assert_allclose(slope[part], expected[part], atol=allowed)


@pytest.mark.slow
@pytest.mark.parametrize("centres", [None, CENTRES], ids=["features", "centres"])
@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "jit"])
def test_a_small_penalty_costs_no_digits(centres, compiled):
    """Nearly all of α then lies in K's null space."""
    slopes = jax.jacfwd(lambda *p: fitted(X, Y, centres, *p), (0, 1))
    slopes = jit(slopes) if compiled else slopes
    for lam in (0.1, 1e-5, 1e-8):
        expected = lambda scale, lam: ridge(features(X, centres, scale), Y, lam)
        assert_slopes(slopes(1.0, lam), expected, np.array([1, lam]), 1e-3, 2e-3)


@pytest.mark.slow
def test_second_derivatives(float64):
    total = lambda p: fitted(X, Y, CENTRES, *jnp.exp(p)).sum()
    expected = lambda p: ridge(features(X, CENTRES, np.exp(p[0])), Y, np.exp(p[1])).sum()
    at, moves = np.array([0, -7.0]), 1e-3 * np.eye(2)
    second = lambda a, b: sum(s * t * expected(at + s * a + t * b) for s in (1, -1) for t in (1, -1)) / 4e-6
    assert_allclose(jax.hessian(total)(at), [[second(a, b) for a in moves] for b in moves], rtol=1e-3)


@pytest.mark.slow
def test_centres_beyond_the_preconditioners_rank():
    wide = rng.normal(size=(3000, 6))
    y, centres = np.sin(wide.sum(1)), wide[:1200]
    found = jax.jacfwd(lambda *p: fitted(wide, y, centres, *p), (0, 1))(1.0, 1e-5)
    expected = lambda scale, lam: ridge(features(wide, centres, scale), y, lam)
    assert_slopes(found, expected, np.array([1, 1e-5]), 1e-3, 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("centres", [None, CENTRES], ids=["features", "centres"])
@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "jit"])
def test_rows_at_kinks(centres, compiled):
    own, y = X[:300], Y[:300]

    def expected(scale, lam):
        Phi = features(own, centres, scale)
        w, b = cp.Variable(Phi.shape[1]), cp.Variable()
        cost = cp.sum(cp.abs(y - Phi @ w - b)) / len(y) + lam * cp.sum_squares(w)
        cp.Problem(cp.Minimize(cost)).solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
        return np.append(Phi[:10] @ w.value + b.value, np.linalg.norm(w.value))

    slopes = jax.jacfwd(lambda *p: fitted(own, y, centres, *p, lambda y, f: jnp.abs(y - f)), (0, 1))
    slopes = jit(slopes) if compiled else slopes
    lam = 0.3 if centres is None else 1e-3
    assert_slopes(slopes(1.0, lam), expected, np.array([1, lam]), 1e-4, 1e-2)


def least_absolute(Phi, y, lam, signs):
    """The first ten predictions and the norm, given the residuals' signs, which must prove optimal."""
    at, scale = signs == 0, 2 * lam * len(y)
    pull, ones = Phi.T @ signs, np.ones((at.sum(), 1))
    system = np.block([[Phi[at] @ Phi[at].T / scale, ones], [ones.T, np.zeros((1, 1))]])
    *slopes, b = np.linalg.solve(system, np.append(y[at] - Phi[at] @ pull / scale, -signs.sum()))
    w = (pull + Phi[at].T @ slopes) / scale
    assert np.abs(slopes).max() < 1 and (np.sign(y - Phi @ w - b) == signs)[~at].all()
    return np.append(Phi[:10] @ w + b, np.linalg.norm(w))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "m", "lam", "compiled", "memory"),
    [(3000, 0, 1e-5, False, None), (5000, 100, 1e-5, True, None), (20000, 300, 1e-2, False, 8e7)],
)
def test_many_rows_settle_at_their_kinks(n, m, lam, compiled, memory):
    """At the usual tol, too many rows seem to sit there. The memory has no room for all the features."""
    own = np.random.default_rng(1).normal(size=(n, 5)).astype(np.float32)
    X, y = own[:, :4], np.sin(2 * own[:, 0]) + 0.3 * own[:, 4]
    centres, absolute = X[:m] if m else None, lambda y, f: jnp.abs(y - f)
    fit = lambda scale, lam, **options: rk.fit(
        rk.RBF(scale), X, y, loss=absolute, penalty=lam, intercept=True, centers=centres, **options
    )
    with jax.enable_x64():
        residual = y - np.asarray(fit(1.0, lam, tol=1e-13)(X))
    signs, wide = np.sign(residual) * (np.abs(residual) > 1e-7), X.astype(float)

    def expected(scale, lam):
        Phi = (
            features(wide, wide[:m], scale)
            if m
            else np.linalg.cholesky(rbf(wide / scale) + 1e-12 * np.eye(n))
        )
        return least_absolute(Phi, y.astype(float), lam, signs)

    def results(*p):
        sol = fit(*p, memory=memory)
        return jnp.append(sol(X[:10]), sol.norm)

    found = jax.jacfwd(jit(results) if compiled else results, (0, 1))(1.0, lam)
    assert_slopes(found, expected, np.array([1, lam]), 1e-6, 1e-2)


@pytest.mark.slow
def test_a_users_kernel_of_low_rank_on_many_rows():
    """Rounding in a K of float32 would act as many more features."""
    own, lam = X - X.mean(0), 1e-5
    fit = lambda scale: rk.fit(
        lambda x, z: x @ z / scale**2, own, Y, loss=squared, penalty=lam, intercept=True
    )
    norm = lambda scale: ridge(own / scale, Y, lam)[-1]
    assert_allclose(
        jax.grad(lambda scale: fit(scale).norm)(1.0), (norm(1.001) - norm(0.999)) / 0.002, rtol=1e-4
    )


@pytest.mark.slow
def test_the_derivative_of_a_compiled_fit_has_the_centres_that_it_kept():
    own, y = X[:300, :1], np.sin(2 * X[:300, 0])

    def results(*p):
        sol = rk.fit(rk.RBF(p[0]), own, y, loss=squared, penalty=p[1], intercept=True, centers=own[:30])
        return jnp.append(sol(own[:10]), sol.norm), sol.alpha

    with pytest.warns(rk.PrecisionWarning, match="In float32, .* of the centers"):
        found, alpha = jax.jacfwd(jit(results), (0, 1), has_aux=True)(1.0, 1e-2)
        jax.effects_barrier()
    expected = lambda scale, lam: ridge(features(own, own[:30][np.asarray(alpha) != 0], scale), y, lam)
    assert_slopes(found, expected, np.array([1, 1e-2]), 1e-3, 1e-2)


@pytest.mark.slow
def test_a_compiled_fit_warns_of_centres_that_it_leaves_out_but_not_of_repeats():
    own, y = X[:300, :1], np.sin(2 * X[:300, 0])
    fit = jit(lambda Z: rk.fit(rk.RBF(1.0), own, y, loss=squared, penalty=1e-2, centers=Z).alpha)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kept = [np.count_nonzero(fit(Z)) for Z in (np.arange(30.0)[:, None] % 3, own[:30])]
        jax.effects_barrier()
    assert kept[0] == 3
    assert [str(each.message).split(" of ")[0] for each in caught] == [f"In float32, {30 - kept[1]}"]


@pytest.mark.slow
def test_many_quantiles_on_centres_move_as_each_does_alone():
    own, y, taus = X[:600], Y[:600], np.linspace(0.1, 0.9, 3) + 1e-4

    def total(scale, tau):
        loss, outputs = rk.losses.Pinball(tau), len(tau) if np.ndim(tau) else None
        options = {"penalty": 1e-3, "intercept": True, "centers": CENTRES, "outputs": outputs}
        return rk.fit(rk.RBF(scale), own, y, loss=loss, **options)(own[:10]).sum(0)

    assert_allclose(jax.jacfwd(total)(1.0, taus), [jax.grad(total)(1.0, tau) for tau in taus], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "jit"])
def test_a_scale_or_an_offset_of_zero_has_a_derivative(compiled):
    own, y = X[:120] - X.mean(0), Y[:120]

    def total(p):
        kernel = p[0] * rk.Linear() + rk.Polynomial(2, p[1])
        return rk.fit(kernel, own, y, loss=squared, penalty=0.1)(own[:10]).sum()

    def expected(p):
        K = p[0] * own @ own.T + (own @ own.T + p[1]) ** 2
        return K[:10].sum(0) @ np.linalg.solve(K + 0.1 * len(y) * np.eye(len(y)), y)

    slopes = [(expected(move) - expected(-move)) / 2e-6 for move in 1e-6 * np.eye(2)]
    assert_allclose((jit(jax.grad(total)) if compiled else jax.grad(total))(jnp.zeros(2)), slopes, rtol=1e-3)
