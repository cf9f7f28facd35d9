"""A new number of rows compiles nothing, and the rows that pad it never show."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrkhs as rk
from jaxrkhs.core.padding import padded_size, size_for
from jaxrkhs.operators.design import Design
from jaxrkhs.sklearn import KernelClassifier, KernelFeatures, KernelRegressor
from tests.helpers import pinball, rbf, sample, squared

k = rk.RBF()
fit = lambda X, y, **options: rk.fit(k, X, y, **({"loss": pinball, "penalty": 1e-2} | options))
softmax = lambda y, f: jax.nn.logsumexp(f) - f[y]
slow = lambda name: pytest.param(name, marks=pytest.mark.slow)


def functions(X, y):
    f, g = rk.Function(k, X, y), rk.Function(k, X[1:], y[1:])
    return f.norm(), (2 * f - g)(X), f.gradient(X), rk.inner(f, g), f.at(X[0])


def observed(X, y):
    slopes = rk.Term(X[5:], y[5:], loss=pinball, observe=lambda f, x: jax.grad(f)(x)[0])
    options = {"terms": [slopes], "constraints": [rk.constraints.Increasing(X[9:])], "basis": lambda x: x[1]}
    sol = fit(X, y, intercept=True, **options)
    return fit(X, y, intercept=True, init=sol, **options)(X), sol.function.norm()


USES = {
    "fit": lambda X, y: fit(X, y, intercept=True, init=fit(X, y), weights=abs(y))(X),
    "path": lambda X, y: rk.path(k, X, y, loss=pinball, penalties=[1, 0.1, rk.penalties.Norm(0.01)]),
    "centres": lambda X, y: fit(X, y, centers=10)(X),
    "gram": lambda X, y: (rk.gram(k, X), rk.gram(k, X, X[3:]), rk.gram_diag(k, X), rk.distance(k, X)),
    "functions": functions,
    "own kernel": lambda X, y: rk.fit(lambda x, z: (1 + x @ z) ** 2, X, y, loss=pinball, penalty=0.1),
    "outputs": lambda X, y: fit(X, (y > 0).astype(int), loss=softmax, outputs=3)(X),
    "tune": lambda X, y: rk.tune(k, X, y, loss=pinball, penalty=1e-2, max_steps=2),
    "observed": observed,
    "cox": lambda X, y: fit(X, {"time": y, "event": X[:, 0] > 0}, loss=rk.losses.Cox())(X),
    "estimators": lambda X, y: [
        KernelRegressor().fit(X, y).predict(X),
        KernelClassifier().fit(X, y > 0).predict(X),
        KernelFeatures(n_components=2).fit_transform(X),
    ],
}


@pytest.mark.parametrize(
    "use",
    [
        *(pytest.param(name, marks=pytest.mark.quick) for name in ("fit", "gram")),
        *("path", "centres", "functions"),
        *map(slow, ("own kernel", "outputs", "tune", "estimators", "observed", "cox")),
    ],
)
def test_another_number_of_rows_compiles_nothing(use, compilations):
    USES[use](*sample(n=41)[:2])
    compilations.clear()
    USES[use](*sample(n=45, seed=1)[:2])
    # Each call of tune makes its own optimiser, whose update does not depend on the rows.
    assert compilations == ["jit(plain)"] * (use == "tune")


def test_predictions_on_any_few_rows_share_one_program(compilations):
    X, y, _ = sample(n=200)
    sol, Z = fit(X, y, intercept=True), sample(n=250, seed=1)[0]
    sol(Z)
    compilations.clear()
    for n in (1, 2, 5, 17, 100, 249):
        assert_allclose(sol(Z[:n]), rbf(Z[:n], X) @ np.asarray(sol.alpha) + float(sol.intercept), atol=1e-5)
    assert compilations == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "most", "sizes"), [(12, 192, 2), pytest.param(100, 2000, 15, marks=pytest.mark.full)]
)
def test_many_fits_compile_few_sizes(count, most, sizes, compilations):
    for n in np.random.default_rng(0).integers(100, most + 1, count):
        assert fit(*sample(n=n)[:2], loss=lambda y, f: (y - f) * (y - f)).alpha.shape == (n,)  # A new loss.
    assert 0 < max(map(compilations.count, set(compilations) - {"jit(<lambda>)"})) <= sizes


def test_large_work_is_barely_padded():
    assert all(n <= padded_size(n) <= 1.016 * n for n in range(8193, 70_000, 37))
    rows = lambda *shape: np.broadcast_to(np.float32(0), shape)
    assert size_for(rows(1, 4), 10**6) == 1 and size_for(rows(70, 4), 10**6) == 70
    assert size_for(rows(10**6 + 1, 10)) == 10**6 + 1
    assert size_for(rows(3, 10_000)) == 4


@pytest.mark.parametrize("n", [1, 2, 33, 64])
def test_ridge_is_its_closed_form(n, dtype):
    (X, y, _), atol = sample(n=n), 200 * np.finfo(dtype).eps
    sol, K = fit(X, y, loss=squared, tol=1e-14 if dtype == np.float64 else None), rbf(X)
    alpha = np.linalg.solve(K + n * 1e-2 * np.eye(n), y)
    assert_allclose(sol.alpha, alpha, atol=atol**0.75)
    assert_allclose(sol.objective, 1e-2 * y @ alpha, atol=atol)
    assert_array_equal(sol.function.centers, X)
    assert_allclose(rk.gram(k, X), K, atol=atol)
    assert_allclose(rk.gram_matvec(k, X[:1], X, y), K[:1] @ y, atol=atol)


RESULTS = {
    "adam": lambda X, y: fit_briefly(X, y, solver=optax.adam(0.05)).objective,
    "centres": lambda X, y: fit(X, y, centers=10, key=3).function.centers,
    "least norm": lambda X, y: rk.fit(rk.Linear(), X, y, loss=squared, penalty=0, intercept=True).alpha,
    "gradient": lambda X, y: jax.grad(lambda X: fit(X, y, loss=squared).norm)(jnp.asarray(X)),
    "cv": lambda X, y: tuned(X, y, criterion="cv"),
    "loo": lambda X, y: tuned(X, y, criterion="loo"),
    "joint": lambda X, y: tuned(X, y, criterion="joint"),
}


def fit_briefly(X, y, **options):
    with pytest.warns(rk.ConvergenceWarning):
        return fit(X, y, loss=squared, max_steps=5, **options)


def tuned(X, y, criterion):
    sol = rk.tune(k * rk.Polynomial(1), X, y, loss=squared, penalty=1e-2, criterion=criterion, max_steps=3)
    return np.concatenate([sol.tuning.history, sol(X)])


@pytest.mark.parametrize("name", list(map(slow, RESULTS)))
def test_the_result_is_that_without_padding(name, monkeypatch):
    X, y, _ = sample()
    padded = RESULTS[name](X, y)
    monkeypatch.setattr(Design, "padded", lambda self, memory: self)
    assert_allclose(padded, RESULTS[name](X, y), rtol=2e-3, atol=2e-4)


@pytest.mark.slow
def test_adams_coefficients_are_those_without_padding(float64, monkeypatch):
    """In float32 one rounding of X moves them by 1e-3, which would hide a padding row's part."""
    X, y, _ = sample()
    padded = fit_briefly(X, y, solver=optax.adam(0.05)).alpha
    monkeypatch.setattr(Design, "padded", lambda self, memory: self)
    assert_allclose(padded, fit_briefly(X, y, solver=optax.adam(0.05)).alpha, rtol=0, atol=1e-5)


