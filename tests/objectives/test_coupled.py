"""Losses that tie rows together, and the prox of kinks that tie outputs together."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp
from statsmodels.duration.hazard_regression import PHReg

import jaxrkhs as rk
from bench import datasets
from jaxrkhs.objectives.bundle import bundle_prox
from tests.api.observed import SCALE, line
from tests.helpers import features, rbf, solve


def breslow(time, event, f, weights=1.0, at_risk=True):
    """The loss and its gradient, from the definition."""
    w = weights * np.ones(len(f))
    at_risk = (time[None] >= time[:, None]) * at_risk * w[None]
    logs = logsumexp(f[None], 1, at_risk + 1e-300 * np.eye(len(f)))
    chances = np.exp(np.minimum(f[None] - logs[:, None], 600)) * at_risk
    return (w * event) @ (logs - f) / w.sum(), ((w * event) @ chances - w * event) / w.sum()


@pytest.mark.quick
@pytest.mark.parametrize("spread", [1, 25])
def test_cox_is_breslows_likelihood_at_any_range_of_hazards(spread, dtype):
    time, noise, _ = line()
    time, event, f = np.round(3 * time), noise > -0.5, spread * (0.3 * noise - 2 * time)
    y = pd.DataFrame({"Event": event, "TIME": time})
    found = jax.jit(jax.value_and_grad(lambda f: rk.losses.Cox()(y, f)))(f.astype(dtype))
    for own, expected in zip(found, breslow(time, event, f.astype(float)), strict=True):
        assert_allclose(own, expected, rtol=1e-4, atol=1e-6)


def late_entries():
    """Many starts tie with the times of events."""
    x, noise, _ = line()
    time, rows = np.ceil(4 * np.exp(noise - x)).astype(float), np.arange(40)
    start, strata = np.floor(time * (rows % 5) / 5), np.array(["ward a", "ward b"])[rows % 2]
    return x, {"time": time, "event": rows % 7 > 0, "start": start, "strata": strata}


@pytest.mark.parametrize("spread", [1, 100])
def test_cox_keeps_its_digits_when_large_hazards_have_yet_to_enter(spread):
    x, y = late_entries()
    f = (spread * (y["start"] + x)).astype("f")
    at_risk = (y["start"][None] < y["time"][:, None]) & (y["strata"][None] == y["strata"][:, None])
    traced = y | {"strata": y["strata"] == "ward a"}
    found = jax.jit(jax.value_and_grad(rk.losses.Cox(), 1))(traced, f)
    for own, expected in zip(found, breslow(y["time"], y["event"], f.astype(float), 1, at_risk), strict=True):
        assert_allclose(own, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_cox_with_late_entry_strata_and_weights_is_that_of_statsmodels():
    (x, y), w = late_entries(), np.arange(40) % 3
    options = {"loss": rk.losses.Cox(), "penalty": 1e4, "weights": w, "basis": lambda x: x}
    post = rk.posterior(rk.RBF(SCALE), x, pd.DataFrame(y), **options)
    x, time, event, start, strata = (np.repeat(own, w) for own in (x.astype(float), *y.values()))
    # PHReg has a row at risk from its entry on, and not only after it.
    peer = PHReg(time, x[:, None], event, entry=start + 0.5, strata=strata).fit()
    assert_allclose(post.solution.beta, peer.params, rtol=1e-3)
    assert_allclose(post.std([1.0]), peer.bse, rtol=1e-3)


def test_cox_refuses_what_it_cannot_use():
    x, y = late_entries()
    for more, message in [
        ({"entry": y["start"]}, "no other field than start and strata"),
        ({"start": y["time"]}, r"y\['start'\] has .* in row 0, which is not before"),
        ({"strata": ["a", np.nan] * 20}, r"y\['strata'\] is missing in row 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.losses.Cox()(y | more, x)


def scipy_optimum(K, time, event, lam, weights=1.0):
    Phi = features(K)

    def objective(w):
        value, gradient = breslow(time, event, Phi @ w, weights)
        return value + lam * w @ w, Phi.T @ gradient + 2 * lam * w

    return minimize(objective, np.zeros(Phi.shape[1]), jac=True, method="BFGS", options={"gtol": 1e-10}).fun


@pytest.mark.slow
def test_cox_with_weights_and_an_intercept_that_it_ignores(precision):
    x, noise, _ = line()
    y = {"time": np.ceil(4 * np.exp(noise - np.sin(3 * x))), "event": np.arange(40) % 4 > 0}
    w = np.arange(40) % 3
    sol = rk.fit(rk.RBF(SCALE), x, y, loss=rk.losses.Cox(), penalty=1e-3, weights=w, intercept=True)
    assert_allclose(
        sol.objective, scipy_optimum(rbf(x, None, SCALE), *y.values(), 1e-3, w), atol=float(sol.gap) + 1e-9
    )
    assert sol.converged and abs(sol.intercept) < 10


@pytest.mark.slow
@pytest.mark.parametrize("shuffles", [1, pytest.param(10, marks=pytest.mark.full)])
def test_cox_on_the_veterans(shuffles, precision):
    if not (path := datasets.FOLDER / "veteran.csv").exists():
        pytest.skip(f"veteran.csv is not in {datasets.FOLDER}")
    table = pd.read_csv(path)
    time, event = table.pop("time").to_numpy(), table.pop("status").to_numpy()
    X = pd.get_dummies(table).to_numpy(float)
    X = (X - X.mean(0)) / X.std(0)
    y = {"time": time, "event": event}
    fit = lambda weights: rk.fit(rk.RBF(5.0), X, y, loss=rk.losses.Cox(), penalty=1e-2, weights=weights)
    sol = fit(None)
    assert len(set(time)) < len(time)
    assert_allclose(
        sol.objective, scipy_optimum(rbf(X, None, 5.0), time, event, 1e-2), atol=float(sol.gap) + 1e-9
    )
    scores = []
    for seed in range(shuffles):
        for held in np.array_split(np.random.default_rng(seed).permutation(len(X)), 5):
            risk = np.asarray(fit(~np.isin(np.arange(len(X)), held))(X[held]))
            earlier = (time[held, None] < time[None, held]) & (event[held, None] > 0)
            scores.append(np.mean((risk[:, None] > risk[None])[earlier]))
    print("concordance", np.mean(scores))
    assert np.mean(scores) >= 0.70


@pytest.mark.slow
def test_a_coupled_loss_that_is_not_convex_in_a_few_rows_gets_no_gap():
    x, y, _ = line()
    loss = lambda y, f: jnp.mean(jnp.where(np.arange(40) < 2, jnp.log1p((y - f) ** 2), (y - f) ** 2))
    sol = rk.fit(rk.RBF(SCALE), x, y, loss=rk.losses.Coupled(loss), penalty=1e-2)
    assert sol.status == rk.Status.STATIONARY and np.isnan(sol.gap)


@pytest.mark.slow
def test_a_coupled_loss_with_kinks_warns_and_keeps_a_true_gap():
    x, y, _ = line()
    with pytest.warns(rk.ConvergenceWarning):
        sol = rk.fit(
            rk.RBF(SCALE), x, y, loss=rk.losses.Coupled(lambda y, f: jnp.abs(y - f).mean()), penalty=1e-3
        )
    assert (
        sol.objective - rk.fit(rk.RBF(SCALE), x, y, loss=rk.losses.Absolute(), penalty=1e-3).objective
        <= sol.gap
    )


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        (lambda f: jnp.max(f + np.arange(4) / 4) - f[0], lambda f: cp.max(f + np.arange(4) / 4) - f[0]),
        (lambda f: jnp.linalg.norm(f - 1), lambda f: cp.norm(f - 1)),
        (lambda f: jnp.abs(jnp.diff(f)).sum() + f @ f, lambda f: cp.norm1(cp.diff(f)) + cp.sum_squares(f)),
    ],
    ids=["hinge", "cone", "fused"],
)
def test_the_bundle_method_finds_the_prox(own, theirs, dtype):
    rng = np.random.default_rng(0)
    Z, U, rho = (
        a.astype(dtype)
        for a in (1 + 0.2 * rng.normal(size=(6, 4)), 0.3 * rng.normal(size=(6, 4)), 2 + rng.random(4))
    )
    slopes = jax.jit(jax.vmap(lambda z, u: bundle_prox(jax.value_and_grad(own), z, u, rho).slope))(Z, U)
    for z, u, slope in zip(Z, U, slopes, strict=True):
        p = cp.Variable(4)
        least = solve(merit := theirs(p) - u @ p + rho @ cp.square(p - z) / 2)
        p.value = np.asarray(z + (u - slope) / rho, float)
        assert merit.value - least <= (1e-5 if dtype == np.float32 else 1e-7)
