"""Seeded problems, and their optima from cvxpy."""

import warnings
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import jaxrkhs as rk
from bench import datasets
from jaxrkhs.core import compiling

N = 48


class Case(NamedTuple):
    loss: object
    convex: object  # The same loss for cvxpy.
    targets: str
    built_in: object = None  # A function that returns the built-in loss.


CASES = {
    "squared": Case(lambda y, f: (y - f) ** 2, lambda y, f: cp.square(y - f), "real", rk.losses.Squared),
    "absolute": Case(lambda y, f: jnp.abs(y - f), lambda y, f: cp.abs(y - f), "real", rk.losses.Absolute),
    "huber": Case(
        lambda y, f: jnp.where(abs(y - f) < 0.2, (y - f) ** 2 / 2, 0.2 * (abs(y - f) - 0.1)),
        lambda y, f: cp.huber(y - f, 0.2) / 2,
        "real",
        lambda: rk.losses.Huber(0.2),
    ),
    "pinball": Case(
        lambda y, f: jnp.maximum(0.9 * (y - f), -0.1 * (y - f)),
        lambda y, f: cp.maximum(0.9 * (y - f), -0.1 * (y - f)),
        "real",
        lambda: rk.losses.Pinball(0.9),
    ),
    "expectile": Case(
        lambda y, f: jnp.where(y > f, 0.8, 0.2) * (y - f) ** 2,
        lambda y, f: 0.8 * cp.square(cp.pos(y - f)) + 0.2 * cp.square(cp.pos(f - y)),
        "real",
        lambda: rk.losses.Expectile(0.8),
    ),
    "insensitive": Case(
        lambda y, f: jnp.maximum(jnp.abs(y - f) - 0.1, 0),
        lambda y, f: cp.pos(cp.abs(y - f) - 0.1),
        "real",
        lambda: rk.losses.EpsilonInsensitive(0.1),
    ),
    "hinge": Case(
        lambda y, f: jnp.maximum(0, 1 - y * f),
        lambda y, f: cp.pos(1 - cp.multiply(y, f)),
        "signs",
        rk.losses.Hinge,
    ),
    "squared_hinge": Case(
        lambda y, f: jnp.maximum(0, 1 - y * f) ** 2,
        lambda y, f: cp.square(cp.pos(1 - cp.multiply(y, f))),
        "signs",
        rk.losses.SquaredHinge,
    ),
    "logistic": Case(
        lambda y, f: jnp.log(1 + jnp.exp(-y * f)),
        lambda y, f: cp.logistic(-cp.multiply(y, f)),
        "signs",
        rk.losses.Logistic,
    ),
    "poisson": Case(
        lambda y, f: jnp.exp(f) - y * f,
        lambda y, f: cp.exp(f) - cp.multiply(y, f),
        "counts",
        rk.losses.Poisson,
    ),
    "exponential": Case(lambda y, f: jnp.exp(-y * f), lambda y, f: cp.exp(-cp.multiply(y, f)), "signs"),
    "power": Case(lambda y, f: jnp.abs(y - f) ** 1.5, lambda y, f: cp.power(cp.abs(y - f), 1.5), "real"),
    "slight_kink": Case(
        lambda y, f: (y - f) ** 2 + 0.02 * jnp.abs(f - 0.37),
        lambda y, f: cp.square(y - f) + 0.02 * cp.abs(f - 0.37),
        "real",
    ),
    "elastic": Case(
        lambda y, f: (y - f) ** 2 + 0.5 * jnp.abs(f), lambda y, f: cp.square(y - f) + 0.5 * cp.abs(f), "real"
    ),
}
squared, hinge, pinball = (CASES[name].loss for name in ("squared", "hinge", "pinball"))


def sample(targets="real", n=N, seed=0, singular=False):
    """Points that float32 holds exactly, targets, and weights of which some are 0."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2)).astype(np.float32)
    if singular:
        X[n // 2 :] = X[: n - n // 2]
    signal = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.4 + 0.4 * rng.normal(size=n)
    y = {"real": signal, "signs": np.sign(signal), "counts": rng.poisson(np.exp(signal))}[targets]
    return X, y.astype(np.float32), rng.exponential(size=n) * (np.arange(n) % 7 > 0)


def rbf(X, Z=None, lengthscale=1.0):
    X = np.asarray(X, float).reshape(len(X), -1)
    return rbf_kernel(X, X if Z is None else np.asarray(Z, float).reshape(len(Z), -1), 0.5 / lengthscale**2)


def optimum(K, loss, lam, weights=None, intercept=False, constraints=lambda f: []):
    """The least objective, by Clarabel. `loss` maps the vector of predictions to a cvxpy vector."""
    Phi = features(K)
    beta = cp.Variable(Phi.shape[1])
    b = cp.Variable() if intercept else cp.Constant(0)
    f = Phi @ beta + b
    share = np.ones(len(K)) if weights is None else weights
    solve(share / share.sum() @ loss(f) + lam * cp.sum_squares(beta), constraints(f))
    # The objective at Clarabel's point cannot lie below the optimum. Its own estimate can, because the
    # rounding in the eigenvectors is magnified by 1 / λ.
    alpha = (Phi / np.sum(Phi**2, 0) @ beta.value).astype(np.longdouble)
    losses = loss(cp.Constant((K @ alpha).astype(float) + b.value)).value
    return float(share / share.sum() @ losses + lam * alpha @ K @ alpha)


def fit_quietly(*args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rk.ConvergenceWarning)
        return rk.fit(*args, **kwargs)


def jit(fn):
    """`jax.jit` without the optimiser, which takes 20 s over a whole fit."""
    return jax.jit(fn, compiler_options=dict(filter(compiling._is_supported, compiling._UNOPTIMISED)))


def steps_of(sol):
    """The objective and the gap after each step."""
    taken = np.asarray(sol.history.step) >= 0
    return np.asarray(sol.history.objective, float)[taken], np.asarray(sol.history.gap, float)[taken]


def real_data(name, n=None):
    if not (datasets.FOLDER / f"{name}.npz").exists():
        pytest.skip(f"{name}.npz is not in {datasets.FOLDER}")
    return datasets.load(name, n)


def features(K):
    """Φ with ΦΦᵀ = K, so that f = Φβ has ‖f‖ = ‖β‖."""
    values, vectors = np.linalg.eigh(K)
    keep = values > 1e-14 * values[-1]
    return vectors[:, keep] * np.sqrt(values[keep])


def solve(objective, constraints=()):
    """The least value, by Clarabel."""
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Clarabel warns when it falls a little short of these tolerances.
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return float(problem.objective.value)