def test_errors_count_the_users_rows():
    X, y, _ = sample(n=5)
    with pytest.raises(ValueError, match=r"for row 3 "):
        fit(X, np.array([1, 1, 1, -1, 1]), loss=lambda y, f: (jnp.log(y) - f) ** 2)
    with pytest.raises(ValueError, match=r"matrix on 5 rows of X"):
        rk.fit(lambda x, z: -x @ z, X, y, loss=pinball, penalty=0.1)
    with pytest.raises(rk.TooLargeError, match=r"A fit on 5 rows"):
        fit(X, y, memory=10)
    with pytest.raises(ValueError, match=r"splits of 5 rows"):
        rk.tune(k, X, y, loss=pinball, penalty=0.1, folds=[([0, 1], [5])])


def test_a_budget_with_no_room_for_padding_is_enough():
    X, y, _ = sample(n=5)
    assert_allclose(fit(X, y, memory=1000).objective, fit(X, y).objective, rtol=1e-4)


def test_what_is_saved_has_the_users_rows(tmp_path):
    X, y, _ = sample(n=41)
    rk.save(tmp_path / "model.rk", sol := fit(X, y))
    for copy in (rk.load(tmp_path / "model.rk"), pickle.loads(pickle.dumps(sol))):
        assert {len(leaf) for leaf in jax.tree.leaves(copy.function) if leaf.ndim} == {41}
