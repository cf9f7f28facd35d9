"""Models that are made of derivatives, or have a basis, in files and in pickles."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrkhs as rk
from jaxrkhs.saving.formula import as_formula
from tests.api.observed import CASES, SCALE, line, rbf_block, squared

GRID, FIXTURE = line()[2], Path(__file__).parent / "format2-observed.rk"
TABLE = np.arange(12.0).reshape(4, 3) ** 0.5


@pytest.mark.parametrize(
    "name", ["monotone", "pairwise", "with_basis", pytest.param("quantiles", marks=pytest.mark.slow)]
)
def test_a_loaded_model_predicts_without_the_lambdas(name, tmp_path):
    sol = CASES[name]().fit()
    rk.save(tmp_path / "first", sol)
    rk.save(tmp_path / "second", rk.load(tmp_path / "first"))
    loaded = rk.load(tmp_path / "second")
    for other in (loaded, pickle.loads(pickle.dumps(sol)), pickle.loads(pickle.dumps(loaded))):
        assert_allclose(other(GRID), sol(GRID), atol=1e-6)
        for field in ("alpha", "beta", "intercept", "violation"):
            assert_array_equal(getattr(other, field), getattr(sol, field))


@pytest.mark.quick
@pytest.mark.smoke
def test_the_fixture_opens(dtype):
    """It is the fit of `slopes_and_values`, whose basis is x itself."""
    sol, x = rk.load(FIXTURE), line()[0]
    K = np.hstack([rbf_block(GRID, 0, x, 1), rbf_block(GRID, 0, GRID, 0)])
    assert_allclose(sol(GRID), K @ np.asarray(sol.alpha) + sol.intercept + sol.beta[0] * GRID, atol=1e-3)
    assert_allclose(sol.objective, 2.60369, rtol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize(
    "basis",
    [
        lambda x: jnp.concatenate([x[:2], x[::-1] ** 2, jnp.ones(1), jnp.outer(x, x)[np.triu_indices(3)]]),
        lambda x: jnp.array([jnp.sin(x[0]), jnp.maximum(x[1] - 0.5, 0) ** 3, jnp.where((x > 0).all(), 1, 0)]),
        lambda x: jnp.append(jax.nn.softmax(TABLE @ x), jax.nn.relu(x.at[1].set(2.0)).cumsum()),
        lambda x: jnp.append(
            jax.nn.one_hot(x[2].astype(int), 4), jnp.asarray(TABLE)[jnp.round(x[2]).astype(int)]
        ),
        lambda x: jnp.append(jnp.polyval(TABLE[0], x), jnp.interp(x[0], TABLE[0], TABLE[1])) % 2,
    ],
)
@pytest.mark.smoke
def test_a_formula_computes_what_the_basis_does(basis):
    X = np.array([[0.3, -1.2, 0], [1.1, 0.7, 3], [-2, 0.6, 1]], "f")
    formula = as_formula(basis, jax.ShapeDtypeStruct((3,), X.dtype))
    assert_allclose(jax.jit(jax.vmap(formula))(X), jax.jit(jax.vmap(basis))(X), rtol=1e-6)


@pytest.mark.slow
def test_branches_loops_and_fill_values_are_saved(tmp_path):
    def basis(x):
        filled = jnp.array([1.0, 3.0]).at[jnp.floor(2 * x + 2).astype(int)].get(mode="fill", fill_value=7)
        branch = jax.lax.cond(x > 0, lambda: x, lambda: x**2)
        return [filled, branch, jnp.polyval(TABLE[0], x), jnp.digitize(x, jnp.array([-0.3, 0.3]))]

    sol = rk.fit(rk.RBF(SCALE), *line()[:2], loss=squared, penalty=0.1, basis=basis)
    rk.save(tmp_path / "model", sol)
    assert_allclose(rk.load(tmp_path / "model")(2 * GRID), sol(2 * GRID), atol=1e-5)


def test_a_basis_that_a_file_cannot_hold_is_refused_and_still_pickles(tmp_path):
    x, y, _ = line()
    sol = rk.fit(rk.RBF(SCALE), x, y, loss=squared, penalty=0.1, basis=jax.scipy.special.i0e)
    with pytest.raises(ValueError, match=r"basis uses the operation 'bessel_i0e'.*pickle"):
        rk.save(tmp_path / "model", sol)
    assert not list(tmp_path.iterdir())
    assert_array_equal(pickle.loads(pickle.dumps(sol))(GRID), sol(GRID))


def test_the_arithmetic_of_functions_made_of_derivatives(float64):
    f, x = rk.load(FIXTURE).function, line()[0]
    alpha, g = np.asarray(rk.load(FIXTURE).alpha, float), rk.Function(f.kernel, x[:3], [1, -2, 0.5])
    sites = (x, 1), (GRID, 0)
    norm2 = alpha @ np.block([[rbf_block(*a, *b) for b in sites] for a in sites]) @ alpha
    assert_allclose(f.norm() ** 2, norm2, rtol=2e-3)
    assert_allclose([rk.inner(f, g), rk.inner(g, f)], f(x[:3]) @ g.alpha, atol=2e-3)
    assert_allclose((g + 2 * f - f)(GRID), g(GRID) + f(GRID), atol=1e-3)
    assert not np.any((f - f)(GRID))
