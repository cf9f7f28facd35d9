"""`tune` with observations, terms, constraints, a basis and coupled losses."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.core.batches import take_batch
from tests.api.observed import CASES, LAM, SCALE, line, rbf_block, squared
from tests.api.test_observed import cases

pytestmark = pytest.mark.slow
HALVES = [(np.arange(40) % 3 > 0, np.arange(40) % 3 == 0), (np.arange(40) % 2 > 0, np.arange(40) % 2 == 0)]


def tune(case, **more):
    return rk.tune(rk.RBF(SCALE), case.X, case.y, **({"penalty": LAM} | case.options | more))


@cases(
    on_demand="slopes_and_values ranking",
    names=["monotone", "pairwise", "multiclass", "with_basis", "slopes_and_values", "ranking", "survival"],
)
def test_the_score_is_that_of_separate_fits_on_the_folds(name):
    case, total = CASES[name](), 0.0
    loss, observe = case.options["loss"], case.options.get("observe", lambda f, x: f(x))
    for train, test in HALVES:
        (X, y), (Z, held) = (take_batch((case.X, case.y), np.flatnonzero(rows)) for rows in (train, test))
        terms = [
            rk.Term(t.X, t.y, loss=t.loss, weights=t.weights, scale=t.scale / train.mean())
            for t in case.options.get("terms", [])
        ]
        sol = case._replace(X=X, y=y).fit(penalty=LAM / train.mean(), terms=terms)
        z = jax.vmap(lambda x, sol=sol: observe(sol.at, x))(Z)
        total += test.sum() * (
            loss(held, z) if isinstance(loss, rk.losses.Coupled) else jax.vmap(loss)(held, z).mean()
        )
    found = tune(case, folds=HALVES, max_steps=0)
    assert_allclose(found.tuning.score, total / sum(test.sum() for _, test in HALVES), rtol=2e-3)
    assert_allclose(found.objective, case.fit().objective, rtol=1e-4)


@cases(on_demand="monotone", names=["monotone", "slopes_and_values", "survival"])
@pytest.mark.parametrize("more", [{}, {"subset": 30}, {"centers": 6}], ids=["all", "subset", "centres"])
def test_a_search_lowers_the_score_and_keeps_the_constraints(name, more):
    sol = tune(CASES[name](), folds=2, penalty=0.3, bounds={"penalty": (1e-3, None)}, max_steps=8, **more)
    assert sol.converged and sol.violation < 1e-3
    assert sol.tuning.score <= sol.tuning.history[0]
    assert sol.tuning.score < tune(CASES[name](), folds=2, penalty=0.3, max_steps=0, **more).tuning.score


@pytest.mark.parametrize("order", [0, 1])
def test_leave_one_out_and_the_evidence_allow_for_the_basis(order, float64):
    x, noise, _ = line()
    x, n = x.astype(float), len(x)
    y, B = np.cos(3 * x) + x + 0.1 * noise, np.stack([2 * x, 3 * x**2] if order else [x**2, x**3], 1)
    A = np.linalg.inv(rbf_block(x, order, x, order) / (n * LAM) + np.eye(n))
    P = A - A @ B @ np.linalg.solve(B.T @ A @ B, B.T @ A)
    options = {"basis": lambda x: [x**2, x**3], "observe": (lambda f, x: jax.grad(f)(x)) if order else None}
    score = lambda criterion, lam=LAM: (
        rk.tune(
            rk.RBF(SCALE), x, y, loss=squared, penalty=lam, criterion=criterion, max_steps=0, **options
        ).tuning.score
    )
    assert_allclose(score("loo"), np.mean((P @ y / np.diag(P)) ** 2), rtol=1e-6)

    def restricted_likelihood(lam):
        N = np.linalg.svd(B)[0][:, 2:]
        V = N.T @ (rbf_block(x, order, x, order) / (n * lam) + np.eye(n)) @ N
        return ((n - 2) * np.log(y @ N @ np.linalg.solve(V, N.T @ y)) + np.linalg.slogdet(V)[1]) / 2

    change = restricted_likelihood(0.1) - restricted_likelihood(LAM)
    assert_allclose(score("evidence", 0.1) - score("evidence"), change, rtol=1e-6)
