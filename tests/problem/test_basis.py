"""Every method fits a basis of several columns, as it does an intercept."""

import cvxpy as cp
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import CASES, sample, squared
from tests.problem.problems import BASES, LAM, X, least, solver

B, y = BASES["linear"], sample(n=64)[1].astype(float)


def assert_optimal(ridge, best):
    found = ridge.solve(LAM, None, ridge.goals)
    assert found.status == rk.Status.CONVERGED
    assert -1e-6 <= found.best.objective - best <= found.best.gap + 1e-6 <= 1e-3 * best + 2e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"direct": False}, {"centers": X[:9]}, {"optimiser": optax.adam(0.05)}], ids=lambda o: min(o)
)
def test_one_output_reaches_the_optimum_of_cvxpy(options, precision):
    best = least(lambda f: CASES["pinball"].convex(y, f), B, centers=options.get("centers"))
    assert_optimal(solver(CASES["pinball"].loss, y, B, **options), best)


@pytest.mark.slow
def test_coupled_outputs_reach_the_optimum_of_cvxpy(precision):
    labels = np.digitize(y, [0, 1])
    softmax = lambda f: cp.log_sum_exp(f, 1) - cp.sum(cp.multiply(np.eye(3)[labels], f), 1)
    assert_optimal(solver(rk.losses.Softmax(), labels, B, outputs=3), least(softmax, B, (3,)))


def test_what_the_basis_explains_leaves_f_at_zero(dtype):
    ridge = solver(CASES["squared"].loss, B @ [2, -1, 3], B)
    found = ridge.solve(LAM, None, ridge.goals).best
    assert_allclose(found.beta, [2, -1, 3], atol=1e-4)
    assert found.norm2 < 1e-8


def test_it_stays_concrete_inside_jit_where_a_large_array_would_stay_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxrkhs.core.padding._CHEAP", 8)
    fit = lambda lam: rk.fit(rk.RBF(1.0), X, y, loss=squared, penalty=lam, centers=X[:4], intercept=True)
    assert jax.eval_shape(lambda lam: fit(lam).intercept, 0.01).shape == ()
